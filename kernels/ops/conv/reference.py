"""Convolution's reference; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...device import Device
from ...dtypes import DTYPES
from ...families.reference import Reference
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Argument, Pointer, Step
from ...targets import Target
from .problem import Conv
from .tile import direction_member


@dataclass(frozen=True, kw_only=True)
class ConvReference(Reference):
    @property
    def shares(self) -> int:
        return 16 if self.spec.direction == "backward_weight" and self.target.platform != "host" else 1

    @property
    def threads(self) -> int:
        return max(super().threads, 16 * self.shares) if self.shares > 1 else super().threads

    def headers(self) -> Sequence[str]:
        return ["ops/conv/reference.hpp"]

    def preamble(self) -> str:
        return str(self.spec.fused.source(exact=True))

    def members(self) -> Mapping[str, Trait]:
        types = {"T": str(DTYPES[self.spec.dtype].cpp), "Fused": "tile::Fused"}
        direction = direction_member(self.spec.direction, self.spec.dims)
        return {**super().members(), **direction, **types, "shares": self.shares}

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        output = problem.tensors()[-1]
        sizes: dict[str, Argument] = {
            f"{field}_{name}": value
            for name, axis in zip("dhw", problem.axes, strict=True)
            for field, value in {**axis._asdict(), "out": axis.out}.items()
        }
        sizes |= {name: getattr(problem, name) for name in ("n", "c", "k", "groups")}
        sizes |= {"elements": output.elements, "columns": output.shape[-1], "depth": problem.extents.k}
        # The definition names all three tensors, though it never reads the one that it computes.
        sizes |= dict.fromkeys((output.name, "expected"), Pointer(f"{output.name}_expected"))
        step = self.step("conv_reference", problem, output.elements * self.shares, sizes)
        return [replace(step, shared_bytes=8 * self.threads)]


def reference(spec: Conv, target: Target) -> Kernel:
    if not spec.has_kernels:
        raise NotImplementedError
    return ConvReference(target=target, spec=spec)
