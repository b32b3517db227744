// The Hopper pipeline for fp8 with a scale for each 128 along K. Each run of 128 is multiplied by itself, and is added
// to the sums under its scales. The producers copy those beside each stage, so that no consumer waits for memory.
#pragma once
#include "pipelines/hopper_mainloop.hpp"

namespace tile {

template <class Traits>
concept BlockScaledTraits = requires {
  typename Traits::Pipeline;  // BlockScaledPipeline
  Traits::span;               // a tile's columns change their scale only at multiples of this
  Traits::scales_offset;      // in shared memory
  requires Traits::copiers > 0 && Traits::block_k % 128 == 0;
};

template <class Traits> struct BlockScaledPipeline : TmaPipeline<Traits> {
  using Base = TmaPipeline<Traits>;
  using Base::Base, Base::ring, Base::shared;
  using Atom = typename Traits::Atom;
  static constexpr bool SWAP = Traits::swap;
  static constexpr int RUNS = Traits::block_k / 128, SPANS = Traits::block_n / Traits::span;

  struct alignas(16) RunScales {
    f32 rows[Traits::block_m], spans[ceil_div(SPANS, 4) * 4];
  };
  TP_DEVICE RunScales* stage_scales() const {
    static_assert(BlockScaledTraits<Traits>);
    return reinterpret_cast<RunScales*>(shared + Traits::scales_offset) + ring.index * RUNS;
  }

  // work.source_row(row) is where a gathered row's scales are.
  TP_DEVICE void produce_together(const auto& work, Slice slice, u32 thread) {
    constexpr int WIDTH = Traits::block_n / (Traits::Fused::GATED ? 2 : 1);
    constexpr int OWN_ROWS = ceil_div<int>(Traits::block_m, Traits::copiers);
    static_assert(SPANS <= Traits::copiers);
    auto output = work.output();
    const auto& factors = output.factors;
    u32 rows[OWN_ROWS], last_run = u32(factors.a.blocks | factors.b.blocks) - 1;
    TP_UNROLL
    for (int i = 0; i < OWN_ROWS; ++i) {
      int row = thread + i * Traits::copiers;
      if constexpr (requires { work.source_row(row); }) rows[i] = work.source_row(lesser(row, output.rows.count - 1));
      else rows[i] = lesser<i64>(factors.first_row + row, factors.a.rows - 1);
    }
    u32 column = thread * Traits::span;
    column += output.first_column + (Traits::Fused::GATED && column >= WIDTH ? output.end_column - WIDTH : 0);
    const f32* column_scales = factors.b.block_address(lesser<i64>(column, factors.b.rows - 1), 0);

    Base::produce_together(work, slice, thread, [&](u32 step) {
      TP_UNROLL
      for (int within = 0; within < RUNS; ++within) {
        RunScales& to = stage_scales()[within];
        u32 run = RUNS > 1 ? lesser(step * RUNS + within, last_run) : step;
        TP_UNROLL
        for (int i = 0; i < OWN_ROWS; ++i) {
          u32 row = thread + i * Traits::copiers;
          if (factors.a.BY_BLOCK && (Traits::block_m % Traits::copiers == 0 || row < Traits::block_m))
            copy_word_async(&to.rows[row], factors.a.block_address(rows[i], run));
        }
        if (factors.b.BY_BLOCK && thread < SPANS) copy_word_async(&to.spans[thread], column_scales + run);
      }
    });
  }

  template <class Product> TP_DEVICE void consume(Product& product, const auto& work, Slice slice, auto issued) {
    using Factors = decltype(work.output().factors);
    constexpr int DOWN = Product::DOWN, ATOMS = DOWN * Product::ACROSS;
    typename Atom::Accumulator partial;
    product.clear();
    for (u32 step = 0; step < slice.count; ++step, ring.advance()) {
      typename Base::Stage stage(shared, ring.index);
      ring.await_full();
      TP_UNROLL
      for (int index = 0; index < RUNS * ATOMS; ++index) {
        int within = index / ATOMS, down = index % ATOMS / Product::ACROSS, across = index % Product::ACROSS;
        const RunScales& scales = stage_scales()[within];
        auto of_row = [&](int row) { return Factors::OfA::BY_BLOCK ? scales.rows[row] : 1; };
        auto of_column = [&](u32 column) { return Factors::OfB::BY_BLOCK ? scales.spans[column / Traits::span] : 1; };

        // A product's row is the tile's column when swapped. A short tile's extra rows repeat its last.
        int upper = lesser<int>(product.row(down, 0), (SWAP ? Traits::block_n : Traits::block_m) - 1);
        int lower = Traits::block_m < Product::ROWS ? lesser<int>(upper + 8, Traits::block_m - 1) : upper + 8;
        auto factor = [&](int i) {
          int column = across * Atom::N + i / 4 * 8;
          if constexpr (SWAP) return of_row(column + product.column(0, 0) + i % 2) * of_column(upper);
          else return of_row(i / 2 % 2 ? lower : upper) * of_column(column);
        };
        // Few are distinct, and those are ready before the multiplies are. Many would not fit in the registers.
        constexpr bool EARLY = !SWAP || Atom::N <= 64;
        f32 factors[Atom::VALUES];
        TP_UNROLL
        for (int i = 0; i < Atom::VALUES && EARLY; ++i) factors[i] = factor(i);

        Atom::fence_operands(partial);
        Atom::begin();
        TP_UNROLL
        for (int k = within * 128; k < (within + 1) * 128; k += Atom::K) {
          Atom::multiply(partial, make_descriptor(stage.left(), product.first_row + down * Product::SLAB_ROWS, k),
                         make_descriptor(stage.right(), across * Atom::N, k), k % 128 > 0);
        }
        Atom::commit();
        Atom::template await<0>();
        Atom::fence_operands(partial);
        if (EARLY && index + 1 == RUNS * ATOMS) ring.template release<Base::SHARERS>(ring.index);
        TP_UNROLL
        for (int i = 0; i < Atom::VALUES; ++i)
          product.acc[down][across][i] += partial[i] * (EARLY ? factors[i] : factor(i));
      }
      if constexpr (SWAP && Atom::N > 64) {
        __syncwarp();
        ring.template release<Base::SHARERS>(ring.index);
      }
    }
    issued();
  }
};

}  // namespace tile
