// Attention on any target, as in FlashAttention-2: the queries stay, and a pipeline brings keys and values past them.
// The waves share out the rows. Decode has too few, so there they share out each step's keys, and join at the end.
#pragma once
#include "memory/paged_view.hpp"
#include "ops/attention/join.hpp"
#include "pipelines/prefetch.hpp"

namespace tile {

template <class Traits, class Arguments>
concept TiledAttentionInputs = AttentionInputs<Traits, Arguments> && requires(Arguments g) {
  typename Traits::Atom;
  typename Traits::Pipeline;  // brings K and V, through ring_bytes of shared memory
  typename Traits::Sink;      // where joined results go; a ClusterSink if Traits::clustered
  Traits::threads, Traits::ring_bytes;
  Traits::warps_m;       // all the waves, or 1 where they share out the keys
  Traits::asynchronous;  // the pipeline uses cp.async
  Traits::chained;       // the weights stay in the lanes that have the scores
  Traits::frugal;        // fragments are read only as they are needed
  g.q, g.q_batch, g.q_token, g.q_head, g.k, g.k_batch, g.k_token, g.k_head, g.v, g.v_batch, g.v_token, g.v_head;
};

template <class Traits, class Arguments> struct QueryView {
  using Element = typename Traits::T;
  static constexpr bool K_MAJOR = true, ALIGNED = true;

  const Arguments& a;
  const AttentionTile<Traits>& tile;

  TP_DEVICE Span<Element> row(int r) const {
    auto row = tile.row(a, r);
    i64 offset = tile.queries.batch * a.q_batch + row.token * a.q_token + row.head * a.q_head;
    return {static_cast<const Element*>(a.q) + offset, row.exists ? Traits::head_dim : 0};
  }
  TP_DEVICE i64 step(i64 k) const { return k; }
  TP_DEVICE Span<Element> locate(const Span<Element>& row, i64 k) const { return {row.address + k, row.count}; }
};

// K or V, with the keys as its depth. Those past the tile's last read as zero, whatever the memory holds.
template <class Traits>
TP_DEVICE auto key_view(const auto& a, const AttentionTile<Traits>& tile, const void* tensor, i64 batch, i64 token,
                        i64 head) {
  using T = typename Traits::T;
  const T* origin = static_cast<const T*>(tensor) + tile.kv_head * head;
  if constexpr (Traits::paged) {
    const i32* table = static_cast<const i32*>(a.page_table) + tile.keys.batch * a.pages;
    return PagedView<T, true>{origin, u32(token), u32(tile.end_key), table, batch, u32(a.page_size), u64(a.by_page)};
  } else {
    return PagedView<T, false>{origin + tile.keys.batch * batch + tile.keys.start * token, u32(token),
                               u32(tile.end_key)};
  }
}

// K is multiplied along its lines, so no pipeline should transpose it.
template <class View> struct AsStored : View {
  static constexpr bool AS_STORED = true;
};

// To a pipeline, K and V are the two operands of a contraction over the keys.
template <class Traits> struct KeyStages : Traits {
  static constexpr int block_m = Traits::head_dim, block_n = Traits::v_dim;
};

// Keeps AMD's compiler from reading fragments far ahead of their multiply, when it has no registers for them.
template <class Atom> struct Frugal : Atom {
  static TP_DEVICE void multiply(auto& c, const auto& a, const auto& b) {
    Atom::multiply(c, a, b);
    scheduling_fence();
  }
};

template <class Traits, class Arguments> TP_DEVICE void attention(const Arguments& a, char* shared) {
  static_assert(TiledAttentionInputs<Traits, Arguments>);
  using T = typename Traits::T;
  using Atom = choose<Traits::frugal, Frugal<typename Traits::Atom>, typename Traits::Atom>;
  using Scores = Product<Atom, Traits::block_m, Traits::block_k, Traits::warps_m, Traits::warps / Traits::warps_m>;
  using Sums = Product<Atom, Traits::block_m, Traits::v_dim, Traits::warps_m, 1>;
  using Queries = SharedTile<T, Traits::block_m, Traits::head_dim>;
  using Keys = SharedTile<T, Traits::block_k, Traits::head_dim>;

  if constexpr (Traits::merged) launch_dependents();
  auto tile = AttentionTile<Traits>::find(a, block_id());
  if (!tile.exists()) return;
  Queries queries{shared + Traits::ring_bytes};
  typename Traits::Sink sink(queries.base + Queries::BYTES);
  QueryView<Traits, Arguments> q{a, tile};
  TileLoader<decltype(q), Queries, Traits::threads> loader(q);
  // Asynchronous copies join the pipeline's first group.
  if constexpr (Traits::asynchronous) {
    if (tile.steps > 0) copy_tile_async(loader, queries, 0);
  } else {
    loader.fetch(0);
    loader.store(queries);
  }
  auto k = key_view(a, tile, a.k, a.k_batch, a.k_token, a.k_head);
  auto v = chained_view<Atom, Traits::chained>(key_view(a, tile, a.v, a.v_batch, a.v_token, a.v_head), tile.first_key);

  Sums sums;
  Softmax<Scores> softmax;
  auto unmasked = tile.unmasked(a);
  auto consume = [&](const auto& keys, const auto& values, i64 key) {
    Scores scores;
    scores.multiply(queries, Keys{keys.base});
    tile.mask(a, scores, key, unmasked);
    softmax.update(scores, a.log2_scale);
    if (softmax.needs_rescale()) softmax.rescale(sums);
    multiply_chained<T, Traits::chained>(sums, scores, values, queries.base + Queries::BYTES);
  };
  Traits::Pipeline::template run<KeyStages<Traits>>(AsStored<decltype(k)>{k}, v, tile.first_key, tile.steps, shared,
                                                    consume);
  if constexpr (Traits::warps_m == Traits::warps) store_attention(a, tile, sums, softmax);
  else join_waves(a, tile, sums, softmax, shared, sink);
}

}  // namespace tile
