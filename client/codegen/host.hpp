#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#include <cerrno>
#include <mutex>

// The cpu device runs a kernel's blocks on the calling thread, or on all cores under -fopenmp.
namespace driver {

using Module = void*;
using Function = void (*)(const void*, unsigned, unsigned, unsigned);
using Stream = void*;

inline Error describe(Hardware& here) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    here.archs.push_back("x86v4");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) here.archs.push_back("x86v3");
#else
  here.archs.push_back("arm64");
#endif
  return {};
}

inline Error load_file(const std::string& path, Module& module) {
  return (module = dlopen(path.c_str(), RTLD_NOW)) ? Error{} : Error{dlerror()};
}

// dlopen knows a library by its path, so each image keeps its descriptor for good, and is loaded once.
inline Error load_image(const char* image, const Instance& instance, Module& module) {
  static std::mutex mutex;
  static std::map<const char*, Module> loaded;
  std::lock_guard lock(mutex);
  if ((module = loaded[image])) return {};
  int file = memfd_create(instance.file, MFD_CLOEXEC);
  Error error = file < 0 || write(file, image, instance.file_bytes) != instance.file_bytes
                    ? Error{std::string("loading ") + instance.file + ": " + std::strerror(errno)}
                    : load_file("/proc/self/fd/" + std::to_string(file), module);
  if (error && file >= 0) close(file);
  loaded[image] = module;
  return error;
}

inline Error find(Module module, const Instance::Entry& entry, Function& function) {
  return (function = reinterpret_cast<Function>(dlsym(module, entry.symbol))) ? Error{} : Error{dlerror()};
}

inline Error encode(const TensorMap&, std::uintptr_t, void*) { return {}; }

inline Error launch(Function function, const Step& step, void* arguments, Stream) {
  const i64 across = step.grid[0], plane = across * step.grid[1];
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic)
#endif
  for (i64 block = 0; block < plane * step.grid[2]; ++block)
    function(arguments, block % across, block % plane / across, block / plane);
  return {};
}

}  // namespace driver
