// Reads from global memory, by the best instructions that each platform has.
#pragma once
#include "core.hpp"
#ifdef TP_CUDA
#include "arch/ptx.hpp"
#endif

namespace tile {

// The first `count` elements at `address` exist; the rest of the chunk is zero. Any count is allowed.
template <class T> struct Span {
  const T* address;
  int count;
};

template <class T> using Chunk = Vector<T, 16 / sizeof(T)>;

template <class T> TP_DEVICE Chunk<T> gather(const Span<T>& span) {
  Chunk<T> chunk;
  TP_UNROLL
  for (int i = 0; i < 16 / sizeof(T); ++i) chunk[i] = i < span.count ? span.address[i] : T{};
  return chunk;
}

template <class T> TP_DEVICE Span<T> only_if(bool wanted, const Span<T>& span) {
  return {span.address, wanted ? span.count : 0};
}

// A chunk on its way from global memory. `fetch` only starts loads; `value` waits for them.
template <class T, bool Aligned> struct Fetched {
  Vector<u32, 4> words;

  TP_DEVICE void fetch(const Span<T>& span) {
    if constexpr (Aligned) {
#ifdef TP_HIP
      words = bit_cast<Vector<u32, 4>>(load_or_zeros(span.address, span.count > 0));
#else
      words = {};
      if (span.count > 0) words = *reinterpret_cast<const Vector<u32, 4>*>(span.address);
#endif
    } else if (span.count >= int(16 / sizeof(T))) {
      // One wide load where the hardware allows it unaligned, as AMD GPUs and hosts do.
      struct Loose {
        T at[16 / sizeof(T)];
      };
      words = bit_cast<Vector<u32, 4>>(*reinterpret_cast<const Loose*>(span.address));
    } else {
      words = bit_cast<Vector<u32, 4>>(gather(span));
    }
  }
  TP_DEVICE Chunk<T> value() const { return bit_cast<Chunk<T>>(words); }
};

#ifdef TP_CUDA
// NVIDIA loads must be aligned. Any eight 16-bit elements are three whole words and two halves, none outside the chunk.
template <class T>
  requires(sizeof(T) == 2)
struct Fetched<T, false> {
  u32 middle[3];
  u16 first, spare;
  bool odd;

  TP_DEVICE void fetch(const Span<T>& span) {
    if (span.count >= 8) {
      auto halves = reinterpret_cast<const u16*>(span.address);
      odd = reinterpret_cast<u64>(halves) & 2;
      first = halves[0];
      spare = halves[odd ? 7 : 1];
      TP_UNROLL
      for (int i = 0; i < 3; ++i) middle[i] = reinterpret_cast<const u32*>(halves + (odd ? 1 : 2))[i];
    } else {
      auto words = bit_cast<Vector<u32, 4>>(gather(span));
      odd = false;
      first = words[0];
      spare = words[0] >> 16;
      TP_UNROLL
      for (int i = 0; i < 3; ++i) middle[i] = words[i + 1];
    }
  }
  TP_DEVICE Chunk<T> value() const {
    u32 pick = odd ? 0x5432 : 0x3210;
    return bit_cast<Chunk<T>>(
        Vector<u32, 4>{__byte_perm(first, odd ? middle[0] : spare, 0x5410), __byte_perm(middle[0], middle[1], pick),
                       __byte_perm(middle[1], middle[2], pick), __byte_perm(middle[2], spare, pick)});
  }
};
#endif

// Reads what no running kernel writes, so the compiler may move the load early and merge equal ones.
TP_DEVICE i32 read_only(const i32* address) {
#ifdef __CUDA_ARCH__
  i32 value;
  asm("ld.global.nc.s32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
#else
  return *address;
#endif
}

// A hint to bring one cache line into L2.
TP_DEVICE void prefetch_line(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// An aligned chunk. Data that is read only Once need not stay in the cache.
template <bool Once, class T> TP_DEVICE Chunk<T> fetch_chunk(const Span<T>& span) {
#ifdef TP_CUDA
  if constexpr (Once) return bit_cast<Chunk<T>>(load_once(span.address, span.count > 0));
#endif
  Fetched<T, true> fetched;
  fetched.fetch(span);
  return fetched.value();
}

}  // namespace tile
