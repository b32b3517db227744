// A stand-in libamdhip64.so with one simulated GPU. It returns the errors that HIP's documentation gives.
// SIMULATED_GPU is the architecture; unset, there is no device. Its clock counts simulated work, and means nothing.
#include "machine.hpp"

namespace {

using sim::size;

enum Status {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  no_device = 100,
  invalid_device = 101,
  invalid_image = 200,
  no_binary_for_gpu = 209,
  file_not_found = 301,
  invalid_handle = 400,
  illegal_state = 401,
  not_found = 500,
  launch_failure = 719,
  capture_unsupported = 900,
};

constexpr size memory_bytes = size(2) << 30;

struct Function {
  void* entry;
  const sim::Shape* shape;
  bool skipped;
};

struct Launch {
  Function* function;
  unsigned grid[3];
  char arguments[1024];
};

using Graph = sim::List<Launch>;

struct Stream {
  Graph* capture;
};

struct Event {
  bool recorded;
  double at_ms;
};

Status last_error;
bool faulted;
double clock_ms;

template <class T> T* make() { return static_cast<T*>(calloc(1, sizeof(T))); }
Status fail(Status status) { return last_error = status; }
Status check_device(int ordinal) {
  return !getenv("SIMULATED_GPU") ? fail(no_device) : ordinal ? fail(invalid_device) : success;
}

// As on a GPU, a kernel's fault shows at the next wait, and at every one after.
Status wait() { return faulted ? fail(launch_failure) : success; }

void run(const Launch& launch) {
  sim::Counters before = *sim_counters();
  if (!faulted && !launch.function->skipped) {
    if (auto fault = sim_launch(launch.function->entry, launch.function->shape, launch.grid, launch.arguments)) {
      dprintf(2, "%s\n", fault);
      faulted = true;
    }
  }
  clock_ms += 0.01 + 1e-5 * (sim_counters()->shared_cycles - before.shared_cycles);
}

Status copy(void* to, const void* from, size bytes, Stream* stream, bool to_device, bool from_device) {
  if (stream && stream->capture) return fail(capture_unsupported);
  if ((to_device && !sim_owns(to, bytes)) || (from_device && !sim_owns(from, bytes))) return fail(invalid_value);
  __builtin_memmove(to, from, bytes);
  return success;
}

template <class T> T field(const void* base, size offset) {
  T value;
  __builtin_memcpy(&value, static_cast<const char*>(base) + offset, sizeof value);
  return value;
}

}  // namespace

extern "C" {

Status hipGetLastError() {
  Status status = last_error;
  last_error = success;
  return status;
}

const char* hipGetErrorName(Status status) {
  return status == file_not_found ? "hipErrorFileNotFound" : "hipErrorUnknown";
}

Status hipRuntimeGetVersion(int* version) { return *version = 70253211, success; }
Status hipGetDeviceCount(int* count) { return *count = getenv("SIMULATED_GPU") != nullptr, check_device(0); }
Status hipGetDevice(int* ordinal) { return *ordinal = 0, check_device(0); }
Status hipSetDevice(int ordinal) { return check_device(ordinal); }
Status hipDeviceGetPCIBusId(char* text, int length, int ordinal) {
  return snprintf(text, length, "0000:0c:00.0"), check_device(ordinal);
}

// The offsets are those of hipDeviceProp_tR0600.
Status hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  if (Status status = check_device(ordinal)) return status;
  __builtin_memset(properties, 0, 1472);
  snprintf(properties, 256, "AMD Instinct Simulated");
  *reinterpret_cast<int*>(properties + 388) = 8;
  snprintf(properties + 1160, 256, "%s:sramecc+:xnack-", getenv("SIMULATED_GPU"));
  return success;
}

Status hipMemGetInfo(size* free_bytes, size* total_bytes) { return *free_bytes = *total_bytes = memory_bytes, success; }

Status hipMalloc(void** address, size bytes) {
  *address = bytes && bytes <= memory_bytes ? sim_allocate(bytes) : nullptr;
  return bytes && !*address ? fail(out_of_memory) : success;
}
Status hipFree(void* address) { return !address || sim_free(address) ? wait() : fail(invalid_value); }

Status hipMemcpyHtoDAsync(void* to, void* from, size bytes, Stream* stream) {
  return copy(to, from, bytes, stream, true, false);
}
Status hipMemcpyDtoHAsync(void* to, void* from, size bytes, Stream* stream) {
  return copy(to, from, bytes, stream, false, true);
}
Status hipMemcpyDtoDAsync(void* to, void* from, size bytes, Stream* stream) {
  return copy(to, from, bytes, stream, true, true);
}

Status hipStreamCreateWithFlags(Stream** stream, unsigned flags) {
  return flags > 1 ? fail(invalid_value) : (*stream = make<Stream>(), success);
}
Status hipStreamSynchronize(Stream* stream) { return stream && stream->capture ? fail(capture_unsupported) : wait(); }
Status hipDeviceSynchronize() { return wait(); }

// The tests' linker leaves the architecture and the path of the simulated twin after the code object's last section.
Status hipModuleLoadData(void** module, const char* image) {
  constexpr int amdgpu_machine = 224;
  if (__builtin_memcmp(image, "\177ELF", 4) || field<unsigned short>(image, 18) != amdgpu_machine)
    return fail(invalid_image);
  const char* arch =
      image + field<size>(image, 40) + field<unsigned short>(image, 58) * field<unsigned short>(image, 60);
  if (__builtin_strcmp(arch, getenv("SIMULATED_GPU"))) return fail(no_binary_for_gpu);
  constexpr int rtld_now = 2;
  *module = dlopen(arch + __builtin_strlen(arch) + 1, rtld_now);
  return *module ? success : fail(invalid_image);
}

Status hipModuleLoad(void** module, const char* path) {
  void* file = fopen(path, "rb");
  if (!file) return fail(file_not_found);
  static char image[4 << 20];
  fread(image, 1, sizeof image, file);
  fclose(file);
  return hipModuleLoadData(module, image);
}

Status hipModuleGetFunction(Function** function, void* module, const char* name) {
  char shape[256];
  snprintf(shape, sizeof shape, "%s_shape", name);
  if (!dlsym(module, name)) return fail(not_found);
  // There is no cache to flush.
  bool skipped = !__builtin_strcmp(name, "tilepick_flush");
  *(*function = make<Function>()) = {dlsym(module, name), static_cast<const sim::Shape*>(dlsym(module, shape)),
                                     skipped};
  return success;
}

Status hipModuleLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                             unsigned threads_y, unsigned threads_z, unsigned dynamic_shared_bytes, Stream* stream,
                             void** parameters, void** extra) {
  if (!function) return fail(invalid_handle);
  bool bad_block = threads != function->shape->threads || threads_y != 1 || threads_z != 1 || dynamic_shared_bytes;
  if (bad_block || !x || !y || !z || size(x) * threads >> 32 || !parameters || extra) return fail(invalid_value);
  Launch launch{function, {x, y, z}};
  __builtin_memcpy(launch.arguments, parameters[0], function->shape->argument_bytes);
  if (stream && stream->capture) stream->capture->add() = launch;
  else run(launch);
  return success;
}

Status hipStreamBeginCapture(Stream* stream, int mode) {
  if (!stream) return fail(capture_unsupported);
  if (mode < 0 || mode > 2) return fail(invalid_value);
  return stream->capture ? fail(illegal_state) : (stream->capture = make<Graph>(), success);
}

Status hipStreamEndCapture(Stream* stream, Graph** graph) {
  if (!stream || !stream->capture) return fail(illegal_state);
  *graph = stream->capture, stream->capture = nullptr;
  return success;
}

Status hipGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  if (!graph) return fail(invalid_value);
  *executable = make<Graph>();
  for (const Launch& launch : *graph) (*executable)->add() = launch;
  return success;
}

Status hipGraphLaunch(Graph* executable, Stream*) {
  if (!executable) return fail(invalid_value);
  for (const Launch& launch : *executable) run(launch);
  return success;
}

Status hipGraphDestroy(Graph* graph) {
  return graph ? (free(graph->items), free(graph), success) : fail(invalid_value);
}
Status hipGraphExecDestroy(Graph* executable) { return hipGraphDestroy(executable); }

Status hipEventCreateWithFlags(Event** event, unsigned flags) {
  constexpr unsigned disable_timing = 0x2;
  return flags & disable_timing ? fail(invalid_value) : (*event = make<Event>(), success);
}
Status hipEventRecord(Event* event, Stream*) {
  return event ? (*event = {true, clock_ms}, success) : fail(invalid_handle);
}

Status hipEventElapsedTime(float* ms, Event* start, Event* end) {
  if (!start || !end || !start->recorded || !end->recorded) return fail(invalid_handle);
  return *ms = end->at_ms - start->at_ms, success;
}
}
