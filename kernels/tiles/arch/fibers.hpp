// The threads of one block on one host thread, for a plain kernel that has barriers or shuffles.
#pragma once

namespace tile::fibers {

constexpr int lanes = 32;
constexpr int stack_words = 3072;

extern "C" {
void* malloc(unsigned long);
void free(void*);
}

// Pushes the registers that a call keeps, leaves that stack's top in `from`, and returns on the stack `to`.
// The C library's swapcontext would make a system call each time.
#ifdef __x86_64__
constexpr int saved_words = 8, return_word = 6;
__attribute__((naked, noinline)) static void change_stacks(void*** from, void** to) {
  asm(".irp r, rbx, rbp, r12, r13, r14, r15; push %\\r; .endr; mov %rsp, (%rdi); mov %rsi, %rsp;"
      ".irp r, r15, r14, r13, r12, rbp, rbx; pop %\\r; .endr; ret");
}
#else
constexpr int saved_words = 20, return_word = 19;
__attribute__((naked, noinline)) static void change_stacks(void*** from, void** to) {
  asm("stp x29, x30, [sp, -16]!; stp x27, x28, [sp, -16]!; stp x25, x26, [sp, -16]!; stp x23, x24, [sp, -16]!;"
      "stp x21, x22, [sp, -16]!; stp x19, x20, [sp, -16]!; stp d14, d15, [sp, -16]!; stp d12, d13, [sp, -16]!;"
      "stp d10, d11, [sp, -16]!; stp d8, d9, [sp, -16]!; mov x2, sp; str x2, [x0]; mov sp, x1;"
      "ldp d8, d9, [sp], 16; ldp d10, d11, [sp], 16; ldp d12, d13, [sp], 16; ldp d14, d15, [sp], 16;"
      "ldp x19, x20, [sp], 16; ldp x21, x22, [sp], 16; ldp x23, x24, [sp], 16; ldp x25, x26, [sp], 16;"
      "ldp x27, x28, [sp], 16; ldp x29, x30, [sp], 16; ret");
}
#endif

enum State { ready, at_wave, at_block, done };

struct alignas(16) Fiber {
  void* stack[stack_words];
  void** top;
  State state;
  unsigned offered;
};

static thread_local int current;
static thread_local Fiber* all;
static thread_local void** scheduler;
static thread_local const void* work;

inline void wait(State state) {
  all[current].state = state;
  change_stacks(&all[current].top, scheduler);
}

inline unsigned exchange(unsigned value, int lane) {
  all[current].offered = value;
  wait(at_wave);
  value = all[current / lanes * lanes + lane].offered;
  wait(at_wave);
  return value;
}

// Each wave runs until it meets the block's barrier, so that a barrier which is missing shows in the results.
template <int Threads, class Body> void run(const Body& body) {
  work = &body;
  all = static_cast<Fiber*>(malloc((Threads + lanes - 1) / lanes * lanes * sizeof(Fiber)));
  void (*start)() = [] { (*static_cast<const Body*>(work))(), wait(done); };
  for (Fiber* fiber = all; fiber < all + Threads; ++fiber) {
    fiber->top = fiber->stack + stack_words - saved_words, fiber->state = ready;
    fiber->top[return_word] = reinterpret_cast<void*>(start);
  }
  for (int alive = Threads; alive;) {
    for (int first = 0; first < Threads; first += lanes) {
      for (bool again = true, released = false; again; released = true) {
        again = false;
        for (current = first; current < first + lanes && current < Threads; ++current) {
          State& state = all[current].state;
          if (state == done || (released && state == at_block)) continue;
          change_stacks(&scheduler, all[current].top);
          again |= state == at_wave, alive -= state == done;
        }
      }
    }
  }
  free(all);
}

}  // namespace tile::fibers
