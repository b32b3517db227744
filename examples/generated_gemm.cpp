// Runs bf16 GEMMs through the output of `tilepick codegen`, and checks them. See docs/codegen.md for the commands.
// Usage: generated_gemm FOLDER M N K [M N K]... Where the code is embedded, the folder is not read.
#include <cstdio>
#include <cstdlib>

#include "tilepick.hpp"

using bf16 = std::uint16_t;

#if defined(USE_HIP) || defined(TILEPICK_HIP)
void start() {}
void* allocate(size_t bytes) {
  void* address;
  tilepick::driver::check(hipMalloc(&address, bytes), "hipMalloc");
  return address;
}
void upload(void* to, void* from, size_t bytes) {
  tilepick::driver::check(hipMemcpyHtoDAsync(to, from, bytes, nullptr), "upload");
}
void download(void* to, void* from, size_t bytes) {
  tilepick::driver::check(hipMemcpyDtoHAsync(to, from, bytes, nullptr), "download");
  tilepick::driver::check(hipDeviceSynchronize(), "waiting");
}
#elif defined(USE_CUDA) || defined(TILEPICK_CUDA)
void start() {
  CUcontext context;
  tilepick::driver::check(cuInit(0), "cuInit");
  tilepick::driver::check(cuDevicePrimaryCtxRetain(&context, 0), "opening the device");
  tilepick::driver::check(cuCtxSetCurrent(context), "opening the device");
}
void* allocate(size_t bytes) {
  CUdeviceptr address;
  tilepick::driver::check(cuMemAlloc(&address, bytes), "cuMemAlloc");
  return reinterpret_cast<void*>(address);
}
void upload(void* to, void* from, size_t bytes) {
  tilepick::driver::check(cuMemcpyHtoD(CUdeviceptr(to), from, bytes), "upload");
}
void download(void* to, void* from, size_t bytes) {
  tilepick::driver::check(cuMemcpyDtoH(to, CUdeviceptr(from), bytes), "download");
}
#else
void start() {}
void* allocate(size_t bytes) { return std::aligned_alloc(256, (bytes + 255) / 256 * 256); }
void upload(void* to, void* from, size_t bytes) { std::memcpy(to, from, bytes); }
void download(void* to, void* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

float to_float(bf16 bits) {
  std::uint32_t wide = std::uint32_t(bits) << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

std::vector<bf16> signs(size_t count) {
  std::vector<bf16> values(count);
  for (bf16& value : values) value = std::rand() & 64 ? 0x3f80 : 0xbf80;
  return values;
}

void* on_device(std::vector<bf16>& values) {
  void* address = allocate(values.size() * sizeof(bf16));
  upload(address, values.data(), values.size() * sizeof(bf16));
  return address;
}

bool run(const tilepick::Launcher& launcher, long m, long n, long k) {
  tilepick::gemm_bf16 problem;
  problem.m = m, problem.n = n, problem.k = k;
  auto plan = launcher.select(problem);
  if (!plan) return std::printf("%ldx%ldx%ld: nothing runs it\n", m, n, k), false;

  std::vector<bf16> a = signs(m * k), b = signs(n * k), c(m * n, 0xffff);
  tilepick::gemm_bf16::Tensors tensors;
  tensors.a = on_device(a), tensors.b = on_device(b), tensors.c = on_device(c);
  if (plan->workspace_bytes) tensors.workspace = allocate(plan->workspace_bytes);
  launcher.launch(*plan, tensors);
  download(c.data(), tensors.c, c.size() * sizeof(bf16));

  // Of a large result, a sample that ends at the last element.
  long wrong = 0, stride = m * n / 20000 * 2 + 1;
  for (long at = m * n - 1; at >= 0; at -= stride) {
    float sum = 0;
    for (long i = 0; i < k; ++i) sum += to_float(a[at / n * k + i]) * to_float(b[at % n * k + i]);
    wrong += !(std::abs(to_float(c[at]) - sum) <= std::abs(sum) / 256);
  }
  std::printf("%ldx%ldx%ld %s %s %s\n", m, n, k, plan->instance->name, plan->tuned ? "tuned" : "untuned",
              wrong ? "WRONG" : "right");
  return !wrong;
}

int main(int count, char** arguments) try {
  if (count < 5) return std::fprintf(stderr, "usage: %s FOLDER M N K [M N K]...\n", arguments[0]), 2;
  start();
  tilepick::Launcher launcher(arguments[1]);
  bool right = true;
  for (int at = 2; at + 2 < count; at += 3)
    right &= run(launcher, std::atol(arguments[at]), std::atol(arguments[at + 1]), std::atol(arguments[at + 2]));
  return !right;
} catch (const std::exception& error) {
  return std::fprintf(stderr, "error: %s\n", error.what()), 1;
}
