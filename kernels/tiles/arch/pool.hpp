// The host runtime's threads, which spread a grid over the cores. The caller works too, so a small grid never waits
// for a thread to wake, and a forked process, which has no workers, still gets its result.
#pragma once

// Room for any C library's mutex, semaphore or attributes. Zeros are an unlocked mutex.
struct alignas(16) Opaque {
  char bytes[128];
};

extern "C" {
int pthread_attr_init(Opaque*);
int pthread_attr_setstacksize(Opaque*, unsigned long);
int pthread_create(unsigned long*, const Opaque*, void* (*)(void*), void*);
int pthread_mutex_lock(Opaque*);
int pthread_mutex_unlock(Opaque*);
int sem_init(Opaque*, int, unsigned);
int sem_post(Opaque*);
int sem_wait(Opaque*);
int sched_yield();
}

namespace pool {

struct Grid {
  void (*kernel)(const void*, unsigned, unsigned, unsigned);
  const void* arguments;
  unsigned long x, y, z;
};

Opaque one_caller, wake;
unsigned long workers, next_block, helping;
const Grid* open_grid;

void drain(const Grid& grid) {
  unsigned long blocks = grid.x * grid.y * grid.z;
  unsigned long run = 1 + blocks / (64 * (workers + 1));
  for (unsigned long first; (first = __atomic_fetch_add(&next_block, run, __ATOMIC_RELAXED)) < blocks;)
    for (unsigned long block = first; block < first + run && block < blocks; ++block)
      grid.kernel(grid.arguments, block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
}

void* work(void*) {
  for (;;) {
    sem_wait(&wake);
    __atomic_add_fetch(&helping, 1, __ATOMIC_SEQ_CST);
    if (const Grid* grid = __atomic_load_n(&open_grid, __ATOMIC_SEQ_CST)) drain(*grid);
    __atomic_sub_fetch(&helping, 1, __ATOMIC_SEQ_CST);
  }
}

}  // namespace pool

extern "C" __attribute__((visibility("default"))) void tilepick_start_pool(int threads) {
  using namespace pool;
  pthread_mutex_lock(&one_caller);
  if (workers == 0) sem_init(&wake, 0, 0);
  Opaque attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 64 << 20);  // a block's shared memory and accumulators live on the stack
  for (unsigned long thread; workers + 1 < threads && pthread_create(&thread, &attributes, work, nullptr) == 0;)
    ++workers;
  pthread_mutex_unlock(&one_caller);
}

extern "C" __attribute__((visibility("default"))) void tilepick_run_grid(const pool::Grid* grid) {
  using namespace pool;
  pthread_mutex_lock(&one_caller);
  next_block = 0;
  __atomic_store_n(&open_grid, grid, __ATOMIC_SEQ_CST);
  for (unsigned long woken = 0; woken < workers && woken + 1 < grid->x * grid->y * grid->z; ++woken) sem_post(&wake);
  drain(*grid);
  __atomic_store_n(&open_grid, nullptr, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(&helping, __ATOMIC_SEQ_CST)) sched_yield();
  pthread_mutex_unlock(&one_caller);
}
