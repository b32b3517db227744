// Atomic updates of global or shared memory, in no order with other accesses.
#pragma once
#include "arch/types.hpp"

namespace tile {

#ifdef TP_CUDA
TP_DEVICE u64 add_atomically(u64* at, u64 x) { return atomicAdd(at, x); }
TP_DEVICE void raise_atomically(u32* at, u32 x) {
  if (x > *(volatile u32*)at) atomicMax(at, x);
}
TP_DEVICE void add_in_shared(u32* at, u32 x) { atomicAdd(at, x); }
#else
TP_DEVICE void add_in_shared(u32* at, u32 x) { __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }
TP_DEVICE u64 add_atomically(u64* at, u64 x) { return __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }
TP_DEVICE void raise_atomically(u32* at, u32 x) {
  if (x > *(volatile u32*)at) __atomic_fetch_max(at, x, __ATOMIC_RELAXED);
}
#endif

}  // namespace tile
