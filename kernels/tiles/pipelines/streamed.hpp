// The pipeline for few rows by 4-bit weights on CDNA. Each wave loads its own columns straight into registers, and
// widens them between its matrix instructions. Only A goes through shared memory.
//
// Scaling every weight would take more instructions than the memory leaves time for. So for uint4 the matrix cores get
// w + OFFSET, and each unit of 128 along K adds  scale (sum of a (w + OFFSET) - (zero + OFFSET) sum of a).
#pragma once
#include "arch/buffer.hpp"
#include "arch/schedule.hpp"
#include "arch/widen.hpp"
#include "compute/product.hpp"
#include "compute/recompute.hpp"
#include "memory/dequantise.hpp"

namespace tile {

// A lane's results lie in the column whose weights it reads, so that they have one scale.
template <class Atom> struct ByColumns : Atom {
  static constexpr int RUN = 1;
  static TP_DEVICE constexpr int row(int lane, int i) { return Atom::column(lane, i); }
  static TP_DEVICE constexpr int column(int lane, int i) { return Atom::row(lane, i); }
};

constexpr int UNIT = 128;  // of K: 16 bytes from each of the four lanes that share a column

// A lane's weights and scales for a step, of Across atoms.
template <class Format, int Across, int Units> struct WeightStream {
  using Scale = typename Format::Scale;
  static constexpr bool MX = same<Scale, e8m0>;
  static constexpr u32 SCALES_A_UNIT = Format::GROUP_DEPTH ? UNIT / greater<int>(Format::GROUP_DEPTH, 1) : 0;
  static_assert(Format::GROUP_ROWS == 1 && (MX || SCALES_A_UNIT <= 1) && Units % 2 == 0);

  static constexpr u32 SPREAD = Format::STRIPS ? STRIP_ROWS : 1;  // bytes of memory for each along K

  const void *words, *scales, *zeros;
  u32 unit_scales;  // from a unit's scale to the next unit's
  u32 word_at[Across], scale_at[Across], zero_at[Across][2], zero_shift[Across][2];  // by the unit's parity
  struct Fetched {
    Words words;
    u32 scale, zeros;
  } fetched[Across][Units];

  TP_DEVICE WeightStream(const auto& view, int first_column, int lane) {
    auto first = view.row(first_column);
    u32 by_row = Format::SCALES_TRANSPOSED ? 1 : view.matrix.groups_along;
    u32 by_group = Format::SCALES_TRANSPOSED ? view.matrix.groups_down : 1;
    unit_scales = SCALES_A_UNIT * by_group;
    words = first.words, scales = view.matrix.scales + first.index * by_row, zeros = view.matrix.zeros;
    each_constant<0, Across>([&](int across) {
      auto row = view.row(first_column + across * 16 + lane % 16);
      word_at[across] = 4 * (row.words - first.words) + lane / 16 * 16 * SPREAD;
      scale_at[across] = ((row.index - first.index) * by_row + (MX ? lane / 16 * by_group : 0)) * sizeof(Scale);
      each_constant<0, 2>([&](int parity) {
        u32 nibble = view.matrix.first_zero + row.index * by_row + parity * unit_scales;
        zero_at[across][parity] = nibble / 2, zero_shift[across][parity] = nibble % 2 * 4;
      });
    });
  }

  // Unit `first` + `unit` of K, where `first` is even. From `end` on they read as zeros.
  TP_DEVICE void fetch(int across, int unit, u32 first, u32 end) {
    u32 at = first + unit, reach = at < end ? Buffer::NOWHERE : 0;
    Fetched& to = fetched[across][unit];
    to.words = Buffer{words, reach}.load<Words>(word_at[across], at * (UNIT / 2 * SPREAD));
    to.scale = Buffer{scales, reach}.load<choose<MX, u8, u16>>(scale_at[across], at * unit_scales * sizeof(Scale));
    if constexpr (Format::ZERO_POINTS)
      to.zeros = Buffer{zeros, reach}.load<u8>(zero_at[across][unit % 2], at / 2 * unit_scales);
  }

  // Its sum with a power of two from 16 up, into whose mantissa it is set.
  TP_DEVICE f32 zero_plus(f32 power, int across, int unit) const {
    u32 bits = bit_cast<u32>(power), place = 150 - (bits >> 23);
    return bit_cast<f32>((fetched[across][unit].zeros << (place - zero_shift[across][unit % 2]) & 15 << place) |
                         in_register(bits));
  }
};

// A's steps, which lie in shared memory in the order in which the weights are widened.
template <class Tile, class View, int Threads, bool InOrder> struct RowStream {
  static constexpr int PER_ROW = Tile::DEPTH / 8, PASS_ROWS = Threads / PER_ROW, COUNT = Tile::ROWS / PASS_ROWS;
  static_assert(COUNT * PASS_ROWS == Tile::ROWS);

  Buffer buffer;
  u32 row, chunk, offsets[COUNT];
  Words staged[COUNT];

  TP_DEVICE RowStream(const View& view)
      : buffer{view.origin}, row(thread_id() / PER_ROW), chunk(thread_id() % PER_ROW) {
    each_constant<0, COUNT>([&](int i) {
      auto line = view.row(row + i * PASS_ROWS);
      offsets[i] = line.count > 0 ? 2 * u32(line.address - view.origin) + 16 * chunk : Buffer::NOWHERE;
    });
  }

  TP_DEVICE void fetch(u32 first_unit, u32 end) {
    u32 missing = first_unit + chunk / 16 < end ? 0 : Buffer::NOWHERE;
    each_constant<0, COUNT>(
        [&](int i) { staged[i] = buffer.load<Words>(offsets[i] | missing, first_unit * UNIT * 2); });
  }

  // A lane's four words of weights are adjacent in K, and each goes to another multiply.
  TP_DEVICE void store(const Tile& tile) const {
    each_constant<0, COUNT>([&](int i) {
      Words x = staged[i];
      if constexpr (!InOrder)
        x = {pick_bytes(x[0], x[2], 0x05040100), pick_bytes(x[0], x[2], 0x07060302), pick_bytes(x[1], x[3], 0x05040100),
             pick_bytes(x[1], x[3], 0x07060302)};
      *reinterpret_cast<Words*>(tile.at(row + i * PASS_ROWS, chunk / 16 * UNIT + chunk % 4 * 32 + chunk % 16 / 4 * 8)) =
          x;
    });
  }
};

// One result by the definition, for when an infinity in A has made the difference of two sums NaN.
template <class ViewA, class ViewB> struct WeightsOneByOne {
  const ViewA& a;
  const ViewB& b;

  TP_DEVICE f32 recompute(int row, int column, Vector<u32, 2> units) const {
    auto line = a.row(row);
    auto weights = b.row(column);
    f32 sum = 0;
    TP_NO_UNROLL
    for (u32 k = units[0] * UNIT; k < units[1] * UNIT && line.count > 0; ++k) {
      auto factors = b.matrix.factors(weights.index, k);
      f32 weight = f32(weights.words[b.word(k / 8)] >> k % 8 * 4 & 15) - f32(factors.zero());
      sum += to_float(line.address[k]) * (weight * factors.scale());
    }
    return sum;
  }
};

struct StreamedPipeline {
  static constexpr bool MULTIPLIES = true;

  // product += a b, over `steps` steps from `k`. The depth is whole units.
  template <class Traits, class ViewA, class ViewB, class Sums>
  static TP_DEVICE void run(const ViewA& a, const ViewB& b, u32 k, u32 steps, char* shared, Sums& product) {
    using T = typename Traits::T;
    using Atom = typename Traits::Atom;
    using Fragment = typename Atom::Fragment;
    using Accumulator = typename Atom::Accumulator;
    using Format = typename ViewB::Format;
    using Wide = Widener<T, typename Format::Stored>;
    using Tile = SharedTile<T, Traits::block_m, Traits::block_k>;
    constexpr int DOWN = Sums::DOWN, ACROSS = Sums::ACROSS, UNITS = Traits::block_k / UNIT, ISSUES = Atom::ISSUES;
    // A piece is one unit of one atom's columns, and a turn one matrix instruction for each atom down the rows.
    constexpr int LINKS = 4 * ISSUES, PIECES = ACROSS * UNITS, TURNS = PIECES * LINKS, PAIRS = 4 / ISSUES;
    constexpr bool SCALES_SUMS = !Wide::SCALES, ZERO_POINTS = Format::ZERO_POINTS;
    static_assert(Traits::warps_m == 1 && Atom::K == 32);
    static_assert(2 * Tile::BYTES + Wide::TABULATED * 256 * sizeof(Wide) <= Traits::shared_bytes);

    const u32 begin = k / UNIT, end = lesser<u32>(u32(a.depth) / UNIT, begin + steps * UNITS);
    RowStream<Tile, ViewA, Traits::threads, Wide::IN_ORDER> rows(a);
    WeightStream<Format, ACROSS, UNITS> weights(b, product.first_column, product.lane);
    Wide* table = reinterpret_cast<Wide*>(shared + 2 * Tile::BYTES);

    // Each is made ahead of its use, which for the first pieces means in the step before.
    Fragment left[DOWN][UNITS][4];
    Wide wideners[PIECES];
    Vector<u32, PAIRS> wide[TURNS], factors;
    Accumulator sums[PIECES][DOWN] = {}, row_sums[UNITS][DOWN] = {};
    f32 scales[PIECES] = {}, offsets[PIECES] = {};

    // With the same zero point everywhere, the whole correction is where each piece's sums start.
    if constexpr (SCALES_SUMS) {
      u32 factor = ZERO_POINTS ? Wide::ONES : from_float<T>(-(Wide::OFFSET + 8)).bits * 0x10001;
      each_constant<0, PAIRS>([&](int i) { factors[i] = factor; });
    }
    auto read = [&](u32 stage, int unit, int word) {
      each_constant<0, DOWN>([&](int down) {
        left[down][unit][word] = Atom::load_a(Tile{shared + stage}, down * 16, unit * UNIT + word * 32, product.lane);
      });
    };
    auto multiply = [&](Accumulator& c, int down, int unit, int link, const Vector<u32, PAIRS>& right) {
      auto own = left[down][unit][link / ISSUES].parts[link % ISSUES];
      c = Instruction<T, 16>::issue(own, bit_cast<typename Atom::Operand>(right), c);
    };
    auto sum_rows = [&](int unit, int link) {
      each_constant<0, SCALES_SUMS * DOWN>([&](int down) {
        if (link == 0) row_sums[unit][down] = {};
        multiply(row_sums[unit][down], down, unit, link, factors);
      });
    };
    auto prepare = [&](int n) {
      u32 bits = weights.fetched[n / UNITS][n % UNITS].scale;
      wideners[n] = Wide::TABULATED ? table[bits] : Wide(bits);
    };
    // `following` is the first unit of the step after the turn's.
    auto widen = [&]<int Turn>(Constant<Turn>, u32 following) {
      constexpr int N = Turn / LINKS, COLUMN = N / UNITS;
      auto fetched = weights.fetched[COLUMN][N % UNITS];
      each_constant<0, PAIRS>([&](int i) {
        wide[Turn][i] = wideners[N].pair(fetched.words, Turn / ISSUES % 4, Turn % ISSUES * PAIRS + i);
      });
      if constexpr ((Turn + 1) % LINKS == 0) {
        if constexpr (SCALES_SUMS) scales[N] = pinned(to_float(T{u16(fetched.scale)}));
        if constexpr (ZERO_POINTS) offsets[N] = pinned(weights.zero_plus(Wide::OFFSET, COLUMN, N % UNITS));
        scheduling_fence();
        weights.fetch(COLUMN, N % UNITS, following, end);
      }
    };
    // A piece's sums take SCALINGS instructions, of which none needs the one just before it.
    constexpr int SCALINGS = SCALES_SUMS * 4 * DOWN * (1 + ZERO_POINTS);
    auto scale = [&](int n, int j) {
      int down = j / 4 % DOWN, i = j % 4;
      auto& sum = sums[n][down];
      auto& total = product.acc[down][n / UNITS];
      if (ZERO_POINTS && j < 4 * DOWN)
        sum[i] = pinned(__builtin_fmaf(-offsets[n], row_sums[n % UNITS][down][i], sum[i]));
      else total[i] = pinned(__builtin_fmaf(scales[n], sum[i], total[i]));
    };

    // The loads come in the loop's order, or its waits would have to suit both.
    auto first_rows = rows;
    first_rows.fetch(begin, end), scheduling_fence(), rows.fetch(begin + UNITS, end);
    each_constant<0, PIECES>([&](int n) { scheduling_fence(), weights.fetch(n / UNITS, n % UNITS, begin, end); });
    if constexpr (Wide::TABULATED)
      for (u32 bits = thread_id(); bits < 256; bits += Traits::threads) table[bits] = Wide(bits);
    first_rows.store(Tile{shared});
    shared_barrier();
    each_constant<0, UNITS * 4>([&](int i) { read(0, i / 4, i % 4), scheduling_fence(); });
    if constexpr (!ZERO_POINTS) each_constant<0, LINKS>([&](int link) { sum_rows(0, link); });
    prepare(0);
    widen(Constant<0>{}, begin + UNITS);

    TP_NO_UNROLL
    for (u32 at = begin, stage = Tile::BYTES; at < end; at += UNITS, stage = Tile::BYTES - stage) {
      each_constant<0, TURNS>([&]<int Turn>(Constant<Turn>) {
        constexpr int N = Turn / LINKS, LINK = Turn % LINKS, NEXT = (N + 1) % PIECES, LAST_COLUMN = PIECES - UNITS;
        scheduling_fence();
        if constexpr (Turn == 0) rows.store(Tile{shared + stage}), rows.fetch(at + 2 * UNITS, end);
        if constexpr (LINK == LINKS / 2) prepare(NEXT);
        widen(Constant<(Turn + 1) % TURNS>{}, at + UNITS);
        spread<LINK, ISSUES, LINKS, SCALINGS>([&](int j) { scale((N + PIECES - 1) % PIECES, j); });
        scheduling_fence();
        each_constant<0, DOWN>([&](int down) {
          if constexpr (LINK == 0) sums[N][down] = ZERO_POINTS ? Accumulator{} : row_sums[N % UNITS][down];
          multiply(SCALES_SUMS ? sums[N][down] : product.acc[down][N / UNITS], down, N % UNITS, LINK, wide[Turn]);
        });
        if constexpr (constexpr int SUMMED = ZERO_POINTS ? N : NEXT; SUMMED < UNITS) sum_rows(SUMMED, LINK);
        scheduling_fence();
        // The last column leaves each of A's fragments to the next step.
        if constexpr (Turn == LAST_COLUMN * LINKS + ISSUES - 1) shared_barrier();
        if constexpr (N >= LAST_COLUMN && (LINK + 1) % ISSUES == 0) read(stage, N % UNITS, LINK / ISSUES);
      });
    }
    each_constant<0, SCALINGS>([&](int j) { scale(PIECES - 1, j); });
    shared_barrier();
    if constexpr (SCALES_SUMS) recompute_nans(product, WeightsOneByOne<ViewA, ViewB>{a, b}, Vector<u32, 2>{begin, end});
  }
};

}  // namespace tile
