// Latent attention on Hopper. A step's keys arrive once, in three pieces: the two halves of the values, and the rotary
// part. The first warpgroup takes the scores and the softmax, and puts the weights where the rotary part was. Then each
// warpgroup multiplies one half of the values, since the sums are too wide for one's registers.
#pragma once
#include "ops/attention/feeds.hpp"
#include "ops/attention/join.hpp"
#include "ops/attention/strip.hpp"

namespace tile {

template <class Traits, class Arguments>
concept LatentInputs = AttentionInputs<Traits, Arguments> && FeedInputs<Traits, Arguments>;

template <class Traits, class Arguments> struct LatentAttention : TileFeeds<Traits, Arguments> {
  using Feeds = TileFeeds<Traits, Arguments>;
  using Feeds::a;
  using T = typename Traits::Q;
  using Tile = AttentionTile<Traits>;
  static constexpr int HALF = Traits::v_dim / 2, ROTARY = Traits::head_dim - Traits::v_dim;
  static_assert(Traits::block_m == 64 && Traits::block_k == 64 && ROTARY == 64 && Traits::warps == 8);
  using Atom = Wgmma<T, 64>;
  using Scores = Product<Atom, 64, 64, 1, 1>;
  using Sums = Product<Wgmma<T, HALF>, 64, Traits::v_dim, 1, 2>;
  using Queries = Feed<SharedTile<T, 64, Traits::head_dim>, Traits::q_stages>;
  using Half = Feed<KeyTile<Traits, T, HALF, true>, Traits::stages>;
  using Rotary = Feed<SharedTile<T, 64, ROTARY>, Traits::stages>;

  // What the second warpgroup needs of a step's softmax.
  struct alignas(16) Handover {
    RowStats stats;
    f32 correction;
  };

  Queries q;
  Half left, right;
  Rotary rotary;
  Handover* handovers;

  TP_DEVICE LatentAttention(const Arguments& a, char* shared)
      : Feeds(a, shared),
        q(this->memory.template feed<Queries>()),
        left(this->memory.template feed<Half>()),
        right(this->memory.template feed<Half>()),
        rotary(this->memory.template feed<Rotary>()),
        handovers(reinterpret_cast<Handover*>(this->memory.take(Traits::stages * 64 * sizeof(Handover)))) {}

  TP_DEVICE void set_up(int warp) {
    this->set_up_feeds(warp, q, left, rotary, 8, 8, 2);
    if (warp == 0 && elect_one()) right.init(8);
    barrier();
    if constexpr (Traits::merged) launch_dependents();
  }

  TP_DEVICE void produce(int producer) {
    if (producer == 2) return this->produce_queries(q);
    if (producer == 3) return this->announce_tiles();
    if (producer == 1) return;
    this->template each_step<true>([&](const auto& mine) {
      this->load_keys(left, a.k_map, a.k_head, mine);
      this->load_keys(right, a.k_map, a.k_head, mine, HALF);
      this->load_keys(rotary, a.v_map, a.k_head, mine, Traits::v_dim);
    });
  }

  TP_DEVICE void consume() {
    int group = uniform(thread_id() / 128);
    for (const Tile* tile; uniform((tile = this->open_tile(q))->steps) > 0;) {
      Sums sums;
      Softmax<Scores> softmax(tile->log2_scale(a));
      RowStats stats[2];
      auto unmasked = tile->unmasked(a);
      for (int left_to_do = uniform(tile->steps), key = tile->first_key; left_to_do > 0; --left_to_do, key += 64) {
        Handover* handover = handovers + rotary.index * 64;
        if (group == 0) weigh(*tile, key, unmasked, softmax, handover, left_to_do == 1);
        if (left_to_do == 1) q.finish();
        named_barrier(1, 256);
        TP_UNROLL
        for (int r = 0; r < 2; ++r) {
          Handover row = handover[LaneRows<Sums>::row(sums, r)];
          stats[r] = row.stats;
          softmax.correction[r] = row.correction;
        }
        if (__any_sync(~0u, softmax.needs_rescale())) softmax.rescale(sums);
        KeyTile<Traits, T, HALF, false> values{group ? right.tile().base : left.tile().base};
        sums.fence_operands();
        Atom::begin();
        TP_UNROLL
        for (int k = 0; k < 64; k += Atom::K)
          Sums::Atom::multiply(sums.acc[0][0], make_descriptor(rotary.tile(), 0, k), make_descriptor(values, 0, k));
        Atom::end();
        sums.fence_operands();
        left.finish();
        right.finish();
        rotary.finish();
      }
      store_through_strips<HALF, 32>(a, Tile(*tile), this->memory.tiles, sums, [&](int r) { return stats[r]; });
    }
  }

  TP_DEVICE void weigh(const Tile& tile, int key, auto unmasked, Softmax<Scores>& softmax, Handover* handover,
                       bool last) const {
    if (int lines = uniform(tile.keys.length - key); lines < 64) {
      left.await_full();
      right.await_full();
      clear_lines<128>(left.tile(), lines);
      clear_lines<128>(right.tile(), lines);
      named_barrier(2, 128);
    }
    Scores scores(typename Scores::Uncleared{});
    auto multiply = [&](const auto& piece, int first, int depth) {
      piece.await_full();
      Atom::begin();
      TP_UNROLL
      for (int d = 0; d < depth; d += Atom::K)
        Atom::multiply(scores.acc[0][0], make_descriptor(q.tile(), 0, first + d), make_descriptor(piece.tile(), 0, d),
                       first + d > 0);
      Atom::commit();
    };
    scores.fence_operands();
    multiply(left, 0, HALF);
    multiply(right, HALF, HALF);
    multiply(rotary, 2 * HALF, ROTARY);
    Atom::template await<0>();
    scores.fence_operands();
    tile.adjust(a, scores, key, unmasked);
    softmax.update(scores);
    RegisterOperand<T, Scores> weights;
    weights.take(scores);
    named_barrier(2, 128);  // until no warp reads the rotary part
    TP_UNROLL
    for (int step = 0; step < 4; ++step) {
      auto& words = weights.fragments[0][step];
      store_matrices(rotary.tile().at(thread_id() / 32 * 16 + thread_id() % 16, step * 16 + thread_id() / 16 % 2 * 8),
                     words[0], words[1], words[2], words[3]);
    }
    TP_UNROLL
    for (int r = 0; r < 2; ++r) {
      Handover row{last ? softmax.finish(r) : RowStats{}, softmax.correction[r]};
      if (thread_id() % 4 == 0) handover[LaneRows<Scores>::row(scores, r)] = row;
    }
    fence_async_proxy();
  }
};

template <class Traits, class Arguments> TP_DEVICE void attention_latent(const Arguments& a, char* shared) {
  static_assert(LatentInputs<Traits, Arguments>);
  LatentAttention<Traits, Arguments> block(a, shared);
  run_warp_specialised<Traits::warps, Traits::registers>(block);
}

}  // namespace tile
