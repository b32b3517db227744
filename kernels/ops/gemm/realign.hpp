// The pre-pass that copies operands which TMA cannot address into the workspace, with aligned lines.
#pragma once
#include "memory/load.hpp"

namespace tile {

template <class Arguments>
concept RealignArguments = requires(Arguments g) {
  g.a, g.lda, g.stride_a, g.b, g.ldb, g.stride_b, g.workspace;
  g.a_length, g.a_lines, g.b_length, g.b_lines;  // of one matrix
  g.a_per_line, g.b_per_line;                    // chunks in a line of the copy
  g.a_chunks, g.b_chunks;                        // in the whole copy, or 0 for an operand that needs none
};

// A thread takes one chunk. A's come first.
template <class Traits> TP_DEVICE void gemm_realign(const RealignArguments auto& g, char*) {
  using T = typename Traits::T;
  constexpr u32 WIDTH = 16 / sizeof(T);
  u32 chunk = block_id() * 256 + thread_id();
  grid_dependency_wait();
  launch_dependents();
  if (chunk >= g.a_chunks + g.b_chunks) return;

  bool of_a = chunk < g.a_chunks;
  u32 index = of_a ? chunk : chunk - g.a_chunks, per_line = of_a ? g.a_per_line : g.b_per_line,
      lines = of_a ? g.a_lines : g.b_lines;
  u32 line = index / per_line, along = index % per_line * WIDTH;
  const T* from = static_cast<const T*>(of_a ? g.a : g.b) + line / lines * (of_a ? g.stride_a : g.stride_b) +
                  line % lines * (of_a ? g.lda : g.ldb);
  Fetched<T, false> fetched;
  fetched.fetch({from + along, clamp_count((of_a ? g.a_length : g.b_length) - along)});
  static_cast<Chunk<T>*>(g.workspace)[chunk] = fetched.value();
}

}  // namespace tile
