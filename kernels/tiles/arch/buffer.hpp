// AMD's buffer loads. A lane gives a 32-bit offset from a base that its wave shares, and reads zeros if that is out of
// range. So an edge costs no branch, and an address no 64-bit arithmetic.
#pragma once
#include "core.hpp"

// Clang 20 has the instruction, but no built-in for it.
#if defined(__gfx950__) && __clang_major__ < 21
extern "C" __attribute__((device)) void tilepick_load_lds(__amdgpu_buffer_rsrc_t,
                                                          __attribute__((address_space(3))) void*, int, int, int, int,
                                                          int) __asm("llvm.amdgcn.raw.ptr.buffer.load.lds");
#define __builtin_amdgcn_raw_ptr_buffer_load_lds tilepick_load_lds
#endif

namespace tile {

// Up to 2 GiB from an address. Of a load's two offsets, in bytes, `own` is the lane's and `common` the whole wave's.
// Only `own` is checked against the range.
struct Buffer {
  static constexpr u32 NOWHERE = 1u << 31;  // an offset with this bit reads zeros
#ifdef __GFX9__
  static constexpr int FORMAT = 0x00020000;  // the descriptor's last word, for plain bytes
#else
  static constexpr int FORMAT = 0x31004000;
#endif
  const void* base;
  u32 bytes = NOWHERE;

  template <class T> TP_DEVICE T load(u32 own, u32 common) const {
    if constexpr (sizeof(T) == 16)
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b128(descriptor(), own, common, 0));
    else if constexpr (sizeof(T) == 8)
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b64(descriptor(), own, common, 0));
    else if constexpr (sizeof(T) == 4)
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b32(descriptor(), own, common, 0));
    else if constexpr (sizeof(T) == 2)
      return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b16(descriptor(), own, common, 0));
    else return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b8(descriptor(), own, common, 0));
  }

  // On gfx950. Lane i's Bytes, 4 or 16, go to `to` + Bytes i, some time before `await_loads` returns.
  template <int Bytes = 16> TP_DEVICE void load_into_shared(char* to, u32 own, u32 common) const {
#ifdef __gfx950__
    using Shared = __attribute__((address_space(3))) void*;
    // The built-in refuses a size that depends on a template's parameter.
    if constexpr (Bytes == 4) __builtin_amdgcn_raw_ptr_buffer_load_lds(descriptor(), (Shared)to, 4, own, common, 0, 0);
    else __builtin_amdgcn_raw_ptr_buffer_load_lds(descriptor(), (Shared)to, 16, own, common, 0, 0);
#else
    __builtin_trap();
#endif
  }

 private:
  TP_DEVICE __amdgpu_buffer_rsrc_t descriptor() const {
    return __builtin_amdgcn_make_buffer_rsrc(const_cast<void*>(base), 0, bytes, FORMAT);
  }
};

// On CDNA, waits for all but the wave's latest Pending loads, which complete in order.
template <int Pending> TP_DEVICE void await_loads() {
  static_assert(Pending < 64);
  __builtin_amdgcn_s_waitcnt(Pending % 16 | Pending / 16 << 14 | 0x0f70);
}

// As shared_barrier, whose fence would wait for every load into shared memory.
TP_DEVICE void barrier_among_loads() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_s_waitcnt(0xc07f);  // for LDS alone
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
}

}  // namespace tile
