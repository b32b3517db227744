// A stand-in libcuda.so.1 that runs nothing, and prints what it is asked to launch. Layouts follow cuda.h.
extern "C" {
int printf(const char*, ...);
int strcmp(const char*, const char*);
char* strcpy(char*, const char*);
void* memcpy(void*, const void*, unsigned long);
void* aligned_alloc(unsigned long, unsigned long);
}
using u64 = unsigned long;

struct Attribute {
  int id, padding;
  unsigned value[16];
};
struct Config {
  unsigned grid[3], block[3], shared;
  u64 stream;
  Attribute* attributes;
  unsigned count;
};

static int succeed() { return 0; }
static int give_one(int* value) { return *value = 1, 0; }
static int version(int* value) { return *value = 13000, 0; }
static int give_zero(int* value) { return *value = 0, 0; }
static int give_handle(u64* handle) { return *handle = 0x1000, 0; }
static int end_capture(u64, u64* graph) { return give_handle(graph); }
static int attribute(int* value, int which) { return *value = which == 75 ? 9 : which == 16 ? 132 : 0, 0; }
static int name(char* text) { return strcpy(text, "NVIDIA H100 80GB HBM3"), 0; }
static int bus(char* text) { return strcpy(text, "0000:19:00.0"), 0; }
static int memory(u64* free, u64* total) { return *free = 1ul << 30, *total = 2ul << 30, 0; }
static int allocate(void** at, u64 size) { return size > 1ul << 30 ? 2 : (*at = aligned_alloc(256, size + 256), 0); }
static int copy(void* to, const void* from, u64 size) { return memcpy(to, from, size), 0; }
static int elapsed(float* ms) { return *ms = 0.25, 0; }
static int set_attribute(u64, int which, int value) { return printf("function attribute %d = %d\n", which, value), 0; }
static int replace_address(u64* map, u64 address) { return *map = address, 0; }

static int encode(u64* map, int type, unsigned rank, u64 address, const u64* shape, const u64* strides,
                  const unsigned* box, const unsigned*, int, int swizzle) {
  printf("map type %d rank %u shape %lu %lu stride %lu box %u %u swizzle %d\n", type, rank, shape[0], shape[1],
         strides[0], box[0], box[1], swizzle);
  return replace_address(map, address);
}

static int launch(const Config* c, u64, u64** parameters) {
  printf("launch %u %u %u x %u shared %u stream %lu", c->grid[0], c->grid[1], c->grid[2], c->block[0], c->shared,
         c->stream);
  for (unsigned i = 0; i < c->count; ++i) printf(" attribute %d = %u", c->attributes[i].id, c->attributes[i].value[0]);
  return printf(" arguments %lu %lu\n", parameters[0][0], parameters[0][16]), 0;
}

extern "C" __attribute__((visibility("default"))) int cuGetProcAddress_v2(const char* symbol, void** function) {
#define OFFER(text, target) \
  if (!strcmp(symbol, text)) return *function = (void*)target, 0;
  OFFER("cuDeviceGetCount", give_one)
  OFFER("cuDeviceGet", give_zero)
  OFFER("cuDeviceGetAttribute", attribute)
  OFFER("cuDeviceGetName", name)
  OFFER("cuDeviceGetPCIBusId", bus)
  OFFER("cuMemGetInfo", memory)
  OFFER("cuMemAlloc", allocate)
  OFFER("cuMemcpyHtoDAsync", copy)
  OFFER("cuMemcpyDtoHAsync", copy)
  OFFER("cuMemcpyDtoDAsync", copy)
  OFFER("cuStreamCreate", give_handle)
  OFFER("cuStreamEndCapture", end_capture)
  OFFER("cuEventElapsedTime", elapsed)
  OFFER("cuFuncSetAttribute", set_attribute)
  OFFER("cuLaunchKernelEx", launch)
  OFFER("cuTensorMapEncodeTiled", encode)
  OFFER("cuTensorMapReplaceAddress", replace_address)
  OFFER("cuDriverGetVersion", version)
  return *function = (void*)succeed, 0;
}
