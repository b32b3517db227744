"""A user's kernels as candidates: an fp32 GEMM that cuts K into parts, multiplies them as a batch, and adds them."""

from importlib.metadata import version

from tilepick.kernels.instance import foreign_instance
from tilepick.profiler.providers import Provider, TorchCandidate


class SplitK(TorchCandidate):
    def __init__(self, parts):
        self.parts = parts
        self.instance = foreign_instance(
            "split_k", "gemm", f"split_k_{parts}", {"split_k": parts}, multiples={"k": parts}
        )
        self.toolchain = f"torch-{version('torch')}"

    def supports(self, problem):
        return problem.batch == 1 and problem.k % self.parts == 0

    def call(self, torch, problem, tensors):
        a = tensors["a"][0].unflatten(1, (self.parts, -1)).transpose(0, 1)
        b = tensors["b"][0].unflatten(0, (self.parts, -1))
        return lambda: torch.bmm(a, b).sum(0)


class SplitKProvider(Provider):
    library = "split_k"

    def candidates(self, problem, site):
        plain = problem.op == "gemm" and problem.fields.keys() <= {"m", "n", "k", "dtype", "layout"}
        return [SplitK(parts) for parts in (1, 2, 4, 8)] if plain and problem.dtype == "fp32" else []
