// The layer for a few tokens, in two launches with no sort. Every block routes its own token, and streams a strip of
// weights past one vector. Tokens that choose the same expert run side by side, and share its weights in the cache.
#pragma once
#include "compute/matvec.hpp"
#include "ops/moe/routing.hpp"
#include "schedulers/order.hpp"

namespace tile {

template <class Arguments>
concept HasBias = requires(Arguments g) { g.bias; };

template <class Traits, class Arguments>
concept StreamingInputs = requires(Arguments g) {
  typename Traits::Weights;  // a WeightFormat
  typename Traits::Gate;
  typename Traits::UpStrip;
  typename Traits::DownStrip;
  Traits::block_m, Traits::block_n, Traits::block_k;  // one token; gate and up rows; the K that a block has in flight
  Traits::down_rows;                                  // of the second launch's strip
  Traits::warps, Traits::down_warps, Traits::team;    // of each launch's blocks, and the lanes that share a step
  Traits::loads, Traits::up_depth,
      Traits::down_depth;  // chunks that a lane has in flight, and the steps that they make
  g.x, g.y, g.hidden, g.intermediate;
  g.gated;                        // X [pairs, intermediate]
  g.down_steps, g.by_down_steps;  // along one expert's K, and its reciprocal
};

// Rows that a strip has past the matrix's end repeat earlier ones, and are not stored.
template <class Strip> TP_DEVICE u32 existing_run(u32 first, u32 rows) {
  return lesser<u32>(first, rows - Strip::ROW_RUN);
}

template <int Teams, int Rows> TP_DEVICE f32 add_up_teams(const f32* totals, u32 row) {
  f32 sum = 0;
  TP_UNROLL
  for (int team = 0; team < Teams; ++team) sum += totals[team * Rows + row];
  return sum;
}

struct StreamingMemory {
  u32 routing[routing_words(MAX_EXPERTS)];
  Routed slots[MAX_TOP_K], own_slots[MAX_TOP_K];  // all of them, and those whose experts are on this rank
  u32 own_count;
  f32 totals[16 * 32];
};

// The grid is (slots, tokens, strips).
template <class Traits, class Arguments> TP_DEVICE void moe_stream_up(const Arguments& g, char* shared) {
  static_assert(StreamingInputs<Traits, Arguments>);
  static_assert(sizeof(StreamingMemory) == 6788, "as in streaming.py");
  using X = typename Traits::X;
  using Format = typename Traits::Weights;
  using Strip = typename Traits::UpStrip;
  constexpr int ROWS = Traits::block_n, HALF = ROWS / 2, THREADS = Traits::warps * Traits::lanes;
  constexpr int TEAMS = THREADS / Traits::team;
  auto& memory = *reinterpret_cast<StreamingMemory*>(shared);
  u32 slot = block_id(0), token = block_id(1), first = block_id(2) * HALF, n = g.intermediate, depth = g.hidden;
  grid_dependency_wait();
  launch_dependents();

  if (thread_id() < Traits::lanes) {
    i32 expert = Router<Traits, Arguments>(g, token, memory.routing).expert_of(slot);
    if (thread_id() == 0) memory.slots[0].expert = expert;
  }
  barrier();
  i32 expert = memory.slots[0].expert;
  if (expert < 0) return;

  WeightMatrix<Format> matrix(g, expert, expert * (2 * g.intermediate * g.hidden), 2 * n, depth);
  const X* x = static_cast<const X*>(g.x) + u64(token) * depth;
  const X* bias = nullptr;
  if constexpr (HasBias<Arguments>) {
    bias = static_cast<const X*>(g.bias) + expert * 2 * n + first;
    if (thread_id() < 2) prefetch_line(bias + thread_id() * n);
  }
  multiply_strip<Strip, ROWS, TEAMS, Traits::team, Traits::up_depth>(
      ceil_div<u32>(depth, Strip::STEP),
      [&](u32 step) { return StripStep<Format, X>{matrix, x, step * Strip::STEP, 1}; },
      [&](u32 row) { return existing_run<Strip>(first + row % HALF, n) + row / HALF * n; }, [] {}, memory.totals);

  barrier();
  for (u32 row = thread_id(); row < HALF && first + row < n; row += THREADS) {
    f32 gate = add_up_teams<TEAMS, ROWS>(memory.totals, row), up = add_up_teams<TEAMS, ROWS>(memory.totals, HALF + row);
    if constexpr (HasBias<Arguments>) gate += to_float(bias[row]), up += to_float(bias[n + row]);
    static_cast<X*>(g.gated)[(token * u32(g.top_k) + slot) * n + first + row] =
        from_float<X>(Traits::Gate::apply(gate, up));
  }
}

// The grid is (tokens, strips). The first launch waited before it let this one start, so all but `gated` may be read.
template <class Traits, class Arguments> TP_DEVICE void moe_stream_down(const Arguments& g, char* shared) {
  using X = typename Traits::X;
  using Format = typename Traits::Weights;
  using Strip = typename Traits::DownStrip;
  constexpr int ROWS = Traits::down_rows, THREADS = Traits::down_warps * Traits::lanes, TEAMS = THREADS / Traits::team;
  auto& memory = *reinterpret_cast<StreamingMemory*>(shared);
  u32 token = block_id(0), first = block_id(1) * ROWS, rows = g.hidden, depth = g.intermediate, top_k = g.top_k;
  u32* slot_of = memory.routing;

  if (thread_id() < Traits::lanes) {
    Router<Traits, Arguments>(g, token, memory.routing).route([&](u32 slot, Routed routed) {
      memory.slots[slot] = routed;
    });
    wave_barrier();
    for (u32 slot = thread_id(); slot < top_k; slot += Traits::lanes) {
      u32 before = 0;
      for (u32 other = 0; other < slot; ++other) before += memory.slots[other].expert >= 0;
      bool own = memory.slots[slot].expert >= 0;
      if (own) memory.own_slots[before] = memory.slots[slot], slot_of[before] = slot;
      if (slot == top_k - 1) memory.own_count = before + own;
    }
  }
  barrier();
  u32 count = memory.own_count;
  auto bias_of = [&](const auto& g, u32 own) {
    return static_cast<const X*>(g.bias) + memory.own_slots[own].expert * rows + first;
  };
  if constexpr (HasBias<Arguments>)
    if (thread_id() < count) prefetch_line(bias_of(g, thread_id()));

  auto step_at = [&](u32 step) {
    u32 own = lesser(divide(step, g.by_down_steps), count - 1);
    auto [expert, weight] = memory.own_slots[own];
    WeightMatrix<Format> matrix(g, expert, expert * (g.hidden * g.intermediate), rows, depth);
    const X* gated = static_cast<const X*>(g.gated) + (token * top_k + slot_of[own]) * depth;
    return StripStep<Format, X>{matrix, gated, (step - own * u32(g.down_steps)) * Strip::STEP, weight};
  };
  multiply_strip<Strip, ROWS, TEAMS, Traits::team, Traits::down_depth>(
      count * u32(g.down_steps), step_at, [&](u32 row) { return existing_run<Strip>(first + row, rows); },
      [] { grid_dependency_wait(); }, memory.totals);
  grid_dependency_wait();  // for the teams that had no step
  launch_dependents();
  barrier();

  for (u32 row = thread_id(); row < ROWS && first + row < rows; row += THREADS) {
    f32 sum = add_up_teams<TEAMS, ROWS>(memory.totals, row);
    if constexpr (HasBias<Arguments>) {
      TP_UNROLL_BY(4)
      for (u32 own = 0; own < count; ++own) sum += memory.own_slots[own].weight * to_float(bias_of(g, own)[row]);
    }
    static_cast<X*>(g.y)[token * rows + first + row] = from_float<X>(sum);
  }
}

}  // namespace tile
