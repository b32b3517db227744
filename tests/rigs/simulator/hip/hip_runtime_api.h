// As much of HIP's header as a generated launcher and its test use.
#pragma once
#include <cstddef>

enum hipError_t { hipSuccess };
using hipModule_t = struct ihipModule_t*;
using hipFunction_t = struct ihipModuleSymbol_t*;
using hipStream_t = struct ihipStream_t*;

struct hipDeviceProp_t {
  char name[256], before_count[132];
  int multiProcessorCount;
  char before_arch[768], gcnArchName[256], rest[56];
};
#define hipGetDeviceProperties hipGetDevicePropertiesR0600

extern "C" {
hipError_t hipGetDevice(int*);
hipError_t hipGetDeviceProperties(hipDeviceProp_t*, int);
const char* hipGetErrorName(hipError_t);
hipError_t hipMalloc(void**, size_t);
hipError_t hipMemcpyHtoDAsync(void*, void*, size_t, hipStream_t);
hipError_t hipMemcpyDtoHAsync(void*, void*, size_t, hipStream_t);
hipError_t hipDeviceSynchronize();
hipError_t hipModuleLoad(hipModule_t*, const char*);
hipError_t hipModuleLoadData(hipModule_t*, const void*);
hipError_t hipModuleGetFunction(hipFunction_t*, hipModule_t, const char*);
hipError_t hipModuleLaunchKernel(hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                 hipStream_t, void**, void**);
}
