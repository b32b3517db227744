"""A GEMM for the cpu with one planted fault an instance. They share a program, so the rig compiles once."""

from dataclasses import dataclass, replace

from tilepick.kernels.device import host_device
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.kernel import Kernel, trait
from tilepick.kernels.launch import WORKSPACE, Pointer, Step
from tilepick.profiler.providers import Candidate, Provider
from tilepick.profiler.providers.own import KernelCandidate

FAULTS = (
    "none", "drops_one_k", "skips_a_tile", "writes_past_end", "writes_before_start", "writes_padding", "reads_past_end",
    "changes_input", "needs_clean_workspace", "overruns_workspace", "assumes_alignment", "odd_sizes", "sums_in_bf16",
    "wrong_under_replay", "crashes", "hangs", "killed", "crashes_in_final",
)  # fmt: skip

SOURCE = """
enum Fault { %s };
extern "C" int raise(int);
template <class Traits> void planted(const auto& g, char*) {
  auto a = static_cast<bf16*>(g.a), b = static_cast<bf16*>(g.b), c = static_cast<bf16*>(g.c);
  auto scratch = static_cast<i32*>(g.workspace);
  static int launches[32];
  int launch = g.k == 64 ? ++launches[g.fault] : 0;  // the tests' timed problem
  if (g.fault == crashes || (g.fault == crashes_in_final && launch > 50)) *(volatile int*)8 = 1;
  if (g.fault == killed) raise(9);
  for (volatile bool on = g.fault == hangs; on;) {}
  if (g.fault == assumes_alignment) a = (bf16*)(u64(a) & ~15ull);
  i64 depth = g.k - (g.fault == odd_sizes && g.k & 1) + (g.fault == reads_past_end);
  for (i64 batch = 0; batch < g.batch; ++batch)
    for (i64 row = 0; row < g.m; ++row)
      for (i64 column = g.fault == skips_a_tile && row == g.m - 1 ? 8 : 0; column < g.n; ++column) {
        f32 sum = (g.fault == needs_clean_workspace && *scratch) + (g.fault == wrong_under_replay && launch > 2);
        for (i64 k = 0; k < depth; ++k) {
          if (g.fault == drops_one_k && k == 9001) continue;
          f32 right = k < g.k ? to_float(b[batch * g.stride_b + column * g.ldb + k]) : 0;
          sum += to_float(a[batch * g.stride_a + row * g.lda + k]) * right;
          if (g.fault == sums_in_bf16) sum = to_float(from_float<bf16>(sum));
        }
        c[batch * g.stride_c + row * g.ldc + column] = from_float<bf16>(sum);
      }
  if (g.fault == writes_past_end) c[(g.batch - 1) * g.stride_c + (g.m - 1) * g.ldc + g.n] = {0};
  if (g.fault == writes_before_start) c[-1] = {0};
  if (g.fault == writes_padding && g.ldc > g.n) c[g.n] = {0};
  if (g.fault == changes_input) b[0].bits ^= 1;
  if (g.fault == overruns_workspace) scratch[64] = 7;
}
""" % ", ".join(FAULTS)  # noqa: UP031


@dataclass(frozen=True, kw_only=True)
class Planted(Kernel):
    family = "planted"

    fault: str = trait("{}", compiled=False)

    def headers(self):
        return ["core.hpp"]

    def preamble(self):
        return SOURCE

    def workspace(self, problem):
        return 256

    def steps(self, problem, device):
        pointers = {name: Pointer(name) for name in ("a", "b", "c", WORKSPACE)}
        arguments = {**problem.extents._asdict(), **problem.strides, **pointers, "fault": FAULTS.index(self.fault)}
        return [Step("planted", (1, 1, 1), 1, arguments)]


def planted(problem, *faults):
    """For bf16 rcr problems."""
    return [Planted(target=host_device().target, spec=problem.specialisation, fault=fault) for fault in faults]


class PlantedProvider(Provider):
    library = "tilepick"

    def __init__(self, *faults):
        self.faults = faults

    def candidates(self, problem, site):
        return [KernelCandidate(kernel) for kernel in planted(problem, *self.faults)]


class Mended(Planted):
    """The same instance and code, launched so that its fault is gone."""

    def steps(self, problem, device):
        (step,) = super().steps(problem, device)
        return [replace(step, arguments={**step.arguments, "fault": FAULTS.index("none")})]


class Theirs(Candidate):
    """A planted kernel as another library's."""

    instance = foreign_instance("theirs", "gemm", "planted_theirs")

    def __init__(self, problem, fault):
        self.inner = PlantedProvider(fault).candidates(problem, None)[0]
        self.program, self.workspace = self.inner.program, self.inner.workspace

    def bind(self, *arguments):
        return self.inner.bind(*arguments)
