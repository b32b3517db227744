#include <cuda.h>

namespace driver {

using Module = CUmodule;
using Function = CUfunction;
using Stream = CUstream;  // a cudaStream_t

inline void check(CUresult status, const std::string& what) {
  if (status == CUDA_SUCCESS) return;
  const char* name = "unknown error";
  cuGetErrorName(status, &name);
  throw std::runtime_error(what + ": " + (name ? name : "unknown error"));
}

inline Module load(const std::string& path) {
  Module module;
  check(cuModuleLoad(&module, path.c_str()), "loading " + path);
  return module;
}

inline Function find(Module module, const Instance::Entry& entry) {
  Function function;
  check(cuModuleGetFunction(&function, module, entry.symbol), entry.symbol);
  check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, entry.shared_bytes),
        entry.symbol);
  int architecture = 0;
  check(cuFuncGetAttribute(&architecture, CU_FUNC_ATTRIBUTE_BINARY_VERSION, function), entry.symbol);
  if (architecture == 90)
    check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1), entry.symbol);
  return function;
}

template <class T> std::array<T, 5> axes(const std::vector<i64>& values, T otherwise = 0) {
  std::array<T, 5> all;
  all.fill(otherwise);
  std::copy(values.begin(), values.end(), all.begin());
  return all;
}

inline void encode(const TensorMap& map, std::uintptr_t address, void* place) {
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
  check(map.lower_corner.empty() ? call(cuTensorMapEncodeTiled, box.data())
                                 : call(cuTensorMapEncodeIm2col, lower.data(), upper.data(), box[0], box[1]),
        "encoding a tensor map");
}

inline void launch(Function function, const Step& step, void* arguments, Stream stream) {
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
  check(cuLaunchKernelEx(&config, function, &arguments, nullptr), "launching");
}

}  // namespace driver
