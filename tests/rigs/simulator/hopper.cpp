// Hopper's asynchronous instructions, as the PTX manual describes them. Copies and multiplies happen as late as the
// program allows, so one that is not waited for shows. There are no clusters, and TMA only loads tiled boxes.
#include "machine.hpp"

namespace sim {
namespace {

// Arrivals pass on what their waves have seen, to those that wait for the phase.
struct Phases {
  int expected, pending, bytes, phase;
  Seen arriving, completed;

  void arrive() {
    if (--pending < 0) fault("a barrier gets more arrivals than it expects");
    publish(arriving);
    try_to_complete();
  }
  void try_to_complete() {
    if (pending || bytes) return;
    pending = expected, phase++, completed = arriving, ++clock;
  }
};
Phases mbarriers[256], named[16];
int mbarrier_addresses[256], mbarrier_count;

Phases& mbarrier(int address, bool create = false) {
  for (int index = 0; index < mbarrier_count; index++)
    if (mbarrier_addresses[index] == address) return mbarriers[index];
  if (!create || address % 8) fault("there is no mbarrier at shared byte %d", address);
  access(shared_base() + address, 8, true, nullptr);
  mbarrier_addresses[mbarrier_count] = address;
  return mbarriers[mbarrier_count++];
}

int swizzled(int offset, int swizzle_bytes) {
  return swizzle_bytes > 16 ? offset ^ (offset >> 7) % (swizzle_bytes / 16) << 4 : offset;
}

// As Simulator.encode_tensor_map packs it. Strides are in bytes, and the first is the element's size.
struct TensorMap {
  const char* address;
  u64 strides[5];
  unsigned shape[5], box[5], rank, swizzle_bytes;
};

struct Box {
  TensorMap map;
  int to, barrier, at[5];

  // visit(shared offset, source, bytes of it that exist) for each 16 bytes.
  int each_chunk(auto visit) const {
    int element = map.strides[0], width = map.box[0] * element, bytes = width;
    for (unsigned axis = 1; axis < map.rank; axis++) bytes *= map.box[axis];
    for (int offset = 0; offset < bytes; offset += 16) {
      long along = long(at[0]) * element + offset % width, valid = long(map.shape[0]) * element - along;
      const char* from = map.address + along;
      for (unsigned axis = 1, rest = offset / width; axis < map.rank; rest /= map.box[axis++]) {
        long index = long(at[axis]) + rest % map.box[axis];
        if (index < 0 || index >= map.shape[axis] || along < 0) valid = 0;
        from += index * map.strides[axis];
      }
      visit(swizzled(to + offset, map.swizzle_bytes), from, valid < 0 ? 0 : valid > 16 ? 16 : valid);
    }
    return bytes;
  }
};
List<Box> boxes;

void load_box(const u64* operands, int rank) {
  Box& box = boxes.add() = {*reinterpret_cast<const TensorMap*>(operands[1]), int(operands[0]), int(operands[2])};
  for (int axis = 0; axis < rank; axis++) box.at[axis] = operands[3 + axis];
  if (rank != box.map.rank || box.to % 128 || box.at[0] * box.map.strides[0] % 16)
    fault("misaligned: a box of rank %d at shared byte %d, from column %d", rank, box.to, box.at[0]);
  box.each_chunk([](int to, const char* from, int valid) {
    access(from, valid, false, nullptr);
    access_asynchronously(to, true);
    __builtin_memset(shared_base() + to, 0xff, 16);
  });
  publish(mbarrier(box.barrier).arriving);
}

void land_boxes(int barrier) {
  int kept = 0;
  for (const Box& box : boxes) {
    if (box.barrier != barrier) {
      boxes.items[kept++] = box;
      continue;
    }
    mbarrier(barrier).bytes -= box.each_chunk([](int to, const char* from, int valid) {
      __builtin_memset(shared_base() + to, 0, 16);
      __builtin_memcpy(shared_base() + to, from, valid);
    });
  }
  if (kept == boxes.count) return;
  boxes.count = kept;
  mbarrier(barrier).try_to_complete();
}

// A thread's arrival, which waits for its copies.
struct LateArrival {
  int barrier, thread, last_group;
};
List<LateArrival> late_arrivals;

void land_all(int barrier) {
  land_boxes(barrier);
  int kept = 0;
  for (LateArrival arrival : late_arrivals) {
    if (arrival.barrier != barrier) {
      late_arrivals.items[kept++] = arrival;
      continue;
    }
    land_copies(arrival.thread, arrival.last_group);
    mbarrier(barrier).pending--;
    mbarrier(barrier).try_to_complete();
  }
  late_arrivals.count = kept;
}

void wait_for_mbarrier(int address, int parity) {
  Phases& barrier = mbarrier(address);
  while (barrier.phase % 2 == parity && (land_all(address), barrier.phase % 2 == parity)) block_until_later();
  observe(barrier.completed);
}

void meet_at_named_barrier(int id, int threads, bool waits) {
  wave_barrier();
  Phases& barrier = named[id];
  if (barrier.pending == barrier.expected) barrier.pending = barrier.expected = threads;
  int phase = barrier.phase;
  barrier.arrive();
  while (waits && barrier.phase == phase) block_until_later();
  if (waits) observe(barrier.completed);
}

// One warp's 16 rows of a wgmma. An operand with no descriptor is in `fragments`.
struct Multiply {
  Format format;
  int n, group;
  bool add, transposed_a, transposed_b;
  u64 a, b;
  unsigned fragments[32][4];
  float* sums[32];
};
struct {
  List<Multiply> pending;
  int group;
} multiplies[max_threads / 32];

// values[k][line], for `count` lines from `first` on. With no `values` it only touches them.
void read_operand(u64 descriptor, bool transposed, Format format, int first, int count, float (*values)[256]) {
  int start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  int stride = (descriptor >> 32 & 0x3fff) * 16, swizzle = 256 >> (descriptor >> 62), size = bytes_of(format);
  int run = 16 / size;
  for (int line = 0; line < count; line += transposed ? run : 1) {
    for (int k = 0; k < 2 * run; k += transposed ? 1 : run) {
      int row = first + line, byte = row * size;
      int offset = transposed ? byte / swizzle * leading + k / 8 * stride + k % 8 * swizzle + byte % swizzle
                              : row / 8 * stride + row % 8 * swizzle + k * size;
      offset = swizzled(start + offset, swizzle);
      access_asynchronously(offset, false);
      for (int i = 0; values && i < run; i++)
        values[transposed ? k : k + i][transposed ? line + i : line] = element(shared_base() + offset, i, format);
    }
  }
}

void read_operands(const Multiply& op, float (*a)[256], float (*b)[256]) {
  if (op.a) read_operand(op.a, op.transposed_a, op.format, current_thread / 32 % 4 * 16, 16, a);
  read_operand(op.b, op.transposed_b, op.format, 0, op.n, b);
}

void finish(const Multiply& op) {
  static float a[32][256], b[32][256];
  int run = 4 / bytes_of(op.format);
  read_operands(op, a, b);
  for (int lane = 0; lane < 32 && !op.a; lane++) {
    for (int i = 0; i < 4 * run; i++)
      a[(i / run / 2 * 4 + lane % 4) * run + i % run][lane / 4 + i / run % 2 * 8] =
          element(op.fragments[lane], i, op.format);
  }
  for (int row = 0; row < 16; row++) {
    float sums[256] = {};
    for (int k = 0; k < 8 * run; k++)
      for (int column = 0; column < op.n; column++) sums[column] += a[k][row] * b[k][column];
    for (int column = 0; column < op.n; column++) {
      float& sum = op.sums[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
      sum = (op.add ? sum : 0) + sums[column];
    }
  }
}

struct Statement {
  const char* text;
  const u64* operands;
  int count;
};

bool has(const char* text, const char* part) { return __builtin_strstr(text, part); }

void start_multiply(void** requests) {
  auto lanes = reinterpret_cast<Statement**>(requests);
  const char* text = lanes[0]->text;
  Multiply& op = multiplies[current_thread / 32].pending.add() = {};
  op.format = has(text, "e4m3") ? Format::e4m3 : has(text, "bf16") ? Format::bf16 : Format::f16;
  op.n = atoi(__builtin_strstr(text, "m64n") + 4), op.group = multiplies[current_thread / 32].group;
  bool in_registers = has(text, "}, {");
  const u64* rest = lanes[0]->operands + op.n / 2 + (in_registers ? 4 : 1);
  op.a = in_registers ? 0 : rest[-1], op.b = rest[0], op.add = rest[1];
  if (op.format != Format::e4m3)
    op.transposed_a = !in_registers && rest[2], op.transposed_b = rest[in_registers ? 2 : 3];
  for (int lane = 0; lane < 32; lane++) {
    op.sums[lane] = reinterpret_cast<float*>(lanes[lane]->operands[0]);
    for (int i = 0; i < 4 && in_registers; i++) op.fragments[lane][i] = lanes[lane]->operands[op.n / 2 + i];
  }
  read_operands(op, nullptr, nullptr);
}

void await_multiplies(void** requests) {
  auto& [pending, group] = multiplies[current_thread / 32];
  int kept = 0, left = static_cast<Statement*>(requests[0])->operands[0];
  for (const Multiply& op : pending)
    if (op.group >= group - left) pending.items[kept++] = op;
    else finish(op);
  pending.count = kept;
  wave_clock[current_thread / 32] = ++clock;
}

void store_matrices(void** requests) {
  auto lanes = reinterpret_cast<Statement**>(requests);
  bool transposed = has(lanes[0]->text, ".trans");
  for (int row = 0; row < 32; row++) {
    unsigned short words[8];
    for (int column = 0; column < 8; column++) {
      int down = transposed ? column : row % 8, across = transposed ? row % 8 : column;
      words[column] = lanes[down * 4 + across / 2]->operands[1 + row / 8] >> across % 2 * 16;
    }
    access(shared_base() + lanes[row]->operands[0], 16, true, nullptr);
    __builtin_memcpy(shared_base() + lanes[row]->operands[0], words, 16);
  }
}

}  // namespace

void start_hopper_block() {
  mbarrier_count = boxes.count = late_arrivals.count = 0;
  for (Phases& barrier : named) barrier = {};
  for (auto& warp : multiplies) warp.pending.count = 0;
}

void end_hopper_block() {
  if (boxes.count) fault("the block ends while TMA still writes to it");
}

void execute(const char* text, const u64* operands, int count) {
  Statement statement{text, operands, count};
  if (has(text, "mapa") || has(text, "multicast") || has(text, "im2col")) {
    fault("the simulator lacks: %.80s", text);
  } else if (has(text, "wgmma.mma_async") && !has(text, "s8")) {
    meet(start_multiply, &statement, true);
  } else if (has(text, "wgmma.commit_group")) {
    meet([](void**) { multiplies[current_thread / 32].group++; }, &statement, true);
  } else if (has(text, "wgmma.wait_group")) {
    meet(await_multiplies, &statement, true);
  } else if (has(text, "mbarrier.try_wait")) {
    wait_for_mbarrier(operands[0], operands[1]);
  } else if (has(text, "cp.async.mbarrier.arrive")) {
    late_arrivals.add() = {int(operands[0]), current_thread, hand_over_copies()};
    publish(mbarrier(operands[0]).arriving);
  } else if (has(text, "mbarrier.arrive")) {
    if (count > 1) mbarrier(operands[0]).bytes += operands[1];
    mbarrier(operands[0]).arrive();
  } else if (has(text, "mbarrier.init")) {
    mbarrier(operands[0], true) = {int(operands[1]), int(operands[1])};
  } else if (has(text, "cp.async.bulk.tensor") && has(text, "complete_tx")) {
    load_box(operands, atoi(__builtin_strstr(text, "tensor.") + 7));
  } else if (has(text, "elect.sync")) {
    *reinterpret_cast<unsigned*>(operands[0]) = first_lane(current_thread) == current_thread;
  } else if (has(text, "bar.sync") || has(text, "bar.arrive")) {
    meet_at_named_barrier(operands[0], operands[1], has(text, "bar.sync"));
  } else if (has(text, "stmatrix")) {
    meet(store_matrices, &statement, true);
  } else if (has(text, "fence.proxy.async")) {
    proxy_clock[current_thread] = ++clock;
  } else if (!has(text, "fence") && !has(text, "prefetch") && !has(text, "setmaxnreg")) {
    fault("the simulator lacks: %.80s", text);
  }
}

}  // namespace sim
