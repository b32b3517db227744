// The warp-specialised contraction: one thread feeds a ring of stages by TMA, and warpgroups multiply them by wgmma.
// families/hopper.py gives its Traits. An operation supplies a Plan:
//   tiles()       how many tiles there are; under multicast, how many groups of them, one a cluster
//   work(tile)    this block's Work: depth() and output() as in the tiled contraction, and
//                 load(tile_a, tile_b, k, barrier), which starts the copies of one stage, less any skipped_bytes()
//                 With copiers it may have gatherer(thread), whose copy(tile_a, k) copies that thread's share of A
//                 With rows(), a warpgroup that has none of those leaves the tensor cores to the others
//   prefetch_maps()     prefetches of tensor maps, which run before the previous kernel is known to have ended
#pragma once
#include "schedulers/jobs.hpp"
#include "epilogues/cluster_store.hpp"
#include "epilogues/stream_k.hpp"
#include "epilogues/partials.hpp"
#include "epilogues/tma_store.hpp"
#include "memory/tma_view.hpp"
#include "compute/recompute.hpp"
#include "pipelines/warp_specialised.hpp"
#include "pipelines/contraction_traits.hpp"

namespace tile {

template <class Traits, class Arguments>
concept HopperInputs = ContractionTraits<Traits> && requires(Arguments g) {
  typename Traits::Scheduler;  // see schedulers/jobs.hpp
  typename Traits::Store;      // see epilogues/warp_store.hpp
  // Quantised operands also name a Pipeline. `copiers` are producer threads that copy what TMA cannot.
  Traits::a_k_major, Traits::b_k_major;  // whether the operands' lines run along K
  Traits::swap;                          // B is wgmma's left operand, so that block_m may be any multiple of 8
  Traits::consumers, Traits::registers;  // warpgroups that multiply, and what they raise their registers to, or 0
  Traits::pingpong;                      // each consumer has tiles of its own
  Traits::eager;                         // a stage is freed before the next multiply starts
  Traits::promote;                       // sums are moved to fp32 after each run of 128
  Traits::cluster_m, Traits::cluster_n;  // blocks that share each load of B, and of A
  Traits::split_k, Traits::cluster;      // blocks that share a tile's K, and all blocks of a cluster
  Traits::strip;                         // columns that a warp stores at a time
  Traits::staged;                        // a matrix operand of the epilogue waits in the store's buffers
  Traits::buffers_offset, Traits::buffer_bytes, Traits::barriers_offset;  // shared memory after the stages
  Traits::reduce_rows;                                                    // that a block of the second kernel sums
  g.workers;                                                              // clusters in the grid
  requires !Traits::Scheduler::PARTIAL || requires { g.workspace; };
};

template <class Traits> TP_DEVICE constexpr u32 copiers_of() {
  if constexpr (requires { Traits::copiers; }) return Traits::copiers;
  else return 0;
}

template <class Traits> struct TmaStage {
  using A = SharedTile<typename Traits::T, Traits::block_m, Traits::block_k, Traits::a_k_major>;
  using B = SharedTile<typename Traits::T, Traits::block_n, Traits::block_k, Traits::b_k_major>;
  static constexpr int BYTES = A::BYTES + B::BYTES;
  static_assert(A::BYTES % 1024 == 0 && B::BYTES % 1024 == 0);

  A a;
  B b;
  TP_DEVICE TmaStage(char* shared, u32 index) : a{shared + index * BYTES}, b{shared + index * BYTES + A::BYTES} {}

  // wgmma's left side has 64 rows, and its right side any multiple of 8. A left tile may be shorter: the rows read
  // past it give results that nobody stores.
  TP_DEVICE auto left() const {
    if constexpr (Traits::swap) return b;
    else return a;
  }
  TP_DEVICE auto right() const {
    if constexpr (Traits::swap) return a;
    else return b;
  }
};

template <class Traits> struct TmaPipeline {
  using Atom = typename Traits::Atom;
  using Stage = TmaStage<Traits>;
  static constexpr int SHARERS = Traits::cluster_m * Traits::cluster_n;

  char* shared;
  Ring<Traits::stages> ring;
  TP_DEVICE explicit TmaPipeline(char* shared) : shared(shared), ring(shared + Traits::barriers_offset) {}

  TP_DEVICE void produce(const auto& work, Slice slice) {
    u32 bytes = Stage::BYTES;
    if constexpr (requires { work.skipped_bytes(); }) bytes -= work.skipped_bytes();
    TP_NO_UNROLL
    for (u32 step = slice.first; step < slice.first + slice.count; ++step, ring.advance()) {
      Stage stage(shared, ring.index);
      work.load(stage.a, stage.b, step * Traits::block_k, ring.acquire(bytes));
    }
  }

  // In place of `produce`, by all the copiers. copy(step) starts this thread's further copies into the present stage.
  TP_DEVICE void produce_together(const auto& work, Slice slice, u32 thread, auto copy) {
    u32 bytes = Stage::BYTES;
    if constexpr (requires { work.skipped_bytes(); }) bytes -= work.skipped_bytes();
    auto rows = [&] {
      if constexpr (requires { work.gatherer(thread); }) return work.gatherer(thread);
      else return 0;
    }();
    TP_NO_UNROLL
    for (u32 step = slice.first; step < slice.first + slice.count; ++step, ring.advance()) {
      Stage stage(shared, ring.index);
      Mbarrier full = ring.full(ring.index);
      ring.await_empty();
      if (uniform(thread / 32) == 0 && elect_one()) {
        full.arrive_expecting(bytes);
        work.load(stage.a, stage.b, step * Traits::block_k, full);
      }
      if constexpr (requires { work.gatherer(thread); }) rows.copy(stage.a, step * Traits::block_k);
      copy(step);
      full.arrive_after_copies();
    }
  }
  TP_DEVICE void produce_together(const auto& work, Slice slice, u32 thread) {
    produce_together(work, slice, thread, [](u32) {});
  }

  TP_DEVICE void let_pass(Slice slice) {
    for (u32 step = 0; step < slice.count; ++step, ring.advance()) {
      ring.await_full();
      ring.template release<SHARERS>(ring.index);
    }
  }

  // One step's multiplies stay in flight while the next are issued, unless `eager` frees their stage first.
  // `issued` is called once the last have been.
  template <class Product>
  TP_DEVICE void consume(Product& product, const auto&, Slice slice, auto issued)
    requires(!Traits::promote)
  {
    if (slice.count == 0) {
      issued();
      product.clear();
      return;
    }
    u32 previous = 0;
    for (u32 step = 0; step < slice.count; ++step, previous = ring.index, ring.advance()) {
      Stage stage(shared, ring.index);
      ring.await_full();
      product.fence_operands();
      Atom::begin();
      TP_UNROLL
      for (int k = 0; k < Traits::block_k; k += Atom::K)
        product.issue(stage.left(), stage.right(), k, step > 0 || k > 0);
      if (Traits::eager && step + 1 == slice.count) issued();
      Atom::commit();
      Atom::template await<Traits::eager ? 0 : 1>();
      if (Traits::eager || step > 0) ring.template release<SHARERS>(Traits::eager ? ring.index : previous);
    }
    if constexpr (!Traits::eager) {
      issued();
      Atom::template await<0>();
      ring.template release<SHARERS>(previous);
    }
    product.fence_operands();
  }

  // Tensor cores sum fp8 products in about 14 bits, so each run of 128 is moved to true fp32.
  template <class Product>
  TP_DEVICE void consume(Product& product, const auto&, Slice slice, auto issued)
    requires(Traits::promote)
  {
    typename Atom::Accumulator run;
    product.clear();
    for (u32 step = slice.first; step < slice.first + slice.count; ++step, ring.advance()) {
      Stage stage(shared, ring.index);
      ring.await_full();
      constexpr int ATOMS = Product::DOWN * Product::ACROSS, RUNS = Traits::block_k / 128 * ATOMS;
      TP_UNROLL
      for (int index = 0; index < RUNS; ++index) {
        int first_k = index / ATOMS * 128, down = index % ATOMS / Product::ACROSS, across = index % Product::ACROSS;
        int row = product.first_row + down * Product::SLAB_ROWS, column = across * Atom::N;
        Atom::fence_operands(run);
        Atom::begin();
        TP_UNROLL
        for (int k = 0; k < 128; k += Atom::K) {
          Atom::multiply(run, make_descriptor(stage.left(), row, first_k + k),
                         make_descriptor(stage.right(), column, first_k + k), k > 0);
        }
        Atom::commit();
        Atom::template await<0>();
        Atom::fence_operands(run);
        if (index == RUNS - 1) ring.template release<SHARERS>(ring.index);
        TP_UNROLL
        for (int i = 0; i < Atom::VALUES; ++i) product.acc[down][across][i] += run[i];
      }
    }
    issued();
  }
};

// Quantised operands have pipelines of their own, which extend that one.
template <class Traits> struct PipelineOf {
  using type = TmaPipeline<Traits>;
};
template <class Traits>
  requires requires { typename Traits::Pipeline; }
struct PipelineOf<Traits> {
  using type = typename Traits::Pipeline;
};

template <class Traits, class Plan, class Arguments> struct HopperMainloop {
  using Pipeline = typename PipelineOf<Traits>::type;

  const Plan& plan;
  const Arguments& arguments;
  Pipeline pipeline;

  // The producer's warp sets up the barriers, so that without multicast it need wait for nobody.
  TP_DEVICE void set_up(u32 warp) {
    constexpr int CONSUMER_WARPS = Traits::consumers * 4;
    if (warp == CONSUMER_WARPS) {
      if (elect_one()) {
        plan.prefetch_maps();
        if constexpr (Traits::split_k > 1) {
          TP_UNROLL
          for (int each = 0; each < CONSUMER_WARPS; ++each)
            BlockStore<Traits>::inbox_barrier(pipeline.shared, each).init(1);
        }
        pipeline.ring.init((Traits::pingpong ? 4 : CONSUMER_WARPS) * Pipeline::SHARERS, copiers_of<Traits>());
      }
      __syncwarp();
    }
    if constexpr (Traits::cluster > 1) cluster_arrive();
    if constexpr (Pipeline::SHARERS > 1) {
      cluster_wait();
    } else {
      u32 threads = 32 * CONSUMER_WARPS + greater(copiers_of<Traits>(), 32u);
      if (warp == CONSUMER_WARPS) named_arrive(1, threads);
      else if (warp < (threads > 32 * (CONSUMER_WARPS + 1) ? threads / 32 : CONSUMER_WARPS)) named_barrier(1, threads);
    }
    grid_dependency_wait();
    launch_dependents();
  }

  TP_DEVICE void produce(int producer) {
    if constexpr (copiers_of<Traits>() > 0) {
      if (32 * producer >= Traits::copiers) return;
      Traits::Scheduler::template each<Traits>(plan, arguments, [&](const Job& job) {
        pipeline.produce_together(plan.work(job.tile), job.slice, thread_id() % Traits::copiers);
      });
      commit_copies();
      await_copies<0>();
    } else if (producer == 0 && elect_one()) {
      Traits::Scheduler::template each<Traits>(
          plan, arguments, [&](const Job& job) { pipeline.produce(plan.work(job.tile), job.slice); });
    }
  }

  TP_DEVICE void consume() {
    // In ping-pong two warpgroups own alternate tiles, so that one multiplies while the other stores.
    constexpr int TEAM = Traits::pingpong ? 1 : Traits::consumers;
    constexpr int LEFT = Traits::swap ? Traits::block_n : Traits::block_m;
    constexpr int RIGHT = Traits::swap ? Traits::block_m : Traits::block_n;
    using Sums = Product<typename Traits::Atom, ceil_div(LEFT, 64 * TEAM) * 64 * TEAM, RIGHT, TEAM, 1>;
    typename Traits::Store store(pipeline.shared);
    Turns<Traits::pingpong ? 2 : 1, 2> turns{uniform(thread_id() / 128)};
    u32 jobs = 0;
    turns.start();

    Traits::Scheduler::template each<Traits>(plan, arguments, [&](const Job& job) {
      if (Traits::pingpong && jobs++ % 2 != turns.group) return pipeline.ring.skip(job.slice.count);
      auto work = plan.work(job.tile);
      prefetch_operands<Traits, Sums::THREADS>(work.output());
      Sums product(typename Sums::Uncleared{});
      if constexpr (requires { work.rows(); } && TEAM > 1 && !Traits::swap) {
        if (product.first_row >= uniform(work.rows())) return pipeline.let_pass(job.slice);
      }
      if constexpr (Traits::staged) store.stage_operand(product, work.output());
      turns.wait();
      pipeline.consume(product, work, job.slice, [&] { turns.pass(); });
      if constexpr (requires { work.recompute(0, 0, job.slice); }) {
        recompute_nans(product, work, job.slice);
        __syncwarp();
      }
      if constexpr (Traits::Scheduler::PARTIAL) {
        auto output = work.output();
        if (job.slot >= 0) return store_partials(product, stream_k_partials<Traits>(output, arguments, job.slot));
      }
      store.store(product, work);
    });
    store.drain();

    // No block may leave while another can still release stages in its shared memory.
    if constexpr (Pipeline::SHARERS > 1) {
      __syncwarp();
      cluster_arrive();
      cluster_wait();
    }
  }
};

template <class Traits, class Plan, class Arguments>
TP_DEVICE void hopper_mainloop(const Plan& plan, const Arguments& arguments, char* shared) {
  static_assert(HopperInputs<Traits, Arguments>);
  HopperMainloop<Traits, Plan, Arguments> kernel{plan, arguments, typename PipelineOf<Traits>::type(shared)};
  run_warp_specialised<Traits::consumers * 4, Traits::registers>(kernel);
}

}  // namespace tile
