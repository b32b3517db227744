// Scalar types, their conversions, and short vectors of them.
#pragma once

#include "arch/platform.hpp"

namespace tile {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
using pointer = void*;

// Storage only: arithmetic goes through `to_float` and `from_float`.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct fp8 {
  u8 bits;
};
struct fp8_fnuz {
  u8 bits;
};

// A power of two, the scale of the MX formats.
struct e8m0 {
  u8 bits;
};
// One 4-bit element, in the low half. In memory two share a byte, the earlier in its low half.
struct i4 {
  u8 bits;
};
struct u4 {
  u8 bits;
};
struct fp4 {
  u8 bits;
};

struct alignas(64) tensor_map {
  u64 opaque[16];
};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <bool Condition, class A, class B> struct Choice {
  using type = A;
};
template <class A, class B> struct Choice<false, A, B> {
  using type = B;
};
template <bool Condition, class A, class B> using choose = typename Choice<Condition, A, B>::type;

template <class T> TP_DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> TP_DEVICE constexpr T greater(T a, T b) { return a > b ? a : b; }
template <class T> TP_DEVICE constexpr T ceil_div(T size, T step) { return (size + step - 1) / step; }

template <class To, class From> TP_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  TP_COPY_BYTES(&to, &from, sizeof(To));
  return to;
}

// N adjacent elements, moved with the widest accesses that their size allows.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
  TP_DEVICE T& operator[](int i) { return at[i]; }
  TP_DEVICE const T& operator[](int i) const { return at[i]; }
};

TP_DEVICE f32 to_float(f32 x) { return x; }
TP_DEVICE f32 to_float(i32 x) { return f32(x); }
TP_DEVICE f32 to_float(i8 x) { return f32(x); }
TP_DEVICE f32 to_float(f16 x) { return half_to_float(x.bits); }
TP_DEVICE f32 to_float(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }

// An e4m3 number shifted into an f16 is right up to a power of two, subnormals included.
TP_DEVICE f32 e4m3_as_half(u8 bits) { return half_to_float(u16((bits & 0x80) << 8 | (bits & 0x7f) << 7)); }
TP_DEVICE f32 not_a_number() { return bit_cast<f32>(0x7fc00000u); }
TP_DEVICE f32 to_float(fp8 x) { return (x.bits & 0x7f) == 0x7f ? not_a_number() : e4m3_as_half(x.bits) * 256.f; }
TP_DEVICE f32 to_float(fp8_fnuz x) { return x.bits == 0x80 ? not_a_number() : e4m3_as_half(x.bits) * 128.f; }

TP_DEVICE f32 to_float(u8 x) { return f32(x); }
TP_DEVICE f32 to_float(i64 x) { return f32(x); }
TP_DEVICE f32 to_float(u4 x) { return f32(x.bits & 15); }
TP_DEVICE f32 to_float(i4 x) { return f32((x.bits & 7) - (x.bits & 8)); }
// Like an e4m3 number, an e2m1 one is right up to a power of two once it is shifted into an f16.
TP_DEVICE f32 to_float(fp4 x) { return half_to_float(u16((x.bits & 8) << 12 | (x.bits & 7) << 9)) * 0x1p14f; }
TP_DEVICE f32 to_float(e8m0 x) {
  return x.bits == 0xff ? not_a_number() : bit_cast<f32>(x.bits ? u32(x.bits) << 23 : 1u << 22);
}

// The largest finite value of an 8-bit type, onto which a quantised group's largest is scaled.
template <class T> TP_DEVICE constexpr f32 largest_of() { return same<T, fp8> ? 448 : same<T, fp8_fnuz> ? 240 : 127; }

template <class T> TP_DEVICE T saturate_to_byte(f32 x) {
  if constexpr (same<T, i8>) {
    // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
    return i8(bit_cast<u32>(lesser(greater(x, -128.f), 127.f) + 0x1.8p23f));
  } else {
    static_assert(same<T, fp8> || same<T, fp8_fnuz>);
    // Scaled so that the type's exponents are f32's lowest, its bits are the top ones, subnormals included.
    u32 bits = bit_cast<u32>(clamped_size(x, largest_of<T>()) * (same<T, fp8> ? 0x1p-120f : 0x1p-119f));
    u32 size = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20, sign = bit_cast<u32>(x) >> 24 & 0x80;
    if constexpr (same<T, fp8>) return {u8(x != x ? 0x7f : size | sign)};
    else return {u8(x != x ? 0x80 : size ? size | sign : 0)};
  }
}

// Rounds to the nearest, ties to even. The 8-bit types saturate.
template <class T> TP_DEVICE T from_float(f32 x) {
  if constexpr (same<T, f16>) {
    return {float_to_half(x)};
  } else if constexpr (same<T, bf16>) {
    return {float_to_bfloat(x)};
  } else if constexpr (sizeof(T) == 1) {
    return saturate_to_byte<T>(x);
  } else {
    static_assert(same<T, f32>);
    return x;
  }
}

}  // namespace tile
