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

TP_DEVICE f64 exact_tanh(f64 x) { return x * x < 1e-8 ? x - x * x * x / 3 : 1 - 2 / (exact::exp(2 * x) + 1); }

// body(i) for i up to `count`, shared among the block's threads, and then a barrier.
template <class Traits> TP_DEVICE void together(int count, auto body) {
  for (int i = thread_id(); i < count; i += Traits::threads) body(i);
  barrier();
}

// Where a sequence's queries and keys lie.
template <class Traits> struct Lengths {
  i64 q_batch, q_start = 0, queries, k_batch, k_start = 0, keys;

  TP_DEVICE Lengths(const auto& a, i64 sequence)
      : q_batch(sequence), queries(a.seq_q), k_batch(sequence), keys(a.seq_kv) {
    auto index = [](const void* tensor, i64 at) -> i64 { return static_cast<const i32*>(tensor)[at]; };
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
  }
};

// `norm` is the root of the summed squares of the terms weight * value; `drift` bounds the error of a score.
template <class Traits>
TP_DEVICE Expected expect_attention(f64 value, f64 norm, f64 total, i64 keys, f64 drift, f64 v_scale, bool integers) {
  using Q = typename Traits::Q;
  f64 unit = sizeof(Q) == 1 ? 0x1p-4 : rounding_error<Q>(1), root = exact::sqrt(keys);
  // Kernels may round the weights to Q's type. Those errors have random signs, so their sum stays within a few norms,
  // which is tight enough to show one lost key in thousands. Integer inputs repeat weights, and with them their errors.
  f64 reach = lesser(root, integers ? 8.0 : 5.0) * norm + exact::abs(value);
  f64 error = (unit + 2 * drift) * reach + 0x1p-24 * (keys + 16) * (norm + exact::abs(value));
  // Weights far below the peak underflow.
  error += (sizeof(Q) == 1                                     ? 0x1p-15
            : same<Q, f16> || sizeof(typename Traits::KV) == 1 ? 0x1p-22
                                                               : 0x1p-100) *
           v_scale * root / total;
  return {f32(value), f32(error + rounding_error<typename Traits::Out>(exact::abs(value) + error))};
}

template <class Traits> TP_DEVICE void attention_reference(const auto& a, char* shared) {
  using Q = typename Traits::Q;
  using KV = typename Traits::KV;
  constexpr int ROWS = Traits::rows, CHUNK = Traits::chunk, D = Traits::head_dim, V = Traits::v_dim;
  constexpr f64 HIDDEN = -1e300;
  struct State {
    f64 q[D][ROWS], sums[V][ROWS], squares[V][ROWS], weights[CHUNK][ROWS];
    f64 peak[ROWS], decay[ROWS], total[ROWS], seen[ROWS];
    i64 value_offset[CHUNK];
  };
  static_assert(sizeof(State) <= Traits::shared_bytes);
  State& s = *reinterpret_cast<State*>(shared);

  i64 kv_heads = a.heads / a.group, block = block_id();
  i64 first_row = block % a.blocks * ROWS, kv_head = block / a.blocks % kv_heads,
      sequence = block / a.blocks / kv_heads;
  Lengths<Traits> lengths(a, sequence);
  i64 q_batch = lengths.q_batch, q_start = lengths.q_start, queries = lengths.queries, keys = lengths.keys;
  f64 scale = a.scale, v_scale = 1;
  if constexpr (sizeof(Q) == 1) scale *= element_at<f32>(a.q_scale, kv_head * a.scale_head);
  if constexpr (sizeof(KV) == 1) {
    scale *= element_at<f32>(a.k_scale, kv_head * a.scale_head);
    v_scale = element_at<f32>(a.v_scale, kv_head * a.scale_head);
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
  together<Traits>(D * ROWS, [&](int i) {
    int d = i / ROWS, r = i % ROWS;
    s.q[d][r] = element_at<Q>(a.q, q_batch * a.q_batch + (q_start + token[r]) * a.q_token + head[r] * a.q_head + d);
  });
  together<Traits>(V * ROWS, [&](int i) { s.sums[i / ROWS][i % ROWS] = s.squares[i / ROWS][i % ROWS] = 0; });
  together<Traits>(ROWS, [&](int r) {
    s.peak[r] = HIDDEN, s.total[r] = s.seen[r] = 0;
    // A sink is a key whose value is zero.
    if constexpr (Traits::sinks) s.peak[r] = element_at<f32>(a.sinks, head[r]), s.total[r] = s.seen[r] = 1;
  });

  // As in PyTorch, a mask adds to a score and a hidden value has a weight of zero, so an infinity among a sequence's
  // keys and values reaches all its queries. One beyond its length must not.
  bool all_keys = has_infinities(a);
  i64 shift = keys - queries, end = all_keys ? keys : lesser(keys, token[ROWS - 1] + shift + a.after + 1);
  for (i64 first = all_keys ? 0 : greater<i64>(token[0] + shift - a.before, 0); first < end; first += CHUNK) {
    int count = lesser<i64>(CHUNK, end - first);
    together<Traits>(count, [&](int j) {
      i64 key = first + j, batch = lengths.k_batch, line = lengths.k_start + key;
      if constexpr (Traits::paged) {
        batch = static_cast<const i32*>(a.page_table)[sequence * a.table_ld + key / a.page_size];
        line = key % a.page_size;
      }
      s.value_offset[j] = batch * a.v_batch + line * a.v_token + kv_head * a.v_head;
      f64 dots[ROWS] = {};
      for (int d = 0; d < D; ++d) {
        f64 k = element_at<KV>(a.k, batch * a.k_batch + line * a.k_token + kv_head * a.k_head + d);
        TP_UNROLL
        for (int r = 0; r < ROWS; ++r) dots[r] += s.q[d][r] * k;
      }
      TP_UNROLL
      for (int r = 0; r < ROWS; ++r) {
        i64 distance = key - (token[r] + shift);
        bool visible = -a.before <= distance && distance <= a.after;
        f64 score = dots[r] * scale;
        if constexpr (Traits::capped) score = a.softcap * exact_tanh(score / a.softcap);
        if constexpr (Traits::alibi) score -= element_at<f32>(a.slopes, head[r]) * exact::abs(distance);
        if constexpr (Traits::masked) {
          i64 row = sequence * a.mask_batch + head[r] * a.mask_head + token[r] * a.mask_token;
          f64 element = element_at<typename Traits::Mask>(a.mask, row * a.mask_ld + key);
          visible &= Traits::additive ? element > HIDDEN : element != 0;
          if (Traits::additive && visible) score += element;
        }
        s.weights[j][r] = visible ? score : HIDDEN + 0 * dots[r];
      }
    });
    together<Traits>(ROWS, [&](int r) {
      f64 peak = s.peak[r], seen = 0;
      for (int j = 0; j < count; ++j) {
        peak = greater(peak, s.weights[j][r]);
        seen += s.weights[j][r] != HIDDEN;
      }
      s.decay[r] = exact::exp(s.peak[r] - peak);
      s.peak[r] = peak;
      s.seen[r] += seen;
    });
    together<Traits>(count * ROWS, [&](int i) {
      f64& weight = s.weights[i / ROWS][i % ROWS];
      weight = weight == HIDDEN ? 0 : exact::exp(weight - s.peak[i % ROWS]);
    });
    together<Traits>(ROWS, [&](int r) {
      f64 total = s.total[r] * s.decay[r];
      for (int j = 0; j < count; ++j) total += s.weights[j][r];
      s.total[r] = total;
    });
    together<Traits>(V, [&](int c) {
      f64 sums[ROWS], squares[ROWS];
      TP_UNROLL
      for (int r = 0; r < ROWS; ++r) {
        sums[r] = s.sums[c][r] * s.decay[r];
        squares[r] = s.squares[c][r] * s.decay[r] * s.decay[r];
      }
      for (int j = 0; j < count; ++j) {
        f64 v = v_scale * element_at<KV>(a.v, s.value_offset[j] + c);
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
  together<Traits>(rows * V, [&](int i) {
    int r = i / V, c = i % V;
    f64 total = s.total[r],
        drift = (integers ? 0 : scale * summation_error<Q>(D)) + 0x1p-21 * (exact::abs(s.peak[r]) + 8);
    // NVIDIA's tanh has 11 bits. Random scores stay within seven deviations.
    if constexpr (Traits::capped)
      drift += 0x1p-11 * lesser<f64>(a.softcap, scale * exact::sqrt(D) * (integers ? 7 : 2.4));
    Expected out{f32(0 * s.sums[c][r]), 0}, lse{bit_cast<f32>(0xff800000u), 0};
    if (total > 0) {
      out = expect_attention<Traits>(s.sums[c][r] / total, exact::sqrt(s.squares[c][r]) / total, total, s.seen[r],
                                     drift, v_scale, integers);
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
