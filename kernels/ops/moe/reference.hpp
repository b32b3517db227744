// The reference for a mixture-of-experts layer.
//
// A right kernel rounds on its way: the results of both products and of the gate to 16 bits, dequantised weights too,
// and under fp8 weights x and the gate's results to fp8. Bounds on so many roundings would let anything pass. They are
// independent, so each value is carried with the variance of its error, and the tolerance is SIGMAS deviations.
// The products are summed in fp32, whose error is a hundredth of one rounding to fp16.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

// Every rounding is counted as if its value lay at the bottom of a binade, so this is about eight true deviations.
enum { SIGMAS = 6 };

struct alignas(8) Estimate {
  f32 value, variance;
};

TP_DEVICE f64 squared(f64 x) { return x * x; }

// Of a rounding to T, which is uniform within its bound. fp16 has a floor, where it turns subnormal.
template <class T> TP_DEVICE f64 rounding_variance(f64 value) {
  if constexpr (sizeof(T) == 1) return squared(value * 0x1p-4) / 3;
  else return (squared(value * rounding_error<T>(1)) + squared(rounding_error<T>(0))) / 3;
}

// An operand of a product, with all that may happen to its terms.
template <class Traits> TP_DEVICE Estimate operand(f64 value, f64 variance, bool quantises_exactly, i64 depth) {
  using Weights = typename Traits::Weights;
  variance += squared(value * 0x1p-25 * depth);  // matrix cores truncate as they add
  if constexpr (Weights::scaled) variance += rounding_variance<typename Traits::X>(value);
  if constexpr (bits_of<typename Weights::T> == 8) {
    variance += squared(value * 0x1p-8);  // and keep only about 14 bits inside a run of fp8 products
    if (!quantises_exactly) variance += rounding_variance<fp8>(value);
  }
  return {f32(value), f32(variance)};
}

template <class Traits> TP_DEVICE i64 work_item() { return i64(block_id()) * Traits::threads + thread_id(); }

// Whether item a comes before item b: by the larger rank, and then by the lower index.
TP_DEVICE bool precedes(f64 rank_a, i64 a, f64 rank_b, i64 b) { return rank_a > rank_b || (rank_a == rank_b && a < b); }

// Whether fp32 with fast exponentials might put two biased scores, or sums of two, the other way round.
TP_DEVICE bool too_close(f64 a, f64 b) { return a != b && exact::abs(a - b) < 0x1p-19 * (exact::abs(a) + 0.25); }

template <class Traits, class Arguments> struct ReferenceRouter {
  static constexpr bool SOFTMAX = Traits::routing == 0, BIASED = requires(Arguments g) { g.routing_bias; };
  const Arguments& g;
  i64 token;
  f64* ranks = static_cast<f64*>(g.ranks) + token * g.experts;
  f64 largest = -1e300, total = 1;
  bool undecided = false;

  TP_DEVICE f64 logit(i64 expert) const {
    return element_at<typename Traits::Logit>(g.logits, token * g.experts + expert);
  }
  TP_DEVICE f64 score(i64 expert) const {
    return SOFTMAX ? exact::exp(logit(expert) - largest) / total : 1 / (1 + exact::exp(-logit(expert)));
  }

  TP_DEVICE void rank_experts() {
    if constexpr (SOFTMAX) {
      f64 sum = 0;
      for (i64 expert = 0; expert < g.experts; ++expert) largest = greater(largest, logit(expert));
      for (i64 expert = 0; expert < g.experts; ++expert) sum += score(expert);
      total = sum;
    }
    for (i64 expert = 0; expert < g.experts; ++expert) {
      if constexpr (BIASED) ranks[expert] = score(expert) + element_at<f32>(g.routing_bias, expert);
      else ranks[expert] = logit(expert);
    }
  }

  // One bit for each group that the token may choose from.
  TP_DEVICE u32 best_groups() {
    i64 size = g.experts / g.groups;
    f64 of_group[32];
    for (i64 group = 0; group < g.groups; ++group) {
      f64 best = -1e300, second = best;
      for (i64 expert = group * size; expert < (group + 1) * size; ++expert) {
        second = greater(second, lesser(best, ranks[expert]));
        best = greater(best, ranks[expert]);
      }
      of_group[group] = BIASED ? best + second : best;
    }
    u32 kept = 0;
    for (i64 group = 0; group < g.groups; ++group) {
      i64 ahead = 0;
      for (i64 other = 0; other < g.groups; ++other) ahead += precedes(of_group[other], other, of_group[group], group);
      kept |= u32(ahead < g.top_groups) << group;
    }
    for (i64 in = 0; in < g.groups; ++in)
      for (i64 out = 0; out < g.groups; ++out)
        undecided |= BIASED && kept >> in & 1 && !(kept >> out & 1) && too_close(of_group[in], of_group[out]);
    return kept;
  }

  TP_DEVICE void route(i32* ids, f64* weights) {
    rank_experts();
    u32 groups = best_groups(), size = g.experts / g.groups;
    auto is_after = [&](u32 expert, i64 slot) {
      return groups >> expert / size & 1 && (slot < 0 || precedes(ranks[ids[slot]], ids[slot], ranks[expert], expert));
    };
    f64 sum = 0;
    for (i64 slot = 0; slot < g.top_k; ++slot) {
      i32 best = -1;
      for (i32 expert = 0; expert < g.experts; ++expert)
        if (is_after(expert, slot - 1) && (best < 0 || ranks[expert] > ranks[best])) best = expert;
      ids[slot] = best;
      sum += weights[slot] = score(best);
    }
    for (i64 slot = 0; slot < g.top_k; ++slot) {
      weights[slot] *= g.routed_scale / (g.renormalise ? sum + 1e-20 : 1);
      for (i32 expert = 0; BIASED && expert < g.experts; ++expert)
        undecided |= too_close(ranks[ids[slot]], ranks[expert]) && is_after(expert, g.top_k - 1);
    }
  }
};

// A thread a token.
template <class Traits, class Arguments> TP_DEVICE void moe_reference_route(const Arguments& g, char*) {
  i64 token = work_item<Traits>();
  if (token >= g.tokens) return;
  i32* ids = static_cast<i32*>(g.pair_experts) + token * g.top_k;
  f64* weights = static_cast<f64*>(g.pair_weights) + token * g.top_k;
  bool undecided = false;
  if constexpr (requires { g.logits; }) {
    ReferenceRouter<Traits, Arguments> router{g, token};
    router.route(ids, weights);
    undecided = router.undecided;
  } else {
    for (i64 slot = 0; slot < g.top_k; ++slot) {
      ids[slot] = static_cast<const i32*>(g.topk_ids)[token * g.top_k + slot];
      weights[slot] = element_at<f32>(g.topk_weights, token * g.top_k + slot);
    }
  }
  static_cast<i32*>(g.undecided)[token] = undecided;
  for (i64 slot = 0; slot < g.top_k; ++slot) {
    if (ids[slot] < 0 || ids[slot] >= g.experts) ids[slot] = -1;
    else if constexpr (requires { g.expert_map; }) ids[slot] = static_cast<const i32*>(g.expert_map)[ids[slot]];
  }
}

// A thread an expert, and one more for the end of the last.
template <class Traits> TP_DEVICE void moe_reference_sort(const auto& g, char*) {
  i32 expert = work_item<Traits>(), pairs = g.tokens * g.top_k, at = 0;
  if (expert > g.local_experts) return;
  const i32* __restrict__ ids = static_cast<const i32*>(g.pair_experts);
  i32* __restrict__ sorted = static_cast<i32*>(g.sorted_pairs);
  for (i32 pair = 0; pair < pairs; ++pair) at += u32(ids[pair]) < u32(expert);
  static_cast<i32*>(g.expert_starts)[expert] = at;
  for (i32 pair = 0; pair < pairs; ++pair)
    if (ids[pair] == expert) sorted[at++] = pair;
}

struct ReferenceTiles {
  enum { ROWS = 32, COLUMNS = 128, DEPTH = 32 };
  alignas(16) Estimate left[DEPTH][ROWS];
  f32 weights[COLUMNS][DEPTH + 1];
};

// A block takes ROWS of one expert's pairs, by COLUMNS. Expert e has the blocks from its start / ROWS + e on.
template <class Traits> TP_DEVICE void moe_reference_product(const auto& g, char* shared) {
  using X = typename Traits::X;
  constexpr int ROWS = ReferenceTiles::ROWS, COLUMNS = ReferenceTiles::COLUMNS, DEPTH = ReferenceTiles::DEPTH;
  constexpr int THREADS = Traits::threads, OWN = COLUMNS / THREADS;
  static_assert(sizeof(ReferenceTiles) == 25088, "as in reference.py");
  auto& tiles = *reinterpret_cast<ReferenceTiles*>(shared);

  const i32* starts = static_cast<const i32*>(g.expert_starts);
  i32 expert = 0;
  for (i32 step = 512; step > 0; step /= 2)
    if (i32 next = expert + step; next < g.local_experts && starts[next] / ROWS + next <= i32(block_id()))
      expert = next;
  i32 first = starts[expert] + (block_id() - starts[expert] / ROWS - expert) * ROWS;
  i32 rows = lesser(starts[expert + 1] - first, ROWS);
  if (rows <= 0) return;
  const i32* pairs = static_cast<const i32*>(g.sorted_pairs) + first;
  i64 first_column = block_id(1) * COLUMNS;
  i32 columns = lesser<i64>(g.columns - first_column, COLUMNS);

  auto matrices = Traits::Weights::matrices(g, g.columns, g.depth);
  // Signs are fp8 numbers under any scale that maps their size to one.
  bool is_exact = *static_cast<const i32*>(g.exact);
  auto left = [&](i32 pair, i64 k) {
    if (g.second) return static_cast<const Estimate*>(g.activations)[pair * g.depth + k];
    return operand<Traits>(element_at<X>(g.x, pair / i32(g.top_k) * g.depth + k), 0, is_exact, g.depth);
  };

  Estimate sums[OWN][ROWS] = {};
  for (i64 first_k = 0; first_k < g.depth; first_k += DEPTH) {
    i32 depth = lesser<i64>(g.depth - first_k, DEPTH);
    for (i32 at = thread_id(); at < ceil_div(rows, 8) * 8 * DEPTH; at += THREADS)
      tiles.left[at % DEPTH][at / DEPTH] =
          at / DEPTH < rows && at % DEPTH < depth ? left(pairs[at / DEPTH], first_k + at % DEPTH) : Estimate{};
    TP_UNROLL_BY(8)
    for (u32 at = thread_id(); at < columns * DEPTH; at += THREADS) {
      u32 column = first_column + at / DEPTH, k = first_k + lesser<u32>(at % DEPTH, depth - 1);
      f64 stored = matrices.stored(expert * g.columns * g.depth, g.depth, column, k);
      tiles.weights[at / DEPTH][at % DEPTH] = matrices.dequantised(stored, expert, column, k);
    }
    barrier();
    for (i32 own = 0; own < OWN && own + thread_id() < columns; ++own) {
      for (i32 k = 0; k < depth; ++k) {
        f32 weight = tiles.weights[own + thread_id()][k];
        TP_UNROLL
        for (i32 eight = 0; eight < ROWS; eight += 8) {
          if (eight >= rows) continue;
          TP_UNROLL
          for (i32 row = eight; row < eight + 8; ++row) {
            sums[own][row].value += tiles.left[k][row].value * weight;
            sums[own][row].variance += tiles.left[k][row].variance * (weight * weight);
          }
        }
      }
    }
    barrier();
  }

  for (i32 own = 0; own < OWN && own + thread_id() < columns; ++own) {
    i64 column = first_column + own + thread_id();
    TP_UNROLL
    for (i32 row = 0; row < ROWS; ++row) {
      if (row >= rows) continue;
      Estimate sum = sums[own][row];
      if constexpr (requires { g.bias; }) sum.value += element_at<X>(g.bias, expert * g.columns + column);
      sum.variance += rounding_variance<X>(sum.value);
      static_cast<Estimate*>(g.products)[pairs[row] * g.columns + column] = sum;
    }
  }
}

// A thread takes eight columns of a pair. The gate's slopes are taken across the tolerance, so its bends count.
template <class Traits> TP_DEVICE void moe_reference_gate(const auto& g, char*) {
  i64 first = work_item<Traits>() * 8, pair = first / g.intermediate;
  if (pair >= g.tokens * g.top_k || static_cast<const i32*>(g.pair_experts)[pair] < 0) return;
  TP_NO_UNROLL
  for (i64 at = first; at < first + 8; ++at) {
    const Estimate* products = static_cast<const Estimate*>(g.products) + pair * g.intermediate + at;
    f64 gate = products[0].value, up = products[g.intermediate].value;
    f64 gate_error = SIGMAS * exact::sqrt(products[0].variance);
    f64 up_error = SIGMAS * exact::sqrt(products[g.intermediate].variance);
    f64 value = Traits::Gate::apply(gate, up), by_gate = 0, by_up = 0, by_both = 0;
    TP_NO_UNROLL
    for (int sign = -1; sign <= 1; sign += 2) {
      f64 other_gate = Traits::Gate::apply(gate + sign * gate_error, up) - value;
      f64 other_up = Traits::Gate::apply(gate, up + sign * up_error) - value;
      f64 both = Traits::Gate::apply(gate + sign * gate_error, up + sign * up_error) - value - other_gate - other_up;
      by_gate = greater(by_gate, squared(other_gate));
      by_up = greater(by_up, squared(other_up));
      by_both = greater(by_both, squared(both));
    }
    f64 fast_exponentials = squared(0x1p-20 * gate * up);
    f64 variance = (by_gate + by_up + by_both + fast_exponentials) / (SIGMAS * SIGMAS);
    // A clamp would hide an infinity, which a kernel that quantises turns into NaN.
    value += 0 * (gate + up);
    variance += rounding_variance<typename Traits::X>(value);
    static_cast<Estimate*>(g.activations)[at] = operand<Traits>(value, variance, false, g.intermediate);
  }
}

// A thread takes eight columns of a token.
template <class Traits> TP_DEVICE void moe_reference_sum(const auto& g, char*) {
  i64 first = work_item<Traits>() * 8, token = first / g.hidden;
  if (token >= g.tokens) return;
  const i32* ids = static_cast<const i32*>(g.pair_experts) + token * g.top_k;
  const f64* weights = static_cast<const f64*>(g.pair_weights) + token * g.top_k;
  const Estimate* products = static_cast<const Estimate*>(g.products) + token * g.top_k * g.hidden;
  f64 values[8] = {}, variances[8] = {};
  for (i64 slot = 0; slot < g.top_k; ++slot) {
    if (ids[slot] < 0) continue;
    // Slots that name one expert make the same errors, which add up in full.
    f64 same_expert = 0;
    for (i64 other = 0; other < g.top_k; ++other)
      same_expert += ids[other] == ids[slot] ? exact::abs(weights[other]) : 0;
    TP_UNROLL
    for (int i = 0; i < 8; ++i) {
      Estimate product = products[slot * g.hidden + first % g.hidden + i];
      values[i] += weights[slot] * product.value;
      variances[i] += exact::abs(weights[slot]) * same_expert * product.variance +
                      squared(rounding_error<typename Traits::X>(0)) / 3;
    }
  }
  TP_UNROLL
  for (int i = 0; i < 8; ++i) {
    Expected expected = expect<Stages<>, typename Traits::X>(g, {}, values[i], SIGMAS * exact::sqrt(variances[i]));
    if (static_cast<const i32*>(g.undecided)[token]) expected.tolerance = bit_cast<f32>(0x7f800000);
    static_cast<Expected*>(g.y_expected)[first + i] = expected;
  }
}

}  // namespace tile
