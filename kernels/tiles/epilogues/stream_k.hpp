// Stream-K's unfinished sums in the workspace, and the second kernel that adds them up.
#pragma once
#include "epilogues/partials.hpp"
#include "schedulers/jobs.hpp"

namespace tile {

// Under multicast each block of a cluster has its own run of slots.
template <class Traits, class Value = typename Traits::Atom::Value, class Output>
TP_DEVICE auto stream_k_partials(const Output& output, const auto& arguments, u32 slot) {
  u64 first = block_id() % Traits::cluster * 2 * arguments.workers;
  return Partials<Value, Traits::block_m, Traits::block_n, Output>(output, arguments.workspace, first + slot);
}

// The grid is (the remaining tiles' blocks, slices of reduce_rows rows).
template <class Traits, class Value = typename Traits::Atom::Value, int Threads = 128>
TP_DEVICE void reduce_stream_k(const auto& plan, const auto& arguments) {
  StreamK split = StreamK::of<Traits>(plan, arguments);
  u32 remaining = worker_id<Traits>();
  grid_dependency_wait();
  launch_dependents();
  if (split.whole + remaining >= plan.tiles()) return;
  Slice slots = split.slots(remaining);
  auto output = plan.work(split.whole + remaining).output();
  stream_k_partials<Traits, Value>(output, arguments, slots.first)
      .template reduce<Traits::reduce_rows, Threads, Traits::reduce_depth>(slots.count);
}

}  // namespace tile
