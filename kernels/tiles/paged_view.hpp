// A view of a matrix whose lines of K lie in pages, as the keys of a paged KV cache do.
#pragma once
#include "schedulers.hpp"
#include "views.hpp"

namespace tile {

template <class T> struct PagedView {
  using Element = T;
  static constexpr bool K_MAJOR = false, ALIGNED = true;

  const T* pool;
  const i32* table;  // only the entries of the lines that exist are read
  i64 page_stride, ld;
  u64 by_page;  // see `divide`
  u32 page_size, depth;

  struct Step {
    i64 offset;
    bool exists;
  };

  TP_DEVICE const T* row(int r) const { return pool + r; }
  TP_DEVICE Step step(i64 k) const {
    u32 line = k, page = divide(line, by_page);
    if (line >= depth) return {0, false};
    return {table[page] * page_stride + (line - page * page_size) * ld, true};
  }
  TP_DEVICE Span<T> locate(const T* row, const Step& step) const { return {row + step.offset, step.exists ? int(16 / sizeof(T)) : 0}; }
};

}  // namespace tile
