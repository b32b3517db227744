// Sees every load and store, through the calls that -fsanitize=thread plants. Checks bounds, races and banks.
#include "machine.hpp"

namespace sim {
namespace {

List<Range> allocations;
Range last_hit, last_constant;

alignas(1024) char shared[max_shared_bytes];

struct Touch {
  u64 clock;
  int thread;
  bool asynchronous;
};
Touch writes[max_shared_bytes], reads[max_shared_bytes];
Seen known[max_threads / 32];
u64 block_clock;

// One shared-memory instruction of the running wave: the nth time that each lane passed one place in the code.
struct Transfer {
  const void* site;
  bool write;
  int bytes;
  u64 lanes;
  int offsets[max_lanes];
};
List<Transfer> transfers;
int cursor;

// The running lane's latest access. Adjacent ones merge into it, as the GPU compiler's vectoriser would have them.
struct {
  const void* site;
  bool write;
  int offset, bytes;
} pending;

struct Copy {
  char* to;
  int bytes, group;
  char data[16];
};
struct {
  List<Copy> copies;
  int group;
} queues[max_threads];
int handed_over[max_threads];  // the last group that a barrier waits for

int wave_of(int thread) { return thread / shape.wave_size; }

bool unordered(Touch earlier) {
  if (earlier.clock < barrier_clock || earlier.thread == current_thread) return false;
  int wave = wave_of(current_thread);
  int other = wave_of(earlier.thread);
  return earlier.clock >= (other == wave ? wave_clock[wave] : known[wave].clocks[other]);
}

void check_races(int offset, int bytes, bool write) {
  Touch now{clock, current_thread};
  int first_of_wave = current_thread - current_thread % shape.wave_size;
  for (int at = offset; at < offset + bytes; at++) {
    Touch other = write ? reads[at] : writes[at];
    if (unordered(other))
      fault("race: shared byte %d is %s with no barrier since thread %d %s it", at, write ? "written" : "read",
            other.thread, write ? "read" : "wrote");
    // Waves run in order, so keeping the first wave's read is enough to catch any later wave's write.
    if (write) writes[at] = now;
    else if (reads[at].clock < barrier_clock || reads[at].thread >= first_of_wave) reads[at] = now;
  }
}

void record_pending() {
  if (!pending.bytes) return;
  int lane = current_thread % shape.wave_size;
  auto open = [&](int index) {
    Transfer& transfer = transfers.items[index];
    return transfer.site == pending.site && transfer.write == pending.write && !(transfer.lanes >> lane & 1);
  };
  if (cursor >= transfers.count || !open(cursor))
    for (cursor = 0; cursor < transfers.count && !open(cursor);) cursor++;
  if (cursor == transfers.count) transfers.add() = {pending.site, pending.write};
  Transfer& transfer = transfers.items[cursor++];
  transfer.lanes |= 1ull << lane;
  transfer.offsets[lane] = pending.offset;
  if (pending.bytes > transfer.bytes) transfer.bytes = pending.bytes;
  pending.bytes = 0;
}

void record(int offset, int bytes, bool write, const void* site) {
  for (int end = offset + bytes; offset < end; offset += 16) {
    int piece = end - offset < 16 ? end - offset : 16;
    bool adjacent = pending.bytes && pending.write == write && pending.offset + pending.bytes == offset;
    if (adjacent && pending.offset / 16 == (offset + piece - 1) / 16) {
      pending.bytes += piece;
    } else {
      record_pending();
      pending = {site, write, offset, piece};
    }
  }
}

// The cycle in which a lane is served. The groups are those of AMD's "AMDGPU Kernel Optimization Guide"; it gives
// none for CDNA2, which is taken to match CDNA3, nor for writes on CDNA4 and RDNA, which are taken to match CDNA3's.
int phase(int lane, int words, bool write, int banks) {
  int bit2 = lane >> 2 & 1, bit3 = lane >> 3 & 1, bit4 = lane >> 4 & 1, half = lane >> 5;
  if (words == 4 && !write) {
    if (shape.banks == Banks::cdna4) return half * 2 + (bit2 ^ bit3 ^ bit4);
    if (shape.banks == Banks::cdna3 || shape.banks == Banks::rdna3) return half * 4 + bit3 * 2 + (bit2 ^ bit4);
  }
  return lane / (banks / words);
}

void count(const Transfer& transfer) {
  int words = transfer.bytes > 8 ? 4 : transfer.bytes > 4 ? 2 : 1;
  int banks = shape.banks == Banks::cdna4 && !transfer.write ? 64 : 32;
  // Slots are runs of `words` banks. Lanes that read one address share a cycle.
  int slots = banks / words, depth[8][64] = {}, worst[8] = {}, seen[8][max_lanes], seen_count[8] = {};
  for (int lane = 0; lane < shape.wave_size; lane++) {
    if (!(transfer.lanes >> lane & 1)) continue;
    int cycle = phase(lane, words, transfer.write, banks), unit = transfer.offsets[lane] / (4 * words);
    bool repeated = false;
    for (int i = 0; i < seen_count[cycle]; i++) repeated |= seen[cycle][i] == unit;
    if (repeated) continue;
    seen[cycle][seen_count[cycle]++] = unit;
    if (++depth[cycle][unit % slots] > worst[cycle]) worst[cycle]++;
  }
  for (int cycles : worst)
    if (cycles) counters.shared_cycles++, counters.conflict_cycles += cycles - 1;
}

int shared_offset(const void* address, size bytes) {
  long offset = static_cast<const char*>(address) - shared;
  if (offset < 0 || offset + long(bytes) > shape.shared_bytes)
    fault("out of bounds: %zu bytes at %ld of %d in shared memory", bytes, offset, shape.shared_bytes);
  return offset;
}

void check_global(const void* address, size bytes, bool write) {
  auto first = static_cast<const char*>(address);
  for (Range allocation : allocations) {
    if (!allocation.holds(address, bytes)) continue;
    last_hit = allocation;
    return;
  }
  void* module[4];
  if (!write && (arguments.holds(address, bytes) || last_constant.holds(address, bytes))) return;
  if (!write && dladdr(address, module)) {
    last_constant = {first, first + bytes};
    return;
  }
  fault("out of bounds: %s of %zu bytes at %p in global memory", write ? "write" : "read", bytes, address);
}

}  // namespace

char* shared_base() { return shared; }

void start_block() {
  // All ones is not a number in any float type but FNUZ, where it is the most negative one.
  __builtin_memset(shared, 0xff, shape.shared_bytes);
  block_clock = ++clock;
  transfers.count = pending.bytes = 0;
  for (int thread = 0; thread < shape.threads; thread++) queues[thread].copies.count = 0, handed_over[thread] = -1;
}

// A load that is still in flight could land in the epilogue's shared memory.
void end_block() {
  for (current_thread = 0; current_thread < shape.threads && shape.banks != Banks::nvidia; current_thread++)
    if (queues[current_thread].copies.count) fault("race: a load into shared memory is never waited for");
}

void start_lane() { cursor = 0; }
void end_lane() { record_pending(); }

void count_conflicts() {
  for (const Transfer& transfer : transfers) count(transfer);
  transfers.count = 0;
}

void access(const void* address, size bytes, bool write, const void* site) {
  if (!bytes || stacks.holds(address, bytes) || last_hit.holds(address, bytes)) return;
  if (!Range{shared, shared + max_shared_bytes}.holds(address, 1)) return check_global(address, bytes, write);
  int offset = shared_offset(address, bytes);
  check_races(offset, bytes, write);
  record(offset, bytes, write, site);
}

void publish(Seen& to) {
  Seen& own = known[wave_of(current_thread)];
  own.clocks[wave_of(current_thread)] = ++clock;
  for (int wave = 0; wave < max_threads / 32; wave++)
    if (own.clocks[wave] > to.clocks[wave]) to.clocks[wave] = own.clocks[wave];
}

void observe(const Seen& published) {
  Seen& own = known[wave_of(current_thread)];
  for (int wave = 0; wave < max_threads / 32; wave++)
    if (published.clocks[wave] > own.clocks[wave]) own.clocks[wave] = published.clocks[wave];
}

// By TMA or wgmma, of 16 bytes.
void access_asynchronously(int offset, bool write) {
  shared_offset(shared + offset, 16);
  check_races(offset, write ? 16 : 1, write);
  Touch& last = writes[offset];
  if (write) last.asynchronous = true;
  else if (!last.asynchronous && last.clock >= block_clock && last.clock >= proxy_clock[last.thread])
    fault("race: wgmma reads shared byte %d with no proxy fence since thread %d wrote it", offset, last.thread);
}

void access_rows(const char* const* rows, int count) {
  Transfer transfer{nullptr, false, 16, (1ull << count) - 1};
  for (int row = 0; row < count; row++) {
    transfer.offsets[row] = shared_offset(rows[row], 16);
    if (transfer.offsets[row] % 16) fault("misaligned: a matrix row at shared byte %d", transfer.offsets[row]);
    check_races(transfer.offsets[row], 16, false);
  }
  transfers.add() = transfer;
}

void copy_async(void* to, const void* from, int bytes, int valid) {
  if (shared_offset(to, bytes) % bytes || (valid && shape.banks == Banks::nvidia && size(from) % bytes))
    fault("misaligned: an asynchronous copy of %d bytes from %p", bytes, from);
  access(from, valid, false, nullptr);
  access(to, bytes, true, __builtin_return_address(0));
  Copy& copy = queues[current_thread].copies.add() = {static_cast<char*>(to), bytes, queues[current_thread].group};
  __builtin_memcpy(copy.data, from, valid);
  __builtin_memset(to, 0xff, bytes);
}

void commit_copies() { queues[current_thread].group++; }

int hand_over_copies() { return handed_over[current_thread] = queues[current_thread].group++; }

void land_copies(int thread, int last_group) {
  auto& copies = queues[thread].copies;
  int kept = 0;
  for (Copy copy : copies) {
    if (copy.group > last_group) {
      copies.items[kept++] = copy;
    } else {
      __builtin_memcpy(copy.to, copy.data, copy.bytes);
      writes[copy.to - shared].asynchronous = true;
    }
  }
  copies.count = kept;
}

void await_copies(int groups_left) {
  land_copies(current_thread, handed_over[current_thread]);
  auto& [copies, group] = queues[current_thread];
  int kept = 0;
  for (Copy copy : copies) {
    if (copy.group >= group - groups_left) {
      copies.items[kept++] = copy;
    } else {
      check_races(copy.to - shared, copy.bytes, true);
      __builtin_memcpy(copy.to, copy.data, copy.bytes);
    }
  }
  copies.count = kept;
}

}  // namespace sim

extern "C" {

void* sim_allocate(sim::size bytes) {
  auto address = static_cast<char*>(aligned_alloc(256, bytes + 256 - bytes % 256));
  if (address) sim::allocations.add() = {address, address + bytes};
  return address;
}

bool sim_free(void* address) {
  for (sim::Range& allocation : sim::allocations) {
    if (allocation.begin != address) continue;
    allocation = sim::allocations.items[--sim::allocations.count];
    sim::last_hit = {};
    free(address);
    return true;
  }
  return false;
}

bool sim_owns(const void* address, sim::size bytes) {
  for (sim::Range allocation : sim::allocations)
    if (allocation.holds(address, bytes)) return true;
  return false;
}

#define SITE __builtin_return_address(0)
#define HOOKS(prefix, bytes)                                                                  \
  void prefix##read##bytes(const void* address) { sim::access(address, bytes, false, SITE); } \
  void prefix##write##bytes(const void* address) { sim::access(address, bytes, true, SITE); }
#define ALL_HOOKS(prefix) HOOKS(prefix, 1) HOOKS(prefix, 2) HOOKS(prefix, 4) HOOKS(prefix, 8) HOOKS(prefix, 16)
ALL_HOOKS(__tsan_)
ALL_HOOKS(__tsan_unaligned_)

void __tsan_init() {}

void* __tsan_memmove(void* to, const void* from, sim::size bytes) {
  sim::access(from, bytes, false, SITE);
  sim::access(to, bytes, true, SITE);
  return __builtin_memmove(to, from, bytes);
}
void* __tsan_memcpy(void*, const void*, sim::size) __attribute__((alias("__tsan_memmove")));

void* __tsan_memset(void* to, int byte, sim::size bytes) {
  sim::access(to, bytes, true, SITE);
  return __builtin_memset(to, byte, bytes);
}
}
