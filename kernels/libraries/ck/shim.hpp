// The instances of one of CK's device operations, behind a C interface. It has no kernels: those are in CK's libraries.
//
// The source that includes this defines one of SHIM_UNIVERSAL_GEMM, SHIM_GEMM, SHIM_GROUPED_GEMM and SHIM_CONV, and the
// macros ELEMENT, A_LAYOUT, B_LAYOUT, C_LAYOUT and DIMS.
#pragma once
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#if defined(SHIM_UNIVERSAL_GEMM)
#include <ck/library/tensor_operation_instance/gpu/gemm_universal.hpp>
#elif defined(SHIM_GEMM)
#include <ck/library/tensor_operation_instance/gpu/gemm.hpp>
#elif defined(SHIM_GROUPED_GEMM)
#include <ck/library/tensor_operation_instance/gpu/grouped_gemm_fixed_nk.hpp>
#else
#include <ck/library/tensor_operation_instance/gpu/grouped_convolution_forward.hpp>
#endif

namespace {

namespace device = ck::tensor_operation::device;
using Pass = ck::tensor_operation::element_wise::PassThrough;
using None = ck::Tuple<>;
using T = ELEMENT;
using Argument = std::unique_ptr<device::BaseArgument>;

struct Call {
  const ck::index_t* sizes;
  void *a, *b, *c, *workspace;
};

#if defined(SHIM_UNIVERSAL_GEMM)
using Op = device::DeviceGemmV2<A_LAYOUT, B_LAYOUT, C_LAYOUT, T, T, T, Pass, Pass, Pass>;

// Sizes: M, N, K, the three leading dimensions, and the split of K.
Argument argument_of(Op& op, const Call& call) {
  const auto* s = call.sizes;
  return op.MakeArgumentPointer(call.a, call.b, call.c, s[0], s[1], s[2], s[3], s[4], s[5], s[6], {}, {}, {});
}
#elif defined(SHIM_GEMM)
using Op = device::DeviceGemm<A_LAYOUT, B_LAYOUT, C_LAYOUT, T, T, T, Pass, Pass, Pass>;

Argument argument_of(Op& op, const Call& call) {
  const auto* s = call.sizes;
  return op.MakeArgumentPointer(call.a, call.b, call.c, s[0], s[1], s[2], s[3], s[4], s[5], {}, {}, {});
}
#elif defined(SHIM_GROUPED_GEMM)
using Op = device::DeviceGroupedGemmFixedNK<A_LAYOUT, B_LAYOUT, None, C_LAYOUT, T, T, None, T, Pass, Pass, Pass>;

// groups.hpp fills a table of these in the workspace, since only the device knows the groups' rows.
using Group = device::GroupedGemmKernelArgument<0>;
static_assert(sizeof(Group) == 64 && offsetof(Group, p_e_grid) == 24 && offsetof(Group, M) == 32 &&
              offsetof(Group, StrideB) == 48 && offsetof(Group, StrideE) == 56);

// Sizes: all the rows, N, K, the three leading dimensions, and the groups.
Argument argument_of(Op& op, const Call& call) {
  const auto* s = call.sizes;
  std::vector<device::GemmDesc> groups(s[6], {s[0], s[1], s[2], s[3], s[4], s[5], {}});
  std::vector<const void*> a, b;
  std::vector<std::array<const void*, 0>> ds;
  std::vector<void*> c;
  Argument argument = op.MakeArgumentPointer(a, b, ds, c, groups, {}, {}, {});
  op.SetDeviceKernelArgs(argument.get(), call.workspace);
  return argument;
}
#else
using Op =
    device::DeviceGroupedConvFwdMultipleABD<DIMS, A_LAYOUT, B_LAYOUT, None, C_LAYOUT, T, T, None, T, Pass, Pass, Pass>;

template <int Count> std::array<ck::index_t, Count> take(const ck::index_t*& sizes) {
  std::array<ck::index_t, Count> taken;
  for (auto& each : taken) each = *sizes++;
  return taken;
}

// Sizes: the lengths and then the strides of x, w and y, as [G, N, C, ...]; then the strides, dilations and padding.
Argument argument_of(Op& op, const Call& call) {
  const auto* s = call.sizes;
  std::array<ck::index_t, DIMS + 3> axes[6];
  for (auto& each : axes) each = take<DIMS + 3>(s);
  auto strides = take<DIMS>(s), dilations = take<DIMS>(s), pads = take<DIMS>(s);
  std::array<std::array<ck::index_t, DIMS + 3>, 0> none;
  return op.MakeArgumentPointer(call.a, call.b, {}, call.c, axes[0], axes[1], axes[2], axes[3], none, none, axes[4],
                                axes[5], strides, dilations, pads, pads, {}, {}, {});
}
#endif

const auto& instances() {
  static const auto all = device::instance::DeviceOperationInstanceFactory<Op>::GetInstances();
  return all;
}

struct Plan {
  Argument argument;
  std::unique_ptr<device::BaseInvoker> invoker;
  std::size_t workspace_bytes = 0;
};

thread_local std::string text;

}  // namespace

extern "C" {

int shim_count() { return instances().size(); }

const char* shim_name(int index) { return (text = instances()[index]->GetTypeString()).c_str(); }

// Null if the instance cannot run these sizes, which some say by throwing. It touches none of the memory.
void* shim_plan(int index, const std::int32_t* sizes, void* a, void* b, void* c, void* workspace) try {
  Op& op = *instances()[index];
  auto plan = std::make_unique<Plan>(Plan{argument_of(op, {sizes, a, b, c, workspace}), op.MakeInvokerPointer()});
#ifdef SHIM_GROUPED_GEMM
  plan->workspace_bytes = op.GetDeviceKernelArgSize(plan->argument.get());
#else
  plan->workspace_bytes = op.GetWorkSpaceSize(plan->argument.get());
  if (plan->workspace_bytes) op.SetWorkSpacePointer(plan->argument.get(), workspace);
#endif
  return op.IsSupportedArgument(plan->argument.get()) ? plan.release() : nullptr;
} catch (const std::exception&) {
  return nullptr;
}

std::size_t shim_workspace(Plan* plan) { return plan->workspace_bytes; }

// Null, or why it was not launched.
const char* shim_run(Plan* plan, hipStream_t stream) try {
  plan->invoker->Run(plan->argument.get(), StreamConfig{stream});
  return nullptr;
} catch (const std::exception& error) {
  return (text = error.what()).c_str();
}

void shim_free(Plan* plan) { delete plan; }
}
