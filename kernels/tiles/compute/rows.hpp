// Row operators on a product's registers: maps, reductions, and results as the left operand of the next product.
// Where several waves share a row, each sees only its own columns.
#pragma once
#include "compute/product.hpp"

namespace tile {

// How many of a lane's first results lie in one row.
template <class Atom> TP_DEVICE constexpr int stretch_of() {
  int count = 1;
  while (count < Atom::VALUES && Atom::row(0, count) == Atom::row(0, 0)) ++count;
  return count;
}

template <class Atom> TP_DEVICE constexpr int rows_of_lane() {
  int count = 1, stretch = stretch_of<Atom>();
  while (count * stretch < Atom::VALUES && Atom::row(0, count * stretch) != Atom::row(0, 0)) ++count;
  return count;
}

// The rows that a lane has results in, numbered from 0 to COUNT. The results go round them, STRETCH at a time.
template <class Product> struct LaneRows {
  using Atom = typename Product::Atom;
  static constexpr int STRETCH = stretch_of<Atom>(), PER_ATOM = rows_of_lane<Atom>(), COUNT = Product::DOWN * PER_ATOM;

  static TP_DEVICE int row(const Product& product, int r) { return product.row(r / PER_ATOM, r % PER_ATOM * STRETCH); }

  // Where this lane's columns start. `map` counts from here, which makes its columns constants.
  static TP_DEVICE int origin(const Product& product) { return product.column(0, 0); }

  // Sets each of this lane's results in row r to change(result, column).
  static TP_DEVICE void map(Product& product, int r, auto change) {
    each<1>(r, [&](int across, int i, int column) {
      auto& sums = product.acc[r / PER_ATOM][across];
      sums[i] = change(sums[i], column);
    });
  }

  // Over this lane's results in row r. Several chains hide the latency of `combine`, and fill the host's vectors.
  static TP_DEVICE f32 fold(const Product& product, int r, auto combine) {
    constexpr int PER_ROW = Atom::VALUES / PER_ATOM, CHAINS = lesser(STRETCH, Atom::LANES == 1 ? STRETCH : 2);
    f32 chains[CHAINS];
    TP_UNROLL
    for (int n = 0; n < Product::ACROSS * PER_ROW; n += CHAINS) {
      TP_UNROLL
      for (int j = 0; j < CHAINS; ++j) {
        int within = n % PER_ROW, i = (within / STRETCH * PER_ATOM + r % PER_ATOM) * STRETCH + within % STRETCH + j;
        f32 result = product.acc[r / PER_ATOM][n / PER_ROW][i];
        chains[j] = n == 0 ? result : combine(chains[j], result);
      }
    }
    TP_UNROLL
    for (int j = 1; j < CHAINS; ++j) chains[0] = combine(chains[0], chains[j]);
    return chains[0];
  }

  // Over the lanes that share a row. All of them get the answer.
  template <int Mask = 1> static TP_DEVICE f32 share(f32 x, auto combine) {
    if constexpr (Mask >= Atom::LANES) return x;
    else if constexpr (Atom::row(Mask, 0) != Atom::row(0, 0)) return share<2 * Mask>(x, combine);
    else return share<2 * Mask>(combine(x, shuffle_xor(x, Mask)), combine);
  }

  // write(column, run) for each run of adjacent results in row r, times `factor`.
  static TP_DEVICE void runs(const Product& product, int r, f32 factor, auto write) {
    each<Atom::RUN>(r, [&](int across, int i, int column) {
      Vector<f32, Atom::RUN> run;
      TP_UNROLL
      for (int j = 0; j < Atom::RUN; ++j) run[j] = product.acc[r / PER_ATOM][across][i + j] * factor;
      write(origin(product) + column, run);
    });
  }

 private:
  template <int Step> static TP_DEVICE void each(int r, auto visit) {
    TP_UNROLL
    for (int across = 0; across < Product::ACROSS; ++across) {
      TP_UNROLL
      for (int round = 0; round < Atom::VALUES; round += STRETCH * PER_ATOM) {
        TP_UNROLL
        for (int j = 0; j < STRETCH; j += Step)
          visit(across, round + r % PER_ATOM * STRETCH + j, across * Atom::N + Atom::column(0, round + j));
      }
    }
  }
};

// A product's results, rounded to T, as left fragments. For atoms whose results lie as their fragments do.
template <class T, class Product> struct RegisterOperand {
  using Atom = typename Product::Atom;
  static constexpr int STEPS = Product::ACROSS * Atom::N / Atom::K, WIDTH = Atom::M * Atom::K / Atom::LANES;

  typename Atom::Fragment fragments[Product::DOWN][STEPS];

  TP_DEVICE void take(const Product& product) {
    TP_UNROLL
    for (int down = 0; down < Product::DOWN; ++down) {
      TP_UNROLL
      for (int step = 0; step < STEPS; ++step) {
        Vector<f32, WIDTH> results;
        TP_UNROLL
        for (int j = 0, n = step * WIDTH; j < WIDTH; ++j, ++n)
          results[j] = product.acc[down][n / Atom::VALUES][n % Atom::VALUES];
        fragments[down][step] = bit_cast<typename Atom::Fragment>(narrow<T>(results));
      }
    }
  }

  // Starts next += this b, with b's K counted from `first`.
  template <class Next> TP_DEVICE void issue(Next& next, const auto& b, int first = 0) const {
    TP_UNROLL
    for (int step = 0; step < STEPS; ++step) {
      TP_UNROLL
      for (int across = 0; across < Next::ACROSS; ++across) {
        auto right =
            Next::Atom::load_b(b, next.first_column + across * Next::Atom::N, first + step * Atom::K, next.lane);
        TP_UNROLL
        for (int down = 0; down < Next::DOWN; ++down)
          Next::Atom::multiply(next.acc[down][across], fragments[down][step], right);
      }
    }
  }
};

// On CDNA a lane's results are other columns than its fragment should have. Rather than move them, the right operand
// gets its K in the same order. This is the column that meets place k of an atom's depth.
template <class Atom> TP_DEVICE u32 result_order(u32 k) {
  constexpr u32 WIDTH = Atom::M * Atom::K / Atom::LANES;
  u32 lane = k / WIDTH * Atom::M, n = k % WIDTH;
  return n / Atom::VALUES * Atom::N + Atom::column(lane, n % Atom::VALUES);
}

// A view in that order, which costs nothing. Its steps count from `first`.
template <class Atom, class View> struct InResultOrder : View {
  u32 first;

  TP_DEVICE auto step(i64 k) const {
    u32 within = (u32(k) - first) % Atom::K;
    return View::step(k - within + result_order<Atom>(within));
  }
};

// Likewise a shared tile whose lines run across K, for one that is also multiplied as it is.
template <class Atom, class Tile> struct TileInResultOrder : Tile {
  template <int N> TP_DEVICE auto read(int row, u32 k) const {
    Vector<typename Tile::Element, N> elements;
    TP_UNROLL
    for (int i = 0; i < N; ++i) elements[i] = *this->at(row, k - k % Atom::K + result_order<Atom>(k % Atom::K + i));
    return elements;
  }
};

template <class Atom, bool InRegisters, class Tile> TP_DEVICE auto chained_tile(const Tile& tile) {
  if constexpr (InRegisters && requires { Atom::depth(0, 0); }) return TileInResultOrder<Atom, Tile>{tile};
  else return tile;
}

// The view of the right operand that `multiply_chained` expects.
template <class Atom, bool InRegisters, class View> TP_DEVICE auto chained_view(const View& view, u32 first) {
  if constexpr (InRegisters && requires { Atom::depth(0, 0); }) return InResultOrder<Atom, View>{view, first};
  else return view;
}

// next += product b. `scratch` holds a tile of the product if it must change lanes, and is busy until the next barrier.
template <class T, bool InRegisters, class Product>
TP_DEVICE void multiply_chained(auto& next, const Product& product, const auto& b, char* scratch) {
  if constexpr (InRegisters) {
    RegisterOperand<T, Product> operand;
    operand.take(product);
    operand.issue(next, b, product.first_column);
  } else {
    using Rows = LaneRows<Product>;
    SharedTile<T, Product::ROWS, Product::COLUMNS> tile{scratch};
    TP_UNROLL
    for (int r = 0; r < Rows::COUNT; ++r) {
      if (thread_id() >= Product::THREADS) break;  // later waves repeat the first ones' results
      Rows::runs(product, r, 1,
                 [&](int column, const auto& run) { tile.write(Rows::row(product, r), column, narrow<T>(run)); });
    }
    barrier();
    constexpr int DEPTH = Product::ACROSS * Product::Atom::N;
    if constexpr (DEPTH == Product::COLUMNS) {
      next.multiply(tile, b);
    } else {
      TP_UNROLL
      for (int k = 0; k < DEPTH; k += Product::Atom::K) next.issue(tile, b, product.first_column + k);
    }
  }
}

}  // namespace tile
