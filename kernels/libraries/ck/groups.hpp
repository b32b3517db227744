// Turns a grouped GEMM's offsets into the table of groups that CK's kernels read.
#pragma once
#include "core.hpp"

namespace tile {

// CK's GroupedGemmKernelArgument<0>, whose empty arrays take room. shim.hpp checks the layout.
struct CkGroup {
  const char *a, *b, *no_ds;
  char* c;
  i32 m, n, k, lda, ldb, no_ldd, ldc;
};

template <class Traits> TP_DEVICE void ck_groups(const auto& g, char*) {
  const i32* ends = static_cast<const i32*>(g.offsets);
  for (int group = thread_id(); group < g.groups; group += Traits::threads) {
    i64 first = group ? ends[group - 1] : 0;
    static_cast<CkGroup*>(g.table)[group] = {
        .a = static_cast<const char*>(g.a) + first * g.k * g.element_bytes,
        .b = static_cast<const char*>(g.b) + group * g.n * g.k * g.element_bytes,
        .c = static_cast<char*>(g.c) + first * g.n * g.element_bytes,
        .m = i32(ends[group] - first),
        .n = i32(g.n),
        .k = i32(g.k),
        .lda = i32(g.k),
        .ldb = i32(g.ldb),
        .ldc = i32(g.n),
    };
  }
}

}  // namespace tile
