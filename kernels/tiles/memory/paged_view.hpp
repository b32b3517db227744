// A view of a matrix whose lines of K lie in pages, as the keys of a paged KV cache do.
// It counts lines in 32 bits, which takes half the instructions of a StridedView. Without Paged there is one page.
#pragma once
#include "arch/fp8_pairs.hpp"
#include "memory/views.hpp"
#include "schedulers/order.hpp"

namespace tile {

// Eight 8-bit floats on their way from global memory, which become a chunk of T once they are used.
template <class T, class Stored> struct FetchedNarrow {
  Vector<u32, 2> narrow;

  TP_DEVICE void fetch(const Span<Stored>& span) {
    narrow = {};
    if (span.count > 0) narrow = *reinterpret_cast<const Vector<u32, 2>*>(span.address);
  }
  TP_DEVICE Chunk<T> value() const { return widen_words<T, Stored>(narrow[0], narrow[1]); }
};

template <class T, class Stored> using FetchedAs = choose<same<T, Stored>, Fetched<T, true>, FetchedNarrow<T, Stored>>;

// Memory holds lines of Width elements of Stored, which the view shows as T. A tile may be up to TileWidth wide.
template <class T, class Stored, bool Paged, int Width, int TileWidth> struct PagedView {
  using Element = T;
  using Fetched = FetchedAs<T, Stored>;
  static constexpr bool K_MAJOR = false, ALIGNED = true;

  const Stored* pool;
  u32 ld, depth;
  const i32* table = nullptr;
  i64 page_stride = 0;
  u32 page_size = 0;
  u64 by_page = 0;  // see `divide`

  struct Step {
    i64 offset;
    bool exists;
  };

  TP_DEVICE Span<Stored> row(int r) const { return {pool + r, Width == TileWidth || r < Width ? 8 : 0}; }
  TP_DEVICE Step step(i64 k) const {
    u32 line = k;
    if constexpr (!Paged) return {i64(u64(line) * ld), line < depth};
    // With no branch, a step's look-ups are in flight together. The address of a line that does not exist is not used.
    u32 page = line < depth ? divide(line, by_page) : 0;
    return {read_only(table + page) * page_stride + i64(u64(line - page * page_size) * ld), line < depth};
  }
  TP_DEVICE Span<Stored> locate(const Span<Stored>& row, const Step& step) const {
    return {row.address + step.offset, step.exists ? row.count : 0};
  }
};

// A PagedView for a loader that fetches one step of Depth lines after another, from `first` on. Each lane looks up the
// page of a line a step ahead, so that no load waits for the table. Whole waves must call `step`.
template <class View, int Depth, int Lanes> struct LookingAhead : View {
  using typename View::Step;
  static constexpr int EACH = ceil_div(Depth, Lanes);

  u32 lane;
  mutable u32 begin;
  mutable i32 pages[EACH];    // of the next step
  mutable i64 offsets[EACH];  // of this one

  TP_DEVICE LookingAhead(const View& view, u32 first) : View(view), lane(u32(thread_id()) % Lanes) { look_up(first); }

  TP_DEVICE void advance(u32 k) const {
    begin = k;
    TP_UNROLL
    for (int i = 0; i < EACH; ++i) {
      u32 line = k + i * Lanes + lane;
      offsets[i] = pinned(pages[i] * this->page_stride + i64(u64(line - slot(line) * this->page_size) * this->ld));
    }
    // Were the old numbers still in use, the new ones would have to be waited for and moved into their registers.
    scheduling_fence();
    look_up(k + Depth);
  }

  TP_DEVICE Step step(i64 k) const {
    u32 within = u32(k) - begin;
    Vector<f32, 2> found = {};
    TP_UNROLL
    for (int i = 0; i < 2 * EACH; ++i) {
      f32 word = shuffle_xor(bit_cast<Vector<f32, 2>>(offsets[i / 2])[i % 2], lane ^ within % Lanes);
      if (i < 2 || within / Lanes == i / 2) found[i % 2] = word;
    }
    return {bit_cast<i64>(found), u32(k) < this->depth};
  }

 private:
  TP_DEVICE u32 slot(u32 line) const { return divide(line < this->depth ? line : 0, this->by_page); }
  TP_DEVICE void look_up(u32 k) const {
    TP_UNROLL
    for (int i = 0; i < EACH; ++i) pages[i] = read_only(this->table + slot(k + i * Lanes + lane));
  }
};

}  // namespace tile
