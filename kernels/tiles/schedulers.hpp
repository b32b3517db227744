// Schedulers: which tile, and which part of K, a block works on.
#pragma once
#include "core.hpp"

namespace tile {

struct Place {
  u32 batch, down, across;
};

// Walks bands of `band` tile rows column by column, so that the blocks that run together share operands in the cache.
TP_DEVICE Place banded_order(u32 index, u32 tiles_m, u32 tiles_n, u32 band) {
  u32 batch = index / (tiles_m * tiles_n);
  index -= batch * tiles_m * tiles_n;
  band = lesser(band, tiles_m);
  u32 first = index / (band * tiles_n) * band, height = lesser(band, tiles_m - first);
  index -= first * tiles_n;
  return {batch, first + index % height, index / height};
}

struct Slice {
  u32 first, count;
};

// Part `index` of `steps` K steps cut into `parts`, as evenly as can be. A part may be empty.
TP_DEVICE Slice even_slice(u32 steps, u32 index, u32 parts) {
  u32 each = steps / parts, longer = steps % parts;
  return {index * each + lesser(index, longer), each + (index < longer)};
}

}  // namespace tile
