// The skeleton of every Hopper kernel: producer warps start TMA copies into rings of stages, and consumer warpgroups
// multiply what arrives. The consumers are a block's first warps, and the producers follow them.
//
// A kernel is a struct with three members:
//   set_up(warp)       run by all warps: initialises the barriers, and waits until they may be used
//   produce(producer)  run by each producer warp, counted from 0
//   consume()          run by the consumer warps
#pragma once
#include "arch/barriers.hpp"

namespace tile {

// With Registers, the producers give up all but Kept of theirs so that each consumer thread can have that many.
template <int ConsumerWarps, int Registers, int Kept = ConsumerWarps == 12 ? 32 : 40>
TP_DEVICE void run_warp_specialised(auto& kernel) {
  u32 warp = uniform(thread_id() / 32);
  kernel.set_up(warp);
  if (warp >= ConsumerWarps) {
    if constexpr (Registers > 0) shrink_registers<Kept>();
    kernel.produce(warp - ConsumerWarps);
  } else {
    if constexpr (Registers > 0) grow_registers<Registers>();
    kernel.consume();
  }
}

// Ping-pong: Groups warpgroups take turns at the tensor cores, so that one multiplies while the others do something
// else. It uses that many named barriers, from FirstBarrier on. A lone warpgroup never waits.
template <int Groups, int FirstBarrier> struct Turns {
  int group;

  // Gives warpgroup 0 the first turn.
  TP_DEVICE void start() const {
    if (Groups > 1 && group == Groups - 1) named_arrive(FirstBarrier, 256);
  }
  TP_DEVICE void wait() const {
    if constexpr (Groups > 1) named_barrier(FirstBarrier + group, 256);
  }
  TP_DEVICE void pass() const {
    if constexpr (Groups == 2) named_arrive(FirstBarrier + 1 - group, 256);
    else if constexpr (Groups > 2) named_arrive(group + 1 == Groups ? FirstBarrier : FirstBarrier + 1 + group, 256);
  }
};

}  // namespace tile
