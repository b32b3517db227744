// The reference for attention's gradients, from `out` and `lse` as they are given. A block takes a few queries of one
// head for dQ, or a few keys for dK and dV, and meets the other side a chunk at a time.
#pragma once
#include "ops/attention/reference.hpp"

namespace tile {

template <class Traits, bool OfKeys> TP_DEVICE void reference_gradients(const auto& a, i64 block, char* shared) {
  using T = typename Traits::Q;
  constexpr int ROWS = Traits::rows, CHUNK = Traits::chunk, D = Traits::head_dim, V = Traits::v_dim;
  // A term's factor, and a bound on its error in a right kernel. The second of each pair is for dV.
  struct Factor {
    f32 value, error;
  };
  struct State {
    f64 sums[D + V][ROWS];
    f32 squares[D + V][ROWS], own[D + V][ROWS], deltas[ROWS];
    Factor factors[2][CHUNK][ROWS];
  };
  static_assert(sizeof(State) <= Traits::shared_bytes);
  State& s = *reinterpret_cast<State*>(shared);

  i64 blocks = OfKeys ? a.key_blocks : a.blocks, heads = OfKeys ? a.heads / a.group : a.heads;
  i64 first_row = block % blocks * ROWS, own_head = block / blocks % heads;
  Lengths<Traits> at(a, block / blocks / heads);
  i64 own_length = OfKeys ? at.keys : at.queries, other_length = OfKeys ? at.queries : at.keys,
      shift = at.keys - at.queries;
  if (first_row >= own_length) return;
  int rows = lesser<i64>(ROWS, own_length - first_row);

  auto of_output = [&](const void* tensor, i64 head, i64 query, int c) {
    return element_at<T>(tensor, at.q_batch * a.out_batch + (at.q_start + query) * a.out_token + head * a.out_head + c);
  };
  // A query and its dO, or a key and its value, as one line of D + V.
  auto of_line = [&](bool key, i64 head, i64 token, int c) {
    if (!key && c >= D) return of_output(a.d_out, head, token, c - D);
    if (!key)
      return element_at<T>(a.q, at.q_batch * a.q_batch + (at.q_start + token) * a.q_token + head * a.q_head + c);
    if (c < D)
      return element_at<T>(a.k, at.k_batch * a.k_batch + (at.k_start + token) * a.k_token + head * a.k_head + c);
    return element_at<T>(a.v, at.k_batch * a.v_batch + (at.k_start + token) * a.v_token + head * a.v_head + c - D);
  };
  auto delta_of = [&](i64 head, i64 query) {
    f64 delta = 0;
    for (int c = 0; c < V; ++c) delta += of_output(a.out, head, query, c) * of_output(a.d_out, head, query, c);
    return delta;
  };
  auto own_token = [&](int r) { return first_row + lesser(r, rows - 1); };
  together<Traits>((D + V) * ROWS, [&](int i) {
    s.own[i / ROWS][i % ROWS] = of_line(OfKeys, own_head, own_token(i % ROWS), i / ROWS);
    s.sums[i / ROWS][i % ROWS] = s.squares[i / ROWS][i % ROWS] = 0;
  });
  if constexpr (!OfKeys) together<Traits>(ROWS, [&](int r) { s.deltas[r] = delta_of(own_head, own_token(r)); });

  bool integers = *static_cast<const i32*>(a.exact), everything = has_infinities(a);
  f64 unit = rounding_error<T>(1), underflow = same<T, f16> ? 0x1p-25 : 0x1p-60;
  f64 score_error = integers ? 0 : a.scale * summation_error<T>(D),
      product_error = integers ? 0 : 2 * summation_error<T>(V);
  i64 begin = OfKeys ? first_row - shift - a.after : first_row + shift - a.before;
  i64 end = everything ? other_length : lesser(begin + ROWS + a.before + a.after, other_length);
  for (i64 repeat = 0; repeat < (OfKeys ? a.group : 1); ++repeat) {
    i64 other_head = OfKeys ? own_head * a.group + repeat : own_head / a.group, head = OfKeys ? other_head : own_head;
    for (i64 first = everything ? 0 : greater<i64>(begin, 0); first < end; first += CHUNK) {
      int count = lesser<i64>(CHUNK, end - first);
      together<Traits>(count, [&](int j) {
        f64 dots[2][ROWS] = {}, other_delta = OfKeys ? delta_of(head, first + j) : 0;
        TP_UNROLL
        for (int half = 0; half < 2; ++half) {
          for (int c = half ? D : 0; c < (half ? D + V : D); ++c) {
            f64 other = of_line(!OfKeys, other_head, first + j, c);
            TP_UNROLL
            for (int r = 0; r < ROWS; ++r) dots[half][r] += s.own[c][r] * other;
          }
        }
        TP_UNROLL
        for (int r = 0; r < ROWS; ++r) {
          i64 query = OfKeys ? first + j : own_token(r), distance = (OfKeys ? own_token(r) : first + j) - query - shift;
          f64 lse = element_at<f32>(a.lse, (at.q_batch * a.heads + head) * a.tokens + at.q_start + query),
              score = dots[0][r] * a.scale;
          // A hidden pair has a weight of zero, through which an infinity still spreads.
          bool visible = -a.before <= distance && distance <= a.after;
          f64 weight = visible ? exact::exp(score - lse) : 0 * score,
              change = dots[1][r] - (OfKeys ? other_delta : s.deltas[r]);
          f64 share = unit + 2 * score_error + 0x1p-20 * (exact::abs(score) + exact::abs(lse) + 8);
          s.factors[0][j][r] = {f32(weight * change),
                                f32(weight * (2 * share * exact::abs(change) + product_error) + visible * underflow)};
          s.factors[1][j][r] = {f32(weight), f32(weight * share + visible * underflow)};
        }
      });
      together<Traits>(OfKeys ? D + V : D, [&](int c) {
        f64 sums[ROWS] = {};
        f32 squares[ROWS] = {};
        for (int j = 0; j < count; ++j) {
          f32 other = of_line(!OfKeys, other_head, first + j, c);
          TP_UNROLL
          for (int r = 0; r < ROWS; ++r) {
            Factor factor = s.factors[c >= D][j][r];
            sums[r] += f64(factor.value) * other;
            squares[r] += (factor.error * other) * (factor.error * other);
          }
        }
        TP_UNROLL
        for (int r = 0; r < ROWS; ++r) s.sums[c][r] += sums[r], s.squares[c][r] += squares[r];
      });
    }
  }

  together<Traits>(rows * (OfKeys ? D + V : D), [&](int i) {
    int r = i % rows, c = i / rows;
    // The terms' errors have random signs. The last term is for matrix cores, which truncate as they add.
    f64 factor = c < D ? a.scale : 1, value = s.sums[c][r] * factor, norm = exact::sqrt(s.squares[c][r]) * factor;
    f64 error = (integers ? 6 : 4) * norm + 0x1p-24 * (other_length * a.group + 16) * (exact::abs(value) + norm / unit);
    i64 token = OfKeys ? at.k_batch * a.key_tokens + at.k_start : at.q_batch * a.tokens + at.q_start;
    i64 line = (token + first_row + r) * heads + own_head;
    auto expected = static_cast<Expected*>(!OfKeys ? a.d_q_expected : c < D ? a.d_k_expected : a.d_v_expected);
    expected[c < D ? line * D + c : line * V + c - D] = {f32(value),
                                                         f32(error + rounding_error<T>(exact::abs(value) + error))};
  });
}

template <class Traits> TP_DEVICE void attention_backward_reference(const auto& a, char* shared) {
  i64 for_queries = a.batch * a.heads * a.blocks;
  if (block_id() < for_queries) reference_gradients<Traits, false>(a, block_id(), shared);
  else reference_gradients<Traits, true>(a, block_id() - for_queries, shared);
}

}  // namespace tile
