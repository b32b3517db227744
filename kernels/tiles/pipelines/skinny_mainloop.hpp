// A contraction for few rows, where each element of B is used once: fragments come straight from global memory.
// The waves of a block take turns along K, and meet in shared memory only to add up their sums.
// Work is as in pipelines/tiled_mainloop.hpp, with aligned views that run along K.
#pragma once
#include "epilogues/store.hpp"
#include "memory/load.hpp"
#include "pipelines/contraction_traits.hpp"

namespace tile {

template <class Traits>
concept SkinnyTraits = ContractionTraits<Traits> && requires {
  requires Traits::aligned;  // A and B come in whole, aligned chunks of 16 bytes
};

// A view, from some k on, as atoms read a tile.
template <class View, bool Once> struct GlobalTile {
  using Element = typename View::Element;
  static constexpr bool K_MAJOR = true;
  static_assert(View::K_MAJOR && View::ALIGNED);

  const View& view;
  i64 first;

  template <int N> TP_DEVICE Chunk<Element> read(int row, int k) const {
    static_assert(N * sizeof(Element) == 16);
    auto span = view.locate(view.row(row), view.step(first + k));
    return fetch_chunk<Once>(span);
  }
};

template <class Traits, class Work> TP_DEVICE void skinny_mainloop(const Work& work, char* shared) {
  static_assert(SkinnyTraits<Traits>);
  using Atom = typename Traits::Atom;
  using Sums = Product<Atom, Traits::block_m, Traits::block_n, 1, 1>;
  using Slab = SharedTile<typename Atom::Value, Traits::block_m, Traits::block_n>;
  constexpr int STEPS = Traits::block_k / Traits::warps / Atom::K;
  static_assert(STEPS * Traits::warps * Atom::K == Traits::block_k);

  Sums product;
  auto a = work.a();
  auto b = work.b();
  int wave = thread_id() / Atom::LANES;
  TP_NO_UNROLL
  for (u32 k = wave * STEPS * Atom::K; k < u32(work.depth()); k += Traits::block_k) {
    // All loads come before any multiply, so that they are in flight together.
    GlobalTile<decltype(a), false> rows{a, k};
    GlobalTile<decltype(b), true> columns{b, k};
    typename Atom::Fragment left[Sums::DOWN][STEPS], right[Sums::ACROSS][STEPS];
    TP_UNROLL
    for (int i = 0; i < Sums::ACROSS * STEPS; ++i)
      right[i / STEPS][i % STEPS] = Atom::load_b(columns, i / STEPS * Atom::N, i % STEPS * Atom::K, product.lane);
    TP_UNROLL
    for (int i = 0; i < Sums::DOWN * STEPS; ++i)
      left[i / STEPS][i % STEPS] = Atom::load_a(rows, i / STEPS * Atom::M, i % STEPS * Atom::K, product.lane);
    TP_UNROLL
    for (int step = 0; step < STEPS; ++step) {
      TP_UNROLL
      for (int down = 0; down < Sums::DOWN; ++down) {
        TP_UNROLL
        for (int across = 0; across < Sums::ACROSS; ++across)
          Atom::multiply(product.acc[down][across], left[down][step], right[across][step]);
      }
    }
  }

  TP_UNROLL
  for (int down = 0; down < Sums::DOWN; ++down)
    write_slab(product, product.acc, down, Slab{shared + wave * Slab::BYTES}, 0);
  auto output = work.output();
  output.aligned = false;  // one result a thread, which spreads the additions over all of them
  barrier();
  store_rows<Traits::block_n, Traits::block_m, Traits::warps * Atom::LANES>(
      output, 0, thread_id(), [&]<int W>(int row, int column) {
        Vector<typename Atom::Value, W> total{};
        TP_UNROLL
        for (int part = 0; part < Traits::warps; ++part) {
          auto sums = Slab{shared + part * Slab::BYTES}.template read<W>(row, column);
          TP_UNROLL
          for (int i = 0; i < W; ++i) total[i] += sums[i];
        }
        return total;
      });
}

}  // namespace tile
