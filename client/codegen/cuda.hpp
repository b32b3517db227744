#include <cuda.h>

namespace driver {

using Module = CUmodule;
using Function = CUfunction;
using Stream = CUstream;  // a cudaStream_t

inline Error failure(CUresult status, const std::string& what) {
  if (status == CUDA_SUCCESS) return {};
  const char* name = nullptr;
  cuGetErrorName(status, &name);
  return {what + ": " + (name ? name : "unknown error")};
}

#ifdef __cpp_exceptions
inline void check(CUresult status, const std::string& what) { failure(status, what).raise(); }
#endif

inline Error describe(Hardware& here) {
  CUdevice device;
  if (Error error = failure(cuCtxGetDevice(&device), "finding the current context's device")) return error;
  int major = 0, minor = 0;
  char product[256] = {};
  for (CUresult status : {cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
                          cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
                          cuDeviceGetAttribute(&here.units, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device),
                          cuDeviceGetName(product, sizeof product - 1, device)})
    if (Error error = failure(status, "describing the device")) return error;
  // A cubin also runs on the later minor versions.
  for (; minor >= 0; --minor) here.archs.push_back("sm" + std::to_string(major * 10 + minor));
  here.product = product;
  return {};
}

inline Error load_file(const std::string& path, Module& module) {
  return failure(cuModuleLoad(&module, path.c_str()), "loading " + path);
}

inline Error load_image(const char* image, const Instance& instance, Module& module) {
  return failure(cuModuleLoadData(&module, image), std::string("loading ") + instance.file);
}

inline Error find(Module module, const Instance::Entry& entry, Function& function) {
  int architecture = 0;
  CUresult status = cuModuleGetFunction(&function, module, entry.symbol);
  if (!status)
    status = cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, entry.shared_bytes);
  if (!status) status = cuFuncGetAttribute(&architecture, CU_FUNC_ATTRIBUTE_BINARY_VERSION, function);
  if (!status && architecture == 90)
    status = cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  return failure(status, entry.symbol);
}

template <class T> std::array<T, 5> axes(const std::vector<i64>& values, T otherwise = 0) {
  std::array<T, 5> all;
  all.fill(otherwise);
  std::copy(values.begin(), values.end(), all.begin());
  return all;
}

inline Error encode(const TensorMap& map, std::uintptr_t address, void* place) {
  auto type = map.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
              : map.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
              : map.element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                       : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  auto swizzle = map.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                 : map.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                 : map.swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  auto shape = axes<cuuint64_t>(map.shape), strides = axes<cuuint64_t>(map.strides_bytes);
  auto box = axes<cuuint32_t>(map.box), steps = axes<cuuint32_t>(map.element_strides, 1);
  auto call = [&](auto function, auto... window) {
    return function(static_cast<CUtensorMap*>(place), type, map.shape.size(), reinterpret_cast<void*>(address),
                    shape.data(), strides.data(), window..., steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  auto lower = axes<int>(map.lower_corner), upper = axes<int>(map.upper_corner);
  return failure(map.lower_corner.empty() ? call(cuTensorMapEncodeTiled, box.data())
                                          : call(cuTensorMapEncodeIm2col, lower.data(), upper.data(), box[0], box[1]),
                 "encoding a tensor map");
}

inline Error launch(Function function, const Step& step, void* arguments, Stream stream) {
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config = {};
  config.gridDimX = step.grid[0], config.gridDimY = step.grid[1], config.gridDimZ = step.grid[2];
  config.blockDimX = step.threads, config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = step.shared_bytes, config.hStream = stream, config.attrs = attributes;
  if (step.cluster > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {unsigned(step.cluster), 1, 1};
  }
  if (step.overlap) {
    CUlaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
  }
  return failure(cuLaunchKernelEx(&config, function, &arguments, nullptr), "launching");
}

}  // namespace driver
