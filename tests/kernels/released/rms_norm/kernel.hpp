// RMS norm and its reference. The module puts this text inside namespace tile.
constexpr f32 EPSILON = 1e-6f;

// The total of a block's values, for each of its threads. `sums` has a place for each wave.
template <int Lanes, int Warps> TP_DEVICE f32 block_sum(f32 sum, f32* sums) {
  TP_UNROLL for (int mask = 1; mask < Lanes; mask *= 2) sum += shuffle_xor(sum, mask);
  if (thread_id() % Lanes == 0) sums[thread_id() / Lanes] = sum;
  barrier();
  sum = 0;
  TP_UNROLL for (int warp = 0; warp < Warps; ++warp) sum += sums[warp];
  return sum;
}

// A block takes a row, and a thread `width` elements at a time.
template <class Traits> TP_DEVICE void rms_norm(const auto& g, char* shared) {
  using T = typename Traits::T;
  constexpr int WIDTH = Traits::width, THREADS = Traits::lanes * Traits::warps;
  using Chunk = Vector<T, WIDTH>;
  i64 chunks = g.columns / WIDTH;
  auto x = static_cast<const Chunk*>(g.x) + block_id() * chunks;
  auto y = static_cast<Chunk*>(g.y) + block_id() * chunks;

  Vector<f32, WIDTH> squares{};
  for (i64 at = thread_id(); at < chunks; at += THREADS) {
    Chunk values = x[at];
    TP_UNROLL for (int i = 0; i < WIDTH; ++i) squares[i] += to_float(values[i]) * to_float(values[i]);
  }
  f32 sum = 0;
  TP_UNROLL for (int i = 0; i < WIDTH; ++i) sum += squares[i];
  sum = block_sum<Traits::lanes, Traits::warps>(sum, reinterpret_cast<f32*>(shared));
  f32 scale = fast_exp2(-0.5f * fast_log2(sum / g.columns + EPSILON));

  for (i64 at = thread_id(); at < chunks; at += THREADS) {
    Chunk values = x[at], weights = static_cast<const Chunk*>(g.weight)[at];
    Vector<f32, WIDTH> scaled;
    TP_UNROLL for (int i = 0; i < WIDTH; ++i) scaled[i] = to_float(values[i]) * scale * to_float(weights[i]);
    y[at] = narrow<T>(scaled);
  }
}

// A thread takes a row.
template <class Traits> TP_DEVICE void rms_norm_reference(const auto& g, char*) {
  using T = typename Traits::T;
  i64 row = i64(block_id()) * Traits::threads + thread_id();
  if (row >= g.rows) return;
  auto x = static_cast<const T*>(g.x) + row * g.columns;
  f64 sum = 0;
  for (i64 at = 0; at < g.columns; ++at) sum += to_double(x[at]) * to_double(x[at]);
  f64 root = exact::sqrt(sum / g.columns + EPSILON);

  // What fp32 may lose: in the fast logarithm and exponential, and in the sum, which is exact on exact inputs.
  f64 share = 0x1p-19 + (*static_cast<const i32*>(g.exact) ? 0 : 0x1p-25 * g.columns);
  for (i64 at = 0; at < g.columns; ++at) {
    f64 value = to_double(x[at]) / root * to_double(static_cast<const T*>(g.weight)[at]);
    f64 error = share * exact::abs(value);
    f64 tolerance = error + rounding_error<T>(exact::abs(value) + error);
    static_cast<Expected*>(g.y_expected)[row * g.columns + at] = {f32(value), f32(tolerance)};
  }
}
