"""An operation made of a plain HIP or CUDA kernel, its parameters, its launch sizes and a reference in Python."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import create_model

from .cached import cached
from .device import Device
from .dtypes import DTYPES
from .errors import FieldError
from .function_reference import FunctionReference
from .instance import Trait
from .kernel import Kernel
from .launch import Argument, Pointer, Step, ceil_div
from .problem import Problem, Size, check_bytes, parse_key
from .targets import Target
from .tensor import Contents, Role, Tensor

__all__ = ["ceil_div", "operation", "read", "updated", "written"]

MAX_CONFIGURATIONS = 100_000
MAX_THREADS = 1024
_MAX_GRID = ((1 << 31) - 1, 65535, 65535)

# Each takes whichever of the sizes and parameters it names.
Formula = Callable[..., Any]

_NAME = re.compile(r"[A-Za-z]\w{0,39}", re.ASCII)
# What tiles/arch/plain.hpp stands in for.
_KNOWN_HEADERS = r"hip/hip_(runtime|fp16|bf16)|cuda(_runtime|_fp16|_bf16)?|c?(stdint|stddef|math|float)"
_KNOWN_INCLUDE = re.compile(rf'^[ \t]*#[ \t]*include[ \t]*[<"]({_KNOWN_HEADERS})(\.h)?[>"]', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    role: Role
    contents: Contents | None = None


def read(dtype: str, *shape: int, contents: Contents | None = None) -> Array:
    """An input, which is random unless `contents(seed)` gives its values, as indices need."""
    return Array(dtype, shape, "index" if contents else "input", contents)


def written(dtype: str, *shape: int) -> Array:
    """An output, of which the kernel writes every element."""
    return Array(dtype, shape, "output")


def updated(dtype: str, *shape: int) -> Array:
    return Array(dtype, shape, "updated")


@dataclass(frozen=True)
class Definition:
    source: str
    entry: str
    sizes: Mapping[str, int]
    arguments: Formula
    parameters: Mapping[str, Sequence[Trait]]
    restrictions: Sequence[Formula]
    block: Formula
    grid: Formula
    reference: FunctionReference
    flops: Formula | None


def operation(
    name: str,
    source: str,
    *,
    sizes: Mapping[str, int],
    arguments: Formula,
    parameters: Mapping[str, Sequence[Trait]],
    block: Formula,
    grid: Formula,
    reference: Formula,
    restrictions: Sequence[Formula] = (),
    entry: str | None = None,
    flops: Formula | None = None,
    library: Literal["numpy", "torch"] = "numpy",
    precision: Literal["fp32", "fp16", "bf16"] = "fp32",
) -> type[Problem]:
    """See docs/plain-kernels.md. Raises FieldError, which names the argument that is wrong."""
    function = FunctionReference(reference, library, precision)
    values = {key: list(dict.fromkeys(each)) for key, each in parameters.items()}
    rules = [restrictions] if callable(restrictions) else restrictions
    definition = Definition(
        _portable(source), entry or name, sizes, arguments, values, rules, block, grid, function, flops
    )
    _check(name, definition)
    fields: dict[str, Any] = dict.fromkeys(sizes, (Size, ...))
    kind: type[SourceProblem] = create_model(name.title().replace("_", ""), __base__=SourceProblem, **fields)
    kind.op, kind.definition = name, definition
    return kind


class SourceProblem(Problem):
    compiled: ClassVar[tuple[str, ...]] = ()
    definition: ClassVar[Definition]

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is in no module. The profiler's child reads the same files, and so knows its key."""
        return parse_key, (self.key,)

    def canonical(self) -> dict[str, Any]:
        for tensor in self.tensors():
            if min(tensor.shape) < 1:
                raise FieldError(next(iter(self.fields)), f"leaves {tensor.name} empty")
            check_bytes(self, tensor.elements, tensor.dtype)
        return {}

    @property
    def arguments(self) -> Mapping[str, Array | int | float]:
        found: Mapping[str, Array | int | float] = _apply(self.definition.arguments, self.fields)
        return found

    @property
    def flops(self) -> int:
        if self.definition.flops is None:
            return 2 * max(tensor.elements for tensor in self.tensors())
        return int(_apply(self.definition.flops, self.fields))

    def tensors(self) -> Sequence[Tensor]:
        arrays = [(name, each) for name, each in self.arguments.items() if isinstance(each, Array)]
        tensors = [Tensor.packed(name, each.dtype, each.shape or (1,), *each[2:]) for name, each in arrays]
        return sorted(tensors, key=lambda tensor: tensor.written)

    @classmethod
    def examples(cls) -> Sequence[Self]:
        return [cls(**cls.definition.sizes)]

    def probes(self) -> Sequence[Self]:
        """Odd sizes, which differ from each other. Small ones, such as a filter's side, stay as they are."""
        usual = self.definition.sizes
        long = [name for name, size in usual.items() if size > 16]
        probes = []
        for least in (33, int(10_000 ** (1 / len(long)) if long else 0) + 65 | 1):
            try:
                probes.append(type(self)(**{**usual, **{name: least + 4 * at for at, name in enumerate(long)}}))
            except (ValueError, FieldError):
                continue
        return probes or self.examples()

    def space(self, target: Target) -> Iterable[Kernel]:
        names, values = self.definition.parameters.keys(), self.definition.parameters.values()
        rows = (tuple(zip(names, row, strict=True)) for row in product(*values))
        return [SourceKernel(target=target, spec=self, settings=row) for row in rows]

    def reference(self, target: Target) -> FunctionReference:
        given = self.definition.reference
        scalars = self.fields | {name: each for name, each in self.arguments.items() if not isinstance(each, Array)}
        return replace(given, function=lambda **tensors: _apply(given.function, scalars | tensors))


@dataclass(frozen=True, kw_only=True)
class SourceKernel(Kernel):
    family: ClassVar[str] = "source"
    deterministic: ClassVar[bool] = False  # which nobody has said of it

    settings: tuple[tuple[str, Trait], ...]

    @cached
    def traits(self) -> dict[str, Trait]:
        return {"family": self.family, **dict(self.settings)}

    @cached
    def configuration(self) -> str:
        return "_".join([self.family, *(name + re.sub(r"\W", "_", str(value)) for name, value in self.settings)])

    @cached
    def block(self) -> tuple[int, int, int]:
        return _three(_apply(self.spec.definition.block, dict(self.settings)))

    def rules(self) -> Mapping[str, bool]:
        if broken := self._broken(dict(self.settings)):
            return {broken: False}
        return {f"a block has 1 to {MAX_THREADS} threads": min(self.block) >= 1 and prod(self.block) <= MAX_THREADS}

    def limit(self, problem: SourceProblem) -> str | None:
        if broken := self._broken(problem.fields | dict(self.settings)):
            return f"it needs that {broken}"
        fits = all(1 <= size <= most for size, most in zip(self._grid(problem), _MAX_GRID, strict=True))
        return None if fits else "its grid is empty, or larger than a GPU allows"

    def headers(self) -> Sequence[str]:
        return ["core.hpp", "arch/plain.hpp"]

    def preamble(self) -> str:
        definition = self.spec.definition
        passed = [f"plain::Address{{g.{name}}}" if isinstance(each, Array) else f"g.{name}"
                  for name, each in self.spec.arguments.items()]  # fmt: skip
        waits = "true" if re.search(r"__sync|__shfl", definition.source) else "false"
        lines = [
            "}",
            f"using PlainBlock = ::tile::plain::Block<{', '.join(map(str, self.block))}>;",
            *(f"#define {name} {int(value) if isinstance(value, bool) else value}" for name, value in self.settings),
            f'#line 1 "{self.spec.op}"',
            definition.source,
            f"template <class... Ts> TP_DEVICE void plain_entry(Ts... values) {{ {definition.entry}(values...); }}",
            *(f"#undef {name}" for name, _ in self.settings),
            "namespace tile {",
            f"template <class> TP_DEVICE void {self._step_name}(const auto& g, char*) {{",
            "  plain::Index grid{u32(g._grid_x), u32(g._grid_y), u32(g._grid_z)};",
            f"  plain::each_thread<{prod(self.block)}, {waits}>(grid, [&] {{ ::plain_entry({', '.join(passed)}); }});",
            "}",
        ]
        return "\n".join(lines)

    def steps(self, problem: SourceProblem, device: Device) -> Sequence[Step]:
        grid = self._grid(problem)
        arguments: dict[str, Argument] = {f"_grid_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
        arguments |= {name: Pointer(name) if isinstance(e, Array) else e for name, e in problem.arguments.items()}
        return [Step(self._step_name, grid, 1 if self.target.platform == "host" else prod(self.block), arguments)]

    @property
    def _step_name(self) -> str:
        return f"source_{self.spec.op}"

    def _grid(self, problem: SourceProblem) -> tuple[int, int, int]:
        return _three(_apply(problem.definition.grid, problem.fields | dict(self.settings)))

    def _broken(self, values: Mapping[str, Any]) -> str | None:
        """Of the restrictions that these values decide."""
        for number, restriction in enumerate(self.spec.definition.restrictions, 1):
            if set(_names(restriction)) <= values.keys() and not _apply(restriction, values):
                return f"restriction {number}, on {', '.join(_names(restriction))}, holds"
        return None


def _names(formula: Formula) -> Sequence[str]:
    return [name for name, each in inspect.signature(formula).parameters.items() if each.default is each.empty]


def _apply(formula: Formula, values: Mapping[str, Any]) -> Any:
    return formula(**{name: values[name] for name in _names(formula)})


def _three(sizes: int | Sequence[int]) -> tuple[int, int, int]:
    x, y, z, *_ = *(sizes if isinstance(sizes, Sequence) else [sizes]), 1, 1
    return int(x), int(y), int(z)


def _portable(source: str) -> str:
    """Its kernels become device functions, which a generated kernel calls. Every line keeps its number."""
    source = _KNOWN_INCLUDE.sub("", _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), source))
    if found := re.search(r"^[ \t]*#[ \t]*include.*", source, re.MULTILINE):
        raise FieldError("source", f"is compiled with no headers, so paste in what it needs of {found[0].strip()}")
    if re.search(r"\bextern\s+__shared__", source):
        raise FieldError("source", "has dynamic shared memory: give the array its size, from the parameters")
    return re.sub(r"\b__global__\b", "TP_DEVICE", source).replace("__launch_bounds__", "TP_NO_BOUNDS")


def _check(name: str, definition: Definition) -> None:
    sizes, parameters = definition.sizes.keys(), definition.parameters.keys()
    for argument, names in (("name", [name]), ("sizes", sizes), ("parameters", parameters)):
        if not names or not all(map(_NAME.fullmatch, names)):
            raise FieldError(argument, "needs names of up to 40 letters, digits and underscores")
    if taken := [
        each for each in sizes if each in parameters or each in ("op", "device") or hasattr(SourceProblem, each)
    ]:
        raise FieldError("sizes", f"the name {taken[0]} is taken")
    if not 1 <= prod(map(len, definition.parameters.values())) <= MAX_CONFIGURATIONS:
        raise FieldError("parameters", f"must make from 1 to {MAX_CONFIGURATIONS:,} configurations")

    def check_names(argument: str, formulas: Sequence[Formula | None], known: Iterable[str]) -> None:
        for formula in filter(None, formulas):
            if not callable(formula) or not set(_names(formula)) <= set(known):
                raise FieldError(argument, f"must be a function of any of {', '.join(known)}")

    check_names("arguments", [definition.arguments], sizes)
    check_names("flops", [definition.flops], sizes)
    check_names("block", [definition.block], parameters)
    check_names("grid", [definition.grid], [*sizes, *parameters])
    check_names("restrictions", definition.restrictions, [*sizes, *parameters])
    arguments = _apply(definition.arguments, definition.sizes)
    for key, each in arguments.items():
        if not _NAME.fullmatch(key) or not (
            each.dtype in DTYPES if isinstance(each, Array) else isinstance(each, int | float)
        ):
            raise FieldError("arguments", f"{key} must be a number, or read, written or updated of a type such as fp32")
    roles = {key: each.role if isinstance(each, Array) else "" for key, each in arguments.items()}
    if not {"output", "updated"} & set(roles.values()):
        raise FieldError("arguments", "needs an array that is written or updated")
    check_names(
        "reference", [definition.reference.function], [*sizes, *(key for key in roles if roles[key] != "output")]
    )
