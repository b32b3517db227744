#include <hip/hip_runtime_api.h>

namespace driver {

using Module = hipModule_t;
using Function = hipFunction_t;
using Stream = hipStream_t;

inline Error failure(hipError_t status, const std::string& what) {
  return status == hipSuccess ? Error{} : Error{what + ": " + hipGetErrorName(status)};
}

#ifdef __cpp_exceptions
inline void check(hipError_t status, const std::string& what) { failure(status, what).raise(); }
#endif

inline Error describe(Hardware& here) {
  int ordinal;
  hipDeviceProp_t properties;
  if (Error error = failure(hipGetDevice(&ordinal), "finding the current device")) return error;
  if (Error error = failure(hipGetDeviceProperties(&properties, ordinal), "describing the device")) return error;
  // As in gfx942:sramecc+:xnack-. The code objects run with either setting of both.
  const std::string arch = properties.gcnArchName;
  here = {{arch.substr(0, arch.find(':'))}, properties.multiProcessorCount, properties.name};
  return {};
}

inline Error load_file(const std::string& path, Module& module) {
  return failure(hipModuleLoad(&module, path.c_str()), "loading " + path);
}

inline Error load_image(const char* image, const Instance& instance, Module& module) {
  return failure(hipModuleLoadData(&module, image), std::string("loading ") + instance.file);
}

inline Error find(Module module, const Instance::Entry& entry, Function& function) {
  return failure(hipModuleGetFunction(&function, module, entry.symbol), entry.symbol);
}

inline Error encode(const TensorMap&, std::uintptr_t, void*) { return {}; }

inline Error launch(Function function, const Step& step, void* arguments, Stream stream) {
  return failure(hipModuleLaunchKernel(function, step.grid[0], step.grid[1], step.grid[2], step.threads, 1, 1,
                                       step.shared_bytes, stream, &arguments, nullptr),
                 "launching");
}

}  // namespace driver
