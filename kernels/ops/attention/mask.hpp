// Masks that arrive as tensors. A first kernel finds the stretch of keys that each row of the mask lets through. Tiles
// then skip what lies outside their rows' stretches, and read the mask itself only if a stretch has holes or a bias.
#pragma once
#include "arch/wave.hpp"
#include "compute/softmax.hpp"

namespace tile {

template <class Traits, class Arguments>
concept MaskInputs = requires(Arguments g) {
  Traits::masked, Traits::additive;  // there is a mask, and it is added to the scores
  typename Traits::Mask;
  requires !Traits::masked || requires {
    g.mask, g.mask_ld, g.mask_rows;
    g.mask_batch, g.mask_head, g.mask_token;  // strides, in rows
    g.stretches;                              // one for each row, in the workspace
  };
};

struct alignas(16) Stretch {
  int first, end;
  int irregular;

  static TP_DEVICE Stretch nothing() { return {0x7fffffff, 0, false}; }
  static TP_DEVICE Stretch hull(Stretch a, Stretch b) {
    return {lesser(a.first, b.first), greater(a.end, b.end), a.irregular | b.irregular};
  }
};

// What one lane has seen of a row.
template <class Traits> struct MaskScan {
  using Mask = typename Traits::Mask;
  Stretch seen = Stretch::nothing();  // until `finish`, irregular means that an element is above minus infinity
  int plain = 0;                      // elements that leave their score as it is

  static TP_DEVICE bool is_plain(Mask element) { return (to_float(element) == 0) == Traits::additive; }
  // The lowest finite number hides a key as minus infinity does, beside any key that is not hidden.
  static TP_DEVICE bool hides(Mask element) {
    if constexpr (Traits::additive) return to_float(element) <= to_float(Mask{same<Mask, f16> ? 0xfbff : 0xff7f});
    else return !element;
  }

  TP_DEVICE void note(Mask element, int column, int count) {
    if (!hides(element)) seen.first = lesser(seen.first, column), seen.end = greater(seen.end, column + count);
    plain += is_plain(element) ? count : 0;
    seen.irregular |= Traits::additive && to_float(element) != minus_infinity();
  }

  TP_DEVICE void note(const Vector<u32, 4>& words, int column) {
    constexpr int WIDTH = 16 / sizeof(Mask);
    auto elements = bit_cast<Vector<Mask, WIDTH>>(words);
    u32 repeated = Traits::additive ? (words[0] & 0xffff) * 0x10001 : (words[0] & 0xff) * 0x1010101;
    if (words[0] == repeated && words[1] == repeated && words[2] == repeated && words[3] == repeated)
      return note(elements[0], column, WIDTH);
    TP_UNROLL
    for (int i = 0; i < WIDTH; ++i) note(elements[i], column + i, 1);
  }

  TP_DEVICE Stretch finish(int keys) const {
    Stretch row = wave_reduce<Traits::lanes>(seen, [](Stretch a, Stretch b) { return Stretch::hull(a, b); });
    int all_plain = wave_sum<Traits::lanes>(plain);
    if (row.end == 0) return row.irregular ? Stretch{0, keys, true} : row;
    return {row.first, row.end, all_plain < row.end - row.first};
  }
};

// A wave takes one row of the mask.
template <class Traits, class Arguments> TP_DEVICE void attention_scan_mask(const Arguments& a, char*) {
  using Mask = typename Traits::Mask;
  using Scan = MaskScan<Traits>;
  constexpr int WIDTH = 16 / sizeof(Mask), AHEAD = 4;
  launch_dependents();
  i64 index = (i64(block_id()) * Traits::helper_threads + thread_id()) / Traits::lanes;
  if (index >= a.mask_rows) return;
  const Mask* row = static_cast<const Mask*>(a.mask) + index * a.mask_ld;
  int lane = thread_id() % Traits::lanes, keys = a.seq_kv;
  Stretch stretch{0, keys, true};
  // A bias shows at once, which saves reading it twice.
  if (Scan::hides(row[0]) || Scan::hides(row[keys - 1]) || (Scan::is_plain(row[0]) && Scan::is_plain(row[keys - 1]))) {
    Scan scan;
    int lead = lesser<int>(-(index * a.mask_ld) & (WIDTH - 1), keys), chunks = (keys - lead) / WIDTH;
    for (int first = lane; first < chunks; first += AHEAD * Traits::lanes) {
      Vector<u32, 4> words[AHEAD];
      TP_UNROLL
      for (int i = 0; i < AHEAD; ++i)
        words[i] = reinterpret_cast<const Vector<u32, 4>*>(row + lead)[lesser(first + i * Traits::lanes, chunks - 1)];
      TP_UNROLL
      for (int i = 0; i < AHEAD; ++i)
        if (int chunk = first + i * Traits::lanes; chunk < chunks) scan.note(words[i], lead + chunk * WIDTH);
    }
    for (int loose = lane; loose < keys - chunks * WIDTH; loose += Traits::lanes) {
      int column = loose < lead ? loose : loose + chunks * WIDTH;
      scan.note(row[column], column, 1);
    }
    stretch = scan.finish(keys);
  }
  if (lane == 0) static_cast<Stretch*>(a.stretches)[index] = stretch;
}

}  // namespace tile
