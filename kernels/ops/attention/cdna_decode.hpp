// Attention for a few queries on CDNA. Each key is used once, so a wave loads 32 of them straight into registers, and
// requests each half of the next 32 as soon as it has turned that half of these into fragments.
// The waves share out a step's keys, and meet only at the end. Latent values are too wide for one wave, so there they
// share out the columns of the same keys, and add up their parts of the scores.
#pragma once
#include "arch/atoms/matrix_core.hpp"
#include "compute/lazy_softmax.hpp"
#include "ops/attention/cdna_keys.hpp"
#include "ops/attention/join.hpp"
#include "ops/attention/plan.hpp"

namespace tile {

// Columns columns of V. A lane loads SPAN adjacent ones of the eight keys whose weights it has, so the jth of them
// make a fragment with no help from another lane. That atom's results are every SPANth column.
template <class Traits, int Columns> struct ValueRegisters {
  using Atom = typename Traits::Atom;
  using Lines = KeyLines<Traits, Traits::v_dim>;
  static constexpr int SPAN = lesser(Columns / 16, 8), PASSES = Columns / (16 * SPAN);
  using Piece = typename Lines::template Piece<SPAN>;

  // The results of a pass's atoms, in the order of their columns.
  struct Gathered : Atom {
    static constexpr int N = 16 * SPAN, VALUES = 4 * SPAN;
    using Accumulator = Vector<f32, VALUES>;
    static TP_DEVICE constexpr int column(int lane, int i) { return lane / 16 * VALUES + i; }
  };

  Lines lines;
  u32 lane, first_column;
  Piece staged[PASSES][8];

  TP_DEVICE u32 key(int n) const { return n / 4 * 16 + lane / 16 * 4 + n % 4; }
  TP_DEVICE u32 column(int pass) const { return (pass * 16 + lane % 16) * SPAN; }

  TP_DEVICE void fetch(int half, KeyGroup group) {
    each_constant<0, 4 * PASSES>([&](int i) {
      u32 offset = lines.offset(key(i / PASSES), first_column + column(i % PASSES));
      staged[i % PASSES][4 * half + i / PASSES] = lines.of(group).template load<Piece>(offset, 0);
    });
  }

  // One half of the keys of every atom's fragment.
  TP_DEVICE void transpose(int half, Words (&fragments)[Columns / 16]) const {
    each_constant<0, Columns / 8>([&](int n) {
      int atom = n / 2, word = 2 * half + n % 2;
      auto& keys = staged[atom / SPAN];
      fragments[atom][word] = pinned(Lines::across(keys[2 * word], keys[2 * word + 1], atom % SPAN));
    });
  }

  template <class Results> static TP_DEVICE Results gathered(const auto& sums) {
    Results results;
    each_constant<0, Columns / 4>([&](int n) {
      int atom = n / 4, i = n % 4;
      results.acc[0][atom / SPAN][SPAN * i + atom % SPAN] = sums.acc[0][atom][i];
    });
    return results;
  }
};

// K as fragments. A load is 16 bytes of each of 16 keys, and the queries' columns come in the same order.
template <class Traits> struct KeyRegisters {
  using Atom = typename Traits::Atom;
  using Lines = KeyLines<Traits, Traits::head_dim>;
  static constexpr int WIDTH = 16 / sizeof(typename Traits::KV), LOADS = Traits::head_tile / (4 * WIDTH);
  static constexpr int DEEP = Traits::head_tile / 32, PER_LOAD = DEEP / LOADS;
  using Piece = typename Lines::template Piece<WIDTH>;

  Lines lines;
  u32 lane;
  typename Atom::Fragment queries[DEEP];
  Piece staged[2][LOADS];

  TP_DEVICE KeyRegisters(const auto& a, const AttentionTile<Traits>& tile, u32, u32 lane, char*)
      : lines(tile, {a.k, a.k_batch, a.k_token, a.k_head}), lane(lane) {
    each_constant<0, DEEP>(
        [&](int i) { queries[i] = query_fragment(a, tile, lane % 16, column(i / PER_LOAD) + i % PER_LOAD * 8); });
  }
  TP_DEVICE u32 column(int load) const { return (4 * load + lane / 16) * WIDTH; }

  TP_DEVICE void fetch(int half, KeyGroup group) {
    each_constant<0, LOADS>(
        [&](int i) { staged[half][i] = lines.of(group).template load<Piece>(lines.offset(lane % 16, column(i)), 0); });
  }

  // A half's scores take three calls. After the first, its registers can be loaded again.
  TP_DEVICE void take(int half, auto& scores, const auto&) const {
    each_constant<0, DEEP>([&](int i) {
      Words keys = Lines::chunk(staged[half][i / PER_LOAD], i % PER_LOAD);
      Atom::multiply(scores.acc[0][half], queries[i], bit_cast<typename Atom::Fragment>(keys));
    });
  }
  TP_DEVICE void multiply(int, auto&) const {}
  TP_DEVICE void join(auto&) const {}
};

// A wave's part of latent keys: its columns of the values, which pass through LDS of its own to become fragments,
// and a quarter of what follows the values.
template <class Traits> struct LatentKeys {
  using Atom = typename Traits::Atom;
  using Lines = KeyLines<Traits, Traits::head_dim>;
  using Fragment = typename Atom::Fragment;
  using Piece = typename Lines::template Piece<4>;
  using Part = typename Atom::Accumulator;
  static constexpr int COLUMNS = Traits::v_tile / 4, DEEP = COLUMNS / 32;
  using Tile = SharedTile<typename Traits::T, 32, COLUMNS>;
  static_assert(Traits::warps == 4 && Traits::head_tile == Traits::v_tile + 64);
  static_assert(4 * Tile::BYTES + 2 * 8 * 64 * sizeof(Part) <= Traits::shared_bytes);

  Lines lines;
  u32 wave, lane, rotary_column, parity = 0;
  char* shared;
  Fragment queries[DEEP], rotary_queries, keys[DEEP];
  Piece staged[2];

  TP_DEVICE LatentKeys(const auto& a, const AttentionTile<Traits>& tile, u32 wave, u32 lane, char* shared)
      : lines(tile, {a.k, a.k_batch, a.k_token, a.k_head}), wave(wave), lane(lane), shared(shared) {
    each_constant<0, DEEP>(
        [&](int i) { queries[i] = query_fragment(a, tile, lane % 16, wave * COLUMNS + 32 * i + lane / 16 * 8); });
    // Sixteen columns fill half a fragment.
    rotary_column = Traits::v_tile + wave * 16 + lane / 16 * 4;
    Words eight = bit_cast<Words>(query_fragment(a, tile, lane % 16, rotary_column / 8 * 8));
    rotary_queries = bit_cast<Fragment>(rotary_column % 8 ? Words{eight[2], eight[3]} : Words{eight[0], eight[1]});
  }

  TP_DEVICE void fetch(int half, KeyGroup group) {
    staged[half] = lines.of(group).template load<Piece>(lines.offset(lane % 16, rotary_column), 0);
  }

  template <class Values> TP_DEVICE void take(int half, auto& scores, const Values& values) {
    Tile own{shared + wave * Tile::BYTES};
    Words rotary{Lines::pair(staged[half], 0), Lines::pair(staged[half], 1)};
    Atom::multiply_part(scores.acc[0][half], rotary_queries, bit_cast<Fragment>(rotary), 0);
    each_constant<0, 4>([&](int n) {
      Vector<u32, Values::SPAN / 2> pairs;
      each_constant<0, Values::SPAN / 2>([&](int i) { pairs[i] = Lines::pair(values.staged[0][4 * half + n], i); });
      *reinterpret_cast<decltype(pairs)*>(own.at(values.key(4 * half + n), values.column(0))) = pairs;
    });
    wave_barrier();
    each_constant<0, DEEP>([&](int i) { keys[i] = Atom::load_b(own, 16 * half, 32 * i, lane); });
  }

  TP_DEVICE void multiply(int half, auto& scores) const {
    each_constant<0, DEEP>([&](int i) { Atom::multiply(scores.acc[0][half], queries[i], keys[i]); });
  }

  // Steps take turns at two places for the waves' parts, so that one barrier is enough.
  TP_DEVICE void join(auto& scores) {
    Part* parts = reinterpret_cast<Part*>(shared + 4 * Tile::BYTES) + (parity ^= 1) * (8 * 64) + lane;
    each_constant<0, 2>([&](int i) { parts[(2 * wave + i) * 64] = scores.acc[0][i]; });
    shared_barrier();
    each_constant<0, 2>([&](int i) {
      scores.acc[0][i] = parts[i * 64] + parts[(2 + i) * 64] + parts[(4 + i) * 64] + parts[(6 + i) * 64];
    });
  }
};

template <class Traits, class Arguments> TP_DEVICE void attention(const Arguments& a, char* shared) {
  using Atom = typename Traits::Atom;
  using Fragment = typename Atom::Fragment;
  constexpr int KEY_WAVES = Traits::latent ? 1 : Traits::warps, COLUMN_WAVES = Traits::warps / KEY_WAVES;
  constexpr int COLUMNS = Traits::v_tile / COLUMN_WAVES;
  static_assert(CdnaInputs<Traits, Arguments> && Traits::block_m == 16 && Traits::block_k == 32 * KEY_WAVES);
  using Scores = Product<Atom, 16, Traits::block_k, 1, KEY_WAVES>;
  using Values = ValueRegisters<Traits, COLUMNS>;
  using Groups = KeyGroups<Traits, 16>;

  auto tile = tile_of_block<Traits>(a);
  if (!tile.exists()) return;
  u32 lane = thread_id() % 64, wave = uniform(thread_id() / 64), offset = wave % KEY_WAVES * 32;
  Groups halves[2] = {Groups(a, tile, offset), Groups(a, tile, offset + 16)};
  choose<Traits::latent, LatentKeys<Traits>, KeyRegisters<Traits>> keys(a, tile, wave, lane, shared);
  Values values{{tile, {a.v, a.v_batch, a.v_token, a.v_head}}, lane, wave / KEY_WAVES * COLUMNS};
  auto fetch = [&](int half) {
    KeyGroup group = halves[half].next();
    scheduling_fence();
    keys.fetch(half, group);
    values.fetch(half, group);
    scheduling_fence();
  };
  each_constant<0, 2>(fetch);

  Product<Atom, 16, COLUMNS, 1, 1> sums;
  LazySoftmax<Scores> softmax(tile.log2_scale(a));
  auto unmasked = tile.unmasked(a);
  // A step's weights meet its values during the next, while that waits for LDS.
  Words rounded = {};
  Words columns[COLUMNS / 16] = {};
  auto add_values = [&] {
    each_constant<0, COLUMNS / 16>([&](int atom) {
      Atom::multiply(sums.acc[0][atom], bit_cast<Fragment>(rounded), bit_cast<Fragment>(columns[atom]));
    });
  };
  TP_NO_UNROLL
  for (int key = tile.first_key, steps = tile.steps; steps > 0; --steps, key += Traits::block_k) {
    Scores scores;
    each_constant<0, 2>([&](int half) {
      keys.take(half, scores, values);
      scheduling_fence();
      if (half == 0) add_values();
      values.transpose(half, columns);
      fetch(half);
      keys.multiply(half, scores);
    });
    keys.join(scores);
    tile.adjust(a, scores, key, unmasked);
    softmax.keep_up(scores, sums);
    each_constant<0, 4>([&](int i) {
      f32 low = fast_exp2(softmax.power(scores, 2 * i)), high = fast_exp2(softmax.power(scores, 2 * i + 1));
      softmax.row_sum[0] += low + high;
      rounded[i] = round_weights<typename Traits::T>(low, high);
    });
  }
  add_values();

  auto results =
      Values::template gathered<Product<typename Values::Gathered, 16, Traits::v_tile, 1, COLUMN_WAVES>>(sums);
  if constexpr (Traits::latent) store_attention(a, tile, results, [&](int r) { return softmax.finish(r); });
  else join_waves(a, tile, results, softmax, shared, BlockSink<Traits>(shared), [] { barrier(); });
}

}  // namespace tile
