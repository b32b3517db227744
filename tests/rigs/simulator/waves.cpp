// One fiber a thread. Each wave runs until it reaches a barrier, so a wave that lacks one gets far ahead of the rest.
#include "machine.hpp"

// Saves the System V callee-saved registers on one stack and restores them from another.
extern "C" void sim_switch(void** from, void* to);
asm(R"(
  .text
  .hidden sim_switch
  .globl sim_switch
sim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace sim {
namespace {

enum class State { ready, in_collective, at_barrier, blocked, finished };

struct Fiber {
  void* stack;
  State state;
  Collective collective;
  void* request;
  bool whole_wave;
};

Fiber fibers[max_threads];
void *scheduler, *launcher;
void (*entry)(const void*, char*);
const unsigned* grid;
unsigned block_id[3];
char message[512];

void yield(State state) {
  end_lane();
  fibers[current_thread].state = state;
  sim_switch(&fibers[current_thread].stack, scheduler);
}

// A stack on which the first switch calls `function`. Offsets keep the stacks out of each other's cache sets.
void* fresh_stack(int index, void (*function)()) {
  auto top = (void**)(stacks.begin + size(index + 1) * stack_bytes - index % 64 * 448);
  top[-2] = (void*)function;
  return top - 8;
}

void run_thread() {
  entry(arguments.begin, shared_base());
  yield(State::finished);
}

// Collectives that may run with lanes missing go first, since those lanes may be waiting where the paths rejoin.
bool run_collective(int wave) {
  Fiber *lanes = fibers + wave * shape.wave_size, *chosen = nullptr;
  for (int lane = 0; lane < shape.wave_size; lane++)
    if (lanes[lane].state == State::blocked) return false;
  for (int lane = 0; lane < shape.wave_size; lane++)
    if (lanes[lane].state == State::in_collective && (!chosen || chosen->whole_wave > lanes[lane].whole_wave))
      chosen = lanes + lane;
  if (!chosen) return false;
  void* requests[max_lanes] = {};
  for (int lane = 0; lane < shape.wave_size; lane++) {
    current_thread = wave * shape.wave_size + lane;
    if (lanes[lane].state == State::in_collective && lanes[lane].collective == chosen->collective) {
      requests[lane] = lanes[lane].request;
      lanes[lane].state = State::ready;
    } else if (chosen->whole_wave) {
      fault("divergence: this lane misses an instruction that needs its whole wave");
    }
  }
  wave_clock[wave] = ++clock;
  chosen->collective(requests);
  return true;
}

void run_wave(int wave) {
  do {
    for (current_thread = wave * shape.wave_size; current_thread < (wave + 1) * shape.wave_size; current_thread++) {
      if (fibers[current_thread].state != State::ready) continue;
      start_lane();
      sim_switch(&scheduler, fibers[current_thread].stack);
    }
    count_conflicts();
  } while (run_collective(wave));
}

// Until every thread is at the block's barrier, or has finished.
void run_waves(int waves) {
  for (int stuck = 0; stuck >= 0;) {
    u64 before = clock;
    for (int wave = 0; wave < waves; wave++) run_wave(wave);
    stuck = -1;
    for (int thread = shape.threads - 1; thread >= 0; thread--)
      if (fibers[thread].state == State::blocked) fibers[thread].state = State::ready, stuck = current_thread = thread;
    if (stuck >= 0 && clock == before) fault("deadlock: no wave can go on");
  }
}

void run_block() {
  int waves = (shape.threads + shape.wave_size - 1) / shape.wave_size;
  for (int thread = 0; thread < waves * shape.wave_size; thread++)
    fibers[thread] = {fresh_stack(thread, run_thread), thread < shape.threads ? State::ready : State::finished};
  start_block();
  start_hopper_block();
  for (bool waiting = true; waiting;) {
    barrier_clock = ++clock;
    run_waves(waves);
    waiting = false;
    for (int thread = 0; thread < shape.threads; thread++)
      if (fibers[thread].state == State::at_barrier) fibers[thread].state = State::ready, waiting = true;
  }
  end_hopper_block();
  end_block();
}

void run_grid() {
  for (block_id[2] = 0; block_id[2] < grid[2]; block_id[2]++)
    for (block_id[1] = 0; block_id[1] < grid[1]; block_id[1]++)
      for (block_id[0] = 0; block_id[0] < grid[0]; block_id[0]++) run_block();
  sim_switch(&scheduler, launcher);
}

struct Exchange {
  int lane, value, result;
};

void permute(void** requests) {
  for (int lane = 0; lane < shape.wave_size; lane++) {
    auto own = static_cast<Exchange*>(requests[lane]);
    if (!own) continue;
    auto source = static_cast<Exchange*>(requests[own->lane & (shape.wave_size - 1)]);
    if (!source) fault("divergence: lane %d reads lane %d, which is elsewhere", lane, own->lane);
    own->result = source->value;
  }
}

void broadcast(void** requests) {
  Exchange* first = nullptr;
  for (int lane = 0; lane < shape.wave_size; lane++) {
    auto own = static_cast<Exchange*>(requests[lane]);
    if (!own) continue;
    if (!first) first = own;
    own->result = first->value;
  }
}

}  // namespace

int thread() { return current_thread; }
unsigned block(int axis) { return block_id[axis]; }

void fault(const char* format, ...) {
  __builtin_va_list values;
  __builtin_va_start(values, format);
  int length = vsnprintf(message, sizeof message, format, values);
  __builtin_va_end(values);
  snprintf(message + length, sizeof message - length, " (block %u,%u,%u, thread %d)", block_id[0], block_id[1],
           block_id[2], current_thread);
  void* abandoned;
  sim_switch(&abandoned, launcher);
  __builtin_unreachable();
}

void meet(Collective collective, void* request, bool whole_wave) {
  Fiber& fiber = fibers[current_thread];
  fiber.collective = collective, fiber.request = request, fiber.whole_wave = whole_wave;
  yield(State::in_collective);
}

void barrier() { yield(State::at_barrier); }
void block_until_later() { yield(State::blocked); }
void wave_barrier() {
  meet([](void**) {}, fibers, false);
}

int read_lane(int lane, int value) {
  Exchange exchange{lane, value};
  meet(permute, &exchange, false);
  return exchange.result;
}

bool any_lane(bool value) {
  auto vote = [](void** requests) {
    bool any = false;
    for (int lane = 0; lane < shape.wave_size; lane++) any |= *static_cast<bool*>(requests[lane]);
    for (int lane = 0; lane < shape.wave_size; lane++) *static_cast<bool*>(requests[lane]) = any;
  };
  meet(vote, &value, true);
  return value;
}

int first_lane(int value) {
  Exchange exchange{0, value};
  meet(broadcast, &exchange, false);
  return exchange.result;
}

}  // namespace sim

extern "C" const char* sim_launch(void* function, const sim::Shape* launched, const unsigned blocks[3],
                                  const void* packed) {
  using namespace sim;
  if (!stacks.begin) {
    size bytes = size(max_threads + 1) * stack_bytes;
    stacks.begin = static_cast<char*>(aligned_alloc(4096, bytes));
    stacks.end = stacks.begin + bytes;
  }
  alignas(64) char aligned[4096];
  __builtin_memcpy(aligned, packed, launched->argument_bytes);
  arguments = {aligned, aligned + launched->argument_bytes};
  shape = *launched, grid = blocks, entry = reinterpret_cast<decltype(entry)>(function), message[0] = 0;
  sim_switch(&launcher, fresh_stack(max_threads, run_grid));
  return message[0] ? message : nullptr;
}

extern "C" sim::Counters* sim_counters() { return &sim::counters; }
