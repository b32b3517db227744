"""This release's own kernels for one specialisation, found from the instances that measurements name."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

from ..kernels.device import Device
from ..kernels.instance import Instance
from ..kernels.kernel import Kernel
from ..kernels.problem import Problem
from ..kernels.targets import Target


class Catalogue:
    """Everything is lazy: enumerating kernels is wasted on a device that has imports only."""

    def __init__(self, spec: Problem, target: Target) -> None:
        self._spec = spec
        self._target = target

    @cached_property
    def kernels(self) -> Sequence[Kernel]:
        return self._spec.kernels(self._target)

    @cached_property
    def by_name(self) -> dict[str, Kernel]:
        return {kernel.name: kernel for kernel in self.kernels}

    def find(self, instance: Instance) -> Kernel | None:
        """By name, which is unique within a specialisation and quicker to work out than an id."""
        return self.by_name.get(instance.name)


def catalogue(problem: Problem, device: Device) -> Catalogue:
    return _catalogue(problem.specialisation, device.target)


_catalogue = lru_cache(maxsize=256)(Catalogue)
