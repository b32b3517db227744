// Hopper's barriers, clusters and register hand-over.
#pragma once
#include "arch/ptx.hpp"

namespace tile {

// A barrier in shared memory that counts arrivals and bytes.
struct Mbarrier {
  u32 address;

  TP_DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  TP_DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  // At its twin in block `rank` of the cluster.
  TP_DEVICE void arrive_at(u32 rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, "
        "[remote]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }
  TP_DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // This thread arrives once all that it has asked of `copy_async` is there.
  TP_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  // Writes 16 bytes to the twin of `to` in block `rank`, and counts them at this barrier's twin there.
  TP_DEVICE void send(u32 rank, void* to, const Vector<u32, 4>& words) const {
    asm volatile(
        "{ .reg .b32 to, at; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 at, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [at]; }" ::"r"(
            shared_address(to)),
        "r"(address), "r"(rank), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
  // `wait`, for what other blocks have sent.
  TP_DEVICE void wait_for_cluster(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1; @!done "
        "bra AGAIN; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
  // Until the phase with this parity is over. A new barrier counts as having finished one of parity 1.
  TP_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
            address),
        "r"(parity)
        : "memory");
  }
};

// Between initialising barriers and the block or cluster barrier that precedes their use.
TP_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Barriers 1 to 15 among some of a block's warps.
TP_DEVICE void named_barrier(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TP_DEVICE void named_arrive(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The rank of the first of Blocks adjacent blocks of the cluster, of which this is one.
template <u32 Blocks> TP_DEVICE u32 first_rank_of() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank / Blocks * Blocks;
}

// Among the threads of a cluster that have not exited. It publishes no earlier writes, which would cost a fence.
TP_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
TP_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// True in one lane of a converged warp. The compiler then knows that the branch needs only uniform registers.
TP_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int Registers> TP_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers> TP_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace tile
