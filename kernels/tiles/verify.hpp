// The profiler's own kernels, which keep filling and checking on the device. One program serves every dtype.
#pragma once
#include "arch/atomics.hpp"
#include "core.hpp"

namespace tile {

// In the order of kernels/support.py.
enum Element { F32, F16, BF16, FP8, FP8_FNUZ, E8M0, I64, I32, I8, U8, BOOL, I4, U4, FP4 };
enum Draw { UNIFORM, NEAR_ONE, SIGNS, POWERS_OF_TWO };

struct Report {
  u64 checksum, wrong, example;  // example: one wrong element, whose numbers follow
  f32 got, value, tolerance;
  u32 worst, peak;  // the bits of two positive floats, which order as integers do
  u32 unused;
};

// A block takes `chunk` adjacent items of `count`. With a Batch, visit(first, end) takes that many, a block's width
// apart.
template <class Traits, int Batch = 1> TP_DEVICE void each_item(const auto& arguments, auto visit) {
  i64 begin = block_id() * arguments.chunk, end = lesser(begin + arguments.chunk, arguments.count);
  for (i64 item = begin + thread_id(); item < end; item += Batch * Traits::threads)
    if constexpr (Batch == 1) visit(item);
    else visit(item, end);
}

// Where an element lies, and where its scale does.
struct Place {
  i64 offset, scale_offset;
};

TP_DEVICE Place place_of(const auto& a, i64 item) {
  const i64 sizes[] = {a.size0, a.size1, a.size2, a.size3, a.size4, a.size5};
  const i64 strides[] = {a.stride0, a.stride1, a.stride2, a.stride3, a.stride4, a.stride5};
  const i64 groups[] = {a.group0, a.group1, a.group2, a.group3, a.group4, a.group5};
  const i64 scale_strides[] = {a.scale_stride0, a.scale_stride1, a.scale_stride2,
                               a.scale_stride3, a.scale_stride4, a.scale_stride5};
  Place place = {};
  TP_UNROLL
  for (int axis = 0; axis < 6; ++axis) {
    // Divisions are slow on a GPU, and the last axis needs none.
    bool last = item < sizes[axis];
    i64 rest = last ? 0 : item / sizes[axis], index = item - rest * sizes[axis];
    place.offset += index * strides[axis];
    if (groups[axis]) place.scale_offset += index / groups[axis] * scale_strides[axis];
    if (last) break;
    item = rest;
  }
  return place;
}

// Calls use(T{}) with the type of an element of 8 bits or more.
TP_DEVICE void with_element(i64 element, auto use) {
  if (element == F32) use(f32{});
  else if (element == F16) use(f16{});
  else if (element == BF16) use(bf16{});
  else if (element == FP8) use(fp8{});
  else if (element == FP8_FNUZ) use(fp8_fnuz{});
  else if (element == E8M0) use(e8m0{});
  else if (element == I64) use(i64{});
  else if (element == I32) use(i32{});
  else if (element == I8) use(i8{});
  else use(u8{});
}

template <class T>
using BitsOf = choose<sizeof(T) == 1, u8, choose<sizeof(T) == 2, u16, choose<sizeof(T) == 4, u32, u64>>>;

// SplitMix64's output function.
TP_DEVICE u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The bits of a number that the type can hold. A float's low bits are cut off.
TP_DEVICE u64 encode(i64 element, f32 x) {
  if (element == F32) return bit_cast<u32>(x);
  if (element == F16) return from_float<f16>(x).bits;
  if (element == BF16) return from_float<bf16>(x).bits;
  if (element == E8M0) return bit_cast<u32>(x) >> 23;
  if (element == FP4) return x > 0 ? 0b0010 : x < 0 ? 0b1010 : 0;  // only signs come here
  if (element != FP8 && element != FP8_FNUZ) return i64(i32(x));
  u16 half = float_to_half(x / (element == FP8 ? 256 : 128));
  u32 magnitude = half >> 7 & 0x7f;
  return magnitude ? magnitude | (half >> 8 & 0x80) : 0;  // minus zero is FNUZ's NaN
}

// The bits of the random element at an offset. They depend on nothing else, so rows that overlap agree.
template <Element E> TP_DEVICE u64 draw_element(i64 draw, u64 key, i64 offset, f32 density, f32 factor) {
  u64 bits = scramble(key + offset * 0x9e3779b97f4a7c15);
  f32 unit = f32(u32(bits >> 40)) * 0x1p-24f;
  bool dropped = unit >= density && E != E8M0;
  if (E == BOOL) return bits & 1;
  if (draw == POWERS_OF_TWO || E == E8M0) return encode(E, dropped ? 0 : 0.5f * f32(1 << u32(bits) % 3) * factor);
  if (draw == UNIFORM) return E < E8M0 ? encode(E, (2 * unit - 1) * factor) : i64(i8(bits));
  if (draw == NEAR_ONE) return encode(E, (0.5f + unit) * factor);
  // An unsigned type stands for zero by the middle of its range.
  int middle = E == U8 ? 128 : E == U4 ? 8 : 0;
  return encode(E, f32(middle + (dropped ? 0 : 2 * int(bits & 1) - 1)) * factor);
}

// Goes through the types from E on. For a 4-bit one the offset counts bytes.
template <Element E = F32> TP_DEVICE void fill_element(const auto& arguments, u64 key, i64 offset) {
  using Bits = choose<E == I64, u64, choose<E == F32 || E == I32, u32, choose<E == F16 || E == BF16, u16, u8>>>;
  auto draw = [&](i64 at) { return draw_element<E>(arguments.draw, key, at, arguments.density, arguments.factor); };
  if (arguments.element == E)
    static_cast<Bits*>(arguments.data)[offset] =
        E >= I4 ? (draw(2 * offset) & 15) | draw(2 * offset + 1) << 4 : draw(offset);
  else if constexpr (E != FP4) fill_element<Element(E + 1)>(arguments, key, offset);
}

template <class Traits> TP_DEVICE void fill(const auto& arguments, char*) {
  u64 key = scramble(arguments.seed + 1);
  each_item<Traits>(arguments, [&](i64 item) { fill_element(arguments, key, place_of(arguments, item).offset); });
}

using Line = Vector<u32, 4>;

template <class Traits> TP_DEVICE void paint(const auto& arguments, char*) {
  u32 word = arguments.word;
  each_item<Traits>(arguments,
                    [&](i64 item) { static_cast<Line*>(arguments.data)[item] = {{word, word, word, word}}; });
}

// Each word has its own odd weight, so any change to one word changes the sum.
template <class Traits> TP_DEVICE void checksum(const auto& arguments, char* shared) {
  u64 sum = 0, *sums = reinterpret_cast<u64*>(shared);
  each_item<Traits>(arguments, [&](i64 item) {
    Line line = static_cast<const Line*>(arguments.data)[item];
    TP_UNROLL
    for (int i = 0; i < 4; ++i) sum += u64(line[i]) * u32(8 * item + 2 * i + 1);
  });
  sums[thread_id()] = sum;
  barrier();
  if (thread_id() != 0) return;
  for (int other = 1; other < Traits::threads; ++other) sum += sums[other];
  add_atomically(&static_cast<Report*>(arguments.report)->checksum, sum);
}

// An element's value and tolerance. A negative tolerance means that it must stay untouched, and this one that it may be
// anything.
using Expectation = Vector<f32, 2>;
constexpr u32 EXCUSED = 0xff800000;  // minus infinity
constexpr f32 LARGEST = 0x1.fffffep127f;

TP_DEVICE f32 magnitude(f32 x) { return greater(x, -x); }
TP_DEVICE bool is_excused(Expectation expected) { return bit_cast<u32>(expected[1]) == EXCUSED; }

// What one thread has found.
struct Tally {
  f32 slack;
  Report first = {};  // the count of wrong elements, and the first of them
  f32 worst_error = 0, worst_tolerance = 1, peak = 0;

  // Right elements take no branch, so that a wave stays together and its accesses coalesce.
  TP_DEVICE void check(i64 item, f32 got, bool untouched, Expectation expected) {
    f32 value = expected[0], tolerance = expected[1] + slack;
    f32 error = got == value ? 0 : magnitude(got - value), size = magnitude(value);
    bool wanted = expected[1] >= 0, worse = wanted & (error * worst_tolerance > worst_error * tolerance);
    peak = wanted & (size > peak) & (size <= LARGEST) ? size : peak;
    worst_error = worse ? error : worst_error;
    worst_tolerance = worse ? tolerance : worst_tolerance;
    bool right = wanted ? error <= tolerance : untouched | (slack > 0) | is_excused(expected);  // false of NaN
    if (!right && !first.wrong++) {
      first.example = item;
      first.got = got;
      first.value = value;
      first.tolerance = wanted ? tolerance : expected[1];
    }
  }

  TP_DEVICE void add_to(Report* report) const {
    raise_atomically(&report->worst, bit_cast<u32>(lesser(worst_error / worst_tolerance, LARGEST)));
    raise_atomically(&report->peak, bit_cast<u32>(peak));
    if (first.wrong && add_atomically(&report->wrong, first.wrong) == 0) {
      report->example = first.example;
      report->got = first.got;
      report->value = first.value;
      report->tolerance = first.tolerance;
    }
  }
};

// What an exact result may become when it is stored in 8 bits under this scale: it saturates, and rounds to the
// nearest.
TP_DEVICE Expectation after_quantising(i64 element, Expectation expected, f32 scale) {
  bool is_float = element == FP8 || element == FP8_FNUZ;
  f32 highest = element == FP8 ? 448 : element == FP8_FNUZ ? 240 : element == I8 ? 127 : 255;
  f32 lowest = is_float ? -highest : element == I8 ? -127.5f : 0;  // int8 may stop at -127 or at -128
  auto saturated = [&](f32 x) { return greater(lesser(x, highest * scale), lowest * scale); };
  f32 least = saturated(expected[0] - expected[1]), most = saturated(expected[0] + expected[1]);
  // A kernel may multiply by a fast reciprocal of the scale.
  f32 value = (least + most) / 2, error = (most - least) / 2 + 0x1p-20f * magnitude(value), rounding = 0.5f;
  if (is_float) {
    f32 top = scale > 0 ? lesser((magnitude(value) + error) / scale, highest) : 0;
    f32 binade = bit_cast<f32>(bit_cast<u32>(top) & 0x7f800000);
    rounding = greater(binade, element == FP8 ? 0x1p-6f : 0x1p-7f) * 0x1p-4f;
  }
  return {value, error + rounding * scale};
}

// Dense outputs are the large ones. Several loads go out before the first store can hold them back.
template <class Traits, class T> TP_DEVICE void compare_dense(const auto& arguments, Tally& tally) {
  using Bits = BitsOf<T>;
  constexpr int BATCH = 4;
  auto data = static_cast<Bits*>(arguments.data);
  Bits poison = arguments.poison * 0x100000001ull;
  each_item<Traits, BATCH>(arguments, [&](i64 first, i64 end) {
    Bits bits[BATCH];
    Expectation expected[BATCH];
    TP_UNROLL
    for (int i = 0; i < BATCH; ++i) {
      i64 item = first + i * Traits::threads < end ? first + i * Traits::threads : first;
      bits[i] = data[item];
      expected[i] = static_cast<const Expectation*>(arguments.expected)[item];
    }
    TP_UNROLL
    for (int i = 0; i < BATCH; ++i) {
      if (i64 item = first + i * Traits::threads; item < end) {
        data[item] = poison;
        tally.check(item, to_float(bit_cast<T>(bits[i])), bits[i] == poison, expected[i]);
      }
    }
  });
}

// One element of any result: strided, updated in place, or quantised.
TP_DEVICE void compare_element(const auto& arguments, i64 item, Tally& tally) {
  Place place = place_of(arguments, item);
  f32 got;
  bool untouched;
  with_element(arguments.element, [&](auto zero) {
    using Bits = BitsOf<decltype(zero)>;
    Bits& bits = static_cast<Bits*>(arguments.data)[place.offset];
    Bits before = arguments.source ? static_cast<const Bits*>(arguments.source)[place.offset]
                                   : Bits(arguments.poison * 0x100000001ull);
    got = to_float(bit_cast<decltype(zero)>(bits));
    untouched = bits == before;
    bits = before;
  });
  Expectation expected = static_cast<const Expectation*>(arguments.expected)[item];
  if (arguments.quantised && expected[1] >= 0) {
    // By the kernel's own scale, which has its own check. Values that are right for a slightly other scale differ by
    // whole steps.
    f32 scale = 1;
    if (arguments.scales) {
      with_element(arguments.scale_element, [&](auto zero) {
        scale = to_float(static_cast<const decltype(zero)*>(arguments.scales)[place.scale_offset]);
      });
    }
    auto scales_expected = static_cast<const Expectation*>(arguments.scales_expected);
    if (scales_expected && is_excused(scales_expected[place.scale_offset])) return;
    // Under a scale that is unwritten or negative, the expected value stays as it is and nothing matches it.
    got = scale >= 0 ? got * scale : not_a_number();
    if (scale >= 0 && expected[0] == expected[0]) expected = after_quantising(arguments.element, expected, scale);
  }
  tally.check(item, got, untouched, expected);
}

// Checks each element and poisons it again, so that afterwards the whole buffer must have its first checksum.
template <class Traits> TP_DEVICE void compare(const auto& arguments, char*) {
  Tally tally{f32(arguments.slack)};
  with_element(arguments.element, [&](auto zero) {
    using T = decltype(zero);
    if (arguments.size0 == arguments.count && arguments.stride0 == 1) return compare_dense<Traits, T>(arguments, tally);
    BitsOf<T> poison = arguments.poison * 0x100000001ull;
    each_item<Traits>(arguments, [&](i64 item) {
      auto &place = static_cast<BitsOf<T>*>(arguments.data)[place_of(arguments, item).offset], bits = place;
      place = poison;
      tally.check(item, to_float(bit_cast<T>(bits)), bits == poison,
                  static_cast<const Expectation*>(arguments.expected)[item]);
    });
  });
  tally.add_to(static_cast<Report*>(arguments.report));
}

// Likewise for a result that is quantised, or is updated in place and gets its first values back. As part of
// `compare`, its registers would slow every check.
template <class Traits> TP_DEVICE void compare_any(const auto& arguments, char*) {
  Tally tally{f32(arguments.slack)};
  each_item<Traits>(arguments, [&](i64 item) { compare_element(arguments, item, tally); });
  tally.add_to(static_cast<Report*>(arguments.report));
}

// Excuses the expected values that are out of range, or are not those of `source`, and counts them as the report's
// `wrong`.
template <class Traits> TP_DEVICE void excuse(const auto& arguments, char*) {
  u64 count = 0;
  each_item<Traits>(arguments, [&](i64 item) {
    Expectation& expected = static_cast<Expectation*>(arguments.data)[item];
    bool in_range = magnitude(expected[0]) + expected[1] <= f32(arguments.largest);  // false of NaN
    if (expected[1] < 0 || (in_range && expected[0] == static_cast<const Expectation*>(arguments.source)[item][0]))
      return;
    expected = {0, bit_cast<f32>(EXCUSED)};
    ++count;
  });
  if (count) add_atomically(&static_cast<Report*>(arguments.report)->wrong, count);
}

// Evicts by reading, which leaves no dirty lines for the timed kernel to write back.
template <class Traits> TP_DEVICE void flush(const auto& arguments, char*) {
  u32 mixed = 0;
  each_item<Traits>(arguments, [&](i64 item) {
    const Line* lines = static_cast<const Line*>(arguments.data);
    // Four quarters of the buffer at once keep enough loads in flight.
    TP_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      Line line = lines[quarter * arguments.count + item];
      mixed |= line[0] ^ line[1] ^ line[2] ^ line[3];
    }
  });
  if (mixed) *static_cast<u32*>(arguments.data) = mixed;  // never, in a painted buffer
}

// Stands between timed launches. It does not admit the next kernel early, as most kernels do not.
template <class Traits> TP_DEVICE void spacer(const auto& arguments, char*) {
  if (thread_id() == 0) *static_cast<u32*>(arguments.data) = 1;
}

// Holds a compute unit until data[0] and data[1] are set, or sets data[2] when it tires of waiting.
template <class Traits> TP_DEVICE void occupy(const auto& arguments, char* shared) {
  volatile u32* flags = static_cast<u32*>(arguments.data);
  static_cast<volatile char*>(shared)[thread_id()] = 0;
  if (thread_id() != 0) return;
  for (i64 round = 0; !(flags[0] && flags[1]); ++round)
    if (round == arguments.rounds) return void(flags[2] = 1);
}

// A producer that lets the next kernel start long before its own results are there.
template <class Traits> TP_DEVICE void copy_late(const auto& arguments, char*) {
  launch_dependents();
  // A chain of loads from a guard band, which holds no zeros: it waits on memory and never moves.
  const volatile u32* guard = static_cast<u32*>(arguments.source);
  for (int round = 0; round < 200; ++round) guard += *guard == 0;
  each_item<Traits>(arguments, [&](i64 item) {
    static_cast<Line*>(arguments.data)[item] = static_cast<const Line*>(arguments.source)[item];
  });
}

}  // namespace tile
