// Schedulers: which tile, and which part of K, a block works on.
#pragma once
#include "core.hpp"

namespace tile {

// Division is slow enough to delay a short kernel's first load, so the host sends floor(2^62 / divisor) + 1.
// Exact for values under 2^31.
TP_DEVICE u32 divide(u32 value, u64 reciprocal) {
  return (value * (reciprocal >> 32) + (value * u64(u32(reciprocal)) >> 32)) >> 30;
}

struct Place {
  u32 batch, down, across;
};

// AMD's chiplets take blocks in turn, and each has an L2 cache of its own. This gives each one a run of adjacent tiles.
TP_DEVICE u32 chiplet_order(u32 index, u32 count, u32 chiplets) {
  u32 chiplet = index % chiplets;
  return chiplet * (count / chiplets) + lesser(chiplet, count % chiplets) + index / chiplets;
}

TP_DEVICE u32 chiplets_of(const auto& arguments) {
  if constexpr (requires { arguments.chiplets; }) return arguments.chiplets;
  else return 1;
}

// Walks bands of `band` tile rows column by column, so that the blocks that run together share operands in the cache.
TP_DEVICE Place grouped_order(u32 index, u32 tiles_m, u32 tiles_n, u32 band, u32 chiplets = 1) {
  u32 batch = index / (tiles_m * tiles_n);
  index = chiplet_order(index - batch * tiles_m * tiles_n, tiles_m * tiles_n, chiplets);
  band = lesser(band, tiles_m);
  u32 first = index / (band * tiles_n) * band, height = lesser(band, tiles_m - first);
  index -= first * tiles_n;
  return {batch, first + index % height, index / height};
}

// families/order.py gives these.
template <class Arguments>
concept OrderArguments = requires(Arguments g) {
  g.groups_m, g.band;                              // rows of tiles, and how many of them are a band
  g.per_batch, g.per_band, g.by_batch, g.by_band;  // tiles in each, with reciprocals
  g.by_height, g.by_last_height;                   // reciprocals of a band's rows, and of the last band's
};

// grouped_order without divisions.
TP_DEVICE Place fast_grouped_order(u32 index, const OrderArguments auto& order) {
  u32 batch = divide(index, order.by_batch);
  index -= batch * u32(order.per_batch);
  u32 band = divide(index, order.by_band), first = band * u32(order.band);
  index -= band * u32(order.per_band);
  bool whole = first + u32(order.band) <= u32(order.groups_m);
  u32 across = divide(index, whole ? order.by_height : order.by_last_height);
  return {batch, first + index - across * (whole ? u32(order.band) : u32(order.groups_m) - first), across};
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
