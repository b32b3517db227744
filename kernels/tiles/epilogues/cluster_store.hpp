// The Hopper store for small tiles, and for split-K inside a cluster.
#pragma once
#include "epilogues/warp_store.hpp"
#include "pipelines/ring.hpp"
#include "schedulers/jobs.hpp"

namespace tile {

// For small tiles, where latency is all: each warp stores its own results, to any output, transposed
// if the operands were swapped. Where a cluster shares out K, a warp sends each 16 x 8 piece of its sums to the same
// warp of the block that owns the piece, which adds them in a fixed order. No barrier spans the blocks.
template <class Traits> struct BlockStore {
  static constexpr u32 PARTS = Traits::split_k, SHARERS = Traits::cluster / PARTS;
  u32 warp;
  char* shared;
  TP_DEVICE explicit BlockStore(char* shared) : warp(uniform(thread_id() / 32)), shared(shared) {}

  // Each warp's inbox has a barrier, which follows the ring's.
  static TP_DEVICE Mbarrier inbox_barrier(char* shared, u32 warp) {
    return {shared_address(shared) + Traits::barriers_offset + Ring<Traits::stages>::BYTES + 8 * warp};
  }

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) const {
    using Piece = Vector<typename Product::Value, 4>;
    constexpr bool SWAP = Traits::swap;
    constexpr u32 HALVES = Traits::Fused::GATED ? 2 : 1, BLOCKS = Product::COLUMNS / 8 / (SWAP ? 1 : HALVES);
    constexpr u32 PIECES = Product::DOWN * Product::COLUMNS / 8 / HALVES, OWN = ceil_div(PIECES, PARTS);
    // Rows of the product that hold results, not partners or the tail of a short tile.
    constexpr int ROWS = SWAP ? Traits::block_n / HALVES : Traits::block_m;
    auto output = work.output();
    // Of element (row, column) of one of this warp's pieces.
    int first_row = product.first_row + warp % 4 * 16;
    auto place = [&](u32 piece, int row, int column) {
      row += first_row + piece / BLOCKS * Product::SLAB_ROWS;
      column += piece % BLOCKS * 8;
      bool exists = row < ROWS && piece < PIECES;
      return Spot{!exists ? 1 << 30 : SWAP ? column : row, SWAP ? row : column};  // no output has that many rows
    };
    auto sums_of = [&](u32 piece, u32 half) {
      int down = piece / BLOCKS + (SWAP ? half * Product::DOWN / 2 : 0),
          block = piece % BLOCKS + (SWAP ? 0 : half * BLOCKS);
      auto upper = pair_of(product, down, block, 0), lower = pair_of(product, down, block, 1);
      return Piece{upper[0], upper[1], lower[0], lower[1]};
    };

    // All blocks' barriers must be set up. The arrival was at the kernel's start; multicast has waited there too.
    if constexpr (PARTS > 1 && SHARERS == 1) cluster_wait();
    if (first_row >= ROWS || !output.has(SWAP ? 0 : first_row, SWAP ? first_row : 0)) return;

    // Piece j * PARTS + p belongs to block (p + warp) % PARTS, so that small tiles spread over the blocks too.
    u32 mine = (part_id<Traits>() + PARTS - warp % PARTS) % PARTS;
    Piece own[OWN][HALVES] = {};
    char* inbox = shared + Traits::buffers_offset + warp * Traits::buffer_bytes + thread_id() % 32 * 16;
    auto message_slot = [&](u32 j, u32 half, u32 sender) {
      return inbox + ((j * HALVES + half) * (PARTS - 1) + sender) * 512;
    };
    static_assert(OWN * HALVES * (PARTS - 1) * 512 <= Traits::buffer_bytes);
    TP_UNROLL
    for (u32 p = 0; p < lesser(PARTS, PIECES); ++p) {
      u32 owner = (p + warp) % PARTS * SHARERS + block_id() % SHARERS, sender = (mine + PARTS - 1 - p) % PARTS;
      TP_UNROLL
      for (u32 piece = p; piece < PIECES; piece += PARTS) {
        TP_UNROLL
        for (u32 half = 0; half < HALVES; ++half) {
          if (p == mine) {
            own[piece / PARTS][half] = sums_of(piece, half);
          } else {
            inbox_barrier(shared, warp)
                .send(owner, message_slot(piece / PARTS, half, sender), bit_cast<Vector<u32, 4>>(sums_of(piece, half)));
          }
        }
      }
    }
    if constexpr (PARTS > 1) {
      if (mine >= PIECES) return;
      if (elect_one())
        inbox_barrier(shared, warp).arrive_expecting(ceil_div(PIECES - mine, PARTS) * HALVES * (PARTS - 1) * 512);
      inbox_barrier(shared, warp).wait_for_cluster(0);
      TP_UNROLL
      for (u32 j = 0; j < OWN; ++j) {
        TP_UNROLL
        for (u32 index = 0; index < HALVES * (PARTS - 1) && j * PARTS + mine < PIECES; ++index) {
          Piece sent = *reinterpret_cast<const Piece*>(message_slot(j, index % HALVES, index / HALVES));
          TP_UNROLL
          for (int i = 0; i < 4; ++i) own[j][index % HALVES][i] += sent[i];
        }
      }
    }

    u32 lane = thread_id() % 32;
    auto locate = [&](u32 j, int i) { return place(j * PARTS + mine, lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2); };
    auto finish = [&]<int W>(u32 j, int i, Spot at) {
      Vector<typename Product::Value, W> sums[HALVES];
      TP_UNROLL
      for (int each = 0; each < HALVES * W; ++each) sums[each / W][each % W] = own[j][each / W][i + each % W];
      return output.finish(at.row, at.column, sums[0], sums[HALVES - 1]);
    };
    auto store_runs = [&]<int W>() {
      constexpr u32 GROUP = OWN % 4 == 0 ? 4 : OWN % 3 == 0 ? 3 : OWN % 2 == 0 ? 2 : 1, RUNS = 4 / W;
      TP_UNROLL
      for (u32 j = 0; j < OWN; j += GROUP) {
        store_batch<GROUP * RUNS>(
            output, {0, 0}, [&](int run) { return locate(j + run / RUNS, run % RUNS * W); },
            [&](int run, Spot at) { return finish.template operator()<W>(j + run / RUNS, run % RUNS * W, at); });
      }
    };
    constexpr int RUN = SWAP ? 1 : 2;
    if (!output.aligned) return store_runs.template operator()<1>();
    using C = typename Traits::C;
    if constexpr (sizeof(C) != 2 || OWN < 2) {
      store_runs.template operator()<RUN>();
    } else {
      // Two pieces at a time pass through the warp's buffer, after which each lane has 16 adjacent bytes.
      Vector<Vector<C, RUN>, 4 / RUN> finished[OWN];
      TP_UNROLL
      for (u32 run = 0; run < OWN * 4; run += RUN) {
        Spot at = locate(run / 4, run % 4);
        finished[run / 4][run % 4 / RUN] =
            finish.template operator()<RUN>(run / 4, run % 4, output.has(at.row, at.column) ? at : Spot{0, 0});
      }
      TP_UNROLL
      for (u32 j = 0; j < OWN; j += 2) {
        auto first = bit_cast<Vector<u32, 2>>(finished[j]),
             second = bit_cast<Vector<u32, 2>>(finished[lesser(j + 1, OWN - 1)]);
        __syncwarp();
        store_matrices<SWAP>(inbox, first[0], first[1], second[0], second[1]);
        __syncwarp();
        Spot at = place((j + lane / 16) * PARTS + mine, SWAP ? lane & 8 : lane % 16, SWAP ? lane % 8 : 0);
        output.write(at.row, at.column, *reinterpret_cast<const Vector<C, 8>*>(inbox), output.has(at.row, at.column));
      }
    }
  }
  TP_DEVICE void drain() const {}
};

}  // namespace tile
