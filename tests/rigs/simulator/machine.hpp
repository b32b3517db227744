// The simulator's own state, shared by its parts.
#pragma once

#include "simulator.hpp"

extern "C" {
void* aligned_alloc(sim::size, sim::size);
void* calloc(sim::size, sim::size);
void* realloc(void*, sim::size);
void free(void*);
char* getenv(const char*);
int atoi(const char*);
int snprintf(char*, sim::size, const char*, ...);
int dprintf(int, const char*, ...);
int vsnprintf(char*, sim::size, const char*, __builtin_va_list);
void* fopen(const char*, const char*);
sim::size fread(void*, sim::size, sim::size, void*);
int fclose(void*);
void* dlopen(const char*, int);
void* dlsym(void*, const char*);
int dladdr(const void*, void*);
}

namespace sim {

using u64 = unsigned long long;

constexpr int max_threads = 1024, max_lanes = 64, max_shared_bytes = 256 << 10, stack_bytes = 128 << 10;

template <class T> struct List {
  T* items = nullptr;
  int count = 0, capacity = 0;

  T& add() {
    if (count == capacity) items = static_cast<T*>(realloc(items, sizeof(T) * (capacity = 2 * capacity + 8)));
    return items[count++];
  }
  T* begin() const { return items; }
  T* end() const { return items + count; }
};

struct Range {
  const char *begin, *end;
  bool holds(const void* address, size bytes) const {
    auto first = static_cast<const char*>(address);
    return begin <= first && first < end && bytes <= size(end - first);
  }
};

// An instruction that a wave executes together: one request a lane, null for the lanes that are elsewhere.
using Collective = void (*)(void** requests);
void meet(Collective collective, void* request, bool whole_wave);

struct Counters {
  u64 shared_cycles;    // that shared memory would take with no conflicts
  u64 conflict_cycles;  // on top of those
  u64 matrix_instructions;
};

inline Shape shape;
inline Counters counters;
inline Range stacks, arguments;
inline int current_thread;

// Advances at each barrier and collective, so that accesses can be ordered against those.
inline u64 clock = 1, barrier_clock, wave_clock[max_threads / 32];

// The clock up to which each wave's accesses are known to be over, through barriers among some of the waves.
struct Seen {
  u64 clocks[max_threads / 32];
};
void publish(Seen& to);
void observe(const Seen& published);
// When each thread last made its writes visible to TMA and wgmma.
inline u64 proxy_clock[max_threads];

// Lets the other waves run. If none of them gets anywhere, that is a deadlock.
void block_until_later();

void start_hopper_block();
void end_hopper_block();
void start_block();
void end_block();
void start_lane();
void end_lane();
void count_conflicts();
void access(const void* address, size bytes, bool write, const void* site);
void access_asynchronously(int chunk_offset, bool write);
// Ends this thread's group of copies, and gives its number. `land_copies` finishes those up to it, as TMA would.
int hand_over_copies();
void land_copies(int thread, int last_group);
void access_rows(const char* const* rows, int count);

}  // namespace sim

extern "C" {
void* sim_allocate(sim::size bytes);
bool sim_free(void* address);
bool sim_owns(const void* address, sim::size bytes);
sim::Counters* sim_counters();
// Null, or what went wrong.
const char* sim_launch(void* entry, const sim::Shape* shape, const unsigned grid[3], const void* arguments);
}
