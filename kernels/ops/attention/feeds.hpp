// The producers' half of every Hopper attention kernel. One warp follows the schedule and announces each tile, and
// others load its queries, keys and values by TMA, each at its own pace.
#pragma once
#include "arch/atoms/wgmma.hpp"
#include "arch/tma.hpp"
#include "ops/attention/plan.hpp"
#include "pipelines/ring.hpp"
#include "pipelines/warp_specialised.hpp"

namespace tile {

template <class Traits, class Arguments>
concept FeedInputs = TileInputs<Traits, Arguments> && requires(Arguments g) {
  Traits::q_stages;
  Traits::registers;    // that the consumers raise theirs to, or 0
  Traits::small_bytes;  // at the end of shared memory, for the barriers and the queue of tiles
  Traits::whole_pages;  // one box holds the whole lines of a page, and its map has the heads along its first axis
  g.q_map, g.k_map, g.v_map, g.k_head, g.v_head;
  g.box_keys;   // keys in one copy
  g.read_once;  // no other tile needs these keys, so L2 drops them first
  g.tiles, g.workers;
};

// A shared tile whose panels take turns every eight lines. Any eights of whole lines are then adjacent.
template <class T, int Rows, int Depth, bool KMajor> struct PageTile : SharedTile<T, Rows, Depth, KMajor> {
  using Plain = SharedTile<T, Rows, Depth, KMajor>;

  static TP_DEVICE constexpr u32 offset(int row, int k) {
    u32 line = KMajor ? row : k, byte = (KMajor ? k : row) * sizeof(T);
    return line / 8 * (8 * Plain::LINE_BYTES) + byte / 128 * 1024 + line % 8 * 128 + (byte % 128 ^ line % 8 * 16);
  }
  TP_DEVICE T* at(int row, int k) const { return reinterpret_cast<T*>(this->base + offset(row, k)); }
};

template <class T, int Rows, int Depth, bool KMajor>
TP_DEVICE Descriptor<KMajor> make_descriptor(const PageTile<T, Rows, Depth, KMajor>& tile, int first, int k) {
  u32 low = (shared_address(tile.base) & 0x3ffff) / 16 + tile.offset(first / 8 * 8, 0) / 16 + tile.offset(0, k) / 16;
  return {u64(low + ((KMajor ? 1 : 1024 / 16) << 16)) | u64(8 * tile.LINE_BYTES / 16 | 1 << 30) << 32};
}

// Lines are padded to whole panels of 128 bytes, which TMA fills with zeros.
template <class T> TP_DEVICE constexpr int padded(int width) {
  return ceil_div<int>(width * sizeof(T), 128) * 128 / sizeof(T);
}

// A step's keys, to be multiplied along their lines as K is, or across them as V is.
template <class Traits, class T, int Width, bool Along, bool Pages = Traits::whole_pages>
using KeyTile = choose<
    Pages, PageTile<T, Along ? Traits::block_k : padded<T>(Width), Along ? padded<T>(Width) : Traits::block_k, Along>,
    SharedTile<T, Along ? Traits::block_k : padded<T>(Width), Along ? padded<T>(Width) : Traits::block_k, Along>>;

// The 16 bytes at `byte` of a line.
template <class Tile> TP_DEVICE Vector<u32, 4>& chunk_at(const Tile& tile, int line, int byte) {
  int along = byte / sizeof(typename Tile::Element);
  return *reinterpret_cast<Vector<u32, 4>*>(Tile::K_MAJOR ? tile.at(line, along) : tile.at(along, line));
}

// Past a sequence's end the memory may hold NaN, which a weight of zero would not hide. Threads threads clear the lines
// from `first` to `end`, and must then meet at a barrier.
template <int Threads, class Tile> TP_DEVICE void clear_lines(const Tile& tile, int first, int end = Tile::LINES) {
  for (int line = greater(first, 0) + thread_id() % Threads / 8; line < end; line += Threads / 8) {
    TP_UNROLL
    for (int byte = 0; byte < Tile::LINE_BYTES; byte += 128) chunk_at(tile, line, byte + thread_id() % 8 * 16) = {};
  }
  fence_async_proxy();
}

// Hands out the block's shared memory: tiles from the start, and small things from the end.
template <class Traits> struct SharedMemory {
  char *tiles, *small;

  TP_DEVICE explicit SharedMemory(char* shared)
      : tiles(shared), small(shared + Traits::shared_bytes - Traits::small_bytes) {}
  TP_DEVICE char* take(int bytes) { return (tiles += bytes) - bytes; }
  TP_DEVICE char* take_small(int bytes) { return (small += bytes) - bytes; }
  template <class Feed> TP_DEVICE Feed feed() {
    char* first = take(Feed::TILE_BYTES);
    return Feed(first, take_small(Feed::BYTES));
  }
};

template <class Traits, class Arguments> struct TileFeeds {
  static_assert(FeedInputs<Traits, Arguments>);
  using Tile = AttentionTile<Traits>;
  using Schedule = typename Traits::Schedule;
  // A tile's description outlives its announcement, until its results are stored.
  static constexpr u32 QUEUE = 8;

  const Arguments& a;
  SharedMemory<Traits> memory;
  // A schedule that hands tiles to whoever comes free should be asked as late as can be.
  Ring<Schedule::DYNAMIC ? 1 : 2> news;
  Tile* queue;
  u32 count = 0;

  TP_DEVICE TileFeeds(const Arguments& a, char* shared)
      : a(a),
        memory(shared),
        news(memory.take_small(32)),
        queue(reinterpret_cast<Tile*>(memory.take_small(QUEUE * sizeof(Tile)))) {}

  // Whether this is the one thread of that producer warp which sets up its barriers.
  static TP_DEVICE bool sets_up(int warp, int producer) { return warp - Traits::warps == producer && elect_one(); }

  // A tile with no keys takes one step that is all masked. One with no steps ends the work.
  TP_DEVICE void announce_tiles() {
    auto announce = [&](const Tile& tile) {
      if (elect_one()) {
        queue[count % QUEUE] = tile;
        news.full(news.index).arrive();
      }
      ++count;
      news.advance();
    };
    auto await_room = [&] { news.empty(news.index).wait(news.parity ^ 1); };
    Schedule::each(a, [&](Tile tile) {
      if (!tile.exists()) return;
      tile.steps = greater(tile.steps, 1);
      await_room();
      announce(tile);
      if constexpr (Schedule::DYNAMIC) await_room();
    });
    await_room();
    announce({});
  }

  // For a whole producer warp, which must call `noted` once for each tile that has steps.
  TP_DEVICE const Tile& next_tile() {
    news.await_full();
    return queue[count++ % QUEUE];
  }
  TP_DEVICE void noted() {
    __syncwarp();
    news.release(news.index);
    news.advance();
  }

  // For a consumer, whom the queries bring the news.
  TP_DEVICE const Tile* open_tile(const auto& q) {
    q.await_full();
    return queue + count++ % QUEUE;
  }

  // load(tile, full) starts copies of `bytes` for each token of a head.
  TP_DEVICE void produce_rows(auto& q, u32 line_bytes, auto load) {
    for (;; q.advance()) {
      const Tile& tile = next_tile();
      bool last = tile.steps == 0;
      noted();
      if (elect_one()) {
        Mbarrier full = q.acquire(last ? 0 : a.pack * a.tile_tokens * line_bytes);
        if (!last) load(tile, full);
      }
      if (last) return;
    }
  }
  template <class Rows>
  static TP_DEVICE void load_rows(const Rows& rows, const tensor_map& map, const Tile& tile, Mbarrier full) {
    TP_UNROLL
    for (int d = 0; d < Rows::DEPTH; d += 128 / sizeof(typename Rows::Element))
      load_box(rows.at(0, d), map, full, d, tile.head, tile.queries.start + tile.token, tile.queries.batch);
  }
  TP_DEVICE void produce_queries(auto& q) {
    produce_rows(q, q.tile().LINE_BYTES,
                 [&](const Tile& tile, Mbarrier full) { load_rows(q.tile(), a.q_map, tile, full); });
  }

  // Where a box of keys lies. A batch of -1 is outside the tensor, so it reads as zero.
  struct Source {
    int batch, token, head;
  };

  // visit(source) for each step. Under paging each lane looks up one box, and does so a step ahead.
  // The warp that sets the Pace lets the next tile be chosen only as this one's loads near their end.
  template <bool Pace = false> TP_DEVICE void each_step(auto visit) {
    int own = Traits::paged ? thread_id() % 32 * int(a.box_keys) : 0;
    while (true) {
      const Tile& tile = next_tile();
      int steps = tile.steps, key = tile.first_key + own, end_key = own < Traits::block_k ? tile.end_key : 0;
      if (steps == 0) return;
      auto locate = [&, keys = tile.keys, head = tile.kv_head]() -> Source {
        if (key >= end_key) return {-1, 0, head};
        if constexpr (Traits::paged) {
          u32 page = divide(key, a.by_page);
          return {static_cast<const i32*>(a.page_table)[keys.batch * a.table_ld + page],
                  int(key - page * u32(a.page_size)), head};
        }
        return {keys.batch, keys.start + key, head};
      };
      int noted_at = Pace && Schedule::DYNAMIC ? lesser(steps, 3) : steps;
      for (Source next = locate(); steps > 0; --steps) {
        if (steps == noted_at) noted();
        Source mine = next;
        key += Traits::block_k;
        next = locate();
        visit(mine);
      }
    }
  }

  // visit(line, source) in one lane, for each box of a step.
  TP_DEVICE void each_box(const Source& mine, auto visit) const {
    for (int line = 0, lane = 0; line < Traits::block_k;
         line += Traits::paged ? int(a.box_keys) : Traits::block_k, ++lane) {
      Source box{__shfl_sync(~0u, mine.batch, lane), __shfl_sync(~0u, mine.token, lane), mine.head};
      if (elect_one()) visit(line, box);
    }
  }

  // Starts a step's copies into the feed's next stage, from `column` of the lines on.
  template <class Keys, int Stages>
  TP_DEVICE void load_keys(Feed<Keys, Stages>& feed, const tensor_map& map, int head_stride, const Source& mine,
                           int column = 0) const {
    u64 policy = a.read_once ? EVICT_FIRST : EVICT_NORMAL;
    if (elect_one()) feed.acquire(Keys::BYTES);
    each_box(mine, [&](int line, const Source& box) {
      if constexpr (Traits::whole_pages) {
        load_box(feed.tile().base + line * Keys::LINE_BYTES, map, feed.full(feed.index),
                 {box.head * head_stride + column, 0, 0, box.token >> 3, box.batch}, policy);
      } else {
        TP_UNROLL
        for (int panel = 0; panel < Keys::LINE_BYTES / 128; ++panel) {
          load_box(feed.tile().base + (panel * Keys::LINES + line) * 128, map, feed.full(feed.index),
                   column + panel * int(128 / sizeof(typename Keys::Element)), box.token, box.head, box.batch, policy);
        }
      }
    });
    feed.advance();
  }

  // For a kernel that has one feed each for Q, K and V: how many warps read K and V, and follow the news.
  TP_DEVICE void set_up_feeds(int warp, const auto& q, const auto& k, const auto& v, int k_readers = Traits::warps,
                              int v_readers = Traits::warps, int listeners = 3) const {
    if (sets_up(warp, 0)) {
      prefetch_map(a.k_map);
      k.init(k_readers);
    }
    if (sets_up(warp, 1)) {
      prefetch_map(a.v_map);
      v.init(v_readers);
    }
    if (sets_up(warp, 2)) {
      prefetch_map(a.q_map);
      q.init(Traits::warps);
    }
    if (sets_up(warp, 3)) news.init(listeners);
  }
  TP_DEVICE void produce_feeds(int producer, auto& q, auto& k, auto& v) {
    if (producer == 0) each_step<true>([&](const Source& mine) { load_keys(k, a.k_map, a.k_head, mine); });
    else if (producer == 1) each_step([&](const Source& mine) { load_keys(v, a.v_map, a.v_head, mine); });
    else if (producer == 2) produce_queries(q);
    else announce_tiles();
  }
};

}  // namespace tile
