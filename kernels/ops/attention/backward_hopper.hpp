// The backward pass on Hopper; see backward.hpp. Each warpgroup takes 64 of a tile's rows, and its weights and their
// gradients go from one product to the next in registers. While one warpgroup works on those, another multiplies.
#pragma once
#include "ops/attention/backward.hpp"
#include "ops/attention/feeds.hpp"
#include "ops/attention/strip.hpp"

namespace tile {

template <class Traits, class Arguments>
concept HopperBackwardInputs = BackwardInputs<Traits, Arguments> && requires(Arguments g) {
  Traits::transposed_stages;  // of the second pass
  g.d_out_map;
};

// Two tiles in one stage.
template <class First, class Second> struct TilePair {
  static constexpr int BYTES = First::BYTES + Second::BYTES;
  char* base;

  TP_DEVICE First first() const { return {base}; }
  TP_DEVICE Second second() const { return {base + First::BYTES}; }
};

// The RowTerms of the queries that go by in a step, apart so that each can be read when it is needed.
template <int Columns> struct ColumnTerms {
  static constexpr int BYTES = 8 * Columns;
  char* base;

  TP_DEVICE f32* log2_sums() const { return reinterpret_cast<f32*>(base); }
  TP_DEVICE f32* deltas() const { return log2_sums() + Columns; }
};

template <class Pass, class Arguments> struct HopperBackward : TileFeeds<Pass, Arguments> {
  using Feeds = TileFeeds<Pass, Arguments>;
  using Feeds::a;
  using T = typename Pass::Q;
  using Tile = AttentionTile<Pass>;
  static constexpr int GROUPS = Pass::warps / 4, M = Pass::block_m, K = Pass::block_k, D = padded<T>(Pass::head_dim),
                       V = padded<T>(Pass::v_dim);
  static constexpr int STAGES = Pass::transposed ? Pass::transposed_stages : Pass::stages;
  using Atom = Wgmma<T, K>;
  using Scores = Product<Atom, M, K, GROUPS, 1>;
  using Rows = LaneRows<Scores>;
  template <int Columns> using Gradient = Product<Wgmma<T, Columns>, M, Columns, GROUPS, 1>;
  using Staying = Feed<TilePair<SharedTile<T, M, D>, SharedTile<T, M, V>>, Pass::q_stages>;
  using Keys = Feed<SharedTile<T, K, D>, STAGES>;
  using Values = Feed<SharedTile<T, K, V>, STAGES>;
  using Terms = Feed<ColumnTerms<K>, STAGES>;

  Staying q;
  Keys k;
  Values v;
  char* strips;
  Terms terms;

  TP_DEVICE HopperBackward(const Arguments& a, char* shared)
      : Feeds(a, shared),
        q(this->memory.template feed<Staying>()),
        k(this->memory.template feed<Keys>()),
        v(this->memory.template feed<Values>()),
        strips(this->memory.take(Pass::warps * 16 * 64 * sizeof(T))),
        terms(this->memory.template feed<Terms>()) {}

  TP_DEVICE void set_up(int warp) {
    this->set_up_feeds(warp, q, k, v, Pass::warps, Pass::warps, Pass::transposed ? 3 : 2);
    if (Pass::transposed && warp == 0 && elect_one()) terms.init(Pass::warps);
    barrier();
  }

  // visit(tile, head, key) for each step.
  TP_DEVICE void each_step(auto visit) {
    for (const Tile* tile; (tile = &this->next_tile())->steps > 0;) {
      this->noted();
      for (int head = tile->kv_head * int(a.repeats), end = head + int(a.repeats); head < end; ++head)
        for (int step = 0, steps = tile->steps; step < steps; ++step) visit(*tile, head, tile->first_key + step * K);
    }
  }

  TP_DEVICE void produce(int producer) {
    if (producer == 0) {
      each_step([&](const Tile& tile, int head, int key) {
        typename Feeds::Source source{key < tile.end_key ? tile.keys.batch : -1, tile.keys.start + key, head};
        this->load_keys(k, a.k_map, 0, source);
        this->load_keys(v, a.v_map, 0, source);
      });
    } else if (producer == 1) {
      if constexpr (Pass::transposed)
        each_step([&](const Tile& tile, int head, int key) { load_terms(tile, head, key); });
    } else if (producer == 2) {
      this->produce_rows(q, (D + V) * sizeof(T), [&](const Tile& tile, Mbarrier full) {
        Feeds::load_rows(q.tile().first(), a.q_map, tile, full);
        Feeds::load_rows(q.tile().second(), a.d_out_map, tile, full);
      });
    } else {
      this->announce_tiles();
      // A pass that started early must not end before the one ahead of it, which later work would not wait for.
      grid_dependency_wait();
    }
  }

  TP_DEVICE void load_terms(const Tile& tile, int head, int key) {
    constexpr int EACH = ceil_div(K, 32);
    int lane = thread_id() % 32;
    RowTerms loaded[EACH];
    TP_UNROLL
    for (int i = 0; i < EACH; ++i) loaded[i] = Pass::column_terms(a, tile, head, key + 32 * i + lane);
    terms.empty(terms.index).wait(terms.parity ^ 1);
    TP_UNROLL
    for (int i = 0; i < EACH; ++i) {
      if (32 * i + lane >= K) break;
      terms.tile().log2_sums()[32 * i + lane] = loaded[i].log2_sum;
      terms.tile().deltas()[32 * i + lane] = loaded[i].delta;
    }
    __syncwarp();
    if (elect_one()) terms.full(terms.index).arrive();
    terms.advance();
  }

  template <int Depth> static TP_DEVICE void start_scores(Scores& scores, const auto& rows, const auto& columns) {
    scores.fence_operands();
    Atom::begin();
    TP_UNROLL
    for (int d = 0; d < Depth; d += Atom::K) scores.issue(rows, columns, d, d > 0);
    Atom::commit();
  }

  // gradient += weights tile, across the tile's lines.
  template <class Lines>
  static TP_DEVICE void start_sums(auto& gradient, const RegisterOperand<T, Scores>& weights, const Lines& tile) {
    gradient.fence_operands();
    Atom::begin();
    weights.issue(gradient, SharedTile<T, Lines::DEPTH, K, false>{tile.base});
    Atom::commit();
  }

  TP_DEVICE void consume() {
    // The first pass waits for the row terms. The next may then start wherever a block of this one has ended.
    if constexpr (!Pass::transposed) grid_dependency_wait();
    launch_dependents();
    f32 scale = bit_cast<f32>(uniform(bit_cast<int>(f32(a.log2_scale))));
    for (const Tile* tile; uniform((tile = this->open_tile(q))->steps) > 0;) {
      Gradient<Pass::head_tile> d_q;
      Gradient<Pass::v_tile> d_v;
      RowTerms own[2];
      TP_UNROLL
      for (int r = 0; r < 2 && !Pass::transposed; ++r)
        own[r] = Pass::row_terms(a, *tile, LaneRows<decltype(d_q)>::row(d_q, r));
      auto unmasked = tile->unmasked(a);
      unmasked = {uniform(unmasked.first), uniform(unmasked.end)};
      int key = uniform(tile->first_key), end = key + uniform(tile->steps) * K;
      for (int left = uniform(tile->steps * int(a.repeats)); left > 0; --left) {
        Scores weights(typename Scores::Uncleared{}), d_scores(typename Scores::Uncleared{});
        RegisterOperand<T, Scores> rounded_weights, rounded_d_scores;
        k.await_full();
        v.await_full();
        if constexpr (Pass::varlen) {
          if (int lines = uniform(tile->keys.length - key); lines < K) {
            clear_lines<128 * GROUPS>(k.tile(), lines);
            clear_lines<128 * GROUPS>(v.tile(), lines);
            named_barrier(4, 128 * GROUPS);
          }
        }
        start_scores<Pass::head_dim>(weights, q.tile().first(), k.tile());
        if constexpr (Pass::for_q) start_scores<Pass::v_dim>(d_scores, q.tile().second(), v.tile());
        if constexpr (Pass::transposed) terms.await_full();
        Atom::template await<Pass::for_q>();
        weights.fence_operands();
        tile->adjust(a, weights, key, unmasked);
        auto of_column = [&](const f32* line, int column) {
          return reinterpret_cast<const Vector<f32, 2>*>(line + Rows::origin(weights))[column / 2][column % 2];
        };
        map_with_weights(weights, weights, [&](f32 score, f32, int r, int column) {
          return fast_exp2(score * scale -
                           (Pass::transposed ? of_column(terms.tile().log2_sums(), column) : own[r].log2_sum));
        });
        weights.fence_operands();
        // This wait is over already. Its branch stops the assembler from waiting for dO V^T ahead of the weights.
        v.await_full();
        Atom::template await<0>();
        if constexpr (!Pass::for_v) v.finish();
        if (left == 1) q.finish();
        if constexpr (Pass::for_q) {
          d_scores.fence_operands();
          map_with_weights(d_scores, weights, [&](f32 product, f32 weight, int r, int column) {
            return weight * (product - (Pass::transposed ? of_column(terms.tile().deltas(), column) : own[r].delta));
          });
          rounded_d_scores.take(d_scores);
          start_sums(d_q, rounded_d_scores, k.tile());
        }
        if constexpr (Pass::for_v) {
          rounded_weights.take(weights);
          start_sums(d_v, rounded_weights, v.tile());
        }
        Atom::template await<0>();
        if constexpr (Pass::for_q) d_q.fence_operands();
        if constexpr (Pass::for_v) d_v.fence_operands();
        if constexpr (Pass::for_v) v.finish();
        if constexpr (Pass::transposed) terms.finish();
        k.finish();
        key = key + K == end ? uniform(tile->first_key) : key + K;
      }
      auto lines_of = [&](bool of_v) { return [&, of_v](int row) { return Pass::line(a, *tile, row, of_v); }; };
      if constexpr (Pass::for_q)
        store_strips<T, Pass::head_dim, 64>(strips, d_q, {scale * LN_2, scale * LN_2}, lines_of(false));
      if constexpr (Pass::for_v) store_strips<T, Pass::v_dim, 64>(strips, d_v, {1, 1}, lines_of(true));
    }
  }
};

template <class Pass, class Arguments> TP_DEVICE void backward_pass(const Arguments& a, char* shared) {
  static_assert(HopperBackwardInputs<Pass, Arguments>);
  HopperBackward<Pass, Arguments> block(a, shared);
  run_warp_specialised<Pass::warps, Pass::registers>(block);
}

}  // namespace tile
