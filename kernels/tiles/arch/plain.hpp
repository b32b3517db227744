// What a plain HIP or CUDA kernel expects of its compiler and headers, on every platform.
//
// Such a kernel runs as a device function in a flat block. Its source follows an alias `PlainBlock` of `Block`.
#pragma once
#include "arch/types.hpp"
#ifdef TP_HOST
#include "arch/fibers.hpp"
#endif

namespace tile::plain {

struct Index {
  u32 x, y, z;
};

// Becomes whichever pointer the kernel takes.
struct Address {
  void* value;
  template <class T> TP_DEVICE operator T*() const { return static_cast<T*>(value); }
};

#ifdef TP_HOST
constexpr int lanes = fibers::lanes;
static thread_local Index grid_size;

TP_DEVICE u32 flat_thread() { return fibers::current; }
TP_DEVICE Index grid_dim() { return grid_size; }

template <int Threads, bool Waits> TP_DEVICE void each_thread(Index grid, const auto& body) {
  grid_size = grid;
  if constexpr (Waits) fibers::run<Threads>(body);
  else
    for (fibers::current = 0; fibers::current < Threads; ++fibers::current) body();
}
#else
TP_DEVICE u32 flat_thread() { return thread_id(); }
template <int, bool> TP_DEVICE void each_thread(Index, const auto& body) { body(); }
#endif

#ifdef TP_CUDA
TP_DEVICE Index grid_dim() { return {gridDim.x, gridDim.y, gridDim.z}; }
#elif defined(TP_HIP)
#ifdef __GFX9__
constexpr int lanes = 64;
#else
constexpr int lanes = 32;
#endif

// The built-ins count threads, and only x has more than one to a block.
TP_DEVICE Index grid_dim() {
  u32 x = __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
  return {x, __builtin_amdgcn_grid_size_y(), __builtin_amdgcn_grid_size_z()};
}
#endif

template <u32 X, u32 Y, u32 Z> struct Block {
  static TP_DEVICE Index size() { return {X, Y, Z}; }
  static TP_DEVICE Index thread() { return {flat_thread() % X, flat_thread() / X % Y, flat_thread() / (X * Y) % Z}; }
};

TP_DEVICE Index block_index() { return {block_id(0), block_id(1), block_id(2)}; }

// Arithmetic on these is in fp32.
template <class Stored> struct Narrow {
  Stored stored;
  Narrow() = default;
  TP_DEVICE Narrow(float x) : stored(from_float<Stored>(x)) {}
  TP_DEVICE operator float() const { return to_float(stored); }
};

#ifndef TP_CUDA
TP_DEVICE int lane() { return flat_thread() % lanes; }

// `source` counts from the start of this thread's segment of `width` lanes. Outside that, a thread keeps its own.
template <class T> TP_DEVICE T from_lane(T x, int source, int width) {
  source = source >= 0 && source < width ? lane() / width * width + source : lane();
#ifdef TP_HOST
  return bit_cast<T>(fibers::exchange(bit_cast<u32>(x), source));
#else
  return bit_cast<T>(__builtin_amdgcn_ds_bpermute(4 * source, bit_cast<int>(x)));
#endif
}

template <class T> struct alignas(2 * sizeof(T)) Two {
  T x, y;
};
template <class T> struct alignas(16) Four {
  T x, y, z, w;
};
#endif

}  // namespace tile::plain

#define threadIdx (PlainBlock::thread())
#define blockDim (PlainBlock::size())
#define blockIdx (::tile::plain::block_index())
#define gridDim (::tile::plain::grid_dim())
#define TP_NO_BOUNDS(...)
#define INFINITY (::tile::bit_cast<float>(0x7f800000u))
#define FLT_MAX 0x1.fffffep127f

using int8_t = ::tile::i8;
using uint8_t = ::tile::u8;
using int16_t = short;
using uint16_t = ::tile::u16;
using int32_t = ::tile::i32;
using uint32_t = ::tile::u32;
using int64_t = ::tile::i64;
using uint64_t = ::tile::u64;
using size_t = decltype(sizeof 0);
using __half = ::tile::plain::Narrow<::tile::f16>;
using half = __half;
using __nv_bfloat16 = ::tile::plain::Narrow<::tile::bf16>;
using __hip_bfloat16 = __nv_bfloat16;

TP_DEVICE float __half2float(__half x) { return x; }
TP_DEVICE __half __float2half(float x) { return x; }
TP_DEVICE float __bfloat162float(__nv_bfloat16 x) { return x; }
TP_DEVICE __nv_bfloat16 __float2bfloat16(float x) { return x; }

// NVRTC has the rest built in.
#ifndef TP_CUDA
#ifdef TP_HOST
#define __device__
#define __shared__ thread_local
TP_DEVICE void __syncthreads() { ::tile::fibers::wait(::tile::fibers::at_block); }
TP_DEVICE void __syncwarp(unsigned long long = 0) { ::tile::fibers::wait(::tile::fibers::at_wave); }
#else
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
TP_DEVICE void __syncthreads() { ::tile::barrier(); }
TP_DEVICE void __syncwarp(unsigned long long = 0) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#endif
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))

constexpr int warpSize = ::tile::plain::lanes;

using float2 = ::tile::plain::Two<float>;
using float4 = ::tile::plain::Four<float>;
using int2 = ::tile::plain::Two<int>;
using int4 = ::tile::plain::Four<int>;
using uint4 = ::tile::plain::Four<unsigned>;
TP_DEVICE float2 make_float2(float x, float y) { return {x, y}; }
TP_DEVICE float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

// HIP's spelling, and CUDA's, whose mask is taken to name every lane.
#define TP_SHUFFLE(name, source)                                                                      \
  template <class T> TP_DEVICE T name(T x, int by, int width = warpSize) {                            \
    [[maybe_unused]] int own = ::tile::plain::lane() % width;                                         \
    return ::tile::plain::from_lane(x, source, width);                                                \
  }                                                                                                   \
  template <class T> TP_DEVICE T name##_sync(unsigned long long, T x, int by, int width = warpSize) { \
    return name(x, by, width);                                                                        \
  }
TP_SHUFFLE(__shfl, by&(width - 1))
TP_SHUFFLE(__shfl_up, own - by)
TP_SHUFFLE(__shfl_down, own + by)
TP_SHUFFLE(__shfl_xor, own ^ by)

template <class T> TP_DEVICE T atomicAdd(T* at, auto x) { return __atomic_fetch_add(at, T(x), __ATOMIC_RELAXED); }
template <class T> TP_DEVICE T atomicMax(T* at, auto x) { return __atomic_fetch_max(at, T(x), __ATOMIC_RELAXED); }
template <class T> TP_DEVICE T atomicMin(T* at, auto x) { return __atomic_fetch_min(at, T(x), __ATOMIC_RELAXED); }
template <class T> TP_DEVICE T __ldg(const T* at) { return *at; }

TP_DEVICE auto min(auto a, auto b) { return b < a ? b : a; }
TP_DEVICE auto max(auto a, auto b) { return a < b ? b : a; }
TP_DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
TP_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
TP_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
TP_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
TP_DEVICE float floorf(float x) { return __builtin_floorf(x); }
TP_DEVICE float ceilf(float x) { return __builtin_ceilf(x); }
TP_DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
TP_DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
TP_DEVICE float exp2f(float x) { return ::tile::fast_exp2(x); }
TP_DEVICE float log2f(float x) { return ::tile::fast_log2(x); }
TP_DEVICE float expf(float x) { return __builtin_expf(x); }
TP_DEVICE float logf(float x) { return __builtin_logf(x); }
TP_DEVICE float __expf(float x) { return expf(x); }
TP_DEVICE float __logf(float x) { return logf(x); }
#endif
