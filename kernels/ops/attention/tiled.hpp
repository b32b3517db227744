// Attention on any target, as in FlashAttention-2: the queries stay, and a pipeline brings keys and values past them.
// The waves share out the rows. Decode has too few, so there they share out each step's keys, and join at the end.
// Latent values are too wide for one wave's registers, so there all take the same scores and share out the columns.
#pragma once
#include "ops/attention/join.hpp"
#include "ops/attention/plan.hpp"
#include "ops/attention/views.hpp"

namespace tile {

template <class Traits, class Arguments>
concept TiledAttentionInputs = AttentionInputs<Traits, Arguments> && PortableInputs<Traits, Arguments> && requires {
  typename Traits::Sink;  // where joined results go; a ClusterSink if Traits::clustered
  Traits::warps_m;        // all the waves, or 1 where they share out the keys or the columns
  // `looks_ahead` is there only if page numbers are fetched a step ahead
};

template <class Traits, class Arguments> TP_DEVICE void attention(const Arguments& a, char* shared) {
  static_assert(TiledAttentionInputs<Traits, Arguments>);
  using T = typename Traits::T;
  using Atom = AtomOf<Traits>;
  constexpr int ACROSS = Traits::warps / Traits::warps_m, V = Traits::v_tile;
  using Scores = Product<Atom, Traits::block_m, Traits::block_k, Traits::warps_m, Traits::latent ? 1 : ACROSS>;
  using Sums = Product<Atom, Traits::block_m, V, Traits::warps_m, Traits::latent ? ACROSS : 1>;
  // The pipeline's two operands are K and V, or the end and the start of a latent key.
  constexpr int SKIPPED = Traits::latent ? V : 0, D = Traits::head_tile - SKIPPED;
  using Queries = SharedTile<T, Traits::block_m, D>;

  if constexpr (Traits::merged) launch_dependents();
  auto tile = Traits::Schedule::at(a, block_id());
  if (!tile.exists()) return;
  Queries queries{shared + Traits::ring_bytes};
  char* scratch = queries.base + Traits::block_m * Traits::head_tile * sizeof(T);
  typename Traits::Sink sink(scratch);
  Operand q{static_cast<const typename Traits::Q*>(a.q) + SKIPPED, a.q_batch, a.q_token, a.q_head};
  load_queries<typename Traits::Q, Traits::head_dim - SKIPPED>(a, tile, q, queries);
  SharedTile<T, Traits::block_m, V> latent_queries{queries.base + Queries::BYTES};
  if constexpr (Traits::latent)
    load_queries<typename Traits::Q, V>(a, tile, {a.q, q.batch, q.token, q.head}, latent_queries);
  auto k =
      key_view<Traits::head_dim - SKIPPED, D>(a, tile, {a.k, a.k_batch, a.k_token, a.k_head}, tile.kv_head, SKIPPED);
  auto v = key_view<Traits::v_dim, V>(a, tile, {a.v, a.v_batch, a.v_token, a.v_head}, tile.kv_head);

  Sums sums;
  Softmax<Scores> softmax(tile.log2_scale(a));
  auto unmasked = tile.unmasked(a);
  auto consume = [&](const auto& keys, const auto& values, i64 key) {
    Scores scores;
    scores.multiply(queries, SharedTile<T, Traits::block_k, D>{keys.base});
    if constexpr (Traits::latent) scores.multiply(latent_queries, SharedTile<T, Traits::block_k, V>{values.base});
    tile.adjust(a, scores, key, unmasked);
    softmax.update(scores);
    if (softmax.needs_rescale()) softmax.rescale(sums);
    multiply_chained<T, Traits::chained>(sums, scores, chained_tile < Atom,
                                         Traits::chained && Traits::latent > (values), scratch);
  };
  auto run = [&](const auto& values) {
    Traits::Pipeline::template run<KeyStages<Traits, D, V>>(as_stored(k), values, tile.first_key, tile.steps, shared,
                                                            consume);
  };
  if constexpr (Traits::latent) run(as_stored(v));
  else run(chained_view<Atom, Traits::chained>(v, tile.first_key));

  if constexpr (ACROSS == 1 || Traits::latent) store_attention(a, tile, sums, [&](int r) { return softmax.finish(r); });
  else join_waves(a, tile, sums, softmax, shared, sink, [] { barrier(); });
}

}  // namespace tile
