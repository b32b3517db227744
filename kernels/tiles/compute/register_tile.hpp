// Register tiles, for work that is no matrix product. A tile is one thread's share of a row, and the verbs below treat
// it whole: load, store, convert, map and reduce. schedulers/rows.hpp deals the shares out.
#pragma once
#include "core.hpp"

namespace tile {

// Which elements of a row a thread takes: Runs runs of Width adjacent ones, `step` apart from `first` on. The runs that
// start at `end` or later do not exist.
template <int Width, int Runs = 1> struct Share {
  i64 first, step = 0, end = first + 1;

  TP_DEVICE i64 column(int run) const { return first + run * step; }
  TP_DEVICE bool has(int run) const { return column(run) < end; }
};

template <class T, int Width, int Runs = 1> struct RegisterTile {
  Vector<T, Width> runs[Runs];
};

// `row` must be aligned to a run. What does not exist reads as zero.
template <class T, int Width, int Runs>
TP_DEVICE RegisterTile<T, Width, Runs> load(const T* row, const Share<Width, Runs>& share) {
  // As whole words, which the compiler leaves packed until they are used.
  using Words = choose<sizeof(T) * Width % 4 == 0, Vector<u32, (sizeof(T) * Width + 3) / 4>, Vector<T, Width>>;
  RegisterTile<T, Width, Runs> tile;
  TP_UNROLL
  for (int run = 0; run < Runs; ++run) {
    Words words{};
    if (share.has(run)) words = *reinterpret_cast<const Words*>(row + share.column(run));
    tile.runs[run] = bit_cast<Vector<T, Width>>(words);
  }
  return tile;
}

template <class T, int Width, int Runs>
TP_DEVICE void store(T* row, const Share<Width, Runs>& share, const RegisterTile<T, Width, Runs>& tile) {
  TP_UNROLL
  for (int run = 0; run < Runs; ++run)
    if (share.has(run)) *reinterpret_cast<Vector<T, Width>*>(row + share.column(run)) = tile.runs[run];
}

// change(x, ...) of the tiles' matching elements, which it gets as f32.
template <class T, class... Others, int Width, int Runs>
TP_DEVICE RegisterTile<f32, Width, Runs> map(auto change, const RegisterTile<T, Width, Runs>& tile,
                                             const RegisterTile<Others, Width, Runs>&... others) {
  RegisterTile<f32, Width, Runs> changed;
  TP_UNROLL
  for (int run = 0; run < Runs; ++run) {
    TP_UNROLL
    for (int i = 0; i < Width; ++i)
      changed.runs[run][i] = change(to_float(tile.runs[run][i]), to_float(others.runs[run][i])...);
  }
  return changed;
}

// With zeros again in the runs that do not exist.
template <int Width, int Runs>
TP_DEVICE RegisterTile<f32, Width, Runs> masked(const Share<Width, Runs>& share, RegisterTile<f32, Width, Runs> tile) {
  TP_UNROLL
  for (int run = 0; run < Runs; ++run) tile.runs[run] = share.has(run) ? tile.runs[run] : Vector<f32, Width>{};
  return tile;
}

// Rounds to the nearest T.
template <class T, int Width, int Runs>
TP_DEVICE RegisterTile<T, Width, Runs> convert(const RegisterTile<f32, Width, Runs>& tile) {
  RegisterTile<T, Width, Runs> rounded;
  TP_UNROLL
  for (int run = 0; run < Runs; ++run) rounded.runs[run] = narrow<T>(tile.runs[run]);
  return rounded;
}

// Over this thread's elements. One chain for each place in a run hides the latency of `combine`.
template <int Width, int Runs> TP_DEVICE f32 reduce(auto combine, const RegisterTile<f32, Width, Runs>& tile) {
  Vector<f32, Width> chains = tile.runs[0];
  TP_UNROLL
  for (int index = Width; index < Runs * Width; ++index)
    chains[index % Width] = combine(chains[index % Width], tile.runs[index / Width][index % Width]);
  TP_UNROLL
  for (int i = 1; i < Width; ++i) chains[0] = combine(chains[0], chains[i]);
  return chains[0];
}

struct Sum {
  TP_DEVICE f32 operator()(f32 a, f32 b) const { return a + b; }
};
struct Max {
  TP_DEVICE f32 operator()(f32 a, f32 b) const { return maximum(a, b); }
};

}  // namespace tile
