"""Pre-passes: launches that take an operand through the workspace, so that a kernel can run more problems.

A pre-pass is a value that wraps any kernel with a `prepass` field. The kernel asks that field where its operands lie.
"""

from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, replace
from typing import Any, ClassVar

from .cost_hints import CostHints
from .device import Device
from .instance import Trait
from .kernel import Kernel, declared_traits
from .launch import Step


@dataclass(frozen=True, kw_only=True)
class Prepass:
    """Its fields are traits, and join the kernel's. Each method gets the wrapped kernel."""

    extra_launches: ClassVar[int] = 0  # for the cost model

    def wrap(self, kernel: Any) -> "Wrapped":
        return Wrapped(target=kernel.target, spec=kernel.spec, kernel=replace(kernel, prepass=self))

    def headers(self) -> Sequence[str]:
        return []

    def members(self, kernel: Any) -> Mapping[str, Trait]:
        return {}

    def rules(self, kernel: Any) -> Mapping[str, bool]:
        return {}

    def limit(self, kernel: Any, problem: Any) -> str | None:
        return None

    def workspace(self, kernel: Any, problem: Any) -> int:
        """The kernel's own workspace, and the copies after it."""
        return int(kernel.workspace(problem))

    def steps(self, kernel: Any, problem: Any, own: Sequence[Step]) -> Sequence[Step]:
        """The kernel's `own` launches, with those that go before and after them."""
        return own


@dataclass(frozen=True, kw_only=True)
class Wrapped(Kernel):
    kernel: Any

    def __getattr__(self, name: str) -> Any:
        """The kernel's family, tile and so on."""
        if name == "kernel":  # not there yet, while this is being unpickled
            raise AttributeError(name)
        return getattr(self.kernel, name)

    def variant(self, **changes: Any) -> Kernel:
        own = {name: changes.pop(name) for name in declared_traits(self.prepass) if name in changes}
        wrapped: Kernel = replace(self.prepass, **own).wrap(replace(self.kernel, **changes))
        return wrapped

    def declared_traits(self) -> dict[str, tuple[Field[Any], Any]]:
        return declared_traits(self.kernel) | declared_traits(self.prepass)

    def headers(self) -> Sequence[str]:
        return [*self.kernel.headers(), *self.prepass.headers()]

    def preamble(self) -> str:
        return str(self.kernel.preamble())

    def members(self) -> Mapping[str, Trait]:
        return {**self.kernel.members(), **self.prepass.members(self.kernel)}

    def rules(self) -> Mapping[str, bool]:
        return {**self.prepass.rules(self.kernel), **self.kernel.rules()}

    @property
    def cost_hints(self) -> CostHints:
        hints: CostHints = self.kernel.cost_hints
        return hints._replace(extra_launches=hints.extra_launches + self.prepass.extra_launches)

    def limit(self, problem: Any) -> str | None:
        reason: str | None = self.prepass.limit(self.kernel, problem) or self.kernel.limit(problem)
        return reason

    def workspace(self, problem: Any) -> int:
        return int(self.prepass.workspace(self.kernel, problem))

    def steps(self, problem: Any, device: Device) -> Sequence[Step]:
        return list(self.prepass.steps(self.kernel, problem, self.kernel.steps(problem, device)))
