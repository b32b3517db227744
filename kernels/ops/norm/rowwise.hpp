// RMS norm, layer norm and quantising. A thread writes only the columns that it has read, so y may be x.
#pragma once
#include "compute/quantise.hpp"
#include "schedulers/rows.hpp"

namespace tile {

template <class Traits, class Arguments>
concept NormInputs = RowwiseTraits<Traits> && requires(Arguments g) {
  typename Traits::Out;
  Traits::sharers, Traits::runs, Traits::held;            // see rowwise.py
  Traits::normalises, Traits::centres;                    // by the root mean square; after taking the mean off
  Traits::weighted, Traits::plus_one, Traits::biased;     // with `weight`, to which 1 is added; with `bias`
  Traits::adds;                                           // x to `residual`
  Traits::by_row, Traits::by_block, Traits::given_scale;  // what `y_scale` is, for an 8-bit output
  g.rows, g.columns, g.ldx, g.eps, g.x, g.y;
  requires !Traits::by_block || requires { g.scale_row_stride, g.scale_block_stride; };
};

// What a thread has of the operands, at one share.
template <class Traits> struct NormPiece {
  using T = typename Traits::T;
  using Values = RegisterTile<f32, Traits::width, Traits::runs>;

  Share<Traits::width, Traits::runs> share;
  RegisterTile<T, Traits::width, Traits::runs> x = {}, weight = {}, bias = {};

  TP_DEVICE void load_parameters(const auto& g) {
    if constexpr (Traits::weighted) weight = load(static_cast<const T*>(g.weight), share);
    if constexpr (Traits::biased) bias = load(static_cast<const T*>(g.bias), share);
  }

  // The sum is rounded before it is normalised, as it is where the addition is a kernel of its own.
  TP_DEVICE void add_to(T* residual) {
    x = convert<T>(map([](f32 x, f32 residual) { return x + residual; }, x, load(residual, share)));
    store(residual, share, x);
  }

  TP_DEVICE Values centred(f32 mean) const {
    if constexpr (Traits::centres) return masked(share, map([&](f32 x) { return x - mean; }, x));
    else return map([](f32 x) { return x; }, x);
  }

  TP_DEVICE Values result(f32 mean, f32 factor) const {
    auto affine = [&](f32 x, f32 weight, f32 bias) {
      if (Traits::weighted) x *= Traits::plus_one ? 1 + weight : weight;
      return Traits::biased ? x * factor + bias : x * factor;
    };
    return map(affine, centred(mean), weight, bias);
  }
};

// The pieces of one row: in registers from the start, or read again for each pass.
template <class Traits, class Arguments> struct NormRow : BlockRow<Traits, Traits::sharers> {
  using T = typename Traits::T;
  const Arguments& g;
  NormPiece<Traits> held;
  const T* source;

  TP_DEVICE NormRow(const Arguments& g, char* shared) : BlockRow<Traits, Traits::sharers>(g.columns, shared), g(g) {
    if (Traits::sharers < Traits::threads && this->index >= g.rows) this->columns = 0;
    source = this->template of<T>(g.x, g.ldx);
    grid_dependency_wait();
    launch_dependents();
    if constexpr (Traits::held) held = read(this->template share<Traits::runs>());
    if constexpr (Traits::adds) {
      T* residual = this->template of<T>(g.residual, g.columns);
      if constexpr (Traits::held) held.add_to(residual);
      else each([&](NormPiece<Traits> piece) { piece.add_to(residual); });
      source = residual;
    }
  }

  TP_DEVICE void each(auto visit) const {
    if constexpr (Traits::held) visit(held);
    else this->template sweep<Traits::runs>([&](auto share) { visit(read(share)); });
  }

  // Of term(piece) over the row.
  template <class Value> TP_DEVICE Value total(auto combine, auto term) const {
    Value own = {};
    each([&](const auto& piece) { own = combine(own, term(piece)); });
    return this->reduce(combine, own);
  }

 private:
  TP_DEVICE NormPiece<Traits> read(auto share) const {
    NormPiece<Traits> piece{share, load(source, share)};
    piece.load_parameters(g);
    return piece;
  }
};

template <class Traits> TP_DEVICE void store_norm(const auto& row, const auto& g, f32 mean, f32 factor, f32 largest) {
  using Out = typename Traits::Out;
  Out* y = row.template of<Out>(g.y, g.columns);
  f32 scale = 1;
  if constexpr (Traits::given_scale) scale = *static_cast<const f32*>(g.y_scale);
  if constexpr (Traits::by_row) {
    scale = scale_for<Out>(largest);
    if (thread_id() % Traits::sharers == 0 && row.columns) static_cast<f32*>(g.y_scale)[row.index] = scale;
  }
  row.each([&](const NormPiece<Traits>& piece) {
    auto values = piece.result(mean, factor);
    if constexpr (Traits::by_block) {
      f32* scales = row.template of<f32>(g.y_scale, g.scale_row_stride);
      RegisterTile<Out, Traits::width, Traits::runs> rounded;
      TP_UNROLL
      for (int run = 0; run < Traits::runs; ++run) {
        RegisterTile<f32, Traits::width> own = {{values.runs[run]}};
        rounded.runs[run] = quantise_group<Out, 128 / Traits::width>(own, scale).runs[0];
        u64 column = piece.share.column(run);
        if (column % 128 == 0 && piece.share.has(run)) scales[column / 128 * g.scale_block_stride] = scale;
      }
      store(y, piece.share, rounded);
    } else if constexpr (sizeof(Out) == 1) {
      store(y, piece.share, quantise<Out>(values, scale));
    } else {
      store(y, piece.share, convert<Out>(values));
    }
  });
}

template <class Traits, class Arguments> TP_DEVICE void norm(const Arguments& g, char* shared) {
  static_assert(NormInputs<Traits, Arguments>);
  f32 per_column = fast_reciprocal(f32(g.columns)), eps = f32(g.eps), mean = 0, factor = 1, largest = 0;
  NormRow<Traits, Arguments> row(g, shared);
  auto sum = [](const auto& piece) { return reduce(Sum{}, map([](f32 x) { return x; }, piece.x)); };
  auto squares = [&](const auto& piece) {
    return reduce(Sum{}, map([](f32 x) { return x * x; }, piece.centred(mean)));
  };
  auto peak = [&](const auto& piece) {
    return reduce(Max{}, map([](f32 x) { return size_of(x); }, piece.result(mean, factor)));
  };
  auto inverse_root = [&](f32 total) { return fast_exp2(-0.5f * fast_log2(total * per_column + eps)); };

  if constexpr (Traits::centres) mean = row.template total<f32>(Sum{}, sum) * per_column;
  if constexpr (Traits::normalises && Traits::by_row && !Traits::biased) {
    // The largest result is in proportion to the factor, so one reduction finds both.
    using Pair = Vector<f32, 2>;
    auto combine = [](Pair a, Pair b) { return Pair{{a[0] + b[0], maximum(a[1], b[1])}}; };
    Pair both =
        row.template total<Pair>(combine, [&](const auto& piece) { return Pair{{squares(piece), peak(piece)}}; });
    factor = inverse_root(both[0]);
    largest = both[1] * factor;
  } else {
    if constexpr (Traits::normalises) factor = inverse_root(row.template total<f32>(Sum{}, squares));
    if constexpr (Traits::by_row) largest = row.template total<f32>(Max{}, peak);
  }
  store_norm<Traits>(row, g, mean, factor, largest);
}

}  // namespace tile
