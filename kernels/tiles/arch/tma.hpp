// The tensor memory accelerator: one thread copies a box between a tensor and a shared tile.
#pragma once
#include "arch/barriers.hpp"

namespace tile {

TP_DEVICE void prefetch_map(const tensor_map& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// L2 policies. Data that is read once should not push out what will be read again.
constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;

// The box at (x, y, z), innermost first, to the same place in each of Blocks adjacent blocks of the cluster.
template <int Blocks = 1>
TP_DEVICE void load_box(void* to, const tensor_map& map, Mbarrier full, int x, int y, int z,
                        u64 policy = EVICT_NORMAL) {
  if constexpr (Blocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%3, "
        "%4, %5}], [%2], %6;" ::"r"(shared_address(to)),
        "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6, %7;" ::"r"(shared_address(to)),
        "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "h"(u16(((1 << Blocks) - 1) << first_rank_of<Blocks>())),
        "l"(policy)
        : "memory");
  }
}

TP_DEVICE void load_box(void* to, const tensor_map& map, Mbarrier full, int x, int y, int z, int w,
                        u64 policy = EVICT_NORMAL) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%3, %4, "
      "%5, %6}], [%2], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy)
      : "memory");
}

TP_DEVICE void load_box(void* to, const tensor_map& map, Mbarrier full, const int (&at)[5], u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%3, %4, "
      "%5, %6, %7}], [%2], %8;" ::"r"(shared_address(to)),
      "l"(&map), "r"(full.address), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "l"(policy)
      : "memory");
}

// What lies outside the tensor is dropped.
TP_DEVICE void store_box(const void* from, const tensor_map& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1]; cp.async.bulk.commit_group;" ::
          "l"(&map),
      "r"(shared_address(from)), "r"(x), "r"(y), "r"(z)
      : "memory");
}
// A run of bytes, with no tensor map.
TP_DEVICE void store_bytes(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

// TMA's im2col mode: consecutive pixels from `at` on, across rows and images, each moved by `offset`.
template <int Dims>
TP_DEVICE void load_window(void* to, const tensor_map& map, Mbarrier full, int channel, const int (&at)[Dims],
                           int image, const u16 (&offset)[Dims]) {
  if constexpr (Dims == 2) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
        "%6}], [%2], {%7, %8};" ::"r"(shared_address(to)),
        "l"(&map), "r"(full.address), "r"(channel), "r"(at[0]), "r"(at[1]), "r"(image), "h"(offset[0]), "h"(offset[1])
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
        "%6, %7}], [%2], {%8, %9, %10};" ::"r"(shared_address(to)),
        "l"(&map), "r"(full.address), "r"(channel), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(image), "h"(offset[0]),
        "h"(offset[1]), "h"(offset[2])
        : "memory");
  }
}

// The same walk over pixels, from shared memory.
template <int Dims>
TP_DEVICE void store_pixels(const void* from, const tensor_map& map, int channel, const int (&at)[Dims], int image) {
  if constexpr (Dims == 2) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [%0, {%2, %3, %4, %5}], [%1]; "
        "cp.async.bulk.commit_group;" ::"l"(&map),
        "r"(shared_address(from)), "r"(channel), "r"(at[0]), "r"(at[1]), "r"(image)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.im2col_no_offs.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1]; "
        "cp.async.bulk.commit_group;" ::"l"(&map),
        "r"(shared_address(from)), "r"(channel), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(image)
        : "memory");
  }
}

// Until at most Pending of this thread's stores still read shared memory.
template <int Pending> TP_DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace tile
