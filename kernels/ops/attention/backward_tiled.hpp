// The backward pass on any target; see backward.hpp. The waves share out a tile's rows.
#pragma once
#include "ops/attention/backward.hpp"
#include "ops/attention/views.hpp"

namespace tile {

template <class Traits, class Arguments>
concept TiledBackwardInputs = BackwardInputs<Traits, Arguments> && PortableInputs<Traits, Arguments> &&
                              requires(Arguments g) { g.d_out, g.d_out_batch, g.d_out_token, g.d_out_head; };

template <class Pass, class Arguments> TP_DEVICE void backward_pass(const Arguments& a, char* shared) {
  static_assert(TiledBackwardInputs<Pass, Arguments>);
  using T = typename Pass::T;
  using Atom = AtomOf<Pass>;
  constexpr int M = Pass::block_m, K = Pass::block_k, D = Pass::head_tile, V = Pass::v_tile;
  using Scores = Product<Atom, M, K, Pass::warps, 1>;
  using Rows = LaneRows<Scores>;

  auto tile = Pass::Schedule::at(a, block_id());
  if (!tile.exists()) return;
  SharedTile<T, M, D> queries{shared + Pass::ring_bytes};
  SharedTile<T, M, V> d_out{queries.base + queries.BYTES};
  char* scratch = d_out.base + d_out.BYTES;
  load_queries<T, Pass::head_dim>(a, tile, {a.q, a.q_batch, a.q_token, a.q_head}, queries);
  if constexpr (Pass::for_q)
    load_queries<T, Pass::v_dim>(a, tile, {a.d_out, a.d_out_batch, a.d_out_token, a.d_out_head}, d_out);

  Product<Atom, M, D, Pass::warps, 1> d_q;
  Product<Atom, M, V, Pass::warps, 1> d_v;
  RowTerms own[Rows::COUNT];
  TP_UNROLL
  for (int r = 0; r < Rows::COUNT && !Pass::transposed; ++r)
    own[r] = Pass::row_terms(a, tile, LaneRows<decltype(d_q)>::row(d_q, r));
  auto unmasked = tile.unmasked(a);
  f32 scale = tile.log2_scale(a);
  for (int head = tile.kv_head * int(a.repeats), end = head + int(a.repeats); head < end; ++head) {
    auto consume = [&](const auto& keys, const auto& values, i64 key) {
      Scores weights;
      auto terms = [&](int r, int column) {
        return Pass::transposed ? Pass::column_terms(a, tile, head, key + Rows::origin(weights) + column) : own[r];
      };
      weights.multiply(queries, SharedTile<T, K, D>{keys.base});
      tile.adjust(a, weights, key, unmasked);
      map_with_weights(weights, weights, [&](f32 score, f32, int r, int column) {
        return fast_exp2(score * scale - terms(r, column).log2_sum);
      });
      if constexpr (Pass::for_v)
        multiply_chained<T, Pass::chained>(d_v, weights, chained_tile<Atom, Pass::chained>(values),
                                           scratch + M * K * sizeof(T) * Pass::for_q);
      if constexpr (Pass::for_q) {
        Scores d_scores;
        d_scores.multiply(d_out, SharedTile<T, K, V>{values.base});
        map_with_weights(d_scores, weights, [&](f32 product, f32 weight, int r, int column) {
          return weight * (product - terms(r, column).delta);
        });
        multiply_chained<T, Pass::chained>(d_q, d_scores, chained_tile<Atom, Pass::chained>(keys), scratch);
      }
    };
    auto k = key_view<Pass::head_dim, D>(a, tile, {a.k, a.k_batch, a.k_token, a.k_head}, head);
    auto v = key_view<Pass::v_dim, V>(a, tile, {a.v, a.v_batch, a.v_token, a.v_head}, head);
    Pass::Pipeline::template run<KeyStages<Pass, D, V>>(as_stored(k), as_stored(v), tile.first_key, tile.steps, shared,
                                                        consume);
  }

  TP_UNROLL
  for (int r = 0; r < Rows::COUNT; ++r) {
    int row = LaneRows<decltype(d_q)>::row(d_q, r);
    if (row >= tile.rows(a)) continue;
    if constexpr (Pass::for_q) write_row<Pass::head_dim>(Pass::line(a, tile, row, false).address, d_q, r, scale * LN_2);
    if constexpr (Pass::for_v) write_row<Pass::v_dim>(Pass::line(a, tile, row, true).address, d_v, r, 1);
  }
}

}  // namespace tile
