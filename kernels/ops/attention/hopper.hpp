// Attention on Hopper, as in FlashAttention-3. A consumer warpgroup takes the softmax of one step while the tensor
// cores multiply the step before, even when that is of another tile.
//
// An fp8 cache takes one more warpgroup, which widens V to fp16, since wgmma cannot transpose 8-bit operands. So the
// weights keep 16 bits. It widens K too, unless the queries are fp8.
#pragma once
#include "arch/fp8_pairs.hpp"
#include "ops/attention/feeds.hpp"
#include "ops/attention/join.hpp"
#include "ops/attention/strip.hpp"

namespace tile {

template <class Traits, class Arguments>
concept HopperAttentionInputs = AttentionInputs<Traits, Arguments> && FeedInputs<Traits, Arguments> &&
                                requires { requires Traits::by_page == Traits::whole_pages; };

// Multiplies operands of T, and gives its results to the next product as fragments of Next.
template <class T, class Next, int Columns> struct ChainedWgmma : Wgmma<Next, Columns> {
  static TP_DEVICE void multiply(auto& c, auto a, auto b, bool add) { Wgmma<T, Columns>::multiply(c, a, b, add); }
};

// K or V on its way to the consumers, as Wide. TMA fills `loaded`, which is the same feed unless the cache is narrower.
template <class Traits, class Wide, int Width, bool Along> struct KeyFeed {
  using KV = typename Traits::KV;
  static constexpr bool WIDENED = !same<KV, Wide>;
  using Ready =
      Feed<KeyTile<Traits, Wide, Width, Along, Traits::whole_pages && !WIDENED>, WIDENED ? 2 : Traits::stages>;
  using Narrow = Feed<KeyTile<Traits, KV, Width, true>, Traits::stages>;

  Ready ready;
  Narrow narrow;

  TP_DEVICE explicit KeyFeed(SharedMemory<Traits>& memory)
      : ready(memory.template feed<Ready>()),
        narrow(WIDENED ? memory.template feed<Narrow>() : Narrow(memory.tiles, memory.small)) {}

  TP_DEVICE auto& loaded() {
    if constexpr (WIDENED) return narrow;
    else return ready;
  }
  static TP_DEVICE constexpr int loaded_readers() { return WIDENED ? 4 : Traits::warps; }

  // By a warpgroup. Eight lanes take a chunk of eight lines, which lie in different banks on both sides.
  TP_DEVICE void widen_step() {
    constexpr int CHUNKS = ceil_div(Width, 16), ROUNDS = Traits::block_k / 16;
    int line = thread_id() % 8 + thread_id() / 64 % 2 * 8, first = thread_id() / 8 % 8;
    narrow.await_full();
    ready.empty(ready.index).wait(ready.parity ^ 1);
    TP_UNROLL
    for (int chunk = first; chunk < first + ceil_div(CHUNKS, 8) * 8; chunk += 8) {
      if (CHUNKS % 8 && chunk >= CHUNKS) break;
      auto* from = &chunk_at(narrow.tile(), line, 16 * chunk);
      auto *low = &chunk_at(ready.tile(), line, 32 * chunk), *high = &chunk_at(ready.tile(), line, 32 * chunk + 16);
      // In chunks, from one line to the one 16 further on. Each read is in flight while the one before is widened.
      constexpr int NARROW = Narrow::Tile::offset(16, 0) / 16, WIDE = 16 * 128 / 16;
      Vector<u32, 4> next = from[0];
      TP_UNROLL
      for (int round = 0; round < ROUNDS; ++round) {
        Vector<u32, 4> words = next;
        if (round + 1 < ROUNDS) next = from[(round + 1) * NARROW];
        low[round * WIDE] = bit_cast<Vector<u32, 4>>(widen_words<Wide, KV>(words[0], words[1]));
        high[round * WIDE] = bit_cast<Vector<u32, 4>>(widen_words<Wide, KV>(words[2], words[3]));
      }
    }
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) ready.full(ready.index).arrive();
    ready.advance();
    narrow.finish();
  }
};

template <class Traits, class Arguments> struct HopperAttention : TileFeeds<Traits, Arguments> {
  using Feeds = TileFeeds<Traits, Arguments>;
  using Feeds::a;
  using Q = typename Traits::Q;
  using Tile = AttentionTile<Traits>;
  using Weight = choose<Tile::SCALED, f16, Q>;
  using Atom = ChainedWgmma<Q, Weight, Traits::block_k>;
  static constexpr int GROUPS = Traits::warps / 4;
  using Scores = Product<Atom, Traits::block_m, Traits::block_k, GROUPS, 1>;
  using Sums = Product<Wgmma<Weight, Traits::v_tile>, Traits::block_m, Traits::v_tile, GROUPS, 1>;
  using Weights = Softmax<Scores>;
  using Queries = Feed<SharedTile<Q, Traits::block_m, padded<Q>(Traits::head_dim)>, Traits::q_stages>;

  Queries q;
  KeyFeed<Traits, Q, Traits::head_dim, true> keys;
  KeyFeed<Traits, Weight, Traits::v_dim, false> values;

  TP_DEVICE HopperAttention(const Arguments& a, char* shared)
      : Feeds(a, shared), q(this->memory.template feed<Queries>()), keys(this->memory), values(this->memory) {}

  TP_DEVICE void set_up(int warp) {
    this->set_up_feeds(warp, q, keys.loaded(), values.loaded(), keys.loaded_readers(), values.loaded_readers(),
                       Tile::SCALED ? 7 : 3);
    if constexpr (decltype(keys)::WIDENED) {
      if (Feeds::sets_up(warp, 4)) keys.ready.init(Traits::warps, 3);
    }
    if constexpr (decltype(values)::WIDENED) {
      if (Feeds::sets_up(warp, 5)) values.ready.init(Traits::warps, 3);
    }
    barrier();
    if constexpr (Traits::merged) launch_dependents();
  }

  TP_DEVICE void produce(int producer) {
    if constexpr (Tile::SCALED) {
      if (producer >= 4) return widen();
    }
    this->produce_feeds(producer, q, keys.loaded(), values.loaded());
  }

  TP_DEVICE void widen() {
    while (int steps = this->next_tile().steps) {
      this->noted();
      for (; steps > 0; --steps) {
        if constexpr (decltype(keys)::WIDENED) keys.widen_step();
        values.widen_step();
      }
    }
  }

  // The step whose scores are being worked on.
  struct Cursor {
    const Tile* tile;
    int key, steps_left, lines;  // lines: keys that the sequence has from here on
    typename Tile::Unmasked unmasked;
  };

  TP_DEVICE bool open(Cursor& at) {
    at.tile = this->open_tile(q);
    at.key = at.tile->first_key;
    at.steps_left = uniform(at.tile->steps);
    at.unmasked = at.tile->unmasked(a);
    at.lines = at.tile->keys.length - at.key;
    return at.steps_left > 0;
  }

  TP_DEVICE void consume() {
    auto& k = keys.ready;
    auto& v = values.ready;
    Scores scores(typename Scores::Uncleared{});
    Sums sums;
    RegisterOperand<Weight, Scores> weights;
    Cursor at;
    auto scale_of = [&](const Tile& tile) { return bit_cast<f32>(uniform(bit_cast<int>(tile.log2_scale(a)))); };
    if (!open(at)) return;
    Weights softmax(scale_of(*at.tile));
    Turns<GROUPS, 1> turns{uniform(thread_id() / 128)};

    auto start_scores = [&] {
      scores.fence_operands();
      Atom::begin();
      TP_UNROLL
      for (int d = 0; d < Traits::head_dim; d += 32 / sizeof(Q)) scores.issue(q.tile(), k.tile(), d, d > 0);
      Atom::commit();
    };
    auto weigh_scores = [&] {
      scores.fence_operands();
      k.finish();
      if (--at.steps_left == 0) q.finish();
      at.tile->adjust(a, scores, at.key, at.unmasked);
      softmax.update(scores);
      scores.fence_operands();
    };
    auto start_sums = [&] {
      v.await_full();
      sums.fence_operands();
      Atom::begin();
      weights.issue(sums, v.tile());
      Atom::commit();
    };
    auto await_sums = [&] {
      Atom::template await<0>();
      sums.fence_operands();
      v.finish();
    };
    auto keep_weights = [&] {
      weights.take(scores);
      if constexpr (Traits::varlen || Traits::cached) clear_values(at.lines);
    };
    // The warpgroups take turns at the tensor cores, so that one's softmax meets another's multiplies.
    auto step = [&] {
      k.await_full();
      turns.wait();
      start_scores();
      start_sums();
      turns.pass();
      Atom::template await<1>();
      weigh_scores();
      // This wait is over already. Its branch stops the assembler from waiting for the sums ahead of the softmax.
      // Three warpgroups hide each other's softmax anyway, and with small heads gain more from freeing V early.
      if constexpr (GROUPS < 3 || Traits::head_dim > 64) v.await_full();
      await_sums();
    };

    turns.start();
    k.await_full();
    start_scores();
    Atom::template await<0>();
    weigh_scores();
    keep_weights();
    while (true) {
      while (at.steps_left > 0) {
        at.key += Traits::block_k;
        at.lines -= Traits::block_k;
        step();
        if (__any_sync(~0u, softmax.needs_rescale())) softmax.rescale(sums);
        keep_weights();
      }
      const Tile& finished = *at.tile;
      if (!open(at)) {
        start_sums();
        await_sums();
        return store(finished, sums, softmax);
      }
      Weights final = softmax;
      softmax = Weights(Tile::SCALED ? scale_of(*at.tile) : final.scale);
      step();
      keep_weights();
      store(finished, sums, final);
      sums.clear();
    }
  }

  TP_DEVICE void clear_values(int lines) const {
    if (uniform(lines) >= Traits::block_k) return;
    values.ready.await_full();
    clear_lines<128 * GROUPS>(values.ready.tile(), lines);
    named_barrier(4, 128 * GROUPS);
  }

  TP_DEVICE void store(const Tile& queued, const Sums& sums, const Weights& softmax) const {
    Tile tile = queued;
    store_through_strips<Traits::v_dim, 64>(a, tile, this->memory.tiles, sums,
                                            [&](int r) { return softmax.finish(r); });
  }
};

template <class Traits, class Arguments> TP_DEVICE void attention_hopper(const Arguments& a, char* shared) {
  static_assert(HopperAttentionInputs<Traits, Arguments>);
  HopperAttention<Traits, Arguments> block(a, shared);
  if constexpr (AttentionTile<Traits>::SCALED) run_warp_specialised<Traits::warps, Traits::registers, 48>(block);
  else run_warp_specialised<Traits::warps, Traits::registers>(block);
}

}  // namespace tile
