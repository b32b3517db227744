// Decode on Hopper, which is bound by memory and by the time to the first and from the last load. TMA keeps a deep ring
// full, across tiles too. Each consumer warp takes a few keys of every step with mma.sync, whose 16 rows waste less
// than wgmma's 64, and whose operands can be widened from fp8 in registers. The warps join their results at a tile's
// end.
#pragma once
#include "arch/fp8_pairs.hpp"
#include "ops/attention/cluster.hpp"
#include "ops/attention/feeds.hpp"

namespace tile {

template <class Traits, class Arguments>
concept DecodeInputs = AttentionInputs<Traits, Arguments> && requires {
  typename Traits::Sink;  // where joined results go; a ClusterSink if Traits::clustered
  Traits::inbox_bytes;    // of that sink
};

// Q K^T over an fp8 cache. A lane's word of K holds four adjacent elements where the instruction expects two pairs, but
// a sum's order is free, so Q is read alike.
template <class T> struct NarrowKeys : MmaSync<T> {
  using Wide = MmaSync<T>;
  struct Twice {
    typename Wide::Fragment halves[2];
  };

  template <class Tile> static TP_DEVICE Twice load_b(const Tile& tile, int first, int k, int lane) {
    Twice twice;
    Vector<u32, 4> words;
    if constexpr (sizeof(typename Tile::Element) == 1) words = MmaSync<fp8>::load_a(tile, first, k, lane);
    TP_UNROLL
    for (int i = 0; i < 4; ++i) {
      Vector<u32, 2> pairs;
      if constexpr (sizeof(typename Tile::Element) == 1) pairs = widen_word<T, fp8>(words[i]);
      else
        pairs = *reinterpret_cast<const Vector<u32, 2>*>(
            tile.at(first + i % 2 * 8 + lane / 4, k + i / 2 * 16 + lane % 4 * 4));
      twice.halves[i / 2][i % 2] = pairs[0];
      twice.halves[i / 2][i % 2 + 2] = pairs[1];
    }
    return twice;
  }
  static TP_DEVICE void multiply(auto& c, const Twice& a, const Twice& b) {
    Wide::multiply(c, a.halves[0], b.halves[0]);
    Wide::multiply(c, a.halves[1], b.halves[1]);
  }
};

// P V over an fp8 cache. ldmatrix transposes pairs of columns, so the even and the odd ones are multiplied apart.
struct NarrowValues : SynchronousAtom {
  static constexpr int M = 16, N = 32, K = 16, LANES = 32, VALUES = 16, RUN = 1;
  using Value = f32;
  using Accumulator = Vector<f32, VALUES>;

  static TP_DEVICE constexpr int row(int lane, int i) { return TensorCoreLayout::row(lane, i); }
  static TP_DEVICE constexpr int column(int lane, int i) { return i / 8 * 16 + lane % 4 * 4 + i % 2 * 2 + i / 4 % 2; }

  static TP_DEVICE Vector<u32, 4> load_b(const auto& tile, int first, int k, int lane) {
    return load_matrices<true>(tile.at(first + lane / 16 * 16, k + lane % 16));
  }
  static TP_DEVICE void multiply(Accumulator& c, const Vector<u32, 4>& weights, const Vector<u32, 4>& b) {
    TP_UNROLL
    for (int half = 0; half < 2; ++half) {
      auto early = widen_word<f16, fp8>(__byte_perm(b[2 * half], 0, 0x3120));
      auto late = widen_word<f16, fp8>(__byte_perm(b[2 * half + 1], 0, 0x3120));
      mma<f16>(&c[8 * half], weights, early[0], late[0]);
      mma<f16>(&c[8 * half + 4], weights, early[1], late[1]);
    }
  }
};

template <class Traits, class Arguments> struct DecodeAttention : TileFeeds<Traits, Arguments> {
  using Feeds = TileFeeds<Traits, Arguments>;
  using Feeds::a;
  using Q = typename Traits::Q;
  using KV = typename Traits::KV;
  using Tile = AttentionTile<Traits>;
  using T = choose<sizeof(Q) == 1, f16, Q>;
  using Weight = choose<Tile::SCALED, f16, Q>;
  using Atom = choose<Tile::SCALED, NarrowKeys<T>, MmaSync<T>>;
  using Scores = Product<Atom, 16, Traits::block_k, 1, Traits::warps>;
  using Sums = Product<choose<Tile::SCALED, NarrowValues, MmaSync<T>>, 16, Traits::v_tile, 1, 1>;
  using Queries = Feed<SharedTile<Q, 16, padded<Q>(Traits::head_dim)>, Traits::q_stages>;
  using Keys = Feed<KeyTile<Traits, KV, Traits::head_dim, true>, Traits::stages>;
  using Values = Feed<KeyTile<Traits, KV, Traits::v_dim, false>, Traits::stages>;
  static constexpr int DEPTH = 32 / sizeof(KV), DEPTHS = Traits::head_tile / DEPTH,
                       OWN_KEYS = Traits::block_k / Traits::warps;

  Queries q;
  Keys k;
  Values v;
  typename Traits::Sink sink;

  TP_DEVICE DecodeAttention(const Arguments& a, char* shared)
      : Feeds(a, shared),
        q(this->memory.template feed<Queries>()),
        k(this->memory.template feed<Keys>()),
        v(this->memory.template feed<Values>()),
        sink(this->memory.take(Traits::inbox_bytes)) {}

  TP_DEVICE void set_up(int warp) {
    this->set_up_feeds(warp, q, k, v);
    barrier();
    if constexpr (Traits::merged) launch_dependents();
  }

  TP_DEVICE void produce(int producer) { this->produce_feeds(producer, q, k, v); }

  TP_DEVICE void consume() {
    auto meet = [] { named_barrier(1, 32 * Traits::warps); };
    for (const Tile* queued; (queued = this->open_tile(q))->steps > 0; meet()) {
      Tile tile = *queued;
      decltype(Atom::load_b(q.tile(), 0, 0, 0)) queries[DEPTHS];
      TP_UNROLL
      for (int d = 0; d < DEPTHS; ++d) queries[d] = Atom::load_b(q.tile(), 0, d * DEPTH, thread_id() % 32);
      __syncwarp();
      q.finish();

      Sums sums;
      Softmax<Scores> softmax(tile.log2_scale(a));
      auto unmasked = tile.unmasked(a);
      for (int step = 0, key = tile.first_key; step < tile.steps; ++step, key += Traits::block_k) {
        Scores scores;
        k.await_full();
        TP_UNROLL
        for (int d = 0; d < DEPTHS; ++d) {
          TP_UNROLL
          for (int across = 0; across < Scores::ACROSS; ++across) {
            auto keys = Atom::load_b(k.tile(), scores.first_column + across * 16, d * DEPTH, scores.lane);
            Atom::multiply(scores.acc[0][across], queries[d], keys);
          }
        }
        k.finish();
        tile.adjust(a, scores, key, unmasked);
        softmax.update(scores);
        if (__any_sync(~0u, softmax.needs_rescale())) softmax.rescale(sums);
        RegisterOperand<Weight, Scores> weights;
        weights.take(scores);
        v.await_full();
        if (int lines = tile.keys.length - key, end = scores.first_column + OWN_KEYS; lines < end) {
          clear_lines<32>(v.tile(), greater(lines, scores.first_column), end);
          __syncwarp();
        }
        weights.issue(sums, v.tile(), scores.first_column);
        v.finish();
      }
      join_waves(a, tile, sums, softmax, this->memory.tiles, sink, meet);
    }
  }
};

template <class Traits, class Arguments> TP_DEVICE void attention_decode(const Arguments& a, char* shared) {
  static_assert(DecodeInputs<Traits, Arguments>);
  DecodeAttention<Traits, Arguments> block(a, shared);
  run_warp_specialised<Traits::warps, Traits::registers>(block);
}

}  // namespace tile
