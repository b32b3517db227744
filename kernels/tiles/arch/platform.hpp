// Chooses the execution model that fits the compiler.
#pragma once

#if defined(__CUDACC_RTC__) || defined(__NVCC__)
#include "arch/cuda.hpp"
#elif defined(__HIP__)
#include "arch/hip.hpp"
#else
#include "arch/host.hpp"
#endif

// GPU registers cannot be indexed at run time. A host block's loops are long, and its arrays live in the cache.
#ifdef TP_HOST
#define TP_UNROLL
#else
#define TP_UNROLL _Pragma("unroll")
#endif
#define TP_NO_UNROLL _Pragma("unroll 1")
#define TP_PRAGMA(text) _Pragma(#text)
#define TP_UNROLL_BY(count) TP_PRAGMA(unroll count)

namespace tile {

enum class Platform { cuda, hip, host };

TP_DEVICE constexpr Platform platform() {
#if defined(TP_CUDA)
  return Platform::cuda;
#elif defined(TP_HIP)
  return Platform::hip;
#else
  return Platform::host;
#endif
}

// One instruction, where `greater` takes two.
TP_DEVICE float maximum(float a, float b) {
#ifdef __clang__
  return __builtin_fmaxf(a, b);
#else
  return fmaxf(a, b);
#endif
}

// AMD's compiler has x ready here, and starts on what depends on the result no sooner. Nor does it pack two
// pinned fp32 operations into one, which could not run beside a matrix instruction.
template <class T> TP_DEVICE T pinned(T x) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// AMD's compiler moves no instruction across this.
TP_DEVICE void scheduling_fence() {
#ifdef TP_HIP
  __builtin_amdgcn_sched_barrier(0);
#endif
}

}  // namespace tile
