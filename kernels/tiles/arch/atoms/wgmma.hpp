// Hopper tensor cores: a warpgroup multiplies 64 x N asynchronously, straight from shared tiles.
#pragma once
#include "arch/atoms/mma_sync.hpp"

namespace tile {

// An asm statement cannot take an array, so families/wgmma.py writes one specialisation for each width in use.
template <class T, int N> struct WgmmaInstruction;

// How wgmma finds a piece of a shared tile, whose base must be a multiple of 1024.
template <bool KMajor> struct Descriptor {
  u64 bits;
};

template <class Tile> TP_DEVICE Descriptor<Tile::K_MAJOR> make_descriptor(const Tile& tile, int first, int k) {
  static_assert(Tile::PANEL_BYTES >= 32 && (Tile::K_MAJOR || sizeof(typename Tile::Element) == 2));
  constexpr u32 SWIZZLE = Tile::PANEL_BYTES == 128 ? 1 : Tile::PANEL_BYTES == 64 ? 2 : 3;
  constexpr u32 NEXT_PANEL = Tile::K_MAJOR ? 1 : Tile::LINES * Tile::PANEL_BYTES / 16;
  constexpr u32 NEXT_EIGHT_LINES = 8 * Tile::PANEL_BYTES / 16;
  // Rows and K come in whole eights, where the swizzle is zero, so the offsets add up and mostly fold to constants.
  u32 low = (shared_address(tile.base) & 0x3ffff) / 16 + Tile::offset(first / 8 * 8, 0) / 16 + Tile::offset(0, k) / 16;
  return {u64(low + (NEXT_PANEL << 16)) | u64(NEXT_EIGHT_LINES | SWIZZLE << 30) << 32};
}

// Makes ordinary writes to shared memory visible to wgmma and TMA.
TP_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8x8 blocks of 16-bit results. Each lane names one row of 16 bytes.
template <bool Transpose = false> TP_DEVICE void store_matrices(void* row, u32 a, u32 b, u32 c, u32 d) {
#define TP_STMATRIX(suffix)                                                      \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix                            \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
               "r"(a), "r"(b), "r"(c), "r"(d)                                    \
               : "memory")
  if constexpr (Transpose) TP_STMATRIX(".trans");
  else TP_STMATRIX("");
#undef TP_STMATRIX
}

template <class T, int Columns> struct Wgmma : TensorCoreLayout {
  static constexpr int M = 64, N = Columns, K = 32 / sizeof(T), LANES = 128, VALUES = N / 2;
  using Value = accumulator_of<T>;
  using Accumulator = Vector<Value, VALUES>;
  using Fragment = Vector<u32, 4>;

  template <class Tile> static TP_DEVICE auto load_a(const Tile& tile, int first, int k, int) {
    return make_descriptor(tile, first, k);
  }
  template <class Tile> static TP_DEVICE auto load_b(const Tile& tile, int first, int k, int) {
    return make_descriptor(tile, first, k);
  }

  // Overwrites c unless `add`.
  template <bool AK, bool BK>
  static TP_DEVICE void multiply(Accumulator& c, Descriptor<AK> a, Descriptor<BK> b, bool add = true) {
    WgmmaInstruction<T, N>::template from_shared<!AK, !BK>(c, a.bits, b.bits, add);
  }
  // A from registers, laid out as mma.sync's.
  template <bool BK>
  static TP_DEVICE void multiply(Accumulator& c, const Vector<u32, 4>& a, Descriptor<BK> b, bool add = true) {
    WgmmaInstruction<T, N>::template from_registers<!BK>(c, a, b.bits, add);
  }

  static TP_DEVICE void publish() { fence_async_proxy(); }
  static TP_DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static TP_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  template <int Pending> static TP_DEVICE void await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  }
  static TP_DEVICE void end() {
    commit();
    await<0>();
  }

  // Keeps the compiler from moving uses of c across `begin` or `await`.
  static TP_DEVICE void fence_operands(Accumulator& c) {
    TP_UNROLL
    for (int i = 0; i < VALUES; ++i)
      if constexpr (same<Value, f32>) asm volatile("" : "+f"(c[i])::"memory");
      else asm volatile("" : "+r"(c[i])::"memory");
  }
};

}  // namespace tile
