// The profiler's own kernels, which keep filling and checking on the device. One program serves every dtype.
#pragma once
#include "core.hpp"

namespace tile {

// In the order of kernels/support.py.
enum Element { F32, F16, BF16, FP8, FP8_FNUZ, I32, I8 };
enum Draw { UNIFORM, NEAR_ONE, SIGNS, POWERS_OF_TWO };

struct Report {
  u64 checksum, wrong, example;  // example: one wrong element, whose numbers follow
  f32 got, value, tolerance;
  u32 worst, peak;  // the bits of two positive floats, which order as integers do
  u32 unused;
};

#ifdef TP_CUDA
TP_DEVICE u64 add_atomically(u64* at, u64 x) { return atomicAdd(at, x); }
TP_DEVICE void raise_atomically(u32* at, u32 x) {
  if (x > *(volatile u32*)at) atomicMax(at, x);
}
#else
TP_DEVICE u64 add_atomically(u64* at, u64 x) { return __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }
TP_DEVICE void raise_atomically(u32* at, u32 x) {
  if (x > *(volatile u32*)at) __atomic_fetch_max(at, x, __ATOMIC_RELAXED);
}
#endif

// A block takes `chunk` adjacent items of `count`. With a Batch, visit(first, end) takes that many, a block's width
// apart.
template <class Traits, int Batch = 1> TP_DEVICE void each_item(const auto& arguments, auto visit) {
  i64 begin = block_id() * arguments.chunk, end = lesser(begin + arguments.chunk, arguments.count);
  for (i64 item = begin + thread_id(); item < end; item += Batch * Traits::threads)
    if constexpr (Batch == 1) visit(item);
    else visit(item, end);
}

TP_DEVICE i64 offset_of(const auto& a, i64 item) {
  const i64 sizes[] = {a.size0, a.size1, a.size2, a.size3, a.size4, a.size5};
  const i64 strides[] = {a.stride0, a.stride1, a.stride2, a.stride3, a.stride4, a.stride5};
  i64 offset = 0;
  TP_UNROLL
  for (int axis = 0; axis < 6; ++axis) {
    if (item < sizes[axis]) return offset + item * strides[axis];
    offset += item % sizes[axis] * strides[axis];
    item /= sizes[axis];
  }
  return offset;
}

TP_DEVICE void with_element(i64 element, auto use) {
  if (element == F32) use(f32{});
  else if (element == F16) use(f16{});
  else if (element == BF16) use(bf16{});
  else if (element == FP8) use(fp8{});
  else if (element == FP8_FNUZ) use(fp8_fnuz{});
  else if (element == I32) use(i32{});
  else use(i8{});
}

// SplitMix64's output function.
TP_DEVICE u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

template <class T> TP_DEVICE T narrow(f32 x) {
  if constexpr (same<T, i8> || same<T, i32>) {
    return T(x);
  } else if constexpr (sizeof(T) == 1) {
    u16 half = float_to_half(x / (same<T, fp8> ? 256 : 128));
    u8 magnitude = half >> 7 & 0x7f;
    return {u8(magnitude ? magnitude | (half >> 8 & 0x80) : 0)};  // minus zero is FNUZ's NaN
  } else {
    return from_float<T>(x);
  }
}

// A value depends on its address alone, so operands whose rows overlap are filled consistently.
template <class Traits> TP_DEVICE void fill(const auto& arguments, char*) {
  with_element(arguments.element, [&](auto zero) {
    using T = decltype(zero);
    u64 key = scramble(arguments.seed + 1);
    each_item<Traits>(arguments, [&](i64 item) {
      i64 offset = offset_of(arguments, item);
      u64 bits = scramble(key + offset * 0x9e3779b97f4a7c15);
      f32 unit = f32(u32(bits >> 40)) * 0x1p-24f, x;
      if (arguments.draw == UNIFORM) x = same<T, i8> || same<T, i32> ? f32(i8(bits)) : 2 * unit - 1;
      else if (arguments.draw == NEAR_ONE) x = 0.5f + unit;
      else if (arguments.draw == SIGNS) x = unit >= f32(arguments.density) ? 0.f : bits & 1 ? 1.f : -1.f;
      else x = unit < 0.33f ? 0.5f : unit < 0.67f ? 1.f : 2.f;
      static_cast<T*>(arguments.data)[offset] = narrow<T>(x);
    });
  });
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

// Checks each element and poisons it again, so that afterwards the whole buffer must have its first checksum.
template <class Traits> TP_DEVICE void compare(const auto& arguments, char*) {
  Report mine = {}, *report = static_cast<Report*>(arguments.report);
  f32 worst_error = 0, worst_tolerance = 1, peak = 0, slack = arguments.slack;
  constexpr f32 LARGEST = 0x1.fffffep127f;
  with_element(arguments.element, [&](auto zero) {
    using T = decltype(zero);
    using Bits = choose<sizeof(T) == 1, u8, choose<sizeof(T) == 2, u16, u32>>;
    // Right elements take no branch, so that a wave stays together and its accesses coalesce.
    auto check = [&](i64 item, Bits bits, Vector<f32, 2> expected) {
      f32 got = to_float(bit_cast<T>(bits)), value = expected[0], tolerance = expected[1] + slack;
      f32 error = got == value ? 0 : greater(got - value, value - got), size = greater(value, -value);
      bool wanted = expected[1] >= 0, worse = wanted & (error * worst_tolerance > worst_error * tolerance);
      peak = wanted & (size > peak) & (size <= LARGEST) ? size : peak;
      worst_error = worse ? error : worst_error;
      worst_tolerance = worse ? tolerance : worst_tolerance;
      bool right = wanted ? error <= tolerance : (bits == Bits(arguments.poison)) | (slack > 0);  // false of NaN
      if (!right && !mine.wrong++) {
        mine.example = item;
        mine.got = got;
        mine.value = value;
        mine.tolerance = wanted ? tolerance : expected[1];
      }
    };
    auto data = static_cast<Bits*>(arguments.data);
    auto expected = static_cast<const Vector<f32, 2>*>(arguments.expected);
    if (arguments.size0 == arguments.count && arguments.stride0 == 1) {
      // Dense outputs are the large ones. Several loads go out before the first store can hold them back.
      constexpr int BATCH = 4;
      each_item<Traits, BATCH>(arguments, [&](i64 first, i64 end) {
        Bits bits[BATCH];
        Vector<f32, 2> wanted[BATCH];
        TP_UNROLL
        for (int i = 0; i < BATCH; ++i) {
          i64 item = first + i * Traits::threads < end ? first + i * Traits::threads : first;
          bits[i] = data[item];
          wanted[i] = expected[item];
        }
        TP_UNROLL
        for (int i = 0; i < BATCH; ++i) {
          if (i64 item = first + i * Traits::threads; item < end) {
            data[item] = Bits(arguments.poison);
            check(item, bits[i], wanted[i]);
          }
        }
      });
    } else {
      each_item<Traits>(arguments, [&](i64 item) {
        Bits &place = data[offset_of(arguments, item)], bits = place;
        place = Bits(arguments.poison);
        check(item, bits, expected[item]);
      });
    }
  });
  raise_atomically(&report->worst, bit_cast<u32>(lesser(worst_error / worst_tolerance, LARGEST)));
  raise_atomically(&report->peak, bit_cast<u32>(peak));
  if (mine.wrong && add_atomically(&report->wrong, mine.wrong) == 0) {
    report->example = mine.example, report->got = mine.got, report->value = mine.value,
    report->tolerance = mine.tolerance;
  }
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
