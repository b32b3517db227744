// The main loop of a matrix product on any target; families/tiled.py gives its Traits.
// An operation supplies the Work of one tile: the views a() and b(), their depth(), and the output().
// The grid is (tiles, parts of K). When K is split, a second kernel sums the parts.
// A Work that a scheduler dealt out also has its `slice` of K, and its own store<Value>(product, sums, shared).
#pragma once
#include "epilogues/partials.hpp"
#include "pipelines/prefetch.hpp"
#include "compute/recompute.hpp"
#include "schedulers/order.hpp"
#include "pipelines/contraction_traits.hpp"

namespace tile {

template <class Traits, class Arguments>
concept TiledInputs = ContractionTraits<Traits> && requires(Arguments g) {
  typename Traits::Pipeline;              // how tiles reach shared memory; see prefetch.hpp
  Traits::threads, Traits::shared_bytes;  // of a block
  Traits::warps_m;                        // waves down M
  Traits::aligned;                        // A and B come in whole, aligned chunks of 16 bytes
  Traits::band;  // rows of tiles that are walked together. On a GPU that has them, g.chiplets share the tiles out
  Traits::split, Traits::reduce_rows;  // whether K is split, and the rows that a block of the second kernel sums
  requires !Traits::split || requires { g.workspace, g.split_k; };
};

template <class Traits, class Output> using sum_of = choose<Output::BY_BLOCK, f32, typename Traits::Atom::Value>;

template <class Traits, class Work> TP_DEVICE void contract(const Work& work, const auto& arguments, char* shared) {
  static_assert(TiledInputs<Traits, decltype(arguments)>);
  using Output = decltype(work.output());
  using Value = sum_of<Traits, Output>;
  using Sums = Product<typename Traits::Atom, Traits::block_m, Traits::block_n, Traits::warps_m,
                       Traits::threads / Traits::Atom::LANES / Traits::warps_m>;
  static_assert(Sums::THREADS == Traits::threads && Sums::SLAB_ROWS * Traits::block_n * 4 <= Traits::shared_bytes);

  Slice slice{0, u32(ceil_div<u64>(work.depth(), Traits::block_k))};
  if constexpr (Traits::split) slice = even_slice(slice.count, block_id(1), arguments.split_k);
  constexpr bool DEALT = requires { work.slice; };
  if constexpr (DEALT) slice = work.slice;

  Sums product;
  auto run = [&](auto&&... consumer) {
    i64 k = i64(slice.first) * Traits::block_k;
    Traits::Pipeline::template run<Traits>(work.a(), work.b(), k, slice.count, shared, consumer...);
  };
  auto store = [&](const auto& sums) {
    launch_dependents();
    Output output = work.output();
    if constexpr (Traits::split) {
      u64 slot = u64(block_id()) * arguments.split_k + block_id(1);
      Partials<Value, Traits::block_m, Traits::block_n, Output> partials(output, arguments.workspace, slot);
      store_product<Value>(product, sums, partials, shared);
    } else if constexpr (DEALT) {
      work.template store<Value>(product, sums, shared);
    } else {
      store_product<Value>(product, sums, output, shared);
    }
  };

  // Such a pipeline places the matrix instructions itself; see phased.hpp.
  constexpr bool MULTIPLIES = requires { Traits::Pipeline::MULTIPLIES; };
  if constexpr (MULTIPLIES && Output::BY_BLOCK) {
    Totals<Sums> totals;
    run(product, totals, work.output());
    store(totals.acc);
  } else if constexpr (MULTIPLIES) {
    run(product);
    store(product.acc);
  } else if constexpr (Output::BY_BLOCK) {
    static_assert(128 % Traits::block_k == 0);
    Totals<Sums> totals;
    Output output = work.output();
    run([&](const auto& a, const auto& b, i64 k) {
      product.multiply(a, b);
      Sums::each([&](int down, int across, int i) {
        // An atom lies inside one block of columns, unless a gate shifts its half.
        int column = Output::GATED ? product.column(across, i) : product.first_column + across * Traits::Atom::N;
        f32 factor = output.template block_factor<Traits::block_n>(product.row(down, i), column, k);
        totals.acc[down][across][i] += f32(product.acc[down][across][i]) * factor;
        product.acc[down][across][i] = 0;
      });
    });
    store(totals.acc);
  } else {
    run([&](const auto& a, const auto& b, i64) { product.multiply(a, b); });
    if constexpr (requires { work.recompute(0, 0, slice); }) recompute_nans(product, work, slice);
    store(product.acc);
  }
}

// The grid is (tiles, slices of reduce_rows rows).
template <class Traits, class Work> TP_DEVICE void reduce_parts(const Work& work, const auto& arguments) {
  using Output = decltype(work.output());
  Output output = work.output();
  Partials<sum_of<Traits, Output>, Traits::block_m, Traits::block_n, Output> partials(
      output, arguments.workspace, u64(block_id()) * arguments.split_k);
  partials.template reduce<Traits::reduce_rows, Traits::threads, Traits::reduce_depth>(arguments.split_k);
}

}  // namespace tile
