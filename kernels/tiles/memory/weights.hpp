// A matrix of weights [N, K] in any format: where its elements, scales and zero points lie.
#pragma once
#include "arch/unpack.hpp"

namespace tile {

// families/weights.py spells one for each Quantisation. A group's side of 0 is the whole matrix's; Scale may be void.
template <class StoredType, class ScaleType, int GroupRows, int GroupDepth, bool ZeroPoints, bool Fragments>
struct WeightFormat {
  using Stored = StoredType;
  using Scale = choose<same<ScaleType, void>, f32, ScaleType>;
  enum { GROUP_ROWS = GroupRows, GROUP_DEPTH = GroupDepth, PER_WORD = per_word<Stored>() };
  enum { SCALED = !same<ScaleType, void>, ZERO_POINTS = ZeroPoints, FRAGMENTS = Fragments };
  enum { STRIPS = false, SCALES_TRANSPOSED = Fragments };
};

// See strips.hpp.
template <class Plain, bool ScalesTransposed> struct InStrips : Plain {
  enum { STRIPS = true, SCALES_TRANSPOSED = ScalesTransposed };
};

template <class Format, class Arguments>
concept WeightArguments = requires(Arguments g) {
  g.b;
  requires !Format::SCALED || requires { g.scale_b; };
  requires !Format::ZERO_POINTS || requires { g.zero_b; };
};

// One group's scale and zero point as they were loaded, so that nothing waits for them until they are used.
template <class Format> struct GroupFactors {
  typename Format::Scale stored_scale;
  u8 zero_pair, zero_shift;

  TP_DEVICE f32 scale() const { return Format::SCALED ? to_float(stored_scale) : 1; }
  TP_DEVICE u32 zero() const {
    return Format::ZERO_POINTS ? zero_pair >> zero_shift & 15 : same<typename Format::Stored, u4> ? 8 : 0;
  }
};

template <class Format> struct WeightMatrix {
  const u32* words;
  const typename Format::Scale* scales = nullptr;
  const u8* zeros = nullptr;
  u32 first_zero = 0;  // 1 if the matrix's zero points start in the middle of a byte
  u32 rows, depth, groups_down, groups_along;

  // Matrix `batch` of g.b, which starts at element `first`.
  template <class Arguments>
    requires WeightArguments<Format, Arguments>
  TP_DEVICE WeightMatrix(const Arguments& g, u32 batch, i64 first, u32 rows, u32 depth)
      : words(static_cast<const u32*>(g.b) + u64(first) / Format::PER_WORD),
        rows(rows),
        depth(depth),
        groups_down(group_of<Format::GROUP_ROWS>(rows - 1) + 1),
        groups_along(group_of<Format::GROUP_DEPTH>(depth - 1) + 1) {
    u64 first_group = u64(batch) * (groups_down * groups_along);
    if constexpr (Format::SCALED) scales = static_cast<const typename Format::Scale*>(g.scale_b) + first_group;
    if constexpr (Format::ZERO_POINTS) {
      zeros = static_cast<const u8*>(g.zero_b) + first_group / 2;
      first_zero = first_group % 2;
    }
  }

  TP_DEVICE GroupFactors<Format> factors(u32 row, u32 k) const {
    u32 down = group_of<Format::GROUP_ROWS>(row), along = group_of<Format::GROUP_DEPTH>(k);
    u32 group = Format::SCALES_TRANSPOSED ? along * groups_down + down : down * groups_along + along;
    GroupFactors<Format> found{};
    if constexpr (Format::SCALED) found.stored_scale = scales[group];
    if constexpr (Format::ZERO_POINTS) {
      found.zero_pair = zeros[(first_zero + group) / 2];
      found.zero_shift = (first_zero + group) % 2 * 4;
    }
    return found;
  }

 private:
  template <u32 Size> static TP_DEVICE u32 group_of(u32 index) {
    if constexpr (Size == 0) return 0;
    else return index / Size;
  }
};

}  // namespace tile
