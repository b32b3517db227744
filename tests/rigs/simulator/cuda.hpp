// Takes the place of the CUDA platform header, whose inline PTX no host can run.
#pragma once
#include "simulator.hpp"

#define TP_CUDA 1
#define TP_DEVICE __attribute__((always_inline)) inline
#define TP_KERNEL(entry, threads, resident, shared_bytes) \
  SIM_KERNEL(entry, threads, 32, shared_bytes, sim::Banks::nvidia)

#include "arch/clang.hpp"

#define __byte_perm(low, high, selector) sim::pick_bytes(low, high, selector, 4)
#define __syncwarp() sim::wave_barrier()
#define __shfl_sync(lanes, x, lane) sim::read_lane(lane, x)
#define __any_sync(lanes, x) sim::any_lane(x)
#define __stwb(to, x) (*(to) = (x))
#define atomicAdd(at, x) __atomic_fetch_add(at, x, __ATOMIC_RELAXED)
#define atomicMax(at, x) __atomic_fetch_max(at, x, __ATOMIC_RELAXED)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace tile {

TP_DEVICE int thread_id() { return sim::thread(); }
TP_DEVICE unsigned block_id(int axis = 0) { return sim::block(axis); }
TP_DEVICE void barrier() { sim::barrier(); }
TP_DEVICE float shuffle_xor(float x, int mask) {
  return __builtin_bit_cast(float, sim::read_lane(thread_id() % 32 ^ mask, __builtin_bit_cast(int, x)));
}
TP_DEVICE int uniform(int x) { return sim::read_lane(0, x); }

TP_DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }
TP_DEVICE float fast_log2(float x) { return __builtin_log2f(x); }
TP_DEVICE float fast_reciprocal(float x) { return 1 / x; }

}  // namespace tile
