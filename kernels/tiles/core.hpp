// What every kernel starts from. It needs no system headers, so NVRTC and a bare clang compile it.
//
//   threads   thread_id(), block_id(axis), barrier(), shuffle_xor(x, mask), uniform(x)
//   launches  grid_dependency_wait(), launch_dependents(): programmatic dependent launch, where the GPU has it
//   types     i8 to u64, f32, f64; f16, bf16 and fp8 for storage; Vector<T, N>
//   numbers   to_float(x), from_float<T>(x), narrow<T>(vector), lesser, greater, ceil_div, fast_exp2, fast_log2
//
// On the host a block is one thread: barriers vanish, and blocks are spread over the cores.
#pragma once
#include "arch/platform.hpp"
#include "arch/types.hpp"
#include "arch/vectors.hpp"
