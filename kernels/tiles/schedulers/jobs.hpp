// Schedulers for blocks that may work on several tiles. A worker is a cluster, or a block outside one.
// `each` calls visit(job) for this worker's jobs; the producer and the consumers walk the same list.
#pragma once
#include "schedulers/order.hpp"

namespace tile {

struct Job {
  u32 tile;
  Slice slice;    // K steps
  int slot = -1;  // where unfinished sums go, when other workers have the rest of K
};

template <class Traits> TP_DEVICE u32 steps_of(i64 depth) { return ceil_div<u32>(depth, Traits::block_k); }
template <class Traits> TP_DEVICE u32 worker_id() { return block_id() / Traits::cluster; }

// In a cluster the blocks that share loads are adjacent, and such groups take the parts of K.
template <class Traits> TP_DEVICE u32 part_id() {
  return block_id() / (Traits::cluster / Traits::split_k) % Traits::split_k;
}

// One tile a worker. The blocks of a cluster may share out K.
struct SingleTile {
  static constexpr bool PARTIAL = false;
  template <class Traits> static TP_DEVICE void each(const auto& plan, const auto&, auto visit) {
    u32 tile = worker_id<Traits>();
    if (tile >= plan.tiles()) return;
    visit(Job{tile, even_slice(steps_of<Traits>(plan.work(tile).depth()), part_id<Traits>(), Traits::split_k)});
  }
};

// The producer starts on the next tile while the consumers store this one.
struct Persistent {
  static constexpr bool PARTIAL = false;
  template <class Traits> static TP_DEVICE void each(const auto& plan, const auto& arguments, auto visit) {
    for (u32 tile = worker_id<Traits>(), end = plan.tiles(); tile < end; tile += arguments.workers)
      visit(Job{tile, {0, steps_of<Traits>(plan.work(tile).depth())}});
  }
};

// Whole rounds of tiles, then the K steps of the remaining tiles shared evenly; all tiles have the same depth.
// A second kernel sums the parts, so no block waits for another and the workspace needs no clearing.
struct StreamK {
  static constexpr bool PARTIAL = true;
  u32 whole, steps, total, sharers;

  TP_DEVICE StreamK(u32 tiles, u32 steps, u32 workers)
      : whole(tiles / workers * workers),
        steps(steps),
        total((tiles - whole) * steps),
        sharers(lesser(workers, total)) {}

  // The inverse of even_slice.
  TP_DEVICE u32 owner(u32 step) const {
    u32 each = total / sharers, longer = total % sharers;
    return step < longer * (each + 1) ? step / (each + 1) : (step - longer) / each;
  }
  // Worker w keeps its part of remaining tile t in slot w + t, so a tile's slots are adjacent.
  TP_DEVICE Slice slots(u32 tile) const {
    u32 first = owner(tile * steps);
    return {first + tile, owner((tile + 1) * steps - 1) - first + 1};
  }

  template <class Traits> static TP_DEVICE StreamK of(const auto& plan, const auto& arguments) {
    return {plan.tiles(), steps_of<Traits>(plan.work(0).depth()), u32(arguments.workers)};
  }

  template <class Traits> static TP_DEVICE void each(const auto& plan, const auto& arguments, auto visit) {
    StreamK split = of<Traits>(plan, arguments);
    u32 worker = worker_id<Traits>(), tile = worker;
    Slice rest = worker < split.sharers ? even_slice(split.total, worker, split.sharers) : Slice{0, 0};
    // One loop, so that the body is compiled once.
    while (tile < split.whole || rest.count > 0) {
      Job job{tile, {0, split.steps}};
      if (tile < split.whole) {
        tile += arguments.workers;
      } else {
        u32 remaining = rest.first / split.steps, first = rest.first % split.steps;
        job = {split.whole + remaining, {first, lesser(rest.count, split.steps - first)}, int(worker + remaining)};
        rest.first += job.slice.count;
        rest.count -= job.slice.count;
      }
      visit(job);
    }
  }
};

}  // namespace tile
