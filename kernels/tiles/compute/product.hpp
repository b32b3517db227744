// The multiply operator: a block's results, held in the registers of its waves.
#pragma once
#include "arch/atoms/atom.hpp"

namespace tile {

// Waves take turns down the rows, so that the i-th atoms of all waves form one slab of adjacent rows.
template <class AtomType, int Rows, int Columns, int WavesM, int WavesN> struct Product {
  using Atom = AtomType;
  using Value = typename Atom::Value;
  static constexpr int ROWS = Rows, COLUMNS = Columns, THREADS = WavesM * WavesN * Atom::LANES;
  static constexpr int SLAB_ROWS = WavesM * Atom::M, DOWN = Rows / SLAB_ROWS, ACROSS = Columns / (WavesN * Atom::N);
  static_assert(DOWN * SLAB_ROWS == Rows && ACROSS * WavesN * Atom::N == Columns, "the atoms must tile the block");

  typename Atom::Accumulator acc[DOWN][ACROSS];
  int lane, first_row, first_column;

  // For atoms that can overwrite their sums on the first multiply.
  struct Uncleared {};

  TP_DEVICE Product(u32 thread = thread_id()) : Product(Uncleared{}, thread) { clear(); }
  TP_DEVICE Product(Uncleared, u32 thread = thread_id()) : lane(thread % Atom::LANES) {
    u32 wave = uniform(thread / Atom::LANES);
    first_row = wave / WavesN % WavesM * Atom::M;
    first_column = wave % WavesN * (ACROSS * Atom::N);
  }

  TP_DEVICE int row(int down, int i) const { return first_row + down * SLAB_ROWS + Atom::row(lane, i); }
  TP_DEVICE int column(int across, int i) const { return first_column + across * Atom::N + Atom::column(lane, i); }

  // visit(down, across, i) for each result of this lane.
  template <class Visit> static TP_DEVICE void each(Visit visit) {
    TP_UNROLL
    for (int down = 0; down < DOWN; ++down) {
      TP_UNROLL
      for (int across = 0; across < ACROSS; ++across) {
        TP_UNROLL
        for (int i = 0; i < Atom::VALUES; ++i) visit(down, across, i);
      }
    }
  }

  TP_DEVICE void clear() {
    each([&](int down, int across, int i) { acc[down][across][i] = 0; });
  }

  // Starts acc += a b over one atom's depth. `options` go to the atom.
  template <class A, class B> TP_DEVICE void issue(const A& a, const B& b, int k, auto... options) {
    decltype(Atom::load_a(a, 0, 0, 0)) left[DOWN];
    TP_UNROLL
    for (int down = 0; down < DOWN; ++down) left[down] = Atom::load_a(a, first_row + down * SLAB_ROWS, k, lane);
    TP_UNROLL
    for (int across = 0; across < ACROSS; ++across) {
      auto right = Atom::load_b(b, first_column + across * Atom::N, k, lane);
      TP_UNROLL
      for (int down = 0; down < DOWN; ++down) Atom::multiply(acc[down][across], left[down], right, options...);
    }
  }

  TP_DEVICE void fence_operands() {
    TP_UNROLL
    for (int down = 0; down < DOWN; ++down) {
      TP_UNROLL
      for (int across = 0; across < ACROSS; ++across) Atom::fence_operands(acc[down][across]);
    }
  }

  // acc += a b, for shared tiles of Rows and of Columns by the same depth.
  template <class A, class B> TP_DEVICE void multiply(const A& a, const B& b) {
    static_assert(A::DEPTH == B::DEPTH && A::DEPTH % Atom::K == 0);
    fence_operands();
    Atom::begin();
    if constexpr (Atom::VALUES == 1) {
      // Unrolled, the loads of all steps are hoisted and spill.
      TP_NO_UNROLL
      for (int k = 0; k < A::DEPTH; k += Atom::K) issue(a, b, k);
    } else {
      TP_UNROLL
      for (int k = 0; k < A::DEPTH; k += Atom::K) issue(a, b, k);
    }
    Atom::end();
    fence_operands();
  }
};

// An fp32 accumulator for each result of a product: for sums that are scaled, or widened, after each K step.
template <class Product> struct Totals {
  Vector<f32, Product::Atom::VALUES> acc[Product::DOWN][Product::ACROSS] = {};
};

}  // namespace tile
