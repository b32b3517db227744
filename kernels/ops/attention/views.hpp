// A tile's queries, keys and values, as views for the portable pipelines.
#pragma once
#include "memory/paged_view.hpp"
#include "ops/attention/tile.hpp"
#include "pipelines/prefetch.hpp"

namespace tile {

struct Operand {
  const void* address;
  i64 batch, token, head;
};

// The tile's rows of an operand, whose lines are Width elements of Stored.
template <class Traits, class Stored, int Width, class Arguments> struct QueryView {
  using Element = typename Traits::T;
  using Fetched = FetchedAs<Element, Stored>;
  static constexpr bool K_MAJOR = true, ALIGNED = true;

  const Arguments& a;
  const AttentionTile<Traits>& tile;
  Operand q;

  TP_DEVICE Span<Stored> row(int r) const {
    auto row = tile.row(a, r);
    i64 offset = tile.queries.batch * q.batch + row.token * q.token + row.head * q.head;
    return {static_cast<const Stored*>(q.address) + offset, row.exists ? Width : 0};
  }
  TP_DEVICE int step(i64 k) const { return k; }
  TP_DEVICE Span<Stored> locate(const Span<Stored>& row, int k) const { return {row.address + k, row.count - k}; }
};

// Asynchronous copies join the pipeline's first group.
template <class Stored, int Width, class Traits, class Arguments, class Tile>
TP_DEVICE void load_queries(const Arguments& a, const AttentionTile<Traits>& tile, Operand q, const Tile& to) {
  QueryView<Traits, Stored, Width, Arguments> view{a, tile, q};
  if constexpr (Traits::asynchronous) {
    if (tile.steps > 0) copy_tile_async(TileLoader<decltype(view), Tile, Traits::threads>(view), to, 0);
  } else {
    load_tile<Traits::threads>(view, to, 0);
  }
}

// K or V, with the keys as its depth. Those past the tile's last read as zero, whatever the memory holds.
template <int Width, int TileWidth, class Traits>
TP_DEVICE auto key_view(const auto& a, const AttentionTile<Traits>& tile, Operand k, int head, int column = 0) {
  using KV = typename Traits::KV;
  using View = PagedView<typename Traits::T, KV, Traits::paged, Width, TileWidth>;
  const KV* origin = static_cast<const KV*>(k.address) + head * k.head + column;
  if constexpr (Traits::paged) {
    const i32* table = static_cast<const i32*>(a.page_table) + tile.keys.batch * a.table_ld;
    if constexpr (requires { Traits::looks_ahead; }) {
      View view{origin, u32(k.token), u32(tile.end_key), table, k.batch, u32(a.page_size), u64(a.by_page)};
      return LookingAhead<View, Traits::block_k, Traits::lanes>(view, tile.first_key);
    } else {
      return View{origin, u32(k.token), u32(tile.end_key), table, k.batch, u32(a.page_size), u64(a.by_page)};
    }
  } else {
    return View{origin + tile.keys.batch * k.batch + tile.keys.start * k.token, u32(k.token), u32(tile.end_key)};
  }
}

// K is multiplied along its lines, so no pipeline should transpose it.
template <class View> struct AsStored : View {
  static constexpr bool AS_STORED = true;
};
template <class View> TP_DEVICE AsStored<View> as_stored(const View& view) { return {view}; }

// To a pipeline, K and V are the two operands of a contraction over the keys.
template <class Traits, int First, int Second> struct KeyStages : Traits {
  static constexpr int block_m = First, block_n = Second;
};

// Keeps AMD's compiler from reading fragments far ahead of their multiply, when it has no registers for them.
template <class Atom> struct Frugal : Atom {
  static TP_DEVICE void multiply(auto& c, const auto& a, const auto& b) {
    Atom::multiply(c, a, b);
    scheduling_fence();
  }
};

// Also from keeping the address of every fragment, and from putting a multiply off until its result is needed.
template <class Atom> struct Thrifty : Atom {
  static TP_DEVICE void multiply(auto& c, const auto& a, const auto& b) {
    Atom::multiply(c, a, b);
    c = pinned(c);
    scheduling_fence();
  }
  static TP_DEVICE auto load_a(const auto& tile, int first, int k, int lane) {
    return Atom::load_a(tile, first, k, pinned(lane));
  }
  static TP_DEVICE auto load_b(const auto& tile, int first, int k, int lane) {
    return Atom::load_b(tile, first, k, pinned(lane));
  }
};

template <class Traits, class Arguments>
concept PortableInputs = requires(Arguments g) {
  typename Traits::T;  // the 16-bit type that is multiplied
  typename Traits::Atom;
  typename Traits::Pipeline;  // brings K and V, through ring_bytes of shared memory
  Traits::threads, Traits::ring_bytes;
  Traits::asynchronous;  // the pipeline uses cp.async
  Traits::chained;       // the weights stay in the lanes that have the scores
  Traits::frugal;        // fragments are read only as they are needed
  Traits::thrifty;       // and their addresses worked out only then
  g.q, g.q_batch, g.q_token, g.q_head, g.k, g.k_batch, g.k_token, g.k_head, g.v, g.v_batch, g.v_token, g.v_head;
};

template <class Traits, class Atom = typename Traits::Atom>
using AtomOf = choose<Traits::thrifty, Thrifty<Atom>, choose<Traits::frugal, Frugal<Atom>, Atom>>;

}  // namespace tile
