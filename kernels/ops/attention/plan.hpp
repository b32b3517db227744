// The schedule of a serving step, in which prompts and single tokens meet caches of any length.
//
// A first kernel cuts each sequence into items: its tiles, in as many parts as keep an item well under a block's fair
// share of the work. It numbers the items from the longest to the shortest, and blocks take the next as they come free.
// Items that are bound by arithmetic and items that are bound by memory are two lists, so that both kinds run at once.
#pragma once
#include "ops/attention/schedules.hpp"

namespace tile {

template <class Arguments>
concept PlanArguments = requires(Arguments g) {
  g.records, g.plan, g.by_tile_tokens;
  g.shares;     // no item is much more than one in this many of all the work
  g.band_keys;  // past this many keys, those of all heads would not stay in the cache together
};

struct Plan {
  u64 taken[2];  // of each list
  u32 ends[2];
  struct alignas(16) Entry {
    u32 first_item, items, parts, first_slot;
  } entries[1];  // one a sequence
};

template <class Traits> struct Workload {
  static constexpr u32 OVERHEAD = 1, LEAST_STEPS = 4;  // of starting and storing an item; of a part
  u32 tiles, steps;                                    // steps: of its longest tile
  bool streams;                                        // no key is read twice, so memory sets the pace

  TP_DEVICE Workload(const auto& a, int sequence) {
    auto tile = AttentionTile<Traits>::of_sequence(a, sequence);
    u32 query_tiles = divide(tile.queries.length + a.tile_tokens - 1, a.by_tile_tokens);
    tile.token = greater<int>(tile.queries.length - a.tile_tokens, 0);
    tile.find_keys(a, a.tile_tokens);
    tiles = query_tiles * u32(a.packs);
    steps = greater(tile.steps, 1);
    streams = query_tiles <= 1;
  }
};

// A wave takes one sequence, and counts the items of those that go before it. So no wave waits for another.
template <class Traits, PlanArguments Arguments> TP_DEVICE void attention_plan(const Arguments& a, char*) {
  constexpr u32 LANES = Traits::lanes;
  using Load = Workload<Traits>;
  launch_dependents();
  u32 thread = block_id() * Traits::helper_threads + thread_id(), sequence = thread / LANES, lane = thread % LANES;
  if (sequence >= a.batch) return;
  for (u32 slot = thread; slot < a.slots; slot += a.batch * LANES) RecordedSlots<Traits>::clear(a, slot);
  if constexpr (Traits::paged) prefetch_table<Traits>(a, sequence * a.table_ld, (sequence + 1) * a.table_ld);

  f32 work = 0;
  TP_UNROLL_BY(4)
  for (u32 other = lane; other < a.batch; other += LANES) {
    Load load(a, other);
    work += f32(load.tiles) * (load.steps + Load::OVERHEAD);
  }
  // The eighth keeps tiles whole that are only a little too long. Fewer than `shares` can be split, into fewer than
  // twice as many parts, which bounds the workspace.
  u32 most_steps = greater(u32(lesser(1.125f * wave_sum<LANES>(work) / f32(a.shares), 1e9f)) + 1, Load::LEAST_STEPS);
  auto parts_of = [&](const Load& load) { return load.steps > most_steps ? ceil_div(load.steps, most_steps) : 1; };
  auto rank = [](const Load& load, u32 parts) { return (load.streams ? 0 : 1u << 31) + ceil_div(load.steps, parts); };

  Load own(a, sequence);
  u32 own_parts = parts_of(own), own_rank = rank(own, own_parts), items_before = 0, slots_before = 0, lists[2] = {};
  for (u32 other = lane; other < a.batch; other += LANES) {
    Load load(a, other);
    u32 parts = parts_of(load), items = load.tiles * parts, other_rank = rank(load, parts);
    items_before += other_rank > own_rank || (other_rank == own_rank && other < sequence) ? items : 0;
    slots_before += other < sequence && parts > 1 ? items : 0;
    lists[0] += load.streams ? 0 : items;
    lists[1] += items;
  }
  Plan::Entry entry{wave_sum<LANES>(items_before), own.tiles * own_parts, own_parts, wave_sum<LANES>(slots_before)};
  u32 middle = wave_sum<LANES>(lists[0]), end = wave_sum<LANES>(lists[1]);
  Plan* plan = static_cast<Plan*>(a.plan);
  if (lane == 0) (&plan->entries[0])[sequence] = entry;
  if (thread == 0) plan->taken[0] = 0, plan->taken[1] = plan->ends[0] = middle, plan->ends[1] = end;
}

template <class Traits> struct PlannedSchedule : RecordedSlots<Traits> {
  using Tile = AttentionTile<Traits>;
  static constexpr bool DYNAMIC = true;
  static constexpr u32 LANES = Traits::lanes;

  static TP_DEVICE Tile at(const auto& a, u32 item) {
    grid_dependency_wait();
    const Plan::Entry* entries = static_cast<const Plan*>(a.plan)->entries;
    u32 found = 0;
    TP_UNROLL_BY(4)
    for (u32 sequence = thread_id() % LANES; sequence < a.batch; sequence += LANES)
      found = item - entries[sequence].first_item < entries[sequence].items ? sequence + 1 : found;
    found = wave_max<LANES>(found);
    if (!found) return {};
    Plan::Entry entry = entries[found - 1];
    Tile tile = Tile::of_sequence(a, found - 1);

    // From the fastest to the slowest: the heads of a band, the parts, the query tiles from the last, and the bands.
    u32 query_tiles = divide(tile.queries.length + a.tile_tokens - 1, a.by_tile_tokens);
    u32 band = query_tiles > 1 && tile.keys.length > a.band_keys ? u32(a.group) / u32(a.pack) : u32(a.packs);
    u32 rest = item - entry.first_item;
    auto take = [&](u32 count) {
      u32 digit = rest % count;
      rest /= count;
      return digit;
    };
    u32 in_band = take(band), part = take(entry.parts), query_tile = query_tiles - 1 - take(query_tiles);
    u32 pack = rest * band + in_band;
    tile.place(a, pack, query_tile);
    tile.find_keys(a, a.tile_tokens);
    Slice slice = even_slice(tile.steps, part, entry.parts);
    tile.keep_steps(slice.first, slice.first + slice.count);
    tile.part = part;
    tile.parts = entry.parts;
    tile.first_slot = entry.first_slot + (pack * query_tiles + query_tile) * entry.parts;
    tile.second_slot = tile.first_slot + 1;
    if (thread_id() % LANES == 0 && tile.parts > 1) RecordedSlots<Traits>::record(a, tile.slot(part)) = tile;
    return tile;
  }

  // Which block takes an item has no part in its results.
  static TP_DEVICE void each(const auto& a, auto visit) {
    grid_dependency_wait();
    Plan* plan = static_cast<Plan*>(a.plan);
    for (u32 turn = 0, list = block_id() % 2; turn < 2; ++turn, list ^= 1) {
      while (true) {
        u32 item = uniform(thread_id() % LANES == 0 ? add_atomically(plan->taken + list, 1) : 0);
        if (item >= plan->ends[list]) break;
        visit(at(a, item));
      }
    }
  }
};

}  // namespace tile
