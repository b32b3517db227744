// A stand-in for the part of CK's interface that the shim uses. Its instances compute in fp32 on the host.
//
// Each operation has three: a right one, another with the same type string that needs K to be a multiple of 16,
// and one that drops a term.
#pragma once
#include <array>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using hipStream_t = struct Stream*;
struct StreamConfig {
  hipStream_t stream_id_ = nullptr;
};

namespace ck {
using index_t = int;
using half_t = _Float16;
template <class...> struct Tuple {};

namespace tensor_layout::gemm {
struct RowMajor {
  static long at(long row, long column, long ld) { return row * ld + column; }
};
struct ColumnMajor {
  static long at(long row, long column, long ld) { return row + column * ld; }
};
}  // namespace tensor_layout::gemm
namespace tensor_layout::convolution {
struct NHWGC;
struct GKYXC;
struct NHWGK;
}  // namespace tensor_layout::convolution
}  // namespace ck

namespace ck::tensor_operation::element_wise {
struct PassThrough {};
}  // namespace ck::tensor_operation::element_wise

namespace ck::tensor_operation::device {

using Pass = element_wise::PassThrough;

struct BaseArgument {
  int k;
  std::function<void(const BaseArgument&)> work;
  void* table = nullptr;
  int groups = 0;
};

struct BaseInvoker {
  float Run(const BaseArgument* argument, const StreamConfig&) { return argument->work(*argument), 0; }
};

struct Operator {
  int block_m, k_multiple, dropped;

  std::string GetTypeString() const { return "DeviceStandIn<256, " + std::to_string(block_m) + ", 64, 32>"; }
  std::unique_ptr<BaseInvoker> MakeInvokerPointer() { return std::make_unique<BaseInvoker>(); }
  bool IsSupportedArgument(const BaseArgument* argument) { return argument->k % k_multiple == 0; }
  std::size_t GetWorkSpaceSize(const BaseArgument*) const { return 0; }
  void SetWorkSpacePointer(BaseArgument*, void*) const {}

  static auto argument(int k, std::function<void(const BaseArgument&)> work) {
    return std::make_unique<BaseArgument>(BaseArgument{k, work});
  }

  template <class A, class B, class T>
  void multiply(const void* a, const void* b, void* c, int m, int n, int k, int lda, int ldb, int ldc, int split) {
    for (int row = 0; row < m; ++row)
      for (int column = 0; column < n; ++column) {
        T total = 0;
        for (int part = 0; part < split; ++part) {
          float sum = 0;
          for (int i = part + dropped; i < k; i += split)
            sum +=
                float(static_cast<const T*>(a)[A::at(row, i, lda)]) * static_cast<const T*>(b)[B::at(i, column, ldb)];
          total = total + sum;
        }
        static_cast<T*>(c)[long(row) * ldc + column] = total;
      }
  }
};

template <class A, class B, class C, class T, class...> struct DeviceGemmV2 : Operator {
  auto MakeArgumentPointer(const void* a, const void* b, void* c, int m, int n, int k, int lda, int ldb, int ldc,
                           int split, Pass, Pass, Pass) {
    if (split > 2) throw std::runtime_error("some instances refuse by throwing");
    return argument(k, [=, this](auto&) { this->multiply<A, B, T>(a, b, c, m, n, k, lda, ldb, ldc, split); });
  }
};

template <class A, class B, class C, class T, class...> struct DeviceGemm : Operator {
  auto MakeArgumentPointer(const void* a, const void* b, void* c, int m, int n, int k, int lda, int ldb, int ldc, Pass,
                           Pass, Pass) {
    return argument(k, [=, this](auto&) { this->multiply<A, B, T>(a, b, c, m, n, k, lda, ldb, ldc, 1); });
  }
};

struct GemmDesc {
  index_t M_, N_, K_, stride_A_, stride_B_, stride_C_;
  std::vector<index_t> stride_Ds_;
};

template <int Ds> struct GroupedGemmKernelArgument {
  const void *p_a_grid, *p_b_grid;
  std::array<const void*, Ds> p_ds_grid;
  void* p_e_grid;
  index_t M, N, K, StrideA, StrideB;
  std::array<index_t, Ds> StrideDs;
  index_t StrideE;
};

template <class A, class B, class Ds, class C, class T, class...> struct DeviceGroupedGemmFixedNK : Operator {
  using Group = GroupedGemmKernelArgument<0>;

  auto MakeArgumentPointer(std::vector<const void*>&, std::vector<const void*>&,
                           std::vector<std::array<const void*, 0>>&, std::vector<void*>&, std::vector<GemmDesc>& groups,
                           Pass, Pass, Pass) {
    auto made = argument(groups[0].K_, [this](const BaseArgument& given) {
      for (auto *first = static_cast<Group*>(given.table), *g = first; g < first + given.groups; ++g)
        this->multiply<A, B, T>(g->p_a_grid, g->p_b_grid, g->p_e_grid, g->M, g->N, g->K, g->StrideA, g->StrideB,
                                g->StrideE, 1);
    });
    made->groups = groups.size();
    return made;
  }
  void SetDeviceKernelArgs(BaseArgument* given, void* table) const { given->table = table; }
  std::size_t GetDeviceKernelArgSize(const BaseArgument* given) const { return given->groups * sizeof(Group); }
};

template <int Dims, class X, class W, class Ds, class Y, class T, class...>
struct DeviceGroupedConvFwdMultipleABD : Operator {
  using Axes = std::array<index_t, 5>;  // G, N or K, C or K, H, W
  using Window = std::array<index_t, 2>;

  auto MakeArgumentPointer(const void* x, const void* w, std::array<const void*, 0>, void* y, Axes xs, Axes x_steps,
                           Axes ws, Axes w_steps, std::array<Axes, 0>, std::array<Axes, 0>, Axes ys, Axes y_steps,
                           Window strides, Window dilations, Window pads, Window, Pass, Pass, Pass) {
    auto at = [](Axes steps, Axes place) {
      long offset = 0;
      for (int axis = 0; axis < 5; ++axis) offset += long(steps[axis]) * place[axis];
      return offset;
    };
    return argument(xs[2], [=, this](auto&) {
      for (long out = 0; out < long(ys[0]) * ys[1] * ys[2] * ys[3] * ys[4]; ++out) {
        Axes p;
        for (long axis = 0, rest = out; axis < 5; rest /= ys[axis++]) p[axis] = rest % ys[axis];
        float sum = 0;
        for (int tap = 0; tap < ws[3] * ws[4]; ++tap) {
          int r = tap / ws[4], s = tap % ws[4];
          int row = p[3] * strides[0] + r * dilations[0] - pads[0];
          int column = p[4] * strides[1] + s * dilations[1] - pads[1];
          for (int c = dropped; c < xs[2] && row >= 0 && row < xs[3] && column >= 0 && column < xs[4]; ++c)
            sum += float(static_cast<const T*>(x)[at(x_steps, {p[0], p[1], c, row, column})]) *
                   static_cast<const T*>(w)[at(w_steps, {p[0], p[2], c, r, s})];
        }
        static_cast<T*>(y)[at(y_steps, p)] = sum;
      }
    });
  }
};

namespace instance {
template <class Op> struct DeviceOperationInstanceFactory {
  static auto GetInstances() {
    std::vector<std::unique_ptr<Op>> all;
    for (Operator each : {Operator{128, 1, 0}, {128, 16, 0}, {32, 1, 1}}) all.push_back(std::make_unique<Op>(Op{each}));
    return all;
  }
};
}  // namespace instance

}  // namespace ck::tensor_operation::device
