// A view of a matrix whose lines of K lie in pages, as the keys of a paged KV cache do.
// It counts lines in 32 bits, which takes half the instructions of a StridedView. Without Paged there is one page.
#pragma once
#include "memory/views.hpp"
#include "schedulers/order.hpp"

namespace tile {

template <class T, bool Paged> struct PagedView {
  using Element = T;
  static constexpr bool K_MAJOR = false, ALIGNED = true;

  const T* pool;
  u32 ld, depth;
  const i32* table = nullptr;
  i64 page_stride = 0;
  u32 page_size = 0;
  u64 by_page = 0;  // see `divide`

  struct Step {
    i64 offset;
    bool exists;
  };

  TP_DEVICE const T* row(int r) const { return pool + r; }
  TP_DEVICE Step step(i64 k) const {
    u32 line = k;
    if constexpr (!Paged) return {i64(u64(line) * ld), line < depth};
    // With no branch, a step's look-ups are in flight together. The address of a line that does not exist is not used.
    u32 page = line < depth ? divide(line, by_page) : 0;
    return {read_only(table + page) * page_stride + i64(u64(line - page * page_size) * ld), line < depth};
  }
  TP_DEVICE Span<T> locate(const T* row, const Step& step) const {
    return {row + step.offset, step.exists ? int(16 / sizeof(T)) : 0};
  }
};

}  // namespace tile
