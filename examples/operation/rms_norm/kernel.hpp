// RMS norm, in register tiles. The module puts this text inside namespace tile.
constexpr f32 EPSILON = 1e-6f;

// A block takes a row. `g` has the arguments that `steps` names: columns, x, weight and y.
template <class Traits> TP_DEVICE void rms_norm(const auto& g, char* shared) {
  using T = typename Traits::T;
  BlockRow<Traits> row(g.columns, shared);
  const T* x = row.template of<T>(g.x, g.columns);
  const T* weight = static_cast<const T*>(g.weight);

  f32 squares = 0;
  row.sweep([&](auto share) { squares += reduce(Sum{}, map([](f32 x) { return x * x; }, load(x, share))); });
  f32 scale = fast_exp2(-0.5f * fast_log2(row.reduce(Sum{}, squares) / g.columns + EPSILON));

  row.sweep([&](auto share) {
    auto y = map([&](f32 x, f32 weight) { return x * scale * weight; }, load(x, share), load(weight, share));
    store(row.template of<T>(g.y, g.columns), share, convert<T>(y));
  });
}
