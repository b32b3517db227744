// The sm80 instructions that the tile library uses, one function each. The tests' simulator brings its own.
#pragma once
#include "core.hpp"

namespace tile {

TP_DEVICE u32 shared_address(const void* address) { return u32(__cvta_generic_to_shared(address)); }

// Four 8x8 blocks of 16-bit elements. Each lane names one row of 16 bytes.
template <bool Transpose> TP_DEVICE Vector<u32, 4> load_matrices(const void* row) {
  Vector<u32, 4> r;
#define TP_LDMATRIX(suffix)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                             \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (Transpose) TP_LDMATRIX(".trans");
  else TP_LDMATRIX("");
#undef TP_LDMATRIX
  return r;
}

// c[0..3] += a b, on 16 x 8 results and 32 bytes of K.
template <class T, class Value> TP_DEVICE void mma(Value* c, const Vector<u32, 4>& a, u32 b0, u32 b1) {
#define TP_MMA(shape, types, kind)                                                                                   \
  asm("mma.sync.aligned." shape ".row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (same<T, f16>) {
    TP_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (same<T, bf16>) {
    TP_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (same<T, f32>) {
    TP_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  } else if constexpr (same<T, i8>) {
    TP_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  } else {
    static_assert(same<T, fp8>);
    TP_MMA("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  }
#undef TP_MMA
}

// 16 bytes that will not be read again, or zeros if not `wanted`. L2 fetches their neighbours in the same burst.
TP_DEVICE Vector<u32, 4> load_once(const void* from, bool wanted) {
  Vector<u32, 4> r{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3])
      : "l"(from), "r"(int(wanted)));
  return r;
}

// 16 bytes from global to shared memory, or zeros if not `wanted`.
TP_DEVICE void copy_async(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}
TP_DEVICE void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
TP_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> TP_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

template <class T> TP_DEVICE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (same<T, bf16>) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
template <class T> TP_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (same<T, bf16>) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// (a & mask) | b. With two constants the compiler would spend two instructions.
TP_DEVICE u32 mask_and_merge(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

}  // namespace tile
