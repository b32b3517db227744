"""Problems and their one canonical key. A Problem subclass is the whole description of an operation."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from importlib import import_module
from math import prod
from pathlib import Path
from pkgutil import iter_modules
from runpy import run_path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .cached import cached
from .dtypes import DTYPES
from .errors import FieldError, TilepickError
from .function_reference import FunctionReference
from .targets import Target
from .tensor import Tensor

if TYPE_CHECKING:
    from .kernel import Kernel

MAX_SIZE = 1 << 36
MAX_TENSOR_BYTES = 1 << 40

Size = Annotated[int, Field(ge=1, le=MAX_SIZE)]
Stride = Annotated[int, Field(ge=0, le=MAX_TENSOR_BYTES)]


class Extents(NamedTuple):
    """A problem seen as `batch` matrix products, which is what block_m, block_n and block_k tile."""

    batch: int
    m: int
    n: int
    k: int


class Problem(BaseModel):
    """Build one with `make_problem`, which turns every complaint into a FieldError."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ignored_types=(cached,))

    op: ClassVar[str]
    # The fields that are compiled into a kernel. The others take their value from `examples()[0]` in a specialisation.
    compiled: ClassVar[tuple[str, ...]]
    # The sizes that differ from one call of a layer to the next, which may be tuned as a range; see ranges.py.
    ranging: ClassVar[tuple[str, ...]] = ()
    # The sizes that no library's kernel needs to be a multiple of anything, whichever sizes it has been timed on.
    unaligned: ClassVar[tuple[str, ...]] = ()

    def model_post_init(self, context: Any, /) -> None:
        if changes := self.canonical():
            self.__dict__.update(changes)

    def canonical(self) -> dict[str, Any]:
        """Check the fields against each other, and return those that have a shorter spelling."""
        return {}

    @cached
    def fields(self) -> dict[str, Any]:
        """The fields without their defaults, so that a new field changes no stored key."""
        values = self.__dict__
        return {name: values[name] for name, default in _defaults(type(self)) if values[name] != default}

    @cached
    def key(self) -> str:
        return f"{self.op}:" + ",".join([f"{name}={value}" for name, value in self.fields.items()])

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self.key == other.key

    def __str__(self) -> str:
        return self.key

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**self.fields, **changes})

    @cached
    def specialisation(self) -> Self:
        """This problem with fixed sizes: what all problems that the same kernels can serve have in common."""
        problem: Self = _specialise(type(self), tuple(map(self.__dict__.__getitem__, self.compiled)))
        return problem

    @property
    def flops(self) -> int:
        """An operation that is no plain matrix product states its own."""
        batch, m, n, k = self.extents
        return 2 * batch * m * n * k

    @property
    def traffic_bytes(self) -> int:
        """The least memory traffic: each operand once, and twice if it is updated in place."""
        return sum(
            min(t.elements, t.span) * DTYPES[t.dtype].bits // 8 * (2 if t.role == "updated" else 1)
            for t in self.tensors()
        )

    @property
    def alignment_bytes(self) -> int:
        """What the operands' pointers are multiples of; 16 stands for 16 or more."""
        return 16

    @property
    def implied(self) -> Mapping[str, int]:
        """Optional sizes, given or not, with their values. Generated code lets its callers set these."""
        return {}

    def check_implied(self) -> None:
        """Refuse values of those sizes that do not fit the others. Generated code follows one path through this."""

    def kernels(self, target: Target) -> Sequence["Kernel"]:
        """Our instances for this specialisation. Each still has to `support` the sizes."""
        return _kernels(self.specialisation, target)

    # What an operation defines.

    @classmethod
    def examples(cls) -> Sequence[Self]:
        """Small problems that between them reach every kernel family and dtype; the first is the plainest."""
        raise NotImplementedError

    @property
    def extents(self) -> Extents:
        """How tiles divide the work, for the predictor. By default they divide the last output's rows and columns."""
        *rows, columns = self.tensors()[-1].shape
        return Extents(1, prod(rows), columns, 1)

    def tensors(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def space(self, target: Target) -> Iterable["Kernel"]:
        """Enumerate a specialisation's instances. Those that break one of their family's rules are left out later."""
        raise NotImplementedError

    def reference(self, target: Target) -> "Kernel | FunctionReference":
        """What gives the expected results: a function, or a double-precision kernel as reference.hpp describes.

        Raise NotImplementedError for any value of a field that it does not honour.
        """
        raise NotImplementedError

    def probes(self) -> Sequence[Self]:
        """Small ragged problems of this specialisation. Every instance supports at least one."""
        raise NotImplementedError

    @property
    def fusible(self) -> bool:
        """Whether `vendor` launches several element-wise kernels, which torch.compile would make one.

        Inductor's kernel then competes too.
        """
        return False

    @property
    def vendor_variants(self) -> tuple[str, ...]:
        """Other PyTorch calls that compete. Variant X is the method `vendor_X`, which works as `vendor` does."""
        return ()

    def vendor(self, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
        """PyTorch's default for this problem over these torch tensors, or None where it has none.

        The call returns the outputs in the order of `tensors()` (a lone output by itself). They need not be the
        tensors given, since copying into those would add to the vendor's time.
        """
        return None


@cache
def _defaults(kind: type[Problem]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, field.default) for name, field in kind.model_fields.items())


@lru_cache(maxsize=4096)
def _specialise(kind: type[Problem], values: tuple[Any, ...]) -> Any:
    # Not validated: the fixed sizes need not suit the compiled fields, and the values are canonical already.
    example = kind.examples()[0]
    problem = example.model_copy()
    problem.__dict__.clear()
    problem.__dict__.update({name: getattr(example, name) for name in kind.model_fields})
    problem.__dict__.update(zip(kind.compiled, values, strict=True))
    return problem


@lru_cache(maxsize=256)
def _kernels(specialisation: Problem, target: Target) -> tuple["Kernel", ...]:
    return tuple(kernel for kernel in specialisation.space(target) if kernel.broken_rule is None)


@cache
def operations() -> dict[str, type[Problem]]:
    """Every operation by name: with those of the entry point group `tilepick.operations`, and TILEPICK_OPERATIONS."""
    from importlib.metadata import entry_points

    added = [point.load() for point in entry_points(group="tilepick.operations")]
    added += [kind for file in _operation_files() for kind in _defined_in(file)]
    return _built_in() | {kind.op: kind for kind in added if kind.op not in _built_in()}


def load_operations(file: Path) -> Sequence[type[Problem]]:
    """Run a Python file, and make its operations known to this process and to those that it starts."""
    kinds = _defined_in(file.resolve())
    os.environ["TILEPICK_OPERATIONS"] = os.pathsep.join(map(str, dict.fromkeys([*_operation_files(), file.resolve()])))
    operations.cache_clear()
    return kinds


def _operation_files() -> list[Path]:
    return [Path(name).resolve() for name in os.environ.get("TILEPICK_OPERATIONS", "").split(os.pathsep) if name]


@cache
def _defined_in(file: Path) -> Sequence[type[Problem]]:
    """What `kernels.source.operation` has made there."""
    try:
        values = run_path(str(file)).values()
    except Exception as error:
        raise TilepickError(f"{file}: {type(error).__name__}: {error}") from error
    kinds = [
        each for each in values if isinstance(each, type) and issubclass(each, Problem) and "definition" in vars(each)
    ]
    if not kinds:
        raise TilepickError(f"{file} defines no operation: it needs a line NAME = operation(...)")
    if taken := [kind.op for kind in kinds if kind.op in (*_built_in(), "triton")]:
        raise TilepickError(f"{file}: tilepick has an operation {taken[0]} of its own, so choose another name")
    return kinds


@cache
def _built_in() -> dict[str, type[Problem]]:
    folders = [module.name for module in iter_modules([str(Path(__file__).with_name("ops"))]) if module.ispkg]
    packages = [import_module(f"{__package__}.ops.{folder}") for folder in folders]
    return {kind.op: kind for package in packages for kind in map(vars(package).get, package.__all__) if kind}


def unknown_operation(op: object) -> FieldError:
    advice = "For a plain kernel, name its .py file in the workload or in TILEPICK_OPERATIONS"
    return FieldError("op", f"unknown operation {str(op)[:40]!r}; known: {', '.join(operations())}. {advice}")


def find_operation(op: object) -> type[Problem]:
    # Searching the installed packages would slow the start of every command.
    if isinstance(op, str) and (kind := _built_in().get(op) or operations().get(op)):
        return kind
    if op == "triton":  # stored and shown, but no daemon can run it, so it is not among `operations`
        stored: type[Problem] = import_module(f"{__package__}.ops.triton_call").TritonCall
        return stored
    raise unknown_operation(op)


def make_problem(op: object, fields: Mapping[str, Any]) -> Problem:
    """The one way from outside values (numbers or their text) to a problem."""
    try:
        # What `model_validate` calls, whose own checks would add a sixth.
        problem: Problem = find_operation(op).__pydantic_validator__.validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, FieldError):
            raise cause from None
        reason = first["msg"]
        if first["type"] == "int_parsing" and ".." in str(first["input"]):
            reason = "give one size here. A range can be tuned, but each question is about one problem"
        raise FieldError(".".join(map(str, first["loc"])) or "problem", reason) from None
    return problem


def split_key(key: str) -> tuple[str, dict[str, str]]:
    op, _, fields = key.partition(":")
    return op, dict(field.partition("=")[::2] for field in fields.split(","))


def parse_key(key: str) -> Problem:
    return make_problem(*split_key(key))


def check_bytes(problem: Problem, elements: int, dtype: str) -> None:
    """Refuse an operand that no device could hold, naming the largest field as the likely culprit."""
    if elements * DTYPES[dtype].bits > 8 * MAX_TENSOR_BYTES:
        sizes = {name: value for name, value in problem if isinstance(value, int)}
        raise FieldError(max(sizes, key=sizes.__getitem__), "makes an operand larger than the limit of 1 TiB")
