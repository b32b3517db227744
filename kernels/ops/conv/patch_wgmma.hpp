// Shows a patch to wgmma. With no swizzle it takes any steps between its blocks of 8 rows by 16 bytes.
#pragma once
#include "arch/atoms/wgmma.hpp"
#include "ops/conv/patch.hpp"

namespace tile {

template <class T, int Rows, int Filter, int Stride, int Run>
TP_DEVICE Descriptor<true> make_descriptor(const PatchTile<T, Rows, Filter, Stride, Run>& patch, int first, int k) {
  u32 start = (shared_address(patch.at(first / 8 * 8, k)) & 0x3ffff) / 16;
  return {u64(start | patch.CHUNK_STEP / 16 << 16) | u64(patch.DOWN_STEP / 16) << 32};
}

}  // namespace tile
