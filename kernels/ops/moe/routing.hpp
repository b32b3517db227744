// Routing: a wave chooses one token's experts and gives their weights.
#pragma once
#include "arch/fetch.hpp"
#include "arch/wave.hpp"
#include "epilogues/stages.hpp"

namespace tile {

enum class Routing { softmax, sigmoid, given };
enum { MAX_EXPERTS = 1024, MAX_TOP_K = 32, MAX_GROUPS = 32 };

template <class Arguments>
concept HasRoutingBias = requires(Arguments g) { g.routing_bias; };
template <class Arguments>
concept HasExpertMap = requires(Arguments g) { g.expert_map; };

// routing.py gives these.
template <class Traits, class Arguments>
concept RoutingInputs = requires(Arguments g) {
  typename Traits::X;      // of the layer's input and output
  typename Traits::Logit;  // of the logits
  Traits::routing;         // a value of Routing
  Traits::lanes;           // of a wave
  g.tokens, g.experts, g.top_k;
  g.local_experts;  // on this rank
  requires requires { g.topk_ids, g.topk_weights; } ||
               requires { g.logits, g.groups, g.top_groups, g.renormalise, g.routed_scale; };
};

// One of a token's slots. `expert` counts this rank's, and is -1 for any other and for an id out of range.
struct Routed {
  i32 expert;
  f32 weight;
};

// The shared memory that a wave needs to route.
TP_DEVICE constexpr u32 routing_words(u32 experts) { return experts + greater<u32>(MAX_TOP_K, MAX_GROUPS); }

template <class Traits, class Arguments> class Router {
  static_assert(RoutingInputs<Traits, Arguments>);
  enum { LANES = Traits::lanes, BIASED = HasRoutingBias<Arguments> };
  // How many turns of a loop are unrolled. In a wave of 64, each one's mask takes two of the few scalar registers.
  enum { TURNS = LANES == 64 ? 2 : 8 };

  const Arguments& g;
  u32 token, lane, experts, top_k;
  u32* keys;   // that order the experts. Lane l owns those of l, l + LANES, and so on. 0 is one that cannot be chosen
  u32* picks;  // the groups' keys, and later the chosen experts
  f32 largest = 0, inverse_sum = 1;  // of the softmax

 public:
  TP_DEVICE Router(const Arguments& g, u32 token, u32* scratch)
      : g(g),
        token(token),
        lane(thread_id() % LANES),
        experts(g.experts),
        top_k(g.top_k),
        keys(scratch),
        picks(scratch + experts) {}

  // take(slot, choice) for each slot, in one lane or another. Ties go to the lower id. All lanes must call this.
  TP_DEVICE void route(auto take) {
    prefetch_expert_map();
    if constexpr (Routing(Traits::routing) == Routing::given) {
      for (u32 slot = lane; slot < top_k; slot += LANES) {
        u32 pair = token * top_k + slot;
        f32 weight = static_cast<const f32*>(g.topk_weights)[pair];
        take(slot, Routed{on_this_rank(static_cast<const i32*>(g.topk_ids)[pair]), weight});
      }
    } else {
      write_keys();
      if (g.groups > 1) keep_best_groups();
      pick(top_k);
      f32 factor = f32(g.routed_scale), sum = 0;
      if (g.renormalise) {
        for (u32 slot = lane; slot < top_k; slot += LANES) sum += score(logit(picks[slot]));
        factor *= fast_reciprocal(wave_sum<LANES>(sum) + 1e-20f);
      }
      for (u32 slot = lane; slot < top_k; slot += LANES)
        take(slot, Routed{on_this_rank(picks[slot]), score(logit(picks[slot])) * factor});
      wave_barrier();
    }
  }

  // One slot's expert, in all lanes. It is quicker than `route`, since it stops there and weighs nothing.
  TP_DEVICE i32 expert_of(u32 slot) {
    prefetch_expert_map();
    if constexpr (Routing(Traits::routing) == Routing::given) {
      return on_this_rank(static_cast<const i32*>(g.topk_ids)[token * top_k + slot]);
    } else {
      write_keys();
      if (g.groups > 1) keep_best_groups();
      pick(slot + 1);
      return on_this_rank(picks[slot]);
    }
  }

 private:
  // Floats as integers in the same order, none of them 0. Adding zero makes minus zero tie with it.
  static TP_DEVICE u32 key_of(f32 value) {
    u32 bits = bit_cast<u32>(value + 0.f);
    return greater(bits ^ (u32(i32(bits) >> 31) | 1u << 31), 1u);
  }
  static TP_DEVICE f32 value_of(u32 key) { return bit_cast<f32>(key >> 31 ? key ^ 1u << 31 : ~key); }

  TP_DEVICE f32 logit(u32 expert) const {
    return to_float(static_cast<const typename Traits::Logit*>(g.logits)[token * experts + expert]);
  }

  TP_DEVICE f32 score(f32 logit) const {
    if constexpr (Routing(Traits::routing) == Routing::sigmoid) return sigmoid(logit);
    else return fast_exp2((logit - largest) * LOG2_E) * inverse_sum;
  }

  TP_DEVICE void prefetch_expert_map() const {
    if constexpr (HasExpertMap<Arguments>)
      for (u32 expert = lane * 32; expert < experts; expert += LANES * 32)
        prefetch_line(static_cast<const i32*>(g.expert_map) + expert);
  }

  TP_DEVICE i32 on_this_rank(u32 expert) const {
    if constexpr (HasExpertMap<Arguments>)
      expert = expert < experts ? static_cast<const i32*>(g.expert_map)[expert] : -1;
    return expert < u32(g.local_experts) ? expert : -1;
  }

  // visit(expert, read(expert)) for this lane's experts. The reads of a batch are in flight together.
  template <int Batch> TP_DEVICE void each_own(auto read, auto visit) const {
    TP_NO_UNROLL
    for (u32 first = lane; first < experts; first += Batch * LANES) {
      decltype(read(0)) values[Batch];
      TP_UNROLL
      for (int i = 0; i < Batch; ++i) values[i] = read(lesser(first + i * LANES, experts - 1));
      TP_UNROLL
      for (int i = 0; i < Batch; ++i)
        if (first + i * LANES < experts) visit(first + i * LANES, values[i]);
    }
  }

  // Without a bias the logits order the experts as their scores do, and with no rounding.
  TP_DEVICE void write_keys() {
    auto logits = [&](u32 expert) { return logit(expert); };
    if constexpr (Routing(Traits::routing) == Routing::softmax) {
      u32 top = 0;
      each_own<2 * TURNS>(logits, [&](u32 expert, f32 logit) { top = greater(top, keys[expert] = key_of(logit)); });
      largest = value_of(wave_max<LANES>(top));
      if (BIASED || !g.renormalise) {
        f32 sum = 0;
        each_own<TURNS / 2>(logits, [&](u32, f32 logit) { sum += score(logit); });
        inverse_sum = fast_reciprocal(wave_sum<LANES>(sum));
      }
    } else if constexpr (!BIASED) {
      each_own<TURNS>(logits, [&](u32 expert, f32 logit) { keys[expert] = key_of(logit); });
    }
    if constexpr (BIASED) {
      each_own<TURNS>(
          [&](u32 expert) { return Vector<f32, 2>{logit(expert), static_cast<const f32*>(g.routing_bias)[expert]}; },
          [&](u32 expert, Vector<f32, 2> read) { keys[expert] = key_of(score(read[0]) + read[1]); });
    }
  }

  // A group ranks by its best expert or, under a bias, by the sum of its best two. SHARERS lanes take each group.
  TP_DEVICE void keep_best_groups() {
    enum { SHARERS = lesser<int>(LANES, 4) };
    u32 groups = g.groups, size = experts / groups;
    wave_barrier();
    for (u32 first = 0; first < groups; first += LANES / SHARERS) {
      u32 group = first + lane / SHARERS, best = 0, second = 0;
      TP_UNROLL_BY(TURNS)
      for (u32 at = lane % SHARERS; at < size; at += SHARERS) {
        u32 key = keys[lesser(group, groups - 1) * size + at];
        second = greater(second, lesser(best, key));
        best = greater(best, key);
      }
      TP_UNROLL
      for (int mask = 1; mask < SHARERS; mask *= 2) {
        u32 other = shuffle_word_xor(best, mask);
        second = greater(greater(second, shuffle_word_xor(second, mask)), lesser(best, other));
        best = greater(best, other);
      }
      if (group < groups && lane % SHARERS == 0)
        picks[group] = BIASED ? key_of(value_of(best) + value_of(second)) : best;
    }
    wave_barrier();
    for (u32 group = lane / SHARERS; group < groups; group += LANES / SHARERS) {
      u32 ahead = 0, own = picks[group];
      TP_UNROLL_BY(TURNS)
      for (u32 other = 0; other < groups; ++other)
        ahead += picks[other] > own || (picks[other] == own && other < group);
      if (ahead >= u32(g.top_groups))
        for (u32 at = lane % SHARERS; at < size; at += SHARERS) keys[group * size + at] = 0;
    }
    wave_barrier();
  }

  // Each lane holds its best two experts, and looks at its keys again only once both have been chosen.
  TP_DEVICE void pick(u32 count) {
    struct Held {
      u32 key, expert;
    } best{}, second{};
    bool spent = true;
    TP_NO_UNROLL
    for (u32 slot = 0; slot < count; ++slot) {
      if (spent) {
        TP_UNROLL_BY(TURNS / 2)
        for (u32 expert = lane; expert < experts; expert += LANES) {
          Held next{keys[expert], expert};
          second = next.key > best.key ? best : next.key > second.key ? next : second;
          best = next.key > best.key ? next : best;
        }
      }
      u32 key = wave_max<LANES>(best.key), winner = ~wave_max<LANES>(best.key == key ? ~best.expert : 0);
      spent = false;
      if (best.key == key && best.expert == winner) {
        picks[slot] = winner;
        keys[winner] = 0;
        best = second;
        second = {};
        spent = best.key == 0;
      }
    }
    wave_barrier();
  }
};

}  // namespace tile
