// The execution model on AMD GPUs, from compiler built-ins alone.
#pragma once

#define TP_HIP 1
#define TP_DEVICE __attribute__((device, always_inline)) inline
#if defined(__gfx950__) && defined(__AMDGCN__)
#define TP_HIP_PAIRS 1  // one instruction rounds two numbers to 16 bits
#endif

#define TP_KERNEL(entry, threads, resident, shared_bytes)                                                  \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void tilepick_##entry( \
      const tile::entry##_arguments arguments) {                                                           \
    __attribute__((shared, aligned(16))) char shared[shared_bytes ? shared_bytes : 1];                     \
    tile::entry<tile::Traits>(arguments, shared);                                                          \
  }

#include "arch/clang.hpp"

namespace tile {

TP_DEVICE int thread_id() {
  unsigned id = __builtin_amdgcn_workitem_id_x();
#ifdef TP_FRESH_THREAD_ID
  asm volatile("" : "+v"(id));
  __builtin_assume(id < 1024);
#endif
  return id;
}
TP_DEVICE unsigned block_id(int axis = 0) {
  return axis == 0   ? __builtin_amdgcn_workgroup_id_x()
         : axis == 1 ? __builtin_amdgcn_workgroup_id_y()
                     : __builtin_amdgcn_workgroup_id_z();
}
TP_DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
// Orders shared memory only. On RDNA the full barrier also waits for the loads that a pipeline has in flight.
TP_DEVICE void shared_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}
TP_DEVICE float shuffle_xor(float x, int mask) {
  int lane = thread_id() % __builtin_amdgcn_wavefrontsize();
  return __builtin_bit_cast(float, __builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, __builtin_bit_cast(int, x)));
}
TP_DEVICE int uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }

// Byte i of the result is byte `selector[i]` of the eight that `low` and `high` make.
TP_DEVICE unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

// 16 aligned bytes. Choosing between addresses needs no branch, which would stop loads from issuing among multiplies.
using Words = unsigned __attribute__((ext_vector_type(4)));
static __attribute__((device, used)) Words zero_words;
TP_DEVICE Words load_or_zeros(const void* address, bool wanted) {
  using Global = const __attribute__((address_space(1))) Words*;
  return *(wanted ? (Global)address : (Global)&zero_words);
}

#ifdef TP_HIP_PAIRS
template <bool Bfloat> TP_DEVICE unsigned round_pair(float low, float high) {
  using Floats = float __attribute__((ext_vector_type(2)));
  using Bfloats = __bf16 __attribute__((ext_vector_type(2)));
  using Halves = _Float16 __attribute__((ext_vector_type(2)));
  if constexpr (Bfloat) return __builtin_bit_cast(unsigned, __builtin_convertvector((Floats{low, high}), Bfloats));
  else return __builtin_bit_cast(unsigned, __builtin_convertvector((Floats{low, high}), Halves));
}
#endif

TP_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TP_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
TP_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

}  // namespace tile
