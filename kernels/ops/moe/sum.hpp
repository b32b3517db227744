// The layer's last step: each token's rows, times their routing weights, added up in the order of its slots.
#pragma once
#include "core.hpp"
#include "schedulers/order.hpp"

namespace tile {

// shared_steps.py gives these.
template <class Traits, class Arguments>
concept SumInputs = requires(Arguments g) {
  typename Traits::X;
  Traits::row_threads, Traits::row_runs;  // of a block, and the runs of 8 columns that it takes
  g.expert_outputs;                       // X [rows, hidden]
  g.pair_rows, g.pair_weights, g.y;
  g.tokens, g.top_k, g.runs, g.by_runs;  // runs in a row, and its reciprocal
};

template <class Traits, class Arguments> TP_DEVICE void moe_sum(const Arguments& g, char*) {
  static_assert(SumInputs<Traits, Arguments>);
  using X = typename Traits::X;
  using Words = Vector<u32, 4>;
  constexpr int BATCH = 10;  // rows in flight: all of a token's, in the models of today
  grid_dependency_wait();
  launch_dependents();

  for (u32 at = thread_id(); at < Traits::row_runs; at += Traits::row_threads) {
    u32 item = block_id() * Traits::row_runs + at, token = divide(item, g.by_runs), run = item - token * u32(g.runs);
    if (token >= u32(g.tokens)) return;
    Vector<f32, 8> sums{};
    for (u32 first = token * u32(g.top_k), end = first + u32(g.top_k); first < end; first += BATCH) {
      i32 rows[BATCH];
      f32 weights[BATCH];
      Words words[BATCH] = {};
      TP_UNROLL
      for (int i = 0; i < BATCH; ++i) {
        rows[i] = first + i < end ? static_cast<const i32*>(g.pair_rows)[first + i] : -1;
        weights[i] = first + i < end ? static_cast<const f32*>(g.pair_weights)[first + i] : 0;
      }
      TP_UNROLL
      for (int i = 0; i < BATCH; ++i)
        if (rows[i] >= 0) words[i] = static_cast<const Words*>(g.expert_outputs)[rows[i] * g.runs + run];
      TP_UNROLL
      for (int i = 0; i < BATCH; ++i) {
        auto values = bit_cast<Vector<X, 8>>(words[i]);
        f32 weight = rows[i] >= 0 ? weights[i] : 0;  // that of a skipped pair may be anything
        TP_UNROLL
        for (int j = 0; j < 8; ++j) sums[j] += weight * to_float(values[j]);
      }
    }
    static_cast<Vector<X, 8>*>(g.y)[item] = narrow<X>(sums);
  }
}

}  // namespace tile
