// What the backward kernels share. The gradients take two passes, so that no block adds to another's results, which
// makes them deterministic and needs no fp32 copy. In the first pass a tile of Q and dO stays, and K and V go by:
//
//     P = exp(scale Q K^T - lse)    dS = P (dO V^T - delta)    dQ = scale dS K,    where delta is the row sums of dO O
//
// The second is its transpose. It gets K as `q`, V as `d_out`, Q as `k` and dO as `v`, with the sequences and the mask
// turned likewise, so that `d_q` is dK. It also gives dV = P^T dO, and sums both over the query heads of a group.
#pragma once
#include "compute/register_tile.hpp"
#include "ops/attention/results.hpp"
#include "ops/attention/schedules.hpp"

namespace tile {

template <class Traits, class Arguments>
concept BackwardInputs = TileInputs<Traits, Arguments> && requires(Arguments g) {
  Traits::block_q;                       // queries in a step of the second pass
  Traits::apart;                         // dK and dV take a pass each, for want of registers
  g.terms, g.term_heads, g.term_tokens;  // a RowTerms for each query of each head, in the workspace
  g.repeats;                             // heads that go by
  g.d_q, g.d_q_batch, g.d_q_token, g.d_q_head, g.d_v, g.d_v_batch, g.d_v_token, g.d_v_head;
};

template <class Arguments>
concept RowTermArguments = requires(Arguments g) {
  g.out, g.d_out, g.lse, g.terms, g.rows, g.heads, g.tokens;
  g.by_heads, g.by_tokens, g.heads_inside;  // rows lie in memory token by token, or head by head
};

struct alignas(8) RowTerms {
  f32 log2_sum, delta;

  // Makes every weight zero.
  static TP_DEVICE RowTerms none() { return {-minus_infinity(), 0}; }
};

// Eight lanes take a row.
template <class Traits, RowTermArguments Arguments> TP_DEVICE void attention_row_terms(const Arguments& a, char*) {
  constexpr int SHARERS = lesser<int>(Traits::lanes, 8), EACH = 8 * SHARERS;
  // A share of one run must be whole.
  constexpr int RUNS = Traits::v_dim < EACH ? 2 : ceil_div<int>(Traits::v_dim, EACH);
  launch_dependents();
  u32 row = block_id() * (Traits::helper_threads / SHARERS) + thread_id() / SHARERS;
  Share<8, RUNS> share{thread_id() % SHARERS * 8, EACH, Traits::v_dim};
  auto line = [&](const void* tensor) {
    return load(static_cast<const typename Traits::Out*>(tensor) + i64(lesser<u32>(row, a.rows - 1)) * Traits::v_dim,
                share);
  };
  f32 delta = wave_sum<SHARERS>(reduce(Sum{}, map([](f32 x, f32 y) { return x * y; }, line(a.out), line(a.d_out))));
  if (row >= a.rows || thread_id() % SHARERS) return;
  if (a.heads_inside) {
    u32 token = divide(row, a.by_heads), head = row - token * u32(a.heads), batch = divide(token, a.by_tokens);
    row = (batch * u32(a.heads) + head - batch) * u32(a.tokens) + token;
  }
  f32 lse = static_cast<const f32*>(a.lse)[row];
  static_cast<RowTerms*>(a.terms)[row] = lse == minus_infinity() ? RowTerms::none() : RowTerms{lse * LOG2_E, delta};
}

template <class Traits, bool Transposed, bool ForQ, bool ForV> struct Pass : Traits {
  static constexpr bool transposed = Transposed, for_q = ForQ, for_v = ForV;  // whether it writes d_q, and d_v
  static constexpr int block_k = Transposed ? Traits::block_q : Traits::block_k;
  using Schedule = GridSchedule<Pass>;

  // Of a query head, for one of the sequences. In the first pass those are the tile's rows, and otherwise they go by.
  static TP_DEVICE const RowTerms* terms(const auto& a, const Sequence& queries, int head) {
    return static_cast<const RowTerms*>(a.terms) + (queries.batch * a.term_heads + head) * a.term_tokens +
           queries.start;
  }
  static TP_DEVICE RowTerms row_terms(const auto& a, const auto& tile, int row) {
    return row < tile.rows(a) ? terms(a, tile.queries, tile.head)[tile.token + row] : RowTerms::none();
  }
  static TP_DEVICE RowTerms column_terms(const auto& a, const auto& tile, int head, int key) {
    return key < tile.end_key ? terms(a, tile.keys, head)[key] : RowTerms::none();
  }

  static TP_DEVICE Line<typename Traits::Out> line(const auto& a, const auto& tile, int index, bool of_v) {
    auto row = tile.row(a, index);
    i64 offset = of_v ? tile.queries.batch * a.d_v_batch + row.token * a.d_v_token + row.head * a.d_v_head
                      : tile.queries.batch * a.d_q_batch + row.token * a.d_q_token + row.head * a.d_q_head;
    return {static_cast<typename Traits::Out*>(of_v ? a.d_v : a.d_q) + offset, row.exists};
  }
};

// Sets each of `products` to change(product, weight, r, column), with the matching one of `weights`.
template <class Scores> TP_DEVICE void map_with_weights(Scores& products, const Scores& weights, auto change) {
  using Atom = typename Scores::Atom;
  using Rows = LaneRows<Scores>;
  Scores::each([&](int down, int across, int i) {
    int r = down * Rows::PER_ATOM + i / Rows::STRETCH % Rows::PER_ATOM, column = across * Atom::N + Atom::column(0, i);
    products.acc[down][across][i] = change(products.acc[down][across][i], weights.acc[down][across][i], r, column);
  });
}

// Each family defines backward_pass. The later passes may start early, since they read nothing that another writes.
template <class Pass, class Arguments> TP_DEVICE void backward_pass(const Arguments& a, char* shared);

template <class Traits> TP_DEVICE void attention_d_q(const auto& a, char* shared) {
  backward_pass<Pass<Traits, false, true, false>>(a, shared);
}
template <class Traits> TP_DEVICE void attention_d_k(const auto& a, char* shared) {
  backward_pass<Pass<Traits, true, true, !Traits::apart>>(a, shared);
}
template <class Traits> TP_DEVICE void attention_d_v(const auto& a, char* shared) {
  backward_pass<Pass<Traits, true, false, true>>(a, shared);
}

}  // namespace tile
