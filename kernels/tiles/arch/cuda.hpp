// The execution model on NVIDIA GPUs.
#pragma once

#define TP_CUDA 1
#define TP_DEVICE __device__ __forceinline__
#define TP_COPY_BYTES memcpy

// 1024 is the period of the tensor cores' widest swizzle.
#define TP_KERNEL(entry, threads, resident, shared_bytes)                           \
  extern "C" __global__ void __launch_bounds__(threads, resident)                   \
      tilepick_##entry(const __grid_constant__ tile::entry##_arguments arguments) { \
    extern __shared__ __align__(1024) char shared[];                                \
    tile::entry<tile::Traits>(arguments, shared);                                   \
  }

namespace tile {

TP_DEVICE int thread_id() { return threadIdx.x & 1023; }  // the mask shows the compiler that it is not negative
TP_DEVICE unsigned block_id(int axis = 0) { return axis == 0 ? blockIdx.x : axis == 1 ? blockIdx.y : blockIdx.z; }
TP_DEVICE void barrier() { __syncthreads(); }
TP_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
// For a value that all lanes of a wave share, so that it can live in a scalar register.
TP_DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// A step launched with `overlap` calls this before it touches global memory that another kernel may use.
TP_DEVICE void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
TP_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TP_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TP_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TP_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// |x|, but at most `limit`.
TP_DEVICE float clamped_size(float x, float limit) { return fminf(fabsf(x), limit); }

TP_DEVICE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
TP_DEVICE unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
TP_DEVICE unsigned short float_to_bfloat(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// A branch around each store would put its address arithmetic inside, where one store's cannot overlap the next's.
#define TP_CUDA_PREDICATES 1
#define TP_STORE_IF(kind, values, ...)                                                                      \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global." kind " [%0], " values "; }" ::"l"(to), \
               "r"(int(wanted)), __VA_ARGS__                                                                \
               : "memory")
template <int Bytes> TP_DEVICE void store_words_if(void* to, const unsigned* w, bool wanted) {
  if constexpr (Bytes == 2) TP_STORE_IF("b16", "%2", "h"((unsigned short)w[0]));
  else if constexpr (Bytes == 4) TP_STORE_IF("b32", "%2", "r"(w[0]));
  else if constexpr (Bytes == 8) TP_STORE_IF("v2.b32", "{%2, %3}", "r"(w[0]), "r"(w[1]));
  else TP_STORE_IF("v4.b32", "{%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}
#undef TP_STORE_IF

#if __CUDA_ARCH__ >= 890
#define TP_CUDA_FP8 1
TP_DEVICE unsigned short round_pair_to_fp8(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}
#endif

#if __CUDA_ARCH__ >= 800
#define TP_CUDA_PAIRS 1
template <bool Bfloat> TP_DEVICE unsigned round_pair(float low, float high) {
  unsigned pair;
  if constexpr (Bfloat) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
#endif

}  // namespace tile
