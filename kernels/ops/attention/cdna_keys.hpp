// How CDNA's attention kernels find keys. A wave loads a group of adjacent keys that lies in one page, so the page's
// address is worked out once, in scalar registers, and the buffer's range makes zeros of the keys past the last.
#pragma once
#include "arch/buffer.hpp"
#include "arch/schedule.hpp"
#include "ops/attention/results.hpp"
#include "ops/attention/views.hpp"

namespace tile {

template <class Traits, class Arguments>
concept CdnaInputs = AttentionInputs<Traits, Arguments> && requires(Arguments g) {
  typename Traits::T;  // the 16-bit type that is multiplied
  typename Traits::Atom;
  g.q, g.q_batch, g.q_token, g.q_head, g.k, g.k_batch, g.k_token, g.k_head, g.v, g.v_batch, g.v_token, g.v_head;
};

// In scalar registers. A plan or a mask gives the tile through the lanes, where the compiler would leave it.
template <class Traits> TP_DEVICE AttentionTile<Traits> tile_of_block(const auto& a) {
  AttentionTile<Traits> tile = Traits::Schedule::at(a, block_id());
  if constexpr (!Traits::balanced && !Traits::masked) return tile;
  auto words = bit_cast<Vector<int, sizeof(tile) / 4>>(tile);
  each_constant<0, sizeof(tile) / 4>([&](int i) { words[i] = uniform(words[i]); });
  return bit_cast<AttentionTile<Traits>>(words);
}

struct KeyGroup {
  u32 page, first, count;  // the first key counts from the page's start
};

// A wave's groups of Size keys, one a step, from `offset` keys into the tile's. Each page is looked up a step ahead.
template <class Traits, u32 Size> struct KeyGroups {
  const i32* table = nullptr;
  int left;                       // keys from the next group's first to the tile's end
  u32 first, slot = 0, page = 0;  // of the next group: where it is in its page, and that in the table
  u32 page_size, step_slots, step_keys = Traits::block_k;  // a step is that many pages and keys

  TP_DEVICE KeyGroups(const auto& a, const AttentionTile<Traits>& tile, int offset)
      : left(tile.end_key - tile.first_key - offset), first(tile.first_key + offset) {
    if constexpr (Traits::paged) {
      table = static_cast<const i32*>(a.page_table) + tile.keys.batch * a.table_ld;
      page_size = a.page_size;
      slot = divide(first, a.by_page), first -= slot * page_size;
      step_slots = divide(step_keys, a.by_page), step_keys -= step_slots * page_size;
      look_up();
    }
  }

  TP_DEVICE KeyGroup next() {
    // Without the pins the compiler picks vector instructions, from which a descriptor has to be read back.
    KeyGroup group{0, first, u32(lesser<int>(pinned_scalar(greater(left, 0)), Size))};
    left -= Traits::block_k, first += step_keys;
    if constexpr (Traits::paged) {
      group.page = uniform(page);
      int wraps = pinned_scalar(page_size - 1 - first) >> 31;  // all ones if so
      slot += step_slots - wraps, first -= wraps & page_size;
      look_up();
    }
    return group;
  }

 private:
  // A scalar load would share its counter with LDS, and make every read wait for it.
  TP_DEVICE void look_up() { page = Buffer{table, left > 0 ? Buffer::NOWHERE : 0}.load<u32>(0, 4 * slot); }
};

// One head of K or V, whose lines are Width elements long.
template <class Traits, int Width> struct KeyLines {
  using T = typename Traits::T;
  using Stored = typename Traits::KV;
  // N elements as they are loaded.
  template <int N>
  using Piece = choose<(N * sizeof(Stored) < 4), u16, Vector<u32, greater<int>(N * sizeof(Stored) / 4, 1)>>;

  const char* origin;
  u32 page_bytes, key_bytes;  // strides

  TP_DEVICE KeyLines(const AttentionTile<Traits>& tile, Operand k)
      : page_bytes(k.batch * sizeof(Stored)), key_bytes(k.token * sizeof(Stored)) {
    i64 first = tile.kv_head * k.head;
    if constexpr (!Traits::paged) first += tile.keys.batch * k.batch + tile.keys.start * k.token;
    origin = static_cast<const char*>(k.address) + first * sizeof(Stored);
  }

  TP_DEVICE Buffer of(KeyGroup group) const {
    return {origin + (group.page * u64(page_bytes) + group.first * u64(key_bytes)), group.count * key_bytes};
  }
  // Of a place in a group's buffer. Columns that pad a line to its tile read as zeros.
  TP_DEVICE u32 offset(u32 key, u32 column) const {
    return (key * key_bytes + column * u32(sizeof(Stored))) | (Width - 1 - column & Buffer::NOWHERE);
  }

  // Elements 2 i and 2 i + 1 of a piece, as T.
  static TP_DEVICE u32 pair(const auto& piece, int i) {
    if constexpr (same<T, Stored>) return piece[i];
    else if constexpr (sizeof(piece) == 2) return widen_word<T, Stored>(piece)[0];
    else return widen_word<T, Stored>(piece[i / 2])[i % 2];
  }
  // Eight elements, from 8 i on.
  static TP_DEVICE Words chunk(const auto& piece, int i = 0) {
    return {pair(piece, 4 * i), pair(piece, 4 * i + 1), pair(piece, 4 * i + 2), pair(piece, 4 * i + 3)};
  }
  // Element j of two keys.
  static TP_DEVICE u32 across(const auto& first, const auto& second, int j) {
    return pick_bytes(pair(first, j / 2), pair(second, j / 2), j % 2 ? 0x07060302 : 0x05040100);
  }
};

// Eight elements of a row of the tile's queries.
template <class Traits, class Arguments>
TP_DEVICE auto query_fragment(const Arguments& a, const AttentionTile<Traits>& tile, int row, int column) {
  using View = QueryView<Traits, typename Traits::Q, Traits::head_dim, Arguments>;
  View view{a, tile, {a.q, a.q_batch, a.q_token, a.q_head}};
  typename View::Fetched fetched;
  fetched.fetch(view.locate(view.row(row), column));
  return bit_cast<typename Traits::Atom::Fragment>(fetched.value());
}

}  // namespace tile
