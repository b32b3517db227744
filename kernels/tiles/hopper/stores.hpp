// Three ways from wgmma's registers to the output. `store` is called by all threads that share the product.
#pragma once
#include "atoms/wgmma.hpp"
#include "hopper/jobs.hpp"
#include "hopper/tma.hpp"
#include "store.hpp"

namespace tile {

// The sums of 8-column block `block` in a thread's upper (half 0) or lower (half 1) row.
template <class Product> TP_DEVICE auto pair_of(const Product& product, int down, int block, int half) {
  constexpr int PER_ATOM = Product::Atom::N / 8;
  const auto& sums = product.sums[down][block / PER_ATOM];
  int i = block % PER_ATOM * 4 + half * 2;
  return Vector<typename Product::Value, 2>{sums[i], sums[i + 1]};
}

TP_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }

// Brings what the epilogue will read into L2 during the multiplies, since nothing hides its latency later.
template <class Traits, u32 Threads, class Output> TP_DEVICE void prefetch_operands(const Output& output) {
  using C = typename Output::C;
  constexpr u32 LINE = 128 / sizeof(C), LINES = ceil_div<u32>(Traits::block_n / (Output::GATED ? 2 : 1), LINE);
  u32 thread = thread_id() % Threads;
  Output::Fused::operands(output.arguments, [&](Operand kind, const void* operand) {
    if (Traits::staged && kind == Operand::matrix) return;
    for (u32 index = thread; index < (kind == Operand::matrix ? Traits::block_m : 1) * LINES; index += Threads) {
      int row = index / LINES, column = index % LINES * LINE;
      if (!output.has(row, column)) continue;
      i64 at = kind == Operand::scalar ? 0 : output.first_column + column + (kind == Operand::matrix ? output.rows.offset(row) : 0);
      prefetch_line(static_cast<const C*>(operand) + at);
    }
  });
  if (thread == 0 && output.has(0, 0)) {
    // This has the output's arguments and its page's translation ready too.
    prefetch_line(output.values + output.rows.offset(0) + output.first_column);
  }
  if constexpr (requires { output.factors.a; }) {
    // Eight scales fill a sector.
    if (output.factors.a.WHOLE && thread * 8 < Traits::block_m && output.has(thread * 8, 0))
      prefetch_line(output.factors.a.address(output.factors.first_row + thread * 8));
    if (output.factors.b.WHOLE && thread * 8 < Traits::block_n && output.has(0, thread * 8))
      prefetch_line(output.factors.b.address(output.first_column + thread * 8));
  }
}

// For small tiles, where latency is all: each warp stores its own results, to any output, transposed
// if the operands were swapped. Where a cluster shares out K, a warp sends each 16 x 8 piece of its sums to the same
// warp of the block that owns the piece, which adds them in a fixed order. No barrier spans the blocks.
template <class Traits> struct BlockStore {
  static constexpr u32 PARTS = Traits::split_k, SHARERS = Traits::cluster / PARTS;
  u32 warp;
  char* shared;
  TP_DEVICE explicit BlockStore(char* shared) : warp(uniform(thread_id() / 32)), shared(shared) {}

  // Each warp's mail barrier follows the ring's.
  static TP_DEVICE Mbarrier mail(char* shared, u32 warp) {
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
      row += first_row + piece / BLOCKS * Product::SLAB_ROWS, column += piece % BLOCKS * 8;
      bool exists = row < ROWS && piece < PIECES;
      return Spot{!exists ? 1 << 30 : SWAP ? column : row, SWAP ? row : column};  // no output has that many rows
    };
    auto sums_of = [&](u32 piece, u32 half) {
      int down = piece / BLOCKS + (SWAP ? half * Product::DOWN / 2 : 0), block = piece % BLOCKS + (SWAP ? 0 : half * BLOCKS);
      auto upper = pair_of(product, down, block, 0), lower = pair_of(product, down, block, 1);
      return Piece{upper[0], upper[1], lower[0], lower[1]};
    };

    // All blocks' barriers must be set up. The arrival was at the kernel's start; multicast has waited there too.
    if constexpr (PARTS > 1 && SHARERS == 1) cluster_wait();
    if (first_row >= ROWS || !output.has(SWAP ? 0 : first_row, SWAP ? first_row : 0)) return;

    // Piece j * PARTS + p belongs to block (p + warp) % PARTS, so that small tiles spread over the blocks too.
    u32 mine = (part_id<Traits>() + PARTS - warp % PARTS) % PARTS;
    Piece own[OWN][HALVES] = {};
    char* letters = shared + Traits::buffers_offset + warp * Traits::buffer_bytes + thread_id() % 32 * 16;
    auto letter = [&](u32 j, u32 half, u32 sender) { return letters + ((j * HALVES + half) * (PARTS - 1) + sender) * 512; };
    static_assert(OWN * HALVES * (PARTS - 1) * 512 <= Traits::buffer_bytes);
    TP_UNROLL for (u32 p = 0; p < lesser(PARTS, PIECES); ++p) {
      u32 owner = (p + warp) % PARTS * SHARERS + block_id() % SHARERS, sender = (mine + PARTS - 1 - p) % PARTS;
      TP_UNROLL for (u32 piece = p; piece < PIECES; piece += PARTS)
        TP_UNROLL for (u32 half = 0; half < HALVES; ++half) {
          if (p == mine) own[piece / PARTS][half] = sums_of(piece, half);
          else mail(shared, warp).send(owner, letter(piece / PARTS, half, sender), bit_cast<Vector<u32, 4>>(sums_of(piece, half)));
        }
    }
    if constexpr (PARTS > 1) {
      if (mine >= PIECES) return;
      if (elect_one()) mail(shared, warp).arrive_expecting(ceil_div(PIECES - mine, PARTS) * HALVES * (PARTS - 1) * 512);
      mail(shared, warp).wait_for_cluster(0);
      TP_UNROLL for (u32 j = 0; j < OWN; ++j)
        TP_UNROLL for (u32 index = 0; index < HALVES * (PARTS - 1) && j * PARTS + mine < PIECES; ++index) {
          Piece sent = *reinterpret_cast<const Piece*>(letter(j, index % HALVES, index / HALVES));
          TP_UNROLL for (int i = 0; i < 4; ++i) own[j][index % HALVES][i] += sent[i];
        }
    }

    u32 lane = thread_id() % 32;
    auto locate = [&](u32 j, int i) { return place(j * PARTS + mine, lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2); };
    auto finish = [&]<int W>(u32 j, int i, Spot at) {
      Vector<typename Product::Value, W> sums[HALVES];
      TP_UNROLL for (int each = 0; each < HALVES * W; ++each) sums[each / W][each % W] = own[j][each / W][i + each % W];
      return output.finish(at.row, at.column, sums[0], sums[HALVES - 1]);
    };
    auto store_runs = [&]<int W>() {
      constexpr u32 GROUP = OWN % 4 == 0 ? 4 : OWN % 3 == 0 ? 3 : OWN % 2 == 0 ? 2 : 1, RUNS = 4 / W;
      TP_UNROLL for (u32 j = 0; j < OWN; j += GROUP)
        store_batch<GROUP * RUNS>(output, {0, 0}, [&](int run) { return locate(j + run / RUNS, run % RUNS * W); },
                                  [&](int run, Spot at) { return finish.template operator()<W>(j + run / RUNS, run % RUNS * W, at); });
    };
    constexpr int RUN = SWAP ? 1 : 2;
    if (!output.aligned) return store_runs.template operator()<1>();
    using C = typename Traits::C;
    if constexpr (sizeof(C) != 2 || OWN < 2) {
      store_runs.template operator()<RUN>();
    } else {
      // Two pieces at a time pass through the warp's buffer, after which each lane has 16 adjacent bytes.
      Vector<Vector<C, RUN>, 4 / RUN> finished[OWN];
      TP_UNROLL for (u32 run = 0; run < OWN * 4; run += RUN) {
        Spot at = locate(run / 4, run % 4);
        finished[run / 4][run % 4 / RUN] = finish.template operator()<RUN>(run / 4, run % 4, output.has(at.row, at.column) ? at : Spot{0, 0});
      }
      TP_UNROLL for (u32 j = 0; j < OWN; j += 2) {
        auto first = bit_cast<Vector<u32, 2>>(finished[j]), second = bit_cast<Vector<u32, 2>>(finished[lesser(j + 1, OWN - 1)]);
        __syncwarp();
        store_matrices<SWAP>(letters, first[0], first[1], second[0], second[1]);
        __syncwarp();
        Spot at = place((j + lane / 16) * PARTS + mine, SWAP ? lane & 8 : lane % 16, SWAP ? lane % 8 : 0);
        output.write(at.row, at.column, *reinterpret_cast<const Vector<C, 8>*>(letters), output.has(at.row, at.column));
      }
    }
  }
  TP_DEVICE void drain() const {}
};

// Each warp regroups its own rows, a few columns at a time. This serves any output, however aligned or scattered.
template <class Traits> struct WarpStore {
  char* buffer;
  TP_DEVICE explicit WarpStore(char* shared) : buffer(shared + Traits::buffers_offset + thread_id() / 32 * Traits::buffer_bytes) {}

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) const {
    auto output = work.output();
    constexpr int HALVES = decltype(output)::GATED ? 2 : 1, WIDTH = Product::COLUMNS / HALVES, STRIP = Traits::strip;
    SharedTile<typename Product::Value, 16, STRIP * HALVES> tile{buffer};
    static_assert(tile.BYTES <= Traits::buffer_bytes);
    u32 lane = thread_id() % 32;
    i64 first_column = output.first_column;
    TP_UNROLL for (int down = 0; down < Product::DOWN; ++down)
      TP_UNROLL for (int column = 0; column < WIDTH; column += STRIP) {
        __syncwarp();
        TP_UNROLL for (int at = 0; at < STRIP * HALVES; at += 8)
          TP_UNROLL for (int half = 0; half < 2; ++half)
            tile.write(lane / 4 + half * 8, at + lane % 4 * 2,
                       pair_of(product, down, (column + at % STRIP + at / STRIP * WIDTH) / 8, half));
        __syncwarp();
        int first = product.row(down, 0) / 16 * 16;
        output.first_column = first_column + column;
        store_rows<STRIP * HALVES, 16, 32, 4>(output, first, lane,
                                           [&]<int W>(int row, int at) { return tile.template read<W>(row - first, at); });
      }
  }
  TP_DEVICE void drain() const {}
};

// The epilogue runs in registers, and TMA stores each warp's strips while the warp goes on. Needs an aligned output
// with StridedRows, and work.store_box(strip, row, column).
template <class Traits> struct AsyncStore {
  using C = typename Traits::C;
  using Strip = SharedTile<C, 16, Traits::strip>;
  static constexpr u32 BUFFERS = Traits::buffer_bytes / Strip::BYTES;
  u32 warp, turn = 0;
  char* buffers;
  TP_DEVICE explicit AsyncStore(char* shared)
      : warp(uniform(thread_id() / 32)), buffers(shared + Traits::buffers_offset + warp * Traits::buffer_bytes) {}

  // Before the multiplies: with a buffer for every strip, a matrix operand can wait in the places of its results.
  template <class Product> TP_DEVICE void stage_operand(const Product& product, const auto& output) const {
    constexpr u32 WIDTH = Product::COLUMNS / (Traits::Fused::GATED ? 2 : 1), CHUNK = 16 / sizeof(C), PER_ROW = Traits::strip / CHUNK;
    static_assert(BUFFERS * Traits::strip == Product::DOWN * WIDTH);
    await_stores<0>();
    __syncwarp();
    Traits::Fused::operands(output.arguments, [&](Operand kind, const void* operand) {
      if (kind != Operand::matrix) return;
      TP_UNROLL for (u32 first = 0; first < BUFFERS * 16 * PER_ROW; first += 32) {
        u32 strip = first / (16 * PER_ROW), line = (first + thread_id() % 32) / PER_ROW % 16, along = thread_id() % PER_ROW * CHUNK;
        int row = first_row(product, strip * Traits::strip / WIDTH) + line, column = strip * Traits::strip % WIDTH + along;
        const C* from = static_cast<const C*>(operand) + output.rows.offset(row) + output.first_column + column;
        copy_async(Strip{buffers + strip * Strip::BYTES}.at(line, along), from, output.has(row, column));
      }
    });
    commit_copies();
  }

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) {
    if constexpr (Traits::staged) await_copies<0>(), __syncwarp();
    auto output = work.output();
    constexpr bool GATED = decltype(output)::GATED;
    constexpr int WIDTH = Product::COLUMNS / (GATED ? 2 : 1), BLOCKS = Traits::strip / 8;
    if (!output.has(0, 0)) return;
    u32 lane = thread_id() % 32;
    int last_pair = clamp_count(output.end_column - output.first_column) - 2;
    TP_UNROLL for (int down = 0; down < Product::DOWN; ++down)
      TP_UNROLL for (int column = 0; column < WIDTH; column += Traits::strip) {
        // TMA drops what is out of range, so such places just repeat the edge: no branch parts the operands' loads.
        Strip strip{buffers + (Traits::staged ? (down * WIDTH + column) / Traits::strip : turn) * Strip::BYTES};
        turn = turn + 1 == BUFFERS ? 0 : turn + 1;
        Vector<C, 2> pairs[BLOCKS][2];
        TP_UNROLL for (int block = 0; block < BLOCKS; ++block)
          TP_UNROLL for (int half = 0; half < 2; ++half) {
            int at = column + block * 8;
            auto finish = [&](auto... staged) {
              return output.finish(
                  lesser(product.row(down, 2 * half), output.rows.count - 1), lesser(at + product.column(0, 0), last_pair),
                  pair_of(product, down, at / 8, half), pair_of(product, down, (GATED ? at + WIDTH : at) / 8, half), staged...);
            };
            if constexpr (Traits::staged) pairs[block][half] = finish(strip.at(lane / 4 + half * 8, block * 8 + lane % 4 * 2));
            else pairs[block][half] = finish();
          }

        await_stores<BUFFERS - 1>();
        __syncwarp();
        TP_UNROLL for (int block = 0; block < BLOCKS; block += 2) {
          if constexpr (sizeof(C) == 2) {
            store_matrices(strip.at(lane % 16, (block + lane / 16) * 8), bit_cast<u32>(pairs[block][0]), bit_cast<u32>(pairs[block][1]),
                           bit_cast<u32>(pairs[block + 1][0]), bit_cast<u32>(pairs[block + 1][1]));
          } else {
            TP_UNROLL for (int i = 0; i < 4; ++i)
              strip.write(lane / 4 + i % 2 * 8, (block + i / 2) * 8 + lane % 4 * 2, pairs[block + i / 2][i % 2]);
          }
        }
        fence_async_proxy();
        __syncwarp();
        if (elect_one()) work.store_box(strip.base, first_row(product, down), column);
      }
  }
  TP_DEVICE void drain() const { await_stores<0>(); }

 private:
  template <class Product> TP_DEVICE int first_row(const Product& product, int down) const {
    return product.first_row + down * Product::SLAB_ROWS + warp % 4 * 16;
  }
};

// Unfinished sums, straight from the registers: four lanes fill a sector.
template <class Product> TP_DEVICE void store_partials(const Product& product, const auto& partials) {
  TP_UNROLL for (int down = 0; down < Product::DOWN; ++down)
    TP_UNROLL for (int half = 0; half < 2; ++half) {
      int row = product.row(down, 2 * half);
      if (!partials.has(row, 0)) continue;
      TP_UNROLL for (int block = 0; block < Product::COLUMNS / 8; ++block) {
        partials.write(row, block * 8 + product.column(0, 0), pair_of(product, down, block, half));
      }
    }
}

}  // namespace tile
