// Attention on Hopper, as in FlashAttention-3. Three warps load Q, K and V by TMA, each at its own pace. A consumer
// warpgroup takes the softmax of one step while the tensor cores multiply the step before, even when that is of another
// tile.
#pragma once
#include "arch/atoms/wgmma.hpp"
#include "ops/attention/join.hpp"
#include "arch/tma.hpp"
#include "pipelines/ring.hpp"
#include "pipelines/warp_specialised.hpp"

namespace tile {

template <class Traits, class Arguments>
concept HopperAttentionInputs = AttentionInputs<Traits, Arguments> && requires(Arguments g) {
  Traits::q_stages;
  Traits::registers;    // that the consumers raise theirs to, or 0
  Traits::small_bytes;  // at the end of shared memory, for the barriers and the queue of tiles
  g.q_map, g.k_map, g.v_map;
  g.box_keys;   // keys in one copy
  g.read_once;  // no other tile needs these keys, so L2 drops them first
  g.tiles, g.workers;
};

template <class Traits, class Arguments> struct HopperAttention {
  using T = typename Traits::T;
  using Tile = AttentionTile<Traits>;
  using Atom = Wgmma<T, Traits::block_k>;
  static constexpr int GROUPS = Traits::warps / 4, PANEL = 64;
  using Scores = Product<Atom, Traits::block_m, Traits::block_k, GROUPS, 1>;
  using Sums = Product<Wgmma<T, Traits::v_dim>, Traits::block_m, Traits::v_dim, GROUPS, 1>;
  using Weights = Softmax<Scores>;
  using Strip = SharedTile<T, 16, PANEL>;
  // A tile's description outlives its queries, until its results are stored.
  static constexpr int NOTES = 8;

  const Arguments& a;
  Feed<SharedTile<T, Traits::block_m, Traits::head_dim>, Traits::q_stages> q;
  Feed<SharedTile<T, Traits::block_k, Traits::head_dim>, Traits::stages> k;
  Feed<SharedTile<T, Traits::v_dim, Traits::block_k, false>, Traits::stages> v;
  char* strips;
  Tile* tile_queue;

  TP_DEVICE HopperAttention(const Arguments& a, char* shared, char* small)
      : a(a),
        q(shared, small),
        k(q.tiles + q.TILE_BYTES, small + q.BYTES),
        v(k.tiles + k.TILE_BYTES, small + q.BYTES + k.BYTES),
        strips(v.tiles + v.TILE_BYTES),
        tile_queue(reinterpret_cast<Tile*>(small + q.BYTES + k.BYTES + v.BYTES)) {
    static_assert(decltype(q)::BYTES + 2 * decltype(k)::BYTES + NOTES * sizeof(Tile) <= Traits::small_bytes);
  }

  TP_DEVICE void set_up(int warp) {
    auto open = [&](int producer, const tensor_map& map, const auto& ring) {
      if (warp - Traits::warps != producer || !elect_one()) return;
      prefetch_map(map);
      ring.init(Traits::warps);
    };
    open(0, a.k_map, k);
    open(1, a.v_map, v);
    open(2, a.q_map, q);
    barrier();
    if constexpr (Traits::merged) launch_dependents();
  }

  TP_DEVICE void produce(int producer) {
    if (producer == 0) produce_keys(k, a.k_map);
    else if (producer == 1) produce_keys(v, a.v_map);
    else if (producer == 2 && elect_one()) produce_queries();
  }

  // Tiles come longest first. Dealing them back and forth evens out the blocks with no counter to clear.
  TP_DEVICE void each_tile(auto visit) const {
    for (u32 round = 0;; ++round) {
      u32 index = round * u32(a.workers) + (round % 2 ? u32(a.workers) - 1 - block_id() : block_id());
      if (index >= u32(a.tiles)) return;
      Tile tile = Tile::find(a, index);
      tile.steps = greater(tile.steps, 1);  // a tile with no keys takes one step that is all masked
      if (tile.exists()) visit(tile);
    }
  }

  // The queries bring their tile's description with them. One with no steps ends the work.
  TP_DEVICE void produce_queries() {
    u32 count = 0;
    each_tile([&](const Tile& tile) {
      tile_queue[count++ % NOTES] = tile;
      Mbarrier full = q.acquire(a.pack * a.tile_tokens * Traits::head_dim * sizeof(T));
      TP_UNROLL
      for (int d = 0; d < Traits::head_dim; d += PANEL)
        load_box(q.tile().at(0, d), a.q_map, full, d, tile.head, tile.queries.start + tile.token, tile.queries.batch);
      q.advance();
    });
    tile_queue[count % NOTES].steps = 0;
    q.acquire(0);
  }

  // K or V. Under paging each lane looks up one box of a step's keys, and does so a step ahead.
  template <class Keys, int Stages> TP_DEVICE void produce_keys(Feed<Keys, Stages>& feed, const tensor_map& map) const {
    int box = Traits::paged ? int(a.box_keys) : Traits::block_k, own = Traits::paged ? thread_id() % 32 * box : 0;
    u64 policy = a.read_once ? EVICT_FIRST : EVICT_NORMAL;
    each_tile([&](const Tile& tile) {
      struct Source {
        int batch, token;
      };
      auto locate = [&](int key) -> Source {
        if (own >= Traits::block_k || key >= tile.end_key) return {-1, 0};  // outside the tensor, so it reads as zero
        if constexpr (Traits::paged) {
          u32 page = divide(key, a.by_page);
          return {static_cast<const i32*>(a.page_table)[tile.keys.batch * a.pages + page],
                  int(key - page * u32(a.page_size))};
        }
        return {tile.keys.batch, tile.keys.start + key};
      };
      Source next = locate(tile.first_key + own);
      for (int step = 1; step <= tile.steps; ++step, feed.advance()) {
        Source mine = next;
        next = locate(tile.first_key + step * Traits::block_k + own);
        if (elect_one()) feed.acquire(Keys::BYTES);
        for (int line = 0, lane = 0; line < Traits::block_k; line += box, ++lane) {
          int batch = __shfl_sync(~0u, mine.batch, lane), token = __shfl_sync(~0u, mine.token, lane);
          if (elect_one()) {
            TP_UNROLL
            for (int panel = 0; panel < Keys::LINE_BYTES / 128; ++panel) {
              load_box(feed.tile().base + (panel * Keys::LINES + line) * 128, map, feed.full(feed.index), panel * PANEL,
                       token, tile.kv_head, batch, policy);
            }
          }
        }
      }
    });
  }

  // The step whose scores are being worked on.
  struct Cursor {
    u32 count = 0;
    const Tile* tile;
    int key, steps_left, lines;  // lines: keys that the sequence has from here on
    typename Tile::Unmasked unmasked;
  };

  TP_DEVICE bool open_tile(Cursor& at) const {
    q.await_full();
    at.tile = tile_queue + at.count++ % NOTES;
    at.key = at.tile->first_key;
    at.steps_left = uniform(at.tile->steps);
    at.unmasked = at.tile->unmasked(a);
    at.lines = at.tile->keys.length - at.key;
    return at.steps_left > 0;
  }

  TP_DEVICE void consume() {
    Scores scores(typename Scores::Uncleared{});
    Sums sums;
    RegisterOperand<T, Scores> weights;
    Weights softmax;
    Cursor at;
    f32 scale = bit_cast<f32>(uniform(bit_cast<int>(f32(a.log2_scale))));
    Turns<GROUPS, 1> turns{uniform(thread_id() / 128)};

    auto start_scores = [&] {
      scores.fence_operands();
      Atom::begin();
      TP_UNROLL
      for (int d = 0; d < Traits::head_dim; d += Atom::K) scores.issue(q.tile(), k.tile(), d, d > 0);
      Atom::commit();
    };
    auto weigh_scores = [&] {
      scores.fence_operands();
      k.finish();
      if (--at.steps_left == 0) q.finish();
      at.tile->mask(a, scores, at.key, at.unmasked);
      softmax.update(scores, scale);
      scores.fence_operands();
    };
    auto start_sums = [&] {
      v.await_full();
      sums.fence_operands();
      Atom::begin();
      weights.issue(sums, v.tile());
      Atom::commit();
    };
    auto await_sums = [&] {
      Atom::template await<0>();
      sums.fence_operands();
      v.finish();
    };
    auto keep_weights = [&] {
      weights.take(scores);
      if constexpr (Traits::varlen || Traits::cached) clear_values(at.lines);
    };
    // The warpgroups take turns at the tensor cores, so that one's softmax meets another's multiplies.
    auto step = [&] {
      k.await_full();
      turns.wait();
      start_scores();
      start_sums();
      turns.pass();
      Atom::template await<1>();
      weigh_scores();
      // This wait is over already. Its branch stops the assembler from waiting for the sums ahead of the softmax.
      // Three warpgroups hide each other's softmax anyway, and with small heads gain more from freeing V early.
      if constexpr (GROUPS < 3 || Traits::head_dim > 64) v.await_full();
      await_sums();
    };

    if (!open_tile(at)) return;
    turns.start();
    k.await_full();
    start_scores();
    Atom::template await<0>();
    weigh_scores();
    keep_weights();
    while (true) {
      while (at.steps_left > 0) {
        at.key += Traits::block_k;
        at.lines -= Traits::block_k;
        step();
        if (__any_sync(~0u, softmax.needs_rescale())) softmax.rescale(sums);
        keep_weights();
      }
      const Tile& finished = *at.tile;
      if (!open_tile(at)) {
        start_sums();
        await_sums();
        return store(finished, sums, softmax);
      }
      Weights final = softmax;
      softmax = {};
      step();
      keep_weights();
      store(finished, sums, final);
      sums.clear();
    }
  }

  // Past a sequence's end the memory may hold NaN, which a weight of zero would not hide.
  TP_DEVICE void clear_values(int lines) const {
    if (uniform(lines) >= Traits::block_k) return;
    v.await_full();
    for (int line = greater(lines, 0) + thread_id() / 8; line < Traits::block_k; line += 16 * GROUPS) {
      TP_UNROLL
      for (int column = 0; column < Traits::v_dim; column += PANEL)
        v.tile().write(column + thread_id() % 8 * 8, line, Vector<T, 8>{});
    }
    fence_async_proxy();
    named_barrier(4, 128 * GROUPS);
  }

  // Each warp regroups its rows through a strip of its own, so that eight lanes write a whole cache line.
  TP_DEVICE void store(const Tile& queued, const Sums& sums, const Weights& softmax) const {
    Tile tile = queued;
    if constexpr (Traits::merged) return store_attention(a, tile, sums, softmax);
    int lane = thread_id() % 32, warp = thread_id() / 32;
    Strip strip{strips + warp * Strip::BYTES};
    f32 factors[2];
    TP_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowStats stats = softmax.finish(r);
      factors[r] = stats.factor();
      auto row = tile.row(a, LaneRows<Sums>::row(sums, r));
      if (row.exists && lane % 4 == 0) result_of(a, tile, row).write_lse(stats.log2_sum());
    }
    T* lines[4];
    bool wanted[4];
    TP_UNROLL
    for (int i = 0; i < 4; ++i) {
      auto row = tile.row(a, warp * 16 + i * 4 + lane / 8);
      lines[i] = result_of(a, tile, row).out() + lane % 8 * 8;
      wanted[i] = row.exists;
    }
    TP_UNROLL
    for (int first = 0; first < Traits::v_dim; first += PANEL) {
      __syncwarp();
      TP_UNROLL
      for (int column = 0; column < PANEL; column += 16) {
        Vector<f32, 8> results;
        TP_UNROLL
        for (int i = 0; i < 8; ++i) results[i] = sums.acc[0][0][(first + column) / 2 + i] * factors[i / 2 % 2];
        auto words = bit_cast<Vector<u32, 4>>(narrow<T>(results));
        store_matrices(strip.at(lane % 16, column + lane / 16 * 8), words[0], words[1], words[2], words[3]);
      }
      __syncwarp();
      TP_UNROLL
      for (int i = 0; i < 4; ++i) {
        auto chunk = *reinterpret_cast<const uint4*>(strip.at(i * 4 + lane / 8, lane % 8 * 8));
        if (wanted[i]) __stwb(reinterpret_cast<uint4*>(lines[i] + first), chunk);
      }
    }
  }
};

template <class Traits, class Arguments> TP_DEVICE void attention_hopper(const Arguments& a, char* shared) {
  static_assert(HopperAttentionInputs<Traits, Arguments>);
  HopperAttention<Traits, Arguments> block(a, shared, shared + Traits::shared_bytes - Traits::small_bytes);
  run_warp_specialised<Traits::warps, Traits::registers>(block);
}

}  // namespace tile
