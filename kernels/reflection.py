"""Listing, filtering and describing our instances, for the command line and the API."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from .errors import FieldError
from .instance import Instance, Trait
from .kernel import Kernel
from .problem import Problem
from .toolchain.code import Code
from .toolchain.resources import read_resources

K = TypeVar("K", Kernel, Instance)

_CONDITION = re.compile(r"\s*(\w+)\s*(<=|>=|!=|==?|<|>)\s*([\w.,+-]+)\s*")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def filter_kernels(kernels: Sequence[K], where: Iterable[str] = (), name: str | None = None) -> list[K]:
    """Those that meet every condition, such as `block_m>=128` or `atom=mfma16,mfma32`.

    `name` is an id, a whole name, or failing those a part of a name or a source hash, which 0.1.0 gave as the id.
    """
    tests = [_condition(text, kernels) for text in where]
    chosen = [kernel for kernel in kernels if all(test(kernel) for test in tests)]
    if name is None:
        return chosen
    exact = [kernel for kernel in chosen if name in (kernel.name, kernel.id)]
    found = exact or [kernel for kernel in chosen if name in kernel.name]
    return found or [kernel for kernel in chosen if isinstance(kernel, Kernel) and kernel.source_hash == name]


def describe_kernel(kernel: Kernel, problem: Problem | None = None, code: Code | None = None) -> dict[str, Any]:
    """The instance as JSON: with a problem, whether it runs it; with its code, what it takes of the GPU."""
    description: dict[str, Any] = {
        "id": kernel.id,
        "name": kernel.name,
        "library": kernel.instance.library,
        "op": kernel.spec.op,
        "target": kernel.target.arch,
        "specialisation": {name: value for name, value in kernel.spec.fields.items() if name in kernel.spec.compiled},
        "traits": kernel.traits,
        "deterministic": kernel.deterministic,
        "resources": code and [asdict(resources) for resources in read_resources(kernel, code)],
    }
    if problem is not None:
        reason = kernel.rejects(problem)
        workspace_bytes = None if reason else kernel.workspace(problem)
        description |= {
            "problem": problem.key,
            "supported": not reason,
            "reason": reason,
            "workspace_bytes": workspace_bytes,
        }
    return description


def _condition(text: str, kernels: Sequence[K]) -> Callable[[K], bool]:
    match = _CONDITION.fullmatch(text)
    if match is None:
        raise FieldError("where", f"{text[:80]!r} is not a condition such as block_m>=128 or atom=mfma16")
    trait, relation, wanted = match.groups()
    examples = {name: value for kernel in kernels for name, value in kernel.traits.items()}
    if kernels and trait not in examples:
        raise FieldError("where", f"unknown trait {trait[:40]!r}; known: {', '.join(sorted(examples))}")
    if relation in _ORDERS:
        if isinstance(examples.get(trait), str) or not re.fullmatch(r"-?\d{1,18}", wanted):
            raise FieldError("where", f"{text[:80]!r}: {relation} compares a numeric trait with a whole number")
        order, bound = _ORDERS[relation], int(wanted)
        return lambda kernel: isinstance(value := kernel.traits.get(trait), int | float) and order(value, bound)
    choices = wanted.lower().split(",")
    return lambda kernel: (_spelling(kernel.traits.get(trait)) in choices) == (relation != "!=")


def _spelling(value: Trait | None) -> str:
    return str(value).lower()
