// The pipeline for AMD's matrix cores. While one stage is multiplied, the next goes from registers to the other stage
// and the one after is fetched. The loop has no branch, so that all of this can issue between matrix instructions.
#pragma once
#include "pipelines/prefetch.hpp"

namespace tile {

// Asks the compiler's scheduler to place Count instructions of one kind next.
enum class Unit { matrix = 0x8, global_read = 0x20, shared_read = 0x100, shared_write = 0x200 };
template <Unit Kind, int Count> TP_DEVICE void schedule() {
  if constexpr (Count > 0) __builtin_amdgcn_sched_group_barrier(int(Kind), Count, 0);
}

struct InterleavedPipeline {
  template <class Traits, class ViewA, class ViewB>
  static TP_DEVICE void run(const ViewA& a, const ViewB& b, i64 k, u32 steps, char* shared, auto consume) {
    using Tiles = Stage<Traits, ViewA, ViewB>;
    static_assert(Traits::stages == 2);
    TileLoader<ViewA, typename Tiles::A, Traits::threads> left(a);
    TileLoader<ViewB, typename Tiles::B, Traits::threads> right(b);
    auto advance = [&](char* buffer, i64 next, bool wanted) {
      Tiles stage(buffer, 0);
      left.store(stage.a);
      left.fetch(next, wanted);
      right.store(stage.b);
      right.fetch(next, wanted);
    };
    // Only if the compiler knows that the two stages do not overlap will it mix their writes and reads.
    auto overlap = [&](char* __restrict__ current, char* __restrict__ following, bool more) {
      Tiles stage(current, 0);
      consume(stage.a, stage.b, k);
      advance(following, k + 2 * Traits::block_k, more);
    };

    left.fetch(k);
    right.fetch(k);
    advance(shared, k + Traits::block_k, steps > 1);
    shared_barrier();
    TP_NO_UNROLL
    for (u32 step = 0; step < steps; ++step, k += Traits::block_k) {
      overlap(shared + step % 2 * Tiles::BYTES, shared + (step + 1) % 2 * Tiles::BYTES, step + 2 < steps);
      if constexpr (ViewA::ALIGNED && ViewB::ALIGNED)
        Order<Traits, left.READS + right.READS, left.WRITES + right.WRITES>::from();
      shared_barrier();
    }
  }

 private:
  // One turn for each fragment of B that Product::issue reads. Reads run a little ahead; the rest is spread evenly.
  template <class Traits, int Fetches, int Writes> struct Order {
    using Atom = typename Traits::Atom;
    static constexpr int DOWN = Traits::block_m / Traits::warps_m / Atom::M;
    static constexpr int ACROSS = Traits::block_n / (Traits::threads / Atom::LANES / Traits::warps_m) / Atom::N;
    static constexpr int TURNS = Traits::block_k / Atom::K * ACROSS, LEAD = DOWN + 1 + 2 / Atom::READS;

    static TP_DEVICE constexpr int reads(int turns) {
      return turns ? lesser(LEAD + (turns - 1) * (DOWN + ACROSS) / ACROSS, TURNS / ACROSS * (DOWN + ACROSS)) : 0;
    }
    static TP_DEVICE constexpr int share(int count, int turn) {
      return count * (turn + 1) / TURNS - count * turn / TURNS;
    }

    template <int Turn = 0> static TP_DEVICE void from() {
      constexpr int MATRIX = DOWN * Atom::ISSUES;
      schedule<Unit::shared_read, (reads(Turn + 1) - reads(Turn)) * Atom::READS>();
      schedule<Unit::matrix, MATRIX / 2>();
      schedule<Unit::shared_write, share(Writes, Turn)>();
      schedule<Unit::global_read, share(Fetches, Turn)>();
      schedule<Unit::matrix, MATRIX - MATRIX / 2>();
      if constexpr (Turn + 1 < TURNS) from<Turn + 1>();
    }
  };
};

}  // namespace tile
