// Schedules deal the tiles out to the blocks. One has these members, which a whole wave calls:
//   at(a, index)         the tile of that block, where there is a block for every tile
//   each(a, visit)       visit(tile) for each tile of this block, where there are only `workers` blocks
//   await_slot(a, slot)  for the merge: waits for the main kernel, and gives the tile whose part is in that slot
#pragma once
#include "arch/atomics.hpp"
#include "ops/attention/tile.hpp"

namespace tile {

template <class Arguments>
concept GridArguments = OrderArguments<Arguments> && requires(Arguments g) {
  g.split_k, g.by_parts;
  g.zigzag;    // every other band of heads runs backwards
  g.reversed;  // the first band does
};

// Otherwise the first keys would wait for the length and then for the table, both from memory.
template <class Traits> TP_DEVICE void prefetch_table(const auto& a, i64 first, i64 end) {
  if constexpr (Traits::paged && platform() == Platform::cuda) {
    if (i64 entry = first + thread_id() % 32 * 32; entry < end)
      prefetch_line(static_cast<const i32*>(a.page_table) + entry);
  }
}

// Every tile that the longest sequence could have, each cut into split_k parts.
template <class Traits> struct GridSchedule {
  using Tile = AttentionTile<Traits>;
  static constexpr bool DYNAMIC = false;

  static TP_DEVICE Tile at(const GridArguments auto& a, u32 index) {
    Tile tile = placed<true>(a, index);
    if constexpr (Traits::masked) grid_dependency_wait();
    tile.find_keys(a, a.tile_tokens);
    if constexpr (Traits::merged || Traits::cluster > 1)
      tile.keep_steps(divide(tile.steps * tile.part, a.by_parts), divide(tile.steps * (tile.part + 1), a.by_parts));
    return tile;
  }

  // Tiles come longest first. Dealing them back and forth evens out the blocks with no counter to clear.
  static TP_DEVICE void each(const auto& a, auto visit) {
    for (u32 round = 0;; ++round) {
      u32 index = round * u32(a.workers) + (round % 2 ? u32(a.workers) - 1 - block_id() : block_id());
      if (index >= u32(a.tiles)) return;
      visit(at(a, index));
    }
  }

  static TP_DEVICE Tile await_slot(const auto& a, u32 slot) {
    Tile tile = placed<false>(a, slot);
    grid_dependency_wait();
    return tile;
  }

 private:
  // Under a causal mask the last queries have the most keys, so they go first. A band of heads shares the cache.
  // With `zigzag` every other band runs backwards, so that neighbouring tiles always have much the same length.
  template <bool ForKeys> static TP_DEVICE Tile placed(const auto& a, u32 index) {
    Place place = fast_grouped_order(index / Traits::cluster, a);
    bool backwards = (divide(place.down, a.by_height) & u32(a.zigzag)) != u32(a.reversed);
    u32 rest = divide(place.down, a.by_packs), pack = place.down - rest * u32(a.packs);
    int sequence = Traits::merged ? divide(rest, a.by_parts) : rest;
    int part = Traits::merged ? rest - sequence * u32(a.split_k) : index % Traits::cluster;
    if constexpr (Traits::paged && ForKeys) {
      // Where this part's pages are if the cache is full.
      i64 row = sequence * a.table_ld, skipped = part * i64(divide(a.table_ld, a.by_parts));
      prefetch_table<Traits>(a, row + skipped, row + a.table_ld);
    }
    Tile tile = Tile::of_sequence(a, sequence);
    tile.place(a, pack, backwards ? place.across : u32(a.query_tiles) - 1 - place.across);
    tile.part = part;
    tile.parts = a.split_k;
    tile.first_slot = ((sequence * u32(a.packs) + pack) * u32(a.query_tiles) + place.across) * u32(a.split_k);
    tile.second_slot = tile.first_slot + 1;
    return tile;
  }
};

// For schedules that depend on the lengths. Each slot of the workspace has a record of the tile that it belongs to.
template <class Traits> struct RecordedSlots {
  using Tile = AttentionTile<Traits>;
  static_assert(sizeof(Tile) <= 96, "forward.py reserves that much for a record");

  static TP_DEVICE Tile& record(const auto& a, u32 slot) { return static_cast<Tile*>(a.records)[slot]; }
  static TP_DEVICE void clear(const auto& a, u32 slot) { record(a, slot).token = record(a, slot).queries.length = 0; }
  static TP_DEVICE Tile await_slot(const auto& a, u32 slot) {
    grid_dependency_wait();
    return record(a, slot);
  }
};

template <class Arguments>
concept EvenArguments = requires(Arguments g) {
  g.records;
  g.team, g.teams;  // blocks that take the same keys of neighbouring heads or queries, and how many teams there are
  g.passes;         // that teams make over a sequence to cover all its tiles
};

// Stream-K, for decode: the steps of all sequences are laid end to end, and each team of blocks takes an equal share.
// Every block works that out for itself, so no kernel has to run first.
template <class Traits> struct EvenSchedule : RecordedSlots<Traits> {
  using Tile = AttentionTile<Traits>;
  using Slots = RecordedSlots<Traits>;
  static constexpr bool DYNAMIC = false;
  static constexpr u32 LANES = Traits::lanes, OVERHEAD = 1;  // of starting and storing a tile, in steps

  static TP_DEVICE void each(const EvenArguments auto& a, auto visit) {
    u32 lane = thread_id() % LANES, team = block_id() / u32(a.team), member = block_id() - team * u32(a.team);
    // A block's share can start inside one tile and end inside another.
    u32 continued = member * u32(a.teams), started = continued + u32(a.workers);
    if (lane == 0) Slots::clear(a, continued + team), Slots::clear(a, started + team);
    if constexpr (Traits::paged) prefetch_table<Traits>(a, block_id() * 1024, a.batch * a.table_ld);

    u32 run = ceil_div<u32>(a.batch, LANES), own = 0;
    TP_UNROLL_BY(4)
    for (u32 sequence = lane * run; sequence < lesser<u32>((lane + 1) * run, a.batch); ++sequence)
      own += u32(a.passes) * cost(whole(a, sequence));
    u32 before = wave_sum_before<LANES>(own), total = wave_max<LANES>(before + own);
    u32 share = ceil_div<u32>(total, a.teams), begin = team * share, end = lesser(begin + share, total);
    u32 sequence = wave_max<LANES>(before <= begin ? lane * run : 0);
    for (u32 at = wave_max<LANES>(before <= begin ? before : 0); at < end; ++sequence) {
      Tile all = whole(a, sequence);
      for (u32 pass = 0; pass < u32(a.passes); ++pass, at += cost(all)) {
        u32 first = at + OVERHEAD, last = at + cost(all) - 1;
        if (!cost(all) || last < begin || first >= end) continue;
        Tile tile = all;
        u32 index = pass * u32(a.team) + member, pack = index / u32(a.query_tiles), first_team = first / share;
        tile.place(a, pack, index - pack * u32(a.query_tiles));
        tile.keep_steps(greater(begin, first) - first, lesser(end, last + 1) - first);
        tile.part = team - first_team;
        tile.parts = last / share - first_team + 1;
        tile.first_slot = started + first_team;
        tile.second_slot = continued + first_team + 1;
        visit(tile);
        if (lane == 0 && tile.parts > 1) Slots::record(a, tile.slot(tile.part)) = tile;
      }
    }
  }

 private:
  static TP_DEVICE Tile whole(const auto& a, int sequence) {
    Tile tile = Tile::of_sequence(a, sequence);
    tile.find_keys(a, tile.queries.length);
    return tile;
  }
  static TP_DEVICE u32 cost(const Tile& tile) { return tile.exists() ? OVERHEAD + greater(tile.steps, 1) : 0; }
};

}  // namespace tile
