// The ring of stages through which a producer warp hands tiles to consumer warps, on Hopper.
#pragma once
#include "arch/barriers.hpp"

namespace tile {

// A ring of stages between one producer and its consumers. Each side keeps its own copy, and so its own position.
template <u32 Stages> struct Ring {
  static constexpr int BYTES = 16 * Stages;
  u32 barriers, index = 0, parity = 0;

  TP_DEVICE explicit Ring(char* shared) : barriers(shared_address(shared)) {}
  TP_DEVICE Mbarrier full(u32 stage) const { return {barriers + 16 * stage}; }
  TP_DEVICE Mbarrier empty(u32 stage) const { return {barriers + 16 * stage + 8}; }

  // By one elected thread: the instruction is scalar, so lanes would take turns. `releases` arrivals free a stage.
  // `copiers` threads help to fill it, beside the one that acquires it.
  TP_DEVICE void init(u32 releases, u32 copiers = 0) const {
    TP_UNROLL
    for (u32 stage = 0; stage < Stages; ++stage) {
      full(stage).init(1 + copiers);
      empty(stage).init(releases);
    }
    publish_barriers();
  }

  // The producer waits for the stage to be free, and gets the barrier that its copies report to.
  TP_DEVICE Mbarrier acquire(u32 bytes) const {
    await_empty();
    full(index).arrive_expecting(bytes);
    return full(index);
  }
  TP_DEVICE void await_empty() const { empty(index).wait(parity ^ 1); }
  TP_DEVICE void await_full() const { full(index).wait(parity); }

  // Each consumer warp tells each of the Producers blocks that write into its stage.
  template <u32 Producers = 1> TP_DEVICE void release(u32 stage) const {
    u32 lane = thread_id() % 32;
    if (lane < Producers)
      Producers == 1 ? empty(stage).arrive() : empty(stage).arrive_at(first_rank_of<Producers>() + lane);
  }

  TP_DEVICE void advance() {
    if (++index == Stages) {
      index = 0;
      parity ^= 1;
    }
  }
  TP_DEVICE void skip(u32 steps) {
    parity ^= (index + steps) / Stages & 1;
    index = (index + steps) % Stages;
  }
};

// A ring whose stages are one shared tile each.
template <class TileType, int Stages> struct Feed : Ring<Stages> {
  using Tile = TileType;
  static constexpr int TILE_BYTES = Stages * Tile::BYTES;
  char* tiles;

  TP_DEVICE Feed(char* tiles, char* barriers) : Ring<Stages>(barriers), tiles(tiles) {}
  TP_DEVICE Tile tile() const { return {tiles + this->index * Tile::BYTES}; }
  // A consumer is done with the present tile.
  TP_DEVICE void finish() {
    this->release(this->index);
    this->advance();
  }
};

}  // namespace tile
