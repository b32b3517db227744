// Convolution on any target.
#pragma once
#include "ops/conv/reduce.hpp"
#include "ops/conv/tile.hpp"
#include "pipelines/tiled_mainloop.hpp"

namespace tile {

template <class Traits, class Arguments> TP_DEVICE void conv(const Arguments& arguments, char* shared) {
  auto work =
      ConvTile<Traits, Arguments>::at(arguments, chiplet_order(block_id(), arguments.tiles, chiplets_of(arguments)));
  grid_dependency_wait();
  contract<Traits>(work, arguments, shared);
}

template <class Traits, class Arguments> TP_DEVICE void conv_reduce(const Arguments& arguments, char* shared) {
  auto work =
      ConvTile<Traits, Arguments>::at(arguments, chiplet_order(block_id(), arguments.tiles, chiplets_of(arguments)));
  grid_dependency_wait();
  if constexpr (decltype(work)::WEIGHT) {
    auto output = work.output();
    Partials<f32, Traits::block_m, Traits::block_n, decltype(output)> partials(output, arguments.workspace,
                                                                               u64(block_id()) * arguments.split_k);
    reduce_many<Traits, Traits::threads>(partials, arguments.split_k, shared);
  } else {
    reduce_parts<Traits>(work, arguments);
  }
}

}  // namespace tile
