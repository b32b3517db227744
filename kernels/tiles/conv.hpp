// Convolution on any target.
#pragma once
#include "contraction.hpp"
#include "conv/tile.hpp"

namespace tile {

template <class Traits, class Arguments> TP_DEVICE void conv(const Arguments& arguments, char* shared) {
  auto work = ConvTile<Traits, Arguments>::at(arguments, chiplet_order(block_id(), arguments.tiles, chiplets_of(arguments)));
  await_previous_kernel();
  contract<Traits>(work, arguments, shared);
}

template <class Traits, class Arguments> TP_DEVICE void conv_reduce(const Arguments& arguments, char*) {
  auto work = ConvTile<Traits, Arguments>::at(arguments, chiplet_order(block_id(), arguments.tiles, chiplets_of(arguments)));
  await_previous_kernel();
  reduce_parts<Traits>(work, arguments);
}

}  // namespace tile
