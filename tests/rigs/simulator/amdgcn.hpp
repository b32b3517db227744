// The compiler's AMD built-ins, for the host. With these the platform header and the atoms run as they are.
#pragma once

#include "simulator.hpp"

// The host would move these through float conversions, for which no library is linked.
#define __bf16 short

#define SIM_INLINE __attribute__((always_inline)) inline

namespace sim {

#if defined(__gfx950__)
constexpr Banks banks = Banks::cdna4;
#elif defined(__GFX9__)
constexpr Banks banks = Banks::cdna3;
#elif defined(__GFX12__)
constexpr Banks banks = Banks::rdna4;
#else
constexpr Banks banks = Banks::rdna3;
#endif

// One name for an instruction, two number formats.
#if defined(__gfx942__)
constexpr Format fp8 = Format::e4m3_fnuz;
#else
constexpr Format fp8 = Format::e4m3;
#endif

// Of the lowest byte.
SIM_INLINE float e8m0(unsigned bits) {
  bits &= 255;
  return bits == 255 ? __builtin_nanf("") : __builtin_bit_cast(float, bits ? bits << 23 : 1u << 22);
}

template <Lanes L, Format F, int Size, int K, class A, class D> SIM_INLINE D matrix(A a, A b, D d, int modifiers = 0) {
  static_assert(sizeof(A) == bytes_of(F) * (L == Lanes::wmma_rdna3 ? K : Size * K / SIM_WAVE_SIZE));
  static_assert(sizeof(D) == 4 * Size * Size / SIM_WAVE_SIZE);
  static constexpr Instruction instruction{L, F, Size, Size, K};
  if (modifiers) fault("a matrix instruction has modifiers that are not modelled");
  multiply(instruction, &a, &b, &d);
  return d;
}

}  // namespace sim

#define SIM_MFMA(name, format, size, k)                                                                                \
  template <class A, class D> SIM_INLINE D __builtin_amdgcn_mfma_##name(A a, A b, D d, int cbsz, int abid, int blgp) { \
    return sim::matrix<sim::Lanes::mfma, format, size, k>(a, b, d, cbsz | abid | blgp);                                \
  }
#define SIM_WMMA(name, lanes, format)                                                    \
  template <class A, class D> SIM_INLINE D __builtin_amdgcn_wmma_##name(A a, A b, D d) { \
    return sim::matrix<sim::Lanes::lanes, format, 16, 16>(a, b, d);                      \
  }
#define SIM_WMMA_IU8(name, lanes)                                                                             \
  template <class A, class D>                                                                                 \
  SIM_INLINE D __builtin_amdgcn_wmma_##name(bool a_signed, A a, bool b_signed, A b, D d, bool clamp) {        \
    return sim::matrix<sim::Lanes::lanes, sim::Format::i8, 16, 16>(a, b, d, !a_signed || !b_signed || clamp); \
  }

SIM_MFMA(f32_16x16x16f16, sim::Format::f16, 16, 16)
SIM_MFMA(f32_32x32x8f16, sim::Format::f16, 32, 8)
SIM_MFMA(f32_16x16x16bf16_1k, sim::Format::bf16, 16, 16)
SIM_MFMA(f32_32x32x8bf16_1k, sim::Format::bf16, 32, 8)
SIM_MFMA(i32_16x16x16i8, sim::Format::i8, 16, 16)
SIM_MFMA(i32_32x32x8i8, sim::Format::i8, 32, 8)
SIM_MFMA(i32_16x16x32_i8, sim::Format::i8, 16, 32)
SIM_MFMA(i32_32x32x16_i8, sim::Format::i8, 32, 16)
SIM_MFMA(f32_16x16x32_fp8_fp8, sim::fp8, 16, 32)
SIM_MFMA(f32_32x32x16_fp8_fp8, sim::fp8, 32, 16)

// fp32, and CDNA4's own. Their layouts are not from the calculator, but from `mfma_type` in Composable Kernel.
SIM_MFMA(f32_16x16x4f32, sim::Format::f32, 16, 4)
SIM_MFMA(f32_16x16x32_f16, sim::Format::f16, 16, 32)
SIM_MFMA(f32_16x16x32_bf16, sim::Format::bf16, 16, 32)
SIM_MFMA(f32_32x32x16_f16, sim::Format::f16, 32, 16)
SIM_MFMA(f32_32x32x16_bf16, sim::Format::bf16, 32, 16)
SIM_MFMA(i32_16x16x64_i8, sim::Format::i8, 16, 64)

// With every modifier zero, both operands are e4m3 and the compiler emits the form that has no scales. With formats 4
// they are e2m1. By the tables in Composable Kernel's test/mx_mfma_op, a lane then has 32 adjacent values in its first
// four registers, and their scale.
template <class A, class D>
SIM_INLINE D __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(A a, A b, D d, int format_a, int format_b, int byte_a,
                                                              unsigned scale_a, int byte_b, unsigned scale_b) {
  if (format_a != 4 || format_b != 4 || byte_a || byte_b)
    return sim::matrix<sim::Lanes::mfma, sim::Format::e4m3, 16, 128>(
        a, b, d, format_a | format_b | byte_a | byte_b | scale_a | scale_b);
  static constexpr sim::Instruction instruction{sim::Lanes::mfma, sim::Format::e2m1, 16, 16, 128};
  sim::multiply(instruction, &a, &b, &d, sim::e8m0(scale_a), sim::e8m0(scale_b));
  return d;
}

SIM_WMMA(f32_16x16x16_f16_w32, wmma_rdna3, sim::Format::f16)
SIM_WMMA(f32_16x16x16_bf16_w32, wmma_rdna3, sim::Format::bf16)
SIM_WMMA_IU8(i32_16x16x16_iu8_w32, wmma_rdna3)
SIM_WMMA(f32_16x16x16_f16_w32_gfx12, wmma_rdna4, sim::Format::f16)
SIM_WMMA(f32_16x16x16_bf16_w32_gfx12, wmma_rdna4, sim::Format::bf16)
SIM_WMMA(f32_16x16x16_fp8_fp8_w32_gfx12, wmma_rdna4, sim::Format::e4m3)
SIM_WMMA_IU8(i32_16x16x16_iu8_w32_gfx12, wmma_rdna4)

#define __builtin_amdgcn_workitem_id_x() sim::thread()
#define __builtin_amdgcn_workgroup_id_x() sim::block(0)
#define __builtin_amdgcn_workgroup_id_y() sim::block(1)
#define __builtin_amdgcn_workgroup_id_z() sim::block(2)
#define __builtin_amdgcn_wavefrontsize() SIM_WAVE_SIZE
#define __builtin_amdgcn_s_barrier() sim::barrier()
#define __builtin_amdgcn_wave_barrier() sim::wave_barrier()
#define __builtin_amdgcn_ds_bpermute(address, value) sim::read_lane((address) / 4, value)
#define __builtin_amdgcn_readfirstlane(value) sim::first_lane(value)
#define __builtin_amdgcn_ballot_w64(value) sim::any_lane(value)  // only ever compared with zero
#define __builtin_amdgcn_perm(high, low, selector) sim::pick_bytes(low, high, selector, 8)
#define __builtin_amdgcn_exp2f(x) __builtin_exp2f(x)
#define __builtin_amdgcn_logf(x) __builtin_log2f(x)
#define __builtin_amdgcn_rcpf(x) (1.f / (x))

// Raw buffers. Only the lane's own offset is checked against the range.
struct __amdgpu_buffer_rsrc_t {
  const char* base;
  unsigned bytes;
};

namespace sim {

template <class T> SIM_INLINE T load_buffer(__amdgpu_buffer_rsrc_t buffer, unsigned own, unsigned common) {
  if (own >= buffer.bytes) return T{};
  if (own + (size)common + sizeof(T) > buffer.bytes)
    fault("out of bounds: a load lies only partly in its buffer's range");
  return *reinterpret_cast<const T*>(buffer.base + own + common);
}

// Each is a group of its own, which lands only when a wait demands it. Loads into registers are not counted: the
// compiler waits for those itself, and they make a real wait stricter.
SIM_INLINE void load_into_lds(__amdgpu_buffer_rsrc_t buffer, char* to, int bytes, unsigned own, unsigned common) {
  copy_async(to + thread() % SIM_WAVE_SIZE * bytes, buffer.base + own + common, bytes, own < buffer.bytes ? bytes : 0);
  commit_copies();
}

}  // namespace sim

#define __builtin_amdgcn_make_buffer_rsrc(base, stride, bytes, format) \
  __amdgpu_buffer_rsrc_t { (const char*)base, bytes }
#define __builtin_amdgcn_raw_buffer_load_b8(buffer, own, common, cache) sim::load_buffer<u8>(buffer, own, common)
#define __builtin_amdgcn_raw_buffer_load_b16(buffer, own, common, cache) sim::load_buffer<u16>(buffer, own, common)
#define __builtin_amdgcn_raw_buffer_load_b32(buffer, own, common, cache) sim::load_buffer<u32>(buffer, own, common)
#define __builtin_amdgcn_raw_buffer_load_b64(buffer, own, common, cache) sim::load_buffer<u64>(buffer, own, common)
#define __builtin_amdgcn_raw_buffer_load_b128(buffer, own, common, cache) sim::load_buffer<Words>(buffer, own, common)
#define __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, to, bytes, own, common, offset, cache) \
  sim::load_into_lds(buffer, (char*)to, bytes, own, common)
#define __builtin_amdgcn_s_waitcnt(counts) sim::await_copies((counts) & 15 | (counts) >> 14 << 4)

SIM_INLINE auto __builtin_amdgcn_ds_read_tr16_b64_v4i16(auto* address) {
  short __attribute__((ext_vector_type(4))) column;
  sim::read_transposed((const void*)address, &column);
  return column;
}

// As the CDNA4 manual's pseudocode has it: one byte's two e2m1 numbers, the low one first, under the scale's exponent.
SIM_INLINE unsigned __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(unsigned word, float scale, int byte) {
  unsigned pair = 0;
  for (int half = 0; half < 2; half++) {
    float value =
        sim::element(&word, 2 * byte + half, sim::Format::e2m1) * sim::e8m0(__builtin_bit_cast(unsigned, scale) >> 23);
    pair |= __builtin_bit_cast(unsigned, value) >> 16 << 16 * half;
  }
  return pair;
}

SIM_INLINE auto __builtin_amdgcn_cvt_pk_f32_fp8(unsigned word, bool high) {
  using Two = float __attribute__((ext_vector_type(2)));
  return Two{sim::element(&word, 2 * high, sim::fp8), sim::element(&word, 2 * high + 1, sim::fp8)};
}

SIM_INLINE unsigned __builtin_amdgcn_cvt_pkrtz(float low, float high) {
  _Float16 halves[2] = {_Float16(low), _Float16(high)};
  if ((halves[0] != low && low == low) || (halves[1] != high && high == high))
    sim::fault("rounding to zero is not modelled");
  return __builtin_bit_cast(unsigned, halves);
}

// These order or hint, and change no value.
#define __builtin_amdgcn_fence(...) (void)0
#define __builtin_amdgcn_sched_barrier(mask) (void)0
#define __builtin_amdgcn_sched_group_barrier(mask, count, group) (void)0
#define __builtin_amdgcn_s_setprio(priority) (void)0

#define address_space(space) may_alias
#include "arch/hip.hpp"
#undef address_space

#undef TP_KERNEL
#define TP_KERNEL(entry, threads, resident, shared_bytes) \
  SIM_KERNEL(entry, threads, SIM_WAVE_SIZE, shared_bytes, sim::banks)
