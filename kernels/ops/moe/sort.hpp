// Routes the tokens, and sorts their (token, slot) pairs by expert. Pair number token * top_k + slot gets a row, and an
// expert's rows are adjacent, in the order of their pairs. A pair whose expert is not on this rank gets none.
//
// It is a counting sort. A block takes a chunk of tokens, and numbers each pair among those of its chunk and expert.
// With one chunk it goes on to place them. With more, a second launch adds up the chunks' counts and does that.
#pragma once
#include "arch/atomics.hpp"
#include "ops/moe/routing.hpp"

namespace tile {

// Up to Traits::tile_rows rows of one expert.
struct alignas(16) RowTile {
  i32 expert, first_row, rows;
};

// shared_steps.py gives these.
template <class Traits, class Arguments>
concept SortInputs = requires(Arguments g) {
  Traits::sort_threads, Traits::tile_rows;
  g.pair_experts, g.pair_weights;  // each pair's Routed
  g.pair_rows;                     // i32, or -1
  g.row_tokens;                    // i32
  g.expert_rows;                   // i32 [local_experts + 1]: where each expert's rows start, and where the last's end
  g.row_tiles, g.row_tile_count;   // the RowTiles that cover the rows, by expert, and an i32
  g.chunk_tokens, g.chunks;
  g.runs_beside;   // the launch before is the layer's own, and writes nothing that this one reads
  g.chunk_counts;  // u32 [chunks, local_experts]
};

struct SortMemory {
  enum { MASKS = 8, BATCH = 32 * MASKS, POOL_WORDS = 32 * routing_words(256) };
  u32 counts[MAX_EXPERTS];
  u32 wave_rows[32], wave_tiles[32];
  union {
    u32 routing[POOL_WORDS];        // shared out among the waves
    u32 masks[MASKS][MAX_EXPERTS];  // which pairs of a batch chose each expert
    u32 starts[MAX_EXPERTS];        // this chunk's first row of each expert
  };
};

template <class Traits, class Arguments> struct ChunkSort {
  static_assert(SortInputs<Traits, Arguments>);
  enum { THREADS = Traits::sort_threads, LANES = Traits::lanes, WAVES = THREADS / LANES };

  const Arguments& g;
  SortMemory& memory;
  u32 thread = thread_id(), wave = uniform(thread / LANES), experts = g.local_experts, top_k = g.top_k;
  u32 first_token = block_id() * u32(g.chunk_tokens), end_token = lesser<u32>(first_token + g.chunk_tokens, g.tokens);
  i32* pair_experts = static_cast<i32*>(g.pair_experts);
  i32* pair_rows = static_cast<i32*>(g.pair_rows);

  TP_DEVICE void route() const {
    u32 words = routing_words(g.experts), waves = lesser<u32>(WAVES, SortMemory::POOL_WORDS / words);
    for (u32 token = first_token + wave; wave < waves && token < end_token; token += waves) {
      Router<Traits, Arguments>(g, token, memory.routing + wave * words).route([&](u32 slot, Routed routed) {
        pair_experts[token * top_k + slot] = routed.expert;
        static_cast<f32*>(g.pair_weights)[token * top_k + slot] = routed.weight;
      });
    }
    barrier();
  }

  // Leaves each pair's number in pair_rows, and each expert's pairs in `counts`. Bits can be set in any order.
  TP_DEVICE void count() const {
    for (u32 expert = thread; expert < experts; expert += THREADS) {
      memory.counts[expert] = 0;
      for (int mask = 0; mask < SortMemory::MASKS; ++mask) memory.masks[mask][expert] = 0;
    }
    for (u32 first = first_token * top_k; first < end_token * top_k; first += SortMemory::BATCH) {
      auto each_pair = [&](auto visit) {
        for (u32 at = thread; at < lesser<u32>(SortMemory::BATCH, end_token * top_k - first); at += THREADS)
          if (i32 expert = pair_experts[first + at]; expert >= 0) visit(at, expert);
      };
      barrier();
      each_pair([&](u32 at, u32 expert) { add_in_shared(&memory.masks[at / 32][expert], 1u << at % 32); });
      barrier();
      each_pair([&](u32 at, u32 expert) {
        u32 earlier = memory.counts[expert] + count_bits(memory.masks[at / 32][expert] & ((1u << at % 32) - 1));
        for (u32 mask = 0; mask < at / 32; ++mask) earlier += count_bits(memory.masks[mask][expert]);
        pair_rows[first + at] = earlier;
      });
      barrier();
      for (u32 expert = thread; expert < experts; expert += THREADS) {
        for (int mask = 0; mask < SortMemory::MASKS; ++mask) {
          memory.counts[expert] += count_bits(memory.masks[mask][expert]);
          memory.masks[mask][expert] = 0;
        }
      }
    }
  }

  // Leaves each expert's pairs of all chunks in `counts`, and those of earlier chunks in `starts`.
  TP_DEVICE void add_up_chunks() const {
    for (u32 expert = thread; expert < experts; expert += THREADS) memory.counts[expert] = memory.starts[expert] = 0;
    barrier();
    u32 sharers = greater(THREADS / experts, 1u);
    for (u32 item = thread; item < sharers * experts; item += THREADS) {
      u32 expert = item % experts, all = 0, earlier = 0;
      TP_UNROLL_BY(8)
      for (u32 chunk = item / experts; chunk < u32(g.chunks); chunk += sharers) {
        u32 count = static_cast<const u32*>(g.chunk_counts)[chunk * experts + expert];
        all += count;
        earlier += chunk < block_id() ? count : 0;
      }
      add_in_shared(&memory.counts[expert], all);
      add_in_shared(&memory.starts[expert], earlier);
    }
    barrier();
  }

  // Adds the rows of all earlier experts to `starts`. The first block also writes the tables.
  TP_DEVICE void find_starts() const {
    u32 rows_so_far = 0, tiles_so_far = 0;
    for (u32 first = 0; first < experts; first += THREADS) {
      u32 expert = first + thread, rows = expert < experts ? memory.counts[expert] : 0;
      u32 tiles = ceil_div<u32>(rows, Traits::tile_rows);
      u32 row = wave_sum_before<LANES>(rows), tile = wave_sum_before<LANES>(tiles);
      if (thread % LANES == LANES - 1) memory.wave_rows[wave] = row + rows, memory.wave_tiles[wave] = tile + tiles;
      barrier();
      for (u32 other = 0; other < lesser<u32>(WAVES, ceil_div<u32>(experts - first, LANES)); ++other) {
        if (other == wave) row += rows_so_far, tile += tiles_so_far;
        rows_so_far += memory.wave_rows[other];
        tiles_so_far += memory.wave_tiles[other];
      }
      if (expert < experts) memory.starts[expert] += row;
      if (expert < experts && block_id() == 0) write_tables(expert, row, rows, tile);
      barrier();
    }
    if (block_id() == 0 && thread == 0) {
      static_cast<i32*>(g.expert_rows)[experts] = rows_so_far;
      *static_cast<i32*>(g.row_tile_count) = tiles_so_far;
    }
  }

  TP_DEVICE void write_tables(i32 expert, i32 row, i32 rows, u32 tile) const {
    static_cast<i32*>(g.expert_rows)[expert] = row;
    for (i32 done = 0; done < rows; done += Traits::tile_rows)
      static_cast<RowTile*>(g.row_tiles)[tile++] = {expert, row + done, lesser<i32>(rows - done, Traits::tile_rows)};
  }

  TP_DEVICE void place() const {
    for (u32 pair = first_token * top_k + thread; pair < end_token * top_k; pair += THREADS) {
      i32 expert = pair_experts[pair], number = pair_rows[pair];
      i32 row = expert < 0 ? -1 : memory.starts[expert] + number;
      pair_rows[pair] = row;
      if (row >= 0) static_cast<i32*>(g.row_tokens)[row] = pair / top_k;
    }
  }
};

// Each of the layer's launches waits before it lets the next one start, so then all before it are done. One that runs
// beside the launch before it waits at its end instead.
template <class Traits, class Arguments> TP_DEVICE auto start_sort(const Arguments& g, char* shared) {
  static_assert(sizeof(SortMemory) == 41216, "as in shared_steps.py");
  if (!g.runs_beside) grid_dependency_wait();
  launch_dependents();
  return ChunkSort<Traits, Arguments>{g, *reinterpret_cast<SortMemory*>(shared)};
}

template <class Traits> TP_DEVICE void moe_sort(const auto& g, char* shared) {
  auto sort = start_sort<Traits>(g, shared);
  sort.route();
  sort.count();  // which leaves `starts` zero, as it does the masks
  sort.find_starts();
  sort.place();
  grid_dependency_wait();
}

template <class Traits> TP_DEVICE void moe_count(const auto& g, char* shared) {
  auto sort = start_sort<Traits>(g, shared);
  sort.route();
  sort.count();
  for (u32 expert = sort.thread; expert < sort.experts; expert += Traits::sort_threads)
    static_cast<u32*>(g.chunk_counts)[block_id() * sort.experts + expert] = sort.memory.counts[expert];
  grid_dependency_wait();
}

template <class Traits> TP_DEVICE void moe_place(const auto& g, char* shared) {
  auto sort = start_sort<Traits>(g, shared);
  sort.add_up_chunks();
  sort.find_starts();
  sort.place();
}

}  // namespace tile
