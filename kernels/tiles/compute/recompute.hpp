// For kernels that fill their tiles with zeros which are no part of the problem. A matrix core cannot skip those, and
// an infinity times one of them is NaN. A finite result is right as it is, so only a NaN is worked out again.
#pragma once
#include "core.hpp"

namespace tile {

TP_DEVICE bool is_nan(f32 x) { return x != x; }

// Replaces each NaN among a product's results with work.recompute(row, column, slice), which leaves the added zeros
// out.
template <class Product> TP_DEVICE void recompute_nans(Product& product, const auto& work, auto slice) {
  constexpr int VALUES = Product::Atom::VALUES, ACROSS = Product::ACROSS;
  bool any = false;
  Product::each([&](int down, int across, int i) { any |= is_nan(product.acc[down][across][i]); });
  if (__builtin_expect(!any, 1)) return;

  if constexpr (platform() == Platform::host) {
    return Product::each([&](int down, int across, int i) {
      if (is_nan(product.acc[down][across][i]))
        product.acc[down][across][i] = work.recompute(product.row(down, i), product.column(across, i), slice);
    });
  }
  // A GPU's registers cannot be indexed, so each turn picks its own out of them all. The slow sum is then compiled only
  // once.
  TP_NO_UNROLL
  for (int index = 0; index < Product::DOWN * ACROSS * VALUES; ++index) {
    auto at_index = [&](auto visit) {
      Product::each([&](int down, int across, int i) {
        visit(product.acc[down][across], i, (down * ACROSS + across) * VALUES + i == index);
      });
    };
    bool spoilt = false;
    at_index([&](auto& acc, int i, bool chosen) { spoilt |= chosen && is_nan(acc[i]); });
    if (!spoilt) continue;
    int row = product.row(index / VALUES / ACROSS, index % VALUES),
        column = product.column(index / VALUES % ACROSS, index % VALUES);
    f32 sum = work.recompute(row, column, slice);
    at_index([&](auto& acc, int i, bool chosen) { acc[i] = chosen ? sum : acc[i]; });
  }
}

}  // namespace tile
