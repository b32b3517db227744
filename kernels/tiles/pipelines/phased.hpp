// The pipeline for large tiles on AMD's matrix cores, in which every other instruction has its place between two of
// theirs. A wave holds a whole step of its operands in registers, as halves A0, A1, B0 and B1, and multiplies in
// phases:
//
//   phase     A0 B0               A0 B1     A1 B0               A1 B1
//   beside    read B1 and A1   |  refill the stage just read  |  read the next step's A0 and B0
//
// So no multiply waits for a read, and at the two barriers (|) the matrix cores have work. With one stage the refill
// comes from registers. With two, on gfx950, loads go straight into shared memory.
#pragma once
#include "arch/schedule.hpp"
#include "compute/product.hpp"
#include "memory/buffer_load.hpp"
#include "pipelines/prefetch.hpp"

namespace tile {

// Brings both operands' steps into shared memory. `begin` leaves the first there, and the second on its way.
template <class Traits, class ViewA, class ViewB> struct Feed {
  using Tiles = Stage<Traits, ViewA, ViewB>;
  using Left = BufferLoader<ViewA, typename Tiles::A, Traits::threads>;
  using Right = BufferLoader<ViewB, typename Tiles::B, Traits::threads>;
  static constexpr int CHUNKS = Left::COUNT + Right::COUNT, STEP_BYTES = Traits::block_k * sizeof(typename Traits::T);
  static constexpr bool DIRECT = Traits::stages == 2;

  Left left;
  Right right;
  u32 at, end;  // bytes along K

  TP_DEVICE Feed(const ViewA& a, const ViewB& b, u32 k, u32 steps)
      : left(a), right(b), at(k * sizeof(typename Traits::T)) {
    end = lesser<u32>(a.depth * sizeof(typename Traits::T), at + steps * STEP_BYTES);
  }

  TP_DEVICE void next_step() {
    left.seek(at, end), right.seek(at, end);
    at += STEP_BYTES;
  }

  // Requests one chunk of this step. Through registers, that first moves the step before it into the stage.
  template <int I, bool Stores = true> TP_DEVICE void refill(char* stage) {
    auto on = [&](auto& loader, int i, char* tile) {
      if constexpr (DIRECT) {
        loader.copy(i, tile);
      } else {
        if constexpr (Stores) loader.store(i, tile);
        loader.fetch(i);
      }
    };
    if constexpr (I < Left::COUNT) on(left, I, stage);
    else on(right, I - Left::COUNT, stage + Tiles::A::BYTES);
  }

  TP_DEVICE void begin(char* shared) {
    next_step();
    each_constant<0, CHUNKS>([&](auto i) { refill<i, false>(shared); });
    next_step();
    each_constant<0, CHUNKS>([&](auto i) {
      refill<i>(shared + DIRECT * Tiles::BYTES);
      scheduling_fence();  // the loop's waits must suit this order of the loads too
    });
    publish<CHUNKS>();
  }

  // Every wave has read the stage.
  static TP_DEVICE void release() {
    if constexpr (DIRECT) barrier_among_loads();
    else shared_barrier();
  }

  // The next step is in its stage. Pending chunks of the one after it have been requested.
  template <int Pending> static TP_DEVICE void publish() {
    if constexpr (DIRECT) await_loads<Pending>();
    release();
  }
};

// One operand's block scales for Count of its rows, fetched a step ahead. Without block scales, they are ones.
template <class Scales, int Count> struct StepScales {
  Buffer buffer;
  u32 offsets[Count], block_bytes, last_block;
  f32 fetched[Count];

  // Of rows first + row(i), where `first` is the same for the whole wave.
  TP_DEVICE StepScales(const Scales& scales, i64 first, auto row) : last_block(scales.blocks - 1) {
    auto address = [&](i64 at, int block) { return scales.block_address(lesser(at, scales.rows - 1), block); };
    buffer = {address(first, 0)};
    block_bytes = 4 * (address(first, 1) - address(first, 0));
    each_constant<0, Count>([&](int i) { offsets[i] = 4 * (address(first + row(i), 0) - address(first, 0)); });
  }

  TP_DEVICE void fetch(int i, u32 k) {
    u32 block = lesser(k / 128, last_block);
    fetched[i] = Scales::BY_BLOCK ? buffer.load<f32>(offsets[i], block * block_bytes) : 1;
  }
};

template <class Traits, class Sums> struct Phases {
  using Atom = typename Traits::Atom;
  static constexpr int DOWN = Sums::DOWN, ACROSS = Sums::ACROSS, DEEP = Traits::block_k / Atom::K;
  static constexpr int HALF_DOWN = DOWN / 2, HALF_ACROSS = ACROSS / 2, QUADRANT = HALF_DOWN * HALF_ACROSS;
  // A turn is one matrix instruction, and a chain all of one step's for one atom of the result.
  static constexpr int CHAIN = DEEP * Atom::ISSUES, TURNS = 4 * QUADRANT * CHAIN;
  static_assert(DOWN % 2 == 0 && ACROSS % 2 == 0 && TURNS >= 16);

  typename Atom::Fragment left[DOWN][DEEP], right[ACROSS][DEEP];

  // The place of the nth atom that is multiplied.
  static TP_DEVICE constexpr int down(int n) { return n / QUADRANT / 2 * HALF_DOWN + n % HALF_DOWN; }
  static TP_DEVICE constexpr int across(int n) { return n / QUADRANT % 2 * HALF_ACROSS + n % QUADRANT / HALF_DOWN; }

  TP_DEVICE void multiply(typename Atom::Accumulator& sums, int n, int link) const {
    int k = link / Atom::ISSUES;
    Atom::multiply_part(sums, left[down(n)][k], right[across(n)][k], link % Atom::ISSUES);
  }

  // each_turn(Constant<turn>) multiplies.
  template <class Feed> TP_DEVICE void run(const Sums& product, Feed& feed, u32 steps, char* shared, auto each_turn) {
    using Tiles = typename Feed::Tiles;
    constexpr int READS_A = HALF_DOWN * DEEP, READS_B = HALF_ACROSS * DEEP;
    // Whole periods of the swizzle are a constant offset, and take no register. Along K an atom's rows are one.
    auto within_period = []<class Tile>(const Tile&, int row) { return Tile::K_MAJOR ? 0 : row % 64; };
    auto from_row = []<class Tile>(const Tile& tile, int row) {
      if constexpr (requires { tile.from_row(row); }) return tile.from_row(row);
      else return Tile{tile.base + row * Feed::STEP_BYTES};
    };
    auto read_a = [&](char* stage, int half, int i) {
      int at = half * HALF_DOWN + i % HALF_DOWN, k = i / HALF_DOWN;
      int row = at * Sums::SLAB_ROWS, rest = within_period(Tiles(stage, 0).a, row);
      auto rows = from_row(Tiles(stage, 0).a, row - rest);
      left[at][k] = Atom::load_a(rows, product.first_row + rest, k * Atom::K, product.lane);
    };
    auto read_b = [&](char* stage, int half, int i) {
      int at = half * HALF_ACROSS + i % HALF_ACROSS, k = i / HALF_ACROSS;
      int column = at * Atom::N, rest = within_period(Tiles(stage, 0).b, column);
      auto columns = from_row(Tiles(stage, 0).b, column - rest);
      right[at][k] = Atom::load_b(columns, product.first_column + rest, k * Atom::K, product.lane);
    };

    // The turns at which things begin and end. Loads from registers must be over when the stage is published.
    constexpr int LATE = TURNS * 3 / 16, RELEASE = TURNS * 5 / 16, PUBLISH = TURNS * 10 / 16, EARLY = TURNS * 15 / 16;
    constexpr int FED = Feed::DIRECT ? TURNS * 14 / 16 : PUBLISH;
    constexpr int REQUESTED = ceil_div((PUBLISH - RELEASE) * Feed::CHUNKS, FED - RELEASE);
    // B0 is in use until the last phase.
    constexpr int BETWEEN = greater(TURNS * 3 / 4, (PUBLISH * READS_B + EARLY * READS_A) / (READS_A + READS_B));

    // Unless the compiler is told that reads and direct loads do not overlap, it makes each read wait for all loads.
    using Pointer = choose<Feed::DIRECT, char* __restrict__, char*>;
    auto step = [&](Pointer reading, Pointer filling, u32 current, u32 following) {
      feed.next_step();
      each_constant<0, TURNS>([&]<int Turn>(Constant<Turn> turn) {
        each_turn(turn);
        scheduling_fence();
        spread<Turn, 0, LATE, READS_B + READS_A>([&](int i) {
          if (i < READS_B) read_b(reading + current, 1, i);
          else read_a(reading + current, 1, i - READS_B);
        });
        if constexpr (Turn == RELEASE) feed.release();
        if constexpr (Turn == PUBLISH) feed.template publish<REQUESTED>();
        spread<Turn, RELEASE, FED, Feed::CHUNKS>([&](auto i) { feed.template refill<i>(filling + current); });
        spread<Turn, PUBLISH, BETWEEN, READS_A>([&](int i) { read_a(reading + following, 0, i); });
        spread<Turn, BETWEEN, EARLY, READS_B>([&](int i) { read_b(reading + following, 0, i); });
        scheduling_fence();
      });
    };

    feed.begin(shared);
    each_constant<0, READS_A>([&](int i) { read_a(shared, 0, i), scheduling_fence(); });
    each_constant<0, READS_B>([&](int i) { read_b(shared, 0, i), scheduling_fence(); });
    TP_NO_UNROLL
    for (u32 current = 0; steps > 0; --steps) {
      u32 following = Feed::DIRECT ? Tiles::BYTES - current : 0;
      step(shared, shared, current, following);
      current = following;
    }
    feed.template publish<0>();
  }
};

struct PhasedPipeline {
  static constexpr bool MULTIPLIES = true;

  // product += a b, over `steps` steps from `k`.
  template <class Traits, class Sums, class ViewA, class ViewB>
  static TP_DEVICE void run(const ViewA& a, const ViewB& b, u32 k, u32 steps, char* shared, Sums& product) {
    using Loop = Phases<Traits, Sums>;
    Feed<Traits, ViewA, ViewB> feed(a, b, k, steps);
    Loop loop;
    loop.run(product, feed, steps, shared, [&]<int Turn>(Constant<Turn>) {
      // All of a quadrant's atoms take one link before any takes the next, so that none waits for its own sums.
      constexpr int N = Turn / (Loop::TURNS / 4) * Loop::QUADRANT + Turn % Loop::QUADRANT;
      loop.multiply(product.acc[Loop::down(N)][Loop::across(N)], N, Turn / Loop::QUADRANT % Loop::CHAIN);
    });
  }

  // totals += a b, with each step under the output's block scales.
  template <class Traits, class Sums, class ViewA, class ViewB>
  static TP_DEVICE void run(const ViewA& a, const ViewB& b, u32 k, u32 steps, char* shared, Sums& product,
                            Totals<Sums>& totals, const auto& output) {
    using Loop = Phases<Traits, Sums>;
    constexpr int ATOMS = 4 * Loop::QUADRANT, CHAIN = Loop::CHAIN, VALUES = Traits::Atom::VALUES, DOWN = Sums::DOWN;
    // An atom's sums are scaled this many atoms later, when they have left the matrix core.
    constexpr int LAG = CHAIN == 1 ? 3 : 2;
    Feed<Traits, ViewA, ViewB> feed(a, b, k, steps);
    auto of = output.factors;
    StepScales<decltype(of.a), DOWN> rows(of.a, of.first_row, [&](int down) { return product.row(down, 0); });
    // A wave's columns lie in one block.
    i64 column = output.template product_column<Traits::block_n>(product.first_column);
    StepScales<decltype(of.b), 1> columns(of.b, column, [](int) { return 0; });
    auto fetch_scale = [&](int i) { i < DOWN ? rows.fetch(i, k) : columns.fetch(0, k); };
    Loop loop;
    f32 factors[DOWN], earlier[DOWN] = {};
    auto scale = [&](int n, int i, const f32* by) {
      f32& total = totals.acc[Loop::down(n)][Loop::across(n)][i];
      total = pinned(__builtin_fmaf(product.acc[Loop::down(n)][Loop::across(n)][i], by[Loop::down(n)], total));
    };

    each_constant<0, DOWN + 1>(fetch_scale);
    scheduling_fence();
    loop.run(product, feed, steps, shared, [&]<int Turn>(Constant<Turn>) {
      constexpr int N = Turn / CHAIN;
      auto& sums = product.acc[Loop::down(N)][Loop::across(N)];
      if constexpr (Turn % CHAIN == 0) sums = {};
      loop.multiply(sums, N, Turn % CHAIN);
      scheduling_fence();
      if constexpr (Turn == 0) k += Traits::block_k;
      spread<Turn, 0, CHAIN, DOWN>([&](int i) { factors[i] = pinned(rows.fetched[i] * columns.fetched[0]); });
      spread<Turn, CHAIN, 3 * CHAIN, DOWN + 1>(fetch_scale);
      spread<Turn % CHAIN, 0, CHAIN, VALUES>(
          [&](int i) { scale((N + ATOMS - LAG) % ATOMS, i, N < LAG ? earlier : factors); });
      if constexpr (Turn + 1 == Loop::TURNS) each_constant<0, DOWN>([&](int i) { earlier[i] = factors[i]; });
    });
    each_constant<0, LAG * VALUES>([&](int i) { scale(ATOMS - LAG + i / VALUES, i % VALUES, earlier); });
  }
};

}  // namespace tile
