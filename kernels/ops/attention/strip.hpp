// Stores a warpgroup's results. Each warp regroups its rows through a strip of shared memory, so that lanes write whole
// runs of a line.
#pragma once
#include "arch/atoms/wgmma.hpp"
#include "ops/attention/results.hpp"

namespace tile {

// A warp's 16 rows of `sums`, times each row's factor. line_of(row) gives where the sums' first column goes, as a Line.
// Columns of them exist, and a strip is Panel wide.
template <class Out, int Columns, int Panel, class Sums>
TP_DEVICE void store_strips(char* strips, const Sums& sums, const f32 (&factors)[2], auto line_of) {
  constexpr int SHARERS = Panel / 8, ROUNDS = SHARERS / 2, ATOM = Sums::Atom::N;
  int lane = thread_id() % 32, warp = thread_id() / 32, own = lane % SHARERS * 8;
  SharedTile<Out, 16, Panel> strip{strips + warp * 16 * Panel * sizeof(Out)};
  Line<Out> lines[ROUNDS];
  TP_UNROLL
  for (int i = 0; i < ROUNDS; ++i) lines[i] = line_of(sums.first_row + warp % 4 * 16 + (i * 32 + lane) / SHARERS);
  TP_UNROLL
  for (int first = 0; first < Columns; first += Panel) {
    __syncwarp();
    TP_UNROLL
    for (int column = first; column < lesser(first + Panel, Columns); column += 16) {
      Vector<f32, 8> results;
      TP_UNROLL
      for (int i = 0; i < 8; ++i) results[i] = sums.acc[0][column / ATOM][column % ATOM / 2 + i] * factors[i / 2 % 2];
      auto words = bit_cast<Vector<u32, 4>>(narrow<Out>(results));
      store_matrices(strip.at(lane % 16, column - first + lane / 16 * 8), words[0], words[1], words[2], words[3]);
    }
    __syncwarp();
    TP_UNROLL
    for (int i = 0; i < ROUNDS; ++i) {
      auto chunk = *reinterpret_cast<const uint4*>(strip.at((i * 32 + lane) / SHARERS, own));
      if (lines[i].exists && (first + Panel <= Columns || first + own < Columns))
        __stwb(reinterpret_cast<uint4*>(lines[i].address + own + first), chunk);
    }
  }
}

// A tile's results, of which this warpgroup has Columns. stats_of(r) gives those of a lane's row.
template <int Columns, int Panel, class Traits, class Sums>
TP_DEVICE void store_through_strips(const auto& a, const AttentionTile<Traits>& tile, char* strips, const Sums& sums,
                                    auto stats_of) {
  if constexpr (Traits::merged) {
    if (tile.is_split()) return store_part(a, tile, sums, stats_of);
  }
  f32 factors[2];
  TP_UNROLL
  for (int r = 0; r < 2; ++r)
    factors[r] =
        result_of(a, tile, LaneRows<Sums>::row(sums, r)).finish(stats_of(r), LaneRows<Sums>::origin(sums) == 0);
  store_strips<typename Traits::Out, Columns, Panel>(strips, sums, factors, [&](int row) {
    auto result = result_of(a, tile, row);
    return Line<typename Traits::Out>{result.out() + sums.first_column, result.exists()};
  });
}

}  // namespace tile
