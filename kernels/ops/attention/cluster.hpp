// Joins a split inside a Hopper cluster, which saves the second kernel and the workspace.
#pragma once
#include "arch/barriers.hpp"
#include "ops/attention/join.hpp"

namespace tile {

// Each block finishes a slice of the columns, whose parts the others send to its shared memory.
template <class Traits> struct ClusterSink {
  static constexpr int SLICE = Traits::v_dim / Traits::cluster;
  // One part of one row. Messages are 16 bytes.
  struct Message {
    Vector<f32, 4> sums[SLICE / 4];
    Vector<RowStats, 2> stats;
  };
  Mbarrier received;
  Message* inbox;

  // A block's barrier must be ready before another block sends to it.
  TP_DEVICE explicit ClusterSink(char* shared)
      : received{shared_address(shared)}, inbox(reinterpret_cast<Message*>(shared + 16)) {
    if (thread_id() < 32 && elect_one()) {
      received.init(1);
      publish_barriers();
    }
    cluster_arrive();
  }

  TP_DEVICE void put(const auto& a, const AttentionTile<Traits>& tile, auto part_at) const {
    cluster_wait();
    if (thread_id() == 0) received.arrive_expecting(tile.rows(a) * Traits::cluster * sizeof(Message));
    each_quad<Traits, Traits::v_dim>(a, tile, [&](int row, int column) {
      Part<4> part = part_at(row, column);
      Message& message_slot = inbox[row * Traits::cluster + tile.part];
      auto send = [&](auto& to, const auto& message) {
        received.send(column / SLICE, &to, bit_cast<Vector<u32, 4>>(message));
      };
      send(message_slot.sums[column % SLICE / 4], part.times(1));
      if (column % SLICE == 0) send(message_slot.stats, Vector<RowStats, 2>{part.stats});
    });
    received.wait_for_cluster(0);
    each_quad<Traits, SLICE>(a, tile, [&](int row, int column) {
      auto whole = Part<4>::join<Traits::cluster>(Traits::cluster, [&](int part) {
        const Message& message_slot = inbox[row * Traits::cluster + part];
        return Part<4>::of(message_slot.stats[0], message_slot.sums[column / 4]);
      });
      whole.finish(result_of(a, tile, row), tile.part * SLICE + column);
    });
  }
};

}  // namespace tile
