#include <dlfcn.h>

// The cpu device runs a kernel's blocks on the calling thread, or on all cores under -fopenmp.
namespace driver {

using Module = void*;
using Function = void (*)(const void*, unsigned, unsigned, unsigned);
using Stream = void*;

inline Module load(const std::string& path) {
  if (Module module = dlopen(path.c_str(), RTLD_NOW)) return module;
  throw std::runtime_error(dlerror());
}

inline Function find(Module module, const Instance::Entry& entry) {
  if (void* function = dlsym(module, entry.symbol)) return reinterpret_cast<Function>(function);
  throw std::runtime_error(dlerror());
}

inline void encode(const TensorMap&, std::uintptr_t, void*) {}

inline void launch(Function function, const Step& step, void* arguments, Stream) {
  const i64 across = step.grid[0], plane = across * step.grid[1];
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic)
#endif
  for (i64 block = 0; block < plane * step.grid[2]; ++block)
    function(arguments, block % across, block % plane / across, block / plane);
}

}  // namespace driver
