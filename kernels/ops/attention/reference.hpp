// The reference for attention. A block takes a few rows that share their keys, and those keys a chunk at a time.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

TP_DEVICE f64 natural_log(f64 x) {
  i64 power = i64(bit_cast<u64>(x) >> 52) - 1023;
  f64 mantissa = bit_cast<f64>(bit_cast<u64>(x) - (u64(power) << 52)), ratio = (mantissa - 1) / (mantissa + 1), sum = 0;
  for (int i = 31; i > 0; i -= 2) sum = sum * ratio * ratio + 1.0 / i;
  return 2 * ratio * sum + power * 0.6931471805599453;
}

// `norm` is the root of the summed squares of the terms weight * value; `drift` bounds the error of a score.
template <class T>
TP_DEVICE Expected expect_attention(f64 value, f64 norm, f64 total, i64 keys, f64 drift, bool integers) {
  f64 unit = rounding_error<T>(1), root = exact::sqrt(keys);
  // Kernels round the weights to T. Those errors have random signs, so their sum stays within a few norms, which is
  // tight enough to show one lost key in thousands. Integer inputs repeat weights, and with them their errors.
  f64 reach = lesser(root, integers ? 8.0 : 5.0) * norm + exact::abs(value);
  f64 error = (unit + 2 * drift) * reach + 0x1p-24 * (keys + 16) * (norm + exact::abs(value));
  // Weights far below the peak underflow.
  error += (same<T, f16> ? 0x1p-22 : 0x1p-100) * root / total;
  return {f32(value), f32(error + rounding_error<T>(exact::abs(value) + error))};
}

template <class Traits> TP_DEVICE void attention_reference(const auto& a, char* shared) {
  using T = typename Traits::T;
  constexpr int ROWS = Traits::rows, CHUNK = Traits::chunk, D = Traits::head_dim, V = Traits::v_dim;
  constexpr f64 HIDDEN = -1e300;
  struct State {
    f64 q[D][ROWS], sums[V][ROWS], squares[V][ROWS], weights[CHUNK][ROWS];
    f64 peak[ROWS], decay[ROWS], total[ROWS], seen[ROWS];
    i64 value_offset[CHUNK];
  };
  static_assert(sizeof(State) <= Traits::shared_bytes);
  State& s = *reinterpret_cast<State*>(shared);
  auto together = [](int count, auto body) {
    for (int i = thread_id(); i < count; i += Traits::threads) body(i);
    barrier();
  };
  auto index = [](const void* tensor, i64 at) -> i64 { return static_cast<const i32*>(tensor)[at]; };
  auto element = [](const void* tensor, i64 at) { return to_double(static_cast<const T*>(tensor)[at]); };

  i64 kv_heads = a.heads / a.group, block = block_id();
  i64 first_row = block % a.blocks * ROWS, kv_head = block / a.blocks % kv_heads,
      sequence = block / a.blocks / kv_heads;
  i64 q_batch = sequence, q_start = 0, queries = a.seq_q, k_batch = sequence, k_start = 0, keys = a.seq_kv;
  if constexpr (Traits::varlen) {
    q_batch = 0;
    q_start = index(a.q_starts, sequence);
    queries = index(a.q_starts, sequence + 1) - q_start;
  }
  if constexpr (Traits::cached) {
    keys = index(a.kv_lengths, sequence);
  } else if constexpr (Traits::varlen) {
    k_batch = 0;
    k_start = index(a.kv_starts, sequence);
    keys = index(a.kv_starts, sequence + 1) - k_start;
  }
  if (first_row >= queries * a.group) return;
  int rows = lesser<i64>(ROWS, queries * a.group - first_row);

  // Rows past the last repeat it.
  i64 token[ROWS], head[ROWS];
  for (int r = 0; r < ROWS; ++r) {
    i64 row = first_row + lesser(r, rows - 1);
    token[r] = row / a.group;
    head[r] = kv_head * a.group + row % a.group;
  }
  together(D * ROWS, [&](int i) {
    int d = i / ROWS, r = i % ROWS;
    s.q[d][r] = element(a.q, q_batch * a.q_batch + (q_start + token[r]) * a.q_token + head[r] * a.q_head + d);
  });
  together(V * ROWS, [&](int i) { s.sums[i / ROWS][i % ROWS] = s.squares[i / ROWS][i % ROWS] = 0; });
  together(ROWS, [&](int r) { s.peak[r] = HIDDEN, s.total[r] = s.seen[r] = 0; });

  // As in PyTorch, a mask adds to a score and a hidden value has a weight of zero, so an infinity among a sequence's
  // keys and values reaches all its queries. One beyond its length must not.
  bool all_keys = has_infinities(a);
  i64 shift = keys - queries, end = all_keys ? keys : lesser(keys, token[ROWS - 1] + shift + a.after + 1);
  for (i64 first = all_keys ? 0 : greater<i64>(token[0] + shift - a.before, 0); first < end; first += CHUNK) {
    int count = lesser<i64>(CHUNK, end - first);
    together(count, [&](int j) {
      i64 key = first + j, batch = k_batch, line = k_start + key;
      if constexpr (Traits::paged) {
        batch = index(a.page_table, sequence * a.pages + key / a.page_size);
        line = key % a.page_size;
      }
      s.value_offset[j] = batch * a.v_batch + line * a.v_token + kv_head * a.v_head;
      f64 dots[ROWS] = {};
      for (int d = 0; d < D; ++d) {
        f64 k = element(a.k, batch * a.k_batch + line * a.k_token + kv_head * a.k_head + d);
        TP_UNROLL
        for (int r = 0; r < ROWS; ++r) dots[r] += s.q[d][r] * k;
      }
      TP_UNROLL
      for (int r = 0; r < ROWS; ++r) {
        i64 distance = key - (token[r] + shift);
        s.weights[j][r] = -a.before <= distance && distance <= a.after ? dots[r] * a.scale : HIDDEN + 0 * dots[r];
      }
    });
    together(ROWS, [&](int r) {
      f64 peak = s.peak[r], seen = 0;
      for (int j = 0; j < count; ++j) {
        peak = greater(peak, s.weights[j][r]);
        seen += s.weights[j][r] != HIDDEN;
      }
      s.decay[r] = exact::exp(s.peak[r] - peak);
      s.peak[r] = peak;
      s.seen[r] += seen;
    });
    together(count * ROWS, [&](int i) {
      f64& weight = s.weights[i / ROWS][i % ROWS];
      weight = weight == HIDDEN ? 0 : exact::exp(weight - s.peak[i % ROWS]);
    });
    together(ROWS, [&](int r) {
      f64 total = s.total[r] * s.decay[r];
      for (int j = 0; j < count; ++j) total += s.weights[j][r];
      s.total[r] = total;
    });
    together(V, [&](int c) {
      f64 sums[ROWS], squares[ROWS];
      TP_UNROLL
      for (int r = 0; r < ROWS; ++r) {
        sums[r] = s.sums[c][r] * s.decay[r];
        squares[r] = s.squares[c][r] * s.decay[r] * s.decay[r];
      }
      for (int j = 0; j < count; ++j) {
        f64 v = element(a.v, s.value_offset[j] + c);
        TP_UNROLL
        for (int r = 0; r < ROWS; ++r) {
          sums[r] += s.weights[j][r] * v;
          squares[r] += (s.weights[j][r] * v) * (s.weights[j][r] * v);
        }
      }
      TP_UNROLL
      for (int r = 0; r < ROWS; ++r) {
        s.sums[c][r] = sums[r];
        s.squares[c][r] = squares[r];
      }
    });
  }

  bool integers = *static_cast<const i32*>(a.exact);
  together(rows * V, [&](int i) {
    int r = i / V, c = i % V;
    f64 total = s.total[r],
        drift = (integers ? 0 : a.scale * summation_error<T>(D)) + 0x1p-21 * (exact::abs(s.peak[r]) + 8);
    Expected out{f32(0 * s.sums[c][r]), 0}, lse{bit_cast<f32>(0xff800000u), 0};
    if (total > 0) {
      out = expect_attention<T>(s.sums[c][r] / total, exact::sqrt(s.squares[c][r]) / total, total, s.seen[r], drift,
                                integers);
    }
    static_cast<Expected*>(a.out_expected)[((q_batch * a.tokens + q_start + token[r]) * a.heads + head[r]) * V + c] =
        out;
    if constexpr (Traits::lse) {
      if (c > 0) return;
      // Equal weights can round alike at every addition to the total.
      if (total > 0) lse = {f32(s.peak[r] + natural_log(total)), f32(drift + 0x1p-24 * s.seen[r])};
      static_cast<Expected*>(a.lse_expected)[(q_batch * a.heads + head[r]) * a.tokens + q_start + token[r]] = lse;
    }
  });
}

}  // namespace tile
