// The Hopper pipeline for 4-bit weights. They are wgmma's left operand, which may come from registers: each thread
// reads its fragments from the stage and widens them, while the tensor cores multiply those before.
// families/packed_weights.py gives the Traits and the tensor maps, and FRAGMENTS in scalings.py the weights' order.
#pragma once
#include "arch/widen_nvidia.hpp"
#include "pipelines/hopper_mainloop.hpp"

namespace tile {

template <class Traits>
concept PackedTraits = requires {
  typename Traits::Pipeline;  // PackedPipeline
  typename Traits::Weight;    // u4 or fp4
  typename Traits::Scale;     // T or e8m0
  Traits::group;              // weights along K that share a scale, or 0 for all
  Traits::zero_points;        // whether each scale has one; otherwise that of a u4 is 8
  Traits::stage_bytes;
  requires Traits::swap && Traits::block_k % 64 == 0;
};

// One step of a tile's weights. Under a gate, all of the gate's half comes before the other half.
template <PackedTraits Traits> struct PackedTile {
  using Scale = typename Traits::Scale;
  static constexpr int HALVES = Traits::Fused::GATED ? 2 : 1, ROWS = Traits::block_n / HALVES;
  static constexpr int GROUP = Traits::group ? Traits::group : 1 << 30, GROUPS = greater(Traits::block_k / GROUP, 1);
  // Of a half. TMA writes to multiples of 128 bytes.
  static constexpr int WEIGHT_BYTES = ROWS * Traits::block_k / 2, SCALE_BYTES = GROUPS * ROWS * sizeof(Scale);
  static constexpr int ZERO_BYTES = Traits::zero_points ? GROUPS * ROWS / 2 : 0;
  static constexpr int ZEROS_AT = WEIGHT_BYTES + ceil_div(SCALE_BYTES, 128) * 128;
  static constexpr int HALF_BYTES = ZEROS_AT + ceil_div(ZERO_BYTES, 128) * 128;
  static constexpr int LOADED_BYTES = HALVES * (WEIGHT_BYTES + SCALE_BYTES + ZERO_BYTES);

  char* base;

  // Rows `first` on of matrix `batch`, which has `rows` rows. Those of the second half lie `distance` further on.
  // `maps` has b_map, scale_map and, with zero points, zero_map.
  TP_DEVICE void load(const auto& maps, int batch, int rows, int first, int distance, int k, Mbarrier full,
                      u64 policy) const {
    TP_UNROLL
    for (int half = 0; half < HALVES; ++half) {
      char* to = base + half * HALF_BYTES;
      u32 row = first + half * distance, group = u32(k) / GROUP;
      load_box(to, maps.b_map, full, 0, u32(k) / 64, batch * (u32(rows) / 16) + row / 16, policy);
      load_box(to + WEIGHT_BYTES, maps.scale_map, full, row, group, batch);
      if constexpr (Traits::zero_points) load_box(to + ZEROS_AT, maps.zero_map, full, row / 2, group, batch);
    }
  }

  // A lane's share of the 16 rows from `row` on, by the 64 of K from `k` on.
  TP_DEVICE Vector<u32, 4> words(u32 row, int k, u32 lane) const {
    u32 strip = row % ROWS / 16 * (8 * Traits::block_k);
    return *reinterpret_cast<const Vector<u32, 4>*>(half_of(row) + strip + k * 8 + lane * 16);
  }

  // The scale and zero point of one row at `k`, each twice over in a word.
  TP_DEVICE u32 scale(u32 row, int k) const {
    u32 bits = reinterpret_cast<const Scale*>(half_of(row) + WEIGHT_BYTES)[k / GROUP * ROWS + row % ROWS].bits;
    return bits * (sizeof(Scale) == 1 ? 0x00800080 : 0x00010001);
  }
  TP_DEVICE u32 zero(u32 row, int k) const {
    u32 nibble = 8;
    if constexpr (Traits::zero_points)
      nibble = u8(half_of(row)[ZEROS_AT + k / GROUP * ROWS / 2 + row % ROWS / 2]) >> row % 2 * 4;
    return biased_pair<typename Traits::T>(nibble * 0x00010001);
  }

 private:
  TP_DEVICE const char* half_of(u32 row) const { return base + (HALVES > 1 ? row / ROWS * HALF_BYTES : 0); }
};

template <class Traits>
  requires PackedTraits<Traits>
struct TmaStage<Traits> {
  using A = SharedTile<typename Traits::T, Traits::block_m, Traits::block_k>;
  using B = PackedTile<Traits>;
  static constexpr int BYTES = A::BYTES + B::LOADED_BYTES;
  static_assert(A::BYTES + B::HALVES * B::HALF_BYTES <= Traits::stage_bytes && Traits::stage_bytes % 1024 == 0);

  A a;
  B b;
  TP_DEVICE TmaStage(char* shared, u32 index) : a{shared + index * Traits::stage_bytes}, b{a.base + A::BYTES} {}
};

template <class Traits> struct PackedPipeline : TmaPipeline<Traits> {
  using Base = TmaPipeline<Traits>;
  using Base::Base, Base::ring, Base::shared;
  using Atom = typename Traits::Atom;

  // The scales and zero points of a lane's two rows, which are 8 apart.
  struct Factors {
    u32 scales[2], zeros[2];

    Factors() = default;
    TP_DEVICE Factors(const PackedTile<Traits>& tile, u32 row, int k)
        : scales{tile.scale(row, k), tile.scale(row + 8, k)}, zeros{tile.zero(row, k), tile.zero(row + 8, k)} {}

    TP_DEVICE Vector<u32, 4> widen(u32 word) const {
      Vector<u32, 4> fragment;
      TP_UNROLL
      for (int i = 0; i < 4; ++i)
        fragment[i] = widen_pair<typename Traits::T>(typename Traits::Weight{}, word, i, zeros[i % 2], scales[i % 2]);
      return fragment;
    }
  };

  template <class Product> TP_DEVICE void consume(Product& product, const auto&, Slice slice, auto issued) {
    // Two sets of fragments take turns, since wgmma reads its registers until it is done. Each has BATCH multiplies
    // for each of the product's slabs: fewer where the accumulators leave little room.
    constexpr int DOWN = Product::DOWN, BATCH = Traits::block_k % 128 == 0 && DOWN * Atom::VALUES <= 64 ? 4 : 2;
    Vector<u32, 4> fragments[2][DOWN][BATCH], words[DOWN];
    Factors factors[DOWN];
    u32 lane = thread_id() % 32, warp_row = product.first_row + uniform(thread_id() / 32 % 4) * 16, previous = 0;
    product.clear();
    for (u32 step = 0; step < slice.count; ++step) {
      typename Base::Stage stage(shared, ring.index);
      ring.await_full();
      TP_UNROLL
      for (int turn = 0; turn < Traits::block_k / 16 / BATCH; ++turn) {
        auto& own = fragments[turn % 2];
        TP_UNROLL
        for (int down = 0; down < DOWN; ++down) {
          // A warp past the end of a short tile repeats the last rows, and nobody stores its results.
          u32 row = lesser<u32>(warp_row + down * Product::SLAB_ROWS, Traits::block_n - 16);
          if (turn * BATCH % 4 == 0) words[down] = stage.b.words(row, turn * BATCH * 16, lane);
          TP_UNROLL
          for (int j = 0; j < BATCH; ++j) {
            int k = (turn * BATCH + j) * 16;
            if (k % PackedTile<Traits>::GROUP == 0) factors[down] = Factors(stage.b, row + lane / 4, k);
            own[down][j] = factors[down].widen(words[down][k / 16 % 4]);
          }
        }
        product.fence_operands();
        Atom::begin();
        TP_UNROLL
        for (int j = 0; j < BATCH; ++j) {
          auto right = make_descriptor(stage.a, 0, (turn * BATCH + j) * 16);
          TP_UNROLL
          for (int down = 0; down < DOWN; ++down) Atom::multiply(product.acc[down][0], own[down][j], right);
        }
        Atom::commit();
        Atom::template await<1>();
        if (turn == 0 && step > 0) ring.release(previous);
      }
      previous = ring.index;
      ring.advance();
    }
    issued();
    Atom::template await<0>();
    if (slice.count > 0) ring.release(previous);
    product.fence_operands();
  }
};

}  // namespace tile
