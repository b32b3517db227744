// The kernels of contracts.py, which puts this text inside namespace tile. A thread takes a row.

TP_DEVICE f32 size_of(f32 x) { return greater(x, -x); }

// By searching the type's numbers, so that this shares no rule with the verifier.
template <class T> TP_DEVICE T nearest(f32 x, bool towards_zero) {
  u8 best = 0;
  for (int code = 1; code < 256; ++code) {
    f32 value = to_float(bit_cast<T>(u8(code))), held = to_float(bit_cast<T>(best));
    bool allowed = !towards_zero || size_of(value) <= size_of(x);
    if (allowed && size_of(value - x) < size_of(held - x)) best = code;
  }
  return bit_cast<T>(best);
}

template <class Traits> TP_DEVICE void add_and_quantise(const auto& g, char*) {
  using Out = typename Traits::Out;
  i64 row = i64(block_id()) * Traits::threads + thread_id(), groups = ceil_div<i64>(g.columns, 32);
  if (row >= g.rows) return;
  auto x = static_cast<const bf16*>(g.x) + row * g.columns;
  auto residual = static_cast<bf16*>(g.residual) + row * g.columns;
  for (i64 group = 0; group < groups; ++group) {
    int count = lesser<i64>(32, g.columns - 32 * group);
    f32 sums[32], largest = 0x1p-20f;
    for (int i = 0; i < count; ++i) {
      i64 at = 32 * group + i;
      sums[i] = to_float(x[at]) + to_float(residual[at]);
      largest = greater(largest, size_of(sums[i]));
      if (g.fault != keeps_last_residual || at + 1 < g.columns) residual[at] = from_float<bf16>(sums[i]);
    }
    f32 scale = (g.fault == halves_range ? 2 : 1) * largest / Traits::highest;
    i64 place = Traits::scales_by_column ? group * g.rows + row : row * groups + group;
    if (g.fault == transposes_scales) place = Traits::scales_by_column ? row * groups + group : group * g.rows + row;
    if (Traits::static_scale) scale = *static_cast<const f32*>(g.y_scale);
    else if (g.fault != skips_a_scale || group + 1 < groups) static_cast<f32*>(g.y_scale)[place] = scale;
    for (int i = 0; i < count; ++i) {
      f32 scaled = sums[i] / scale, clamped = greater<f32>(lesser<f32>(scaled, Traits::highest), -Traits::highest);
      Out stored = nearest<Out>(clamped, g.fault == truncates);
      if (g.fault == overflows && size_of(scaled) > 2 * Traits::highest) stored = bit_cast<Out>(u8(0xff));
      static_cast<Out*>(g.y)[row * g.columns + 32 * group + i] = stored;
    }
  }
}

template <class Traits> TP_DEVICE void add_and_quantise_reference(const auto& g, char*) {
  i64 row = i64(block_id()) * Traits::threads + thread_id(), groups = ceil_div<i64>(g.columns, 32);
  if (row >= g.rows) return;
  for (i64 group = 0; group < groups; ++group) {
    f64 largest = 0x1p-20;
    for (i64 column = 32 * group; column < lesser<i64>(32 * group + 32, g.columns); ++column) {
      i64 at = row * g.columns + column;
      f64 sum = element_at<bf16>(g.x, at) + element_at<bf16>(g.residual, at), error = 0x1p-22 * exact::abs(sum);
      largest = greater(largest, exact::abs(sum));
      static_cast<Expected*>(g.residual_expected)[at] = {f32(sum), f32(error + rounding_error<bf16>(sum))};
      static_cast<Expected*>(g.y_expected)[at] = {f32(sum), f32(error)};
    }
    f32 scale = largest / Traits::highest;
    static_cast<Expected*>(g.y_scale_expected)[row * groups + group] = {scale, 0x1p-21f * scale};
  }
}

template <class Traits> TP_DEVICE void weight_only(const auto& g, char*) {
  using W = typename Traits::W;
  i64 row = i64(block_id()) * Traits::threads + thread_id(), groups = ceil_div<i64>(g.k, 32);
  if (row >= g.n) return;
  auto nibble = [](const void* bytes, i64 at) { return W{u8(static_cast<const u8*>(bytes)[at / 2] >> at % 2 * 4)}; };
  for (i64 token = 0; token < g.m; ++token) {
    f32 sum = 0, last_scale = 1;
    for (i64 group = 0; group < groups; ++group) {
      f32 scale = to_float(static_cast<const typename Traits::Scale*>(g.w_scale)[row * groups + group]), part = 0;
      f32 zero = Traits::zero_point;
      if constexpr (Traits::has_zeros)
        zero = g.fault == ignores_zeros ? 8 : to_float(nibble(g.w_zero, row * groups + group));
      if (g.fault == narrows_scales && scale > 2) scale = to_float(from_float<f16>(scale));
      for (i64 k = 32 * group; k < lesser<i64>(32 * group + 32, g.k); ++k) {
        i64 at = row * g.k + k;
        // Tiles of two rows by eight: each row's even elements, then its odd ones, with the rows interleaved.
        if (Traits::packed && g.fault != ignores_packing)
          at = (row / 2 * (g.k / 8) + k / 8) * 16 + k % 2 * 8 + k % 8 / 2 * 2 + row % 2;
        if (g.fault == swaps_nibbles) at ^= 1;
        part += to_float(static_cast<const bf16*>(g.x)[token * g.k + k]) * (to_float(nibble(g.w, at)) - zero);
      }
      // The faulty one keeps its sum in units of the latest scale.
      sum = g.fault == divides_scales ? sum * (last_scale / scale) + part : sum + part * scale;
      last_scale = g.fault == divides_scales ? scale : 1;
    }
    static_cast<bf16*>(g.y)[token * g.n + row] = from_float<bf16>(sum * last_scale);
  }
}

template <class Traits> TP_DEVICE void weight_only_reference(const auto& g, char*) {
  i64 row = i64(block_id()) * Traits::threads + thread_id();
  if (row >= g.n) return;
  auto w = Traits::Weights::matrices(g, g.n, g.k);
  f64 error = *static_cast<const i32*>(g.exact) ? 0 : product_error<typename Traits::X, typename Traits::Weights>(g.k);
  for (i64 token = 0; token < g.m; ++token) {
    f64 sum = 0;
    for (i64 k = 0; k < g.k; ++k)
      sum += element_at<bf16>(g.x, token * g.k + k) * w.dequantised(w.stored(0, g.k, row, k), 0, row, k);
    static_cast<Expected*>(g.y_expected)[token * g.n + row] = expect<Stages<>, bf16>(g, {}, sum, error);
  }
}

template <class Traits> TP_DEVICE void masked_scatter(const auto& g, char*) {
  i64 row = i64(block_id()) * Traits::threads + thread_id(), kept = 0;
  if (row >= g.rows) return;
  f32* line = static_cast<f32*>(g.cache) + static_cast<const i64*>(g.slots)[row] * (g.columns + 3);
  for (i64 column = 0; column < g.columns; ++column) {
    i64 at = row * g.columns + column;
    bool wanted = static_cast<const u8*>(g.mask)[at] || g.fault == ignores_mask;
    f32 x = static_cast<const f32*>(g.x)[at];
    line[column] += g.fault == multiplies_by_mask ? x * wanted : wanted ? x : 0;
    kept += wanted;
    u8 code = static_cast<const u8*>(g.codes)[at];
    static_cast<u8*>(g.flags)[at] = g.fault == signs_bytes ? i8(code) > 100 : code > 100;
  }
  static_cast<i64*>(g.counts)[row] = kept + (g.fault == miscounts && row == 1);
  // Past the slots that any row has.
  if (g.fault == nudges_another_slot && row == 0) static_cast<u32*>(g.cache)[2 * g.rows * (g.columns + 3)] ^= 1;
}
