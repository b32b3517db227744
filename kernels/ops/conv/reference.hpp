// The reference for convolution: the definition's loops, with none of the kernels' windows or phases.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

template <class T, class Arguments> struct ConvDefinition {
  const Arguments& g;

  struct Pixel {
    int n, d, h, w;
  };
  static TP_DEVICE Pixel split(i64 index, i64 depth, i64 height, i64 width) {
    return {int(index / width / height / depth), int(index / width / height % depth), int(index / width % height),
            int(index % width)};
  }

  TP_DEVICE i64 group_c() const { return g.c / g.groups; }
  TP_DEVICE i64 group_k() const { return g.k / g.groups; }
  TP_DEVICE i64 taps() const { return g.filter_d * g.filter_h * g.filter_w; }
  TP_DEVICE const T* x(const Pixel& p) const {
    return static_cast<const T*>(g.x) + (((p.n * g.size_d + p.d) * g.size_h + p.h) * g.size_w + p.w) * g.c;
  }
  TP_DEVICE const T* y(const Pixel& p) const {
    return static_cast<const T*>(g.y) + (((p.n * g.out_d + p.d) * g.out_h + p.h) * g.out_w + p.w) * g.k;
  }
  TP_DEVICE const T* w(i64 k, i64 tap) const { return static_cast<const T*>(g.w) + (k * taps() + tap) * group_c(); }

  TP_DEVICE Pixel input_of(const Pixel& out, const Pixel& tap) const {
    auto along = [](int out, int tap, int stride, int dilation, int pad) {
      return out * stride + tap * dilation - pad;
    };
    return {out.n, along(out.d, tap.d, g.stride_d, g.dilation_d, g.pad_d),
            along(out.h, tap.h, g.stride_h, g.dilation_h, g.pad_h),
            along(out.w, tap.w, g.stride_w, g.dilation_w, g.pad_w)};
  }
  TP_DEVICE bool in_x(const Pixel& p) const {
    return u64(p.d) < u64(g.size_d) && u64(p.h) < u64(g.size_h) && u64(p.w) < u64(g.size_w);
  }

  TP_DEVICE void each_tap(auto visit) const {
    i64 index = 0;
    for (int d = 0; d < g.filter_d; ++d) {
      for (int h = 0; h < g.filter_h; ++h)
        for (int w = 0; w < g.filter_w; ++w) visit(Pixel{0, d, h, w}, index++);
    }
  }
  static TP_DEVICE f64 dot(const T* a, const T* b, i64 b_step, int count) {
    f64 sum = 0;
    TP_UNROLL_BY(4)
    for (int i = 0; i < count; ++i) sum += to_double(a[i]) * to_double(b[i * b_step]);
    return sum;
  }

  // Padding, and the gaps of a stride in a gradient, are zeros that multiply like any other value.
  TP_DEVICE f64 times_zero(const T* values, i64 step, int count) const {
    f64 sum = 0;
    if (has_infinities(g))
      for (int i = 0; i < count; ++i) sum += 0 * to_double(values[i * step]);
    return sum;
  }

  TP_DEVICE f64 forward(i64 element) const {
    i64 k = element % g.k, first_c = k / group_k() * group_c();
    Pixel out = split(element / g.k, g.out_d, g.out_h, g.out_w);
    f64 sum = 0;
    each_tap([&](const Pixel& tap, i64 index) {
      if (Pixel in = input_of(out, tap); in_x(in)) sum += dot(x(in) + first_c, w(k, index), 1, group_c());
      else sum += times_zero(w(k, index), 1, group_c());
    });
    return sum;
  }

  TP_DEVICE f64 backward_data(i64 element) const {
    i64 c = element % g.c % group_c(), first_k = element % g.c / group_c() * group_k();
    Pixel in = split(element / g.c, g.size_d, g.size_h, g.size_w);
    f64 sum = 0;
    each_tap([&](const Pixel& tap, i64 index) {
      Pixel first = input_of({}, tap);
      Pixel out{in.n, (in.d - first.d) / int(g.stride_d), (in.h - first.h) / int(g.stride_h),
                (in.w - first.w) / int(g.stride_w)};
      Pixel met = input_of(out, tap);
      bool in_y = u64(out.d) < u64(g.out_d) && u64(out.h) < u64(g.out_h) && u64(out.w) < u64(g.out_w);
      if (in_y && met.d == in.d && met.h == in.h && met.w == in.w)
        sum += dot(y(out) + first_k, w(first_k, index) + c, taps() * group_c(), group_k());
      else sum += times_zero(w(first_k, index) + c, taps() * group_c(), group_k());
    });
    return sum;
  }

  // Over every `shares`-th row of y, since few elements have very long sums.
  TP_DEVICE f64 backward_weight(i64 element, int share, int shares) const {
    i64 k = element / group_c() / taps(), c = k / group_k() * group_c() + element % group_c();
    Pixel tap = split(element / group_c(), g.filter_d, g.filter_h, g.filter_w);
    f64 sum = 0;
    for (i64 row = share; row < g.n * g.out_d * g.out_h; row += shares) {
      Pixel out = split(row, g.out_d, g.out_h, 1);
      TP_UNROLL_BY(4)
      for (; out.w < g.out_w; ++out.w) {
        if (Pixel in = input_of(out, tap); in_x(in)) sum += to_double(x(in)[c]) * to_double(y(out)[k]);
        else sum += times_zero(y(out) + k, 1, 1);
      }
    }
    return sum;
  }
};

// `shares` threads sum one element.
template <class Traits, class Arguments> TP_DEVICE void conv_reference(const Arguments& g, char* shared) {
  using T = typename Traits::T;
  constexpr int ELEMENTS = Traits::threads / Traits::shares;
  ConvDefinition<T, Arguments> definition{g};
  i64 element = i64(block_id()) * ELEMENTS + thread_id() % ELEMENTS;
  f64 sum = 0;
  if (element < g.elements) {
    if constexpr (Traits::direction == 0) sum = definition.forward(element);
    else if constexpr (Traits::direction == 1) sum = definition.backward_data(element);
    else sum = definition.backward_weight(element, thread_id() / ELEMENTS, Traits::shares);
  }
  if constexpr (Traits::shares > 1) {
    f64* sums = reinterpret_cast<f64*>(shared);
    sums[thread_id()] = sum;
    barrier();
    if (thread_id() >= ELEMENTS) return;
    for (int share = 1; share < Traits::shares; ++share) sum += sums[share * ELEMENTS + thread_id()];
  }
  if (element >= g.elements) return;
  f64 error = *static_cast<const i32*>(g.exact) ? 0 : summation_error<T>(g.depth);
  static_cast<Expected*>(g.expected)[element] =
      expect<typename Traits::Fused, T>(g, {element, element % g.columns, 0}, sum, error);
}

}  // namespace tile
