"""Our own instances. A family is a frozen dataclass whose fields are its traits; all else derives from them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, ClassVar

from .cached import cached
from .cost_hints import CostHints
from .device import Device
from .errors import FieldError
from .evidence import hash_launch, logical_id
from .instance import OWN_LIBRARY, Instance, Trait, content_id
from .launch import Step
from .targets import Target
from .toolchain.program import Program


def field_label(name: str, value: object) -> str:
    """How a problem's field shows in a name."""
    return value if isinstance(value, str) else name if value is True else f"{name}{value}"


def trait(label: str, *, compiled: bool = True, **options: Any) -> Any:
    """Declare a trait. `label` formats it in the name; a flag shows its label when set; a default is left out.

    A trait that is not `compiled` reaches the kernel as an argument, so instances that differ in it share their code.
    """
    return field(metadata={"label": label, "compiled": compiled}, **options)


def declared_traits(owner: Any) -> dict[str, tuple[Field[Any], Any]]:
    return {f.name: (f, getattr(owner, f.name)) for f in fields(owner) if f.metadata}


@dataclass(frozen=True, kw_only=True)
class Kernel(ABC):
    family: ClassVar[str]
    deterministic: ClassVar[bool] = True

    target: Target
    spec: Any  # the operation's Problem, as `Problem.specialisation` gives it

    @abstractmethod
    def headers(self) -> Sequence[str]:
        """Files of the tile library to include."""

    @abstractmethod
    def steps(self, problem: Any, device: Device) -> Sequence[Step]:
        """The launches, in stream order. Entries, argument names and resources must not depend on the sizes."""

    def members(self) -> Mapping[str, Trait]:
        """More members of the C++ struct `Traits`: numbers become constants, and strings name types."""
        return {}

    def preamble(self) -> str:
        """C++ that `members` refers to."""
        return ""

    def limit(self, problem: Any) -> str | None:
        """Why the sizes, strides or alignment rule this instance out, if they do."""
        return None

    def workspace(self, problem: Any) -> int:
        """Scratch bytes, 256-byte aligned. Their contents at launch do not matter."""
        return 0

    def rules(self) -> Mapping[str, bool]:
        """What the traits must satisfy, whatever the sizes: each rule in words, and whether it holds."""
        return {}

    @property
    def cost_hints(self) -> CostHints:
        return CostHints()

    @property
    def broken_rule(self) -> str | None:
        """Why this is no instance, if it breaks a rule."""
        return next((rule for rule, holds in self.rules().items() if not holds), None)

    def variant(self, **changes: Any) -> "Kernel":
        """The same kind of kernel with other traits, or for another target or specialisation."""
        return replace(self, **changes)

    def declared_traits(self) -> dict[str, tuple[Field[Any], Any]]:
        """Each trait's declaration and value, by name."""
        return declared_traits(self)

    @cached
    def traits(self) -> dict[str, Trait]:
        return {"family": self.family} | {name: value for name, (_, value) in self.declared_traits().items()}

    @cached
    def configuration(self) -> str:
        """The searched part of the name, which instances of different specialisations share."""
        labels = [self.family]
        for f, value in self.declared_traits().values():
            if value is True or (value != f.default and value is not False):
                labels.append(f.metadata["label"].format(value))
        return "_".join(labels).replace("_x", "x")

    @cached
    def name(self) -> str:
        labels = [field_label(name, self.spec.fields[name]) for name in self.spec.compiled if name in self.spec.fields]
        return "_".join([self.spec.op, *labels, self.configuration])

    @cached
    def id(self) -> str:
        return logical_id(self.target.arch, self.spec, self.name)

    @cached
    def source_hash(self) -> str:
        """Changes with any edit of the C++, even one that leaves the code object alone. It was the id in 0.1.0."""
        return content_id(self.name, self.traits, self.program.id)

    def launch_hash(self, problem: Any, device: Device) -> str:
        return hash_launch(*_planned(self, problem, device))

    @cached
    def instance(self) -> Instance:
        return Instance(self.id, self.name, OWN_LIBRARY, self.spec.op, self.traits, self.deterministic)

    @property
    def entries(self) -> dict[str, Step]:
        """A step for each kernel of the program, of which only what does not depend on the sizes is meant."""
        return {step.entry: step for step in self.steps(self.spec, Device(self.target.arch, 1))}

    def traits_source(self) -> str:
        """The C++ struct `Traits`."""
        compiled = {f.name: value for f, value in self.declared_traits().values() if f.metadata["compiled"]}
        constants = {name: value for name, value in compiled.items() if not isinstance(value, str)}
        members = (f"  {_member(name, value)};" for name, value in {**constants, **self.members()}.items())
        return "\n".join(["struct Traits {", *members, "};"])

    @cached
    def program(self) -> Program:
        lines = [f'#include "{header}"' for header in self.headers()]
        lines += ["namespace tile {", self.preamble(), self.traits_source()]
        steps = self.entries
        for entry, step in steps.items():
            slots = " ".join(f"{slot.type} {slot.name};" for slot in step.slots())
            lines.append(f"struct {entry}_arguments {{ {slots} }};")
            lines.append(f"static_assert(sizeof({entry}_arguments) == {step.argument_bytes});")
        lines.append("}")
        lines += [f"TP_KERNEL({s.entry}, {s.threads}, {s.resident}, {s.shared_bytes})" for s in steps.values()]
        return Program(self.target, "\n".join(lines) + "\n")

    def rejects(self, problem: Any) -> str | None:
        """Why this instance cannot run the problem, or None if it can."""
        if problem.specialisation != self.spec:
            return f"it is compiled for another {'/'.join(self.spec.compiled)}"
        return self.limit(problem)

    def supports(self, problem: Any) -> bool:
        return self.rejects(problem) is None

    def launch(self, problem: Any, device: Device) -> dict[str, Any]:
        """The answer's `launch` block."""
        if (reason := self.rejects(problem)) is not None:
            raise FieldError("instance", f"{self.name} cannot run {problem}: {reason}")
        steps, workspace_bytes = _planned(self, problem, device)
        return {"workspace_bytes": workspace_bytes, "steps": [step.describe(self.target) for step in steps]}


@lru_cache(maxsize=16)
def _planned(kernel: Kernel, problem: Any, device: Device) -> tuple[Sequence[Step], int]:
    """An answer hashes its winner's launch and then describes it, and the steps are most of the cost of both."""
    return kernel.steps(problem, device), kernel.workspace(problem)


def _member(name: str, value: Trait) -> str:
    if isinstance(value, str):
        return f"using {name} = {value}"
    return f"static constexpr auto {name} = {str(value).lower()}"
