// Attention for prompts on CDNA. A wave keeps 32 rows of queries in registers, and a step of 64 keys has two phases:
//
//   matrix cores   the next step's scores, Q K      this step's sums, P V
//   beside them    this step's exponentials . . . . . . . . .  the next step's maxima
//   LDS            V is written, K is read       |  K is written, V is read          |
//
// K and V each have one buffer, and each barrier (|) comes while fragments that were read earlier are multiplied.
#pragma once
#include "arch/atoms/matrix_core.hpp"
#include "arch/transposing_read.hpp"
#include "compute/lazy_softmax.hpp"
#include "ops/attention/cdna_keys.hpp"
#include "ops/attention/join.hpp"
#include "ops/attention/plan.hpp"

namespace tile {

template <class Traits, class Arguments>
concept CdnaAttentionInputs = CdnaInputs<Traits, Arguments> && requires {
  Traits::bank_bytes;   // of all the banks of LDS together
  Traits::transposing;  // V is transposed as it is read from LDS, on gfx950
};

// The 32 x 32 atom, for a right operand whose lines are dealt out so that a lane's results come in runs of Run.
// With 8 they lie as a left fragment does.
template <class Atom, int Run> struct InRuns : Atom {
  static TP_DEVICE constexpr int row(int lane, int) { return lane % 32; }
  static TP_DEVICE constexpr int column(int lane, int i) { return (i / Run * 2 + lane / 32) * Run + i % Run; }
};

constexpr u32 OCTET = 8;  // the keys that a wave loads together

// Brings keys or values as they are stored. The lines in LDS are padded, not swizzled, so that a fragment's address is
// the lane's plus a constant.
template <class Traits, int Width, int TileWidth, int Padding> struct LineFeed {
  using Lines = KeyLines<Traits, Width>;
  static constexpr int PER_KEY = TileWidth / 8, LOADS = PER_KEY / 8, WRITES = LOADS;
  static constexpr int PITCH = 2 * TileWidth + Padding, BYTES = Traits::block_k * PITCH;

  Lines lines;
  KeyGroups<Traits, OCTET> groups;
  Buffer buffer;
  u32 from[LOADS], to[LOADS];
  typename Lines::template Piece<8> staged[LOADS];

  // line_of(key) is where a key of the octet goes.
  TP_DEVICE LineFeed(const auto& a, const AttentionTile<Traits>& tile, Operand operand, u32 octet, u32 lane,
                     auto line_of)
      : lines(tile, operand), groups(a, tile, octet * OCTET) {
    each_constant<0, LOADS>([&](int i) {
      u32 key = (i * 64 + lane) / PER_KEY, chunk = (i * 64 + lane) % PER_KEY;
      from[i] = lines.offset(key, 8 * chunk);
      to[i] = line_of(key) * PITCH + 16 * chunk;
    });
  }

  TP_DEVICE void fetch(int i) { staged[i] = buffer.load<typename Lines::template Piece<8>>(from[i], 0); }
  TP_DEVICE void store(int i, char* tile) const { *reinterpret_cast<Words*>(tile + to[i]) = Lines::chunk(staged[i]); }
};

template <class Traits> struct KeyFeed : LineFeed<Traits, Traits::head_dim, Traits::head_tile, 16> {
  using KeyFeed::LineFeed::PITCH;

  // Bits 2 and 3 of a key's number trade places, which gives the runs of 8.
  TP_DEVICE KeyFeed(const auto& a, const AttentionTile<Traits>& tile, u32 octet, u32 lane)
      : KeyFeed::LineFeed(a, tile, {a.k, a.k_batch, a.k_token, a.k_head}, octet, lane,
                          [&](u32 key) { return octet / 2 * 16 + key / 4 * 8 + octet % 2 * 4 + key % 4; }) {}

  static TP_DEVICE Words fragment(const char* tile, u32 lane, int across, int deep) {
    return *reinterpret_cast<const Words*>(tile +
                                           (lane % 32 * PITCH + lane / 32 * 16 + (across * 32 * PITCH + deep * 32)));
  }
};

// For gfx950's transposing reads. Half a wave reads 64 bytes of four keys, which the padding puts in different banks.
template <class Traits> struct StoredValueFeed : LineFeed<Traits, Traits::v_dim, Traits::v_tile, 64> {
  using StoredValueFeed::LineFeed::PITCH;

  TP_DEVICE StoredValueFeed(const auto& a, const AttentionTile<Traits>& tile, u32 octet, u32 lane)
      : StoredValueFeed::LineFeed(a, tile, {a.v, a.v_batch, a.v_token, a.v_head}, octet, lane,
                                  [&](u32 key) { return octet * OCTET + key; }) {}

  static TP_DEVICE Words fragment(const char* tile, u32 lane, int across, int deep) {
    using Read = TransposingRead;
    u32 own = (lane / 32 * 8 + Read::line(lane)) * PITCH + 2 * (lane % 32 / 16 * 16 + Read::column(lane));
    return Read::eight(tile + own + (deep * 16 * PITCH + across * 64), PITCH);
  }
};

// Otherwise V is transposed on its way in: a lane loads SPAN columns of four keys, and writes four keys of each column.
// Columns go round SPAN planes, so that neither those writes nor the fragments' reads meet in a bank.
template <class Traits> struct ValueFeed {
  using Lines = KeyLines<Traits, Traits::v_dim>;
  static constexpr int SPAN = Traits::v_tile / 32, LOADS = 4, WRITES = SPAN;
  static constexpr int PITCH = 2 * Traits::block_k + 16, PLANE = 32 * PITCH + Traits::bank_bytes / SPAN;
  static constexpr int BYTES = SPAN * PLANE;

  Lines lines;
  KeyGroups<Traits, OCTET> groups;
  Buffer buffer;
  u32 from[LOADS], to;
  typename Lines::template Piece<SPAN> staged[LOADS];

  TP_DEVICE ValueFeed(const auto& a, const AttentionTile<Traits>& tile, u32 octet, u32 lane)
      : lines(tile, {a.v, a.v_batch, a.v_token, a.v_head}), groups(a, tile, octet * OCTET) {
    u32 place = lane / 16 * 8 + lane % 8, quad = lane / 8 % 2;
    each_constant<0, LOADS>([&](int i) { from[i] = lines.offset(4 * quad + i, SPAN * place); });
    to = place * PITCH + octet * 16 + quad * 8;
  }

  TP_DEVICE void fetch(int i) { staged[i] = buffer.load<typename Lines::template Piece<SPAN>>(from[i], 0); }
  TP_DEVICE void store(int j, char* tile) const {
    *reinterpret_cast<Vector<u32, 2>*>(tile + to + j * PLANE) = {Lines::across(staged[0], staged[1], j),
                                                                 Lines::across(staged[2], staged[3], j)};
  }
  static TP_DEVICE Words fragment(const char* tile, u32 lane, int across, int deep) {
    u32 own = lane % SPAN * PLANE + lane % 32 / SPAN * PITCH + lane / 32 * 16;
    return *reinterpret_cast<const Words*>(tile + (own + (across * 32 / SPAN * PITCH + deep * 32)));
  }
};

// A wave's one or two octets of each step. A refill's jobs write the step in the registers, and request the next.
template <class Feed, int Octets> struct Refill {
  static constexpr int EACH = Feed::WRITES + 1 + Feed::LOADS, JOBS = Octets * EACH;
  Feed first, second;

  TP_DEVICE Refill(const auto& a, const auto& tile, u32 wave, u32 lane)
      : first(a, tile, wave * Octets, lane), second(a, tile, wave * Octets + Octets - 1, lane) {}

  template <bool Writes = true> TP_DEVICE void job(int n, char* tile) {
    Feed& feed = n < EACH ? first : second;
    int i = n % EACH - Feed::WRITES;
    if (i > 0) feed.fetch(i - 1);
    else if (i == 0) feed.buffer = feed.lines.of(feed.groups.next());
    else if (Writes) feed.store(n % EACH, tile);
  }
  template <bool Writes = true> TP_DEVICE void all(char* tile) {
    each_constant<0, JOBS>([&](int n) { job<Writes>(n, tile); });
    scheduling_fence();
  }
};

template <class Traits, class Arguments> TP_DEVICE void attention(const Arguments& a, char* shared) {
  static_assert(CdnaAttentionInputs<Traits, Arguments> && Traits::block_k == 64 &&
                Traits::block_m == 32 * Traits::warps);
  using Atom = typename Traits::Atom;
  using Fragment = typename Atom::Fragment;
  using Scores = Product<InRuns<Atom, 8>, Traits::block_m, 64, Traits::warps, 1>;
  using Sums = Product<InRuns<Atom, 4>, Traits::block_m, Traits::v_tile, Traits::warps, 1>;
  using Keys = KeyFeed<Traits>;
  using Values = choose<Traits::transposing, StoredValueFeed<Traits>, ValueFeed<Traits>>;
  static_assert(Keys::BYTES + Values::BYTES <= Traits::shared_bytes);
  // A step multiplies that many fragments of K, and then of V. A turn is one matrix instruction.
  constexpr int DEEP = Traits::head_tile / 16, OF_K = 2 * DEEP, OF_V = 4 * Sums::ACROSS, ISSUES = Atom::ISSUES;
  constexpr int TURNS = (OF_K + OF_V) * ISSUES, LANE_SCORES = 32;
  // Fragments that are read ahead: as many as cover the latency of LDS, unless wide queries need the registers.
  constexpr int AHEAD = Traits::head_tile > 128 ? 2 : 4 / ISSUES;

  auto tile = tile_of_block<Traits>(a);
  if (!tile.exists()) return;
  u32 lane = thread_id() % 64, wave = uniform(thread_id() / 64);
  char *key_tile = shared, *value_tile = shared + Keys::BYTES;
  Refill<Keys, OCTET / Traits::warps> keys(a, tile, wave, lane);
  Refill<Values, OCTET / Traits::warps> values(a, tile, wave, lane);
  keys.template all<false>(key_tile);

  Scores even, odd;
  Sums sums;
  LazySoftmax<Scores> softmax(tile.log2_scale(a));
  auto unmasked = tile.unmasked(a);
  int key = tile.first_key, steps = tile.steps;
  Fragment queries[DEEP], fragments[OF_K + OF_V];
  each_constant<0, DEEP>([&](int i) { queries[i] = query_fragment(a, tile, even.row(0, 0), 16 * i + lane / 32 * 8); });

  auto read = [&](int n) {
    int v = n - OF_K;
    fragments[n] =
        bit_cast<Fragment>(n < OF_K ? Keys::fragment(key_tile, lane, n % 2, n / 2)
                                    : Values::fragment(value_tile, lane, v % Sums::ACROSS, v / Sums::ACROSS));
  };

  auto step = [&](const Scores& current, Scores& next) {
    f32 powers[LANE_SCORES], weights[LANE_SCORES], highest = 0;
    Words rounded[4];
    // Each job starts one weight, and takes the two before it a stage further, so that none waits for its operand.
    auto weigh = [&](int i) {
      if (i < LANE_SCORES) powers[i] = pinned(softmax.power(current, i));
      if (i >= 1 && i - 1 < LANE_SCORES) weights[i - 1] = pinned(fast_exp2(powers[i - 1]));
      if (i < 2) return;
      softmax.row_sum[0] = pinned(softmax.row_sum[0] + weights[i - 2]);
      if (i % 2)
        rounded[(i - 2) / 8][(i - 2) % 8 / 2] = round_weights<typename Traits::T>(weights[i - 3], weights[i - 2]);
    };
    key += 64;
    each_constant<0, TURNS>([&]<int Turn>(Constant<Turn>) {
      constexpr int N = Turn / ISSUES, PART = Turn % ISSUES, V = N - OF_K, END = N < OF_K ? OF_K : OF_K + OF_V;
      constexpr int SECOND = OF_K * ISSUES, MAXIMA = (OF_K + OF_V / 2) * ISSUES,
                    WEIGHED = (OF_K + OF_V * 3 / 4) * ISSUES - 1;
      if constexpr (N < 2 && PART == 0) next.acc[0][N] = {};
      if constexpr (N < OF_K) Atom::multiply_part(next.acc[0][N % 2], queries[N / 2], fragments[N], PART);
      else
        Atom::multiply_part(sums.acc[0][V % Sums::ACROSS], bit_cast<Fragment>(rounded[V / Sums::ACROSS]), fragments[N],
                            PART);
      scheduling_fence();
      if constexpr (PART == 0 && N + AHEAD < END) read(N + AHEAD);
      if constexpr (PART == 0 && N + 2 == END) shared_barrier();
      if constexpr (PART == 0 && N + 2 >= END)
        each_constant<0, AHEAD / 2>([&](int i) { read(END % (OF_K + OF_V) + AHEAD / 2 * (N + 2 - END) + i); });
      spread<Turn, 0, SECOND - 3 * ISSUES, values.JOBS>([&](int n) { values.job(n, value_tile); });
      spread<Turn, SECOND, TURNS - 3 * ISSUES, keys.JOBS>([&](int n) { keys.job(n, key_tile); });
      spread<Turn, 0, WEIGHED, LANE_SCORES + 2>(weigh);
      if constexpr (Turn == MAXIMA) tile.adjust(a, next, key, unmasked);
      spread<Turn, MAXIMA, TURNS, LANE_SCORES / 2>([&](int i) { highest = softmax.highest(next, i, highest); });
      scheduling_fence();
    });
    softmax.keep_up(highest, sums);
  };

  // The first step's scores have nothing to hide behind.
  keys.all(key_tile);
  values.template all<false>(value_tile);
  shared_barrier();
  each_constant<0, OF_K>([&](int n) { read(n), Atom::multiply(even.acc[0][n % 2], queries[n / 2], fragments[n]); });
  shared_barrier();
  keys.all(key_tile);
  tile.adjust(a, even, key, unmasked);
  softmax.keep_up(even, sums);
  shared_barrier();
  each_constant<0, AHEAD>([&](int n) { read(n), scheduling_fence(); });

  // Two steps a round, so that the two sets of scores change roles without being moved.
  TP_NO_UNROLL
  for (; steps > 1; steps -= 2) step(even, odd), step(odd, even);
  if (steps) step(even, odd);
  store_attention(a, tile, sums, [&](int r) { return softmax.finish(r); });
}

}  // namespace tile
