// The pipeline for AMD's matrix cores. While one stage is multiplied, the next goes from registers to the other stage
// and the one after is fetched. The loop has no branch, so that all of this can issue between matrix instructions.
#pragma once
#include "pipelines.hpp"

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
    auto advance = [&](u32 step, i64 next) {
      Tiles stage(shared, step % 2);
      left.store(stage.a), left.fetch(next, step + 1 < steps);
      right.store(stage.b), right.fetch(next, step + 1 < steps);
    };

    left.fetch(k), right.fetch(k);
    advance(0, k + Traits::block_k);
    shared_barrier();
    _Pragma("unroll 1") for (u32 step = 0; step < steps; ++step, k += Traits::block_k) {
      Tiles stage(shared, step % 2);
      consume(stage.a, stage.b, k);
      advance(step + 1, k + 2 * Traits::block_k);
      if constexpr (ViewA::ALIGNED && ViewB::ALIGNED) interleave<Traits, left.READS + right.READS, left.WRITES + right.WRITES>();
      shared_barrier();
    }
  }

 private:
  // The order that Product::issue reads in, kept one fragment of B ahead; then the writes and fetches, spread out.
  template <class Traits, int Fetches, int Writes> static TP_DEVICE void interleave() {
    using Atom = typename Traits::Atom;
    constexpr int DOWN = Traits::block_m / Traits::warps_m / Atom::M;
    constexpr int ACROSS = Traits::block_n / (Traits::threads / Atom::LANES / Traits::warps_m) / Atom::N;
    constexpr int SLICES = Traits::block_k / Atom::K, COLUMN = DOWN * Atom::ISSUES, MATRIX = SLICES * ACROSS * COLUMN;
    constexpr int FIRST = (DOWN + 1) * Atom::READS, LATER = SLICES * (DOWN + ACROSS) - DOWN - 1;
    // Writes may not pass reads, so the reads hurry and leave the last third of the multiplies to the writes.
    constexpr int PER_READ = LATER ? 2 * MATRIX / (3 * LATER) : 0, PER_FETCH = (MATRIX - PER_READ * LATER) / Fetches;
    schedule<Unit::shared_read, FIRST>();
    TP_UNROLL for (int i = 0; i < LATER; ++i) schedule<Unit::shared_read, Atom::READS>(), schedule<Unit::matrix, PER_READ>();
    TP_UNROLL for (int i = 0; i < Fetches; ++i) {
      schedule<Unit::shared_write, (Writes + Fetches - 1) / Fetches>();
      schedule<Unit::global_read, 1>();
      schedule<Unit::matrix, PER_FETCH>();
    }
  }
};

}  // namespace tile
