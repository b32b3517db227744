// As much of HIP's header as a generated launcher and its test use.
#pragma once
#include <cstddef>

enum hipError_t { hipSuccess };
using hipModule_t = struct ihipModule_t*;
using hipFunction_t = struct ihipModuleSymbol_t*;
using hipStream_t = struct ihipStream_t*;

extern "C" {
const char* hipGetErrorName(hipError_t);
hipError_t hipMalloc(void**, size_t);
hipError_t hipMemcpyHtoDAsync(void*, void*, size_t, hipStream_t);
hipError_t hipMemcpyDtoHAsync(void*, void*, size_t, hipStream_t);
hipError_t hipDeviceSynchronize();
hipError_t hipModuleLoad(hipModule_t*, const char*);
hipError_t hipModuleGetFunction(hipFunction_t*, hipModule_t, const char*);
hipError_t hipModuleLaunchKernel(hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                 hipStream_t, void**, void**);
}
