#include <hip/hip_runtime_api.h>

namespace driver {

using Module = hipModule_t;
using Function = hipFunction_t;
using Stream = hipStream_t;

inline void check(hipError_t status, const std::string& what) {
  if (status != hipSuccess) throw std::runtime_error(what + ": " + hipGetErrorName(status));
}

inline Module load(const std::string& path) {
  Module module;
  check(hipModuleLoad(&module, path.c_str()), "loading " + path);
  return module;
}

inline Function find(Module module, const Instance::Entry& entry) {
  Function function;
  check(hipModuleGetFunction(&function, module, entry.symbol), entry.symbol);
  return function;
}

inline void encode(const TensorMap&, std::uintptr_t, void*) {}

inline void launch(Function function, const Step& step, void* arguments, Stream stream) {
  check(hipModuleLaunchKernel(function, step.grid[0], step.grid[1], step.grid[2], step.threads, 1, 1, step.shared_bytes,
                              stream, &arguments, nullptr),
        "launching");
}

}  // namespace driver
