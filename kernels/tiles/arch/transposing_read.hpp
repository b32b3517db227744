// gfx950's transposing read from LDS, ds_read_b64_tr_b16.
#pragma once
#include "core.hpp"

namespace tile {

// Each 16 lanes read four lines of sixteen 16-bit elements. Lane i names the four elements from `column(i)` on in line
// `line(i)`, and gets column i of all four lines. The whole wave must call it, with addresses that are multiples of 8.
struct TransposingRead {
  static TP_DEVICE constexpr u32 line(u32 lane) { return lane % 16 / 4; }
  static TP_DEVICE constexpr u32 column(u32 lane) { return lane % 4 * 4; }

  // A column of eight lines, which are `pitch` bytes apart.
  static TP_DEVICE Words eight(const char* at, u32 pitch) {
    auto low = four(at), high = four(at + 4 * pitch);
    return {low[0], low[1], high[0], high[1]};
  }

 private:
  static TP_DEVICE Vector<u32, 2> four(const char* at) {
    using Shorts = short __attribute__((ext_vector_type(4)));
    using Shared = __attribute__((address_space(3))) Shorts*;
#ifdef __gfx950__
    return bit_cast<Vector<u32, 2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((Shared)at));
#else
    __builtin_trap();
#endif
  }
};

}  // namespace tile
