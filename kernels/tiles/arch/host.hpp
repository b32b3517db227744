// The execution model on the host. A kernel's symbol runs one block; the runtime spreads the grid over the cores.
#pragma once

#define TP_HOST 1
#define TP_DEVICE __attribute__((always_inline)) inline

#define TP_KERNEL(entry, threads, resident, shared_bytes)                                                    \
  extern "C" __attribute__((visibility("default"))) void tilepick_##entry(const void* arguments, unsigned x, \
                                                                          unsigned y, unsigned z) {          \
    static_assert(threads == 1);                                                                             \
    alignas(64) char shared[shared_bytes ? shared_bytes : 1];                                                \
    tile::current_block[0] = x, tile::current_block[1] = y, tile::current_block[2] = z;                      \
    tile::entry<tile::Traits>(*static_cast<const tile::entry##_arguments*>(arguments), shared);              \
  }

#include "arch/clang.hpp"

namespace tile {

static thread_local unsigned current_block[3];

TP_DEVICE int thread_id() { return 0; }
TP_DEVICE unsigned block_id(int axis = 0) { return current_block[axis]; }
TP_DEVICE void barrier() {}
TP_DEVICE float shuffle_xor(float x, int) { return x; }
TP_DEVICE int uniform(int x) { return x; }

TP_DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }
TP_DEVICE float fast_log2(float x) { return __builtin_log2f(x); }
TP_DEVICE float fast_reciprocal(float x) { return 1 / x; }

}  // namespace tile
