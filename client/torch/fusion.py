"""Finding, in a traced `forward`, the steps that one of our kernels can do together, and running the result."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .layers import CONVOLUTIONS, inferring, joinable, kind, run_conv, run_joined, run_linear, unobserved, zero_padded
from .tracing import Slot, Step, Trace

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_STAGES: dict[Any, str] = {
    nn.Identity: "",
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    torch.relu: "relu",
    functional.relu: "relu",
    functional.silu: "silu",
}
_TRANSFORMERS_STAGES = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
# These change none of their inputs, so a layer's work may be put off until after them.
_READING_LAYERS = (nn.Sequential, nn.Identity, nn.Linear, *CONVOLUTIONS, nn.BatchNorm2d, nn.BatchNorm3d, nn.AvgPool2d)

Values = dict[int, Any]


@dataclass(frozen=True)
class Fused:
    """Steps from a layer to the last stage of its epilogue."""

    parts: tuple[Step, ...]
    layers: tuple[str, ...]  # one, or a gate and the layer that it multiplies
    run: Callable[..., torch.Tensor]
    x: Slot
    epilogue: str
    residual: Slot | None = None

    @property
    def slot(self) -> Slot:
        return self.parts[-1].slot

    @property
    def inputs(self) -> list[Slot]:
        return [self.x] if self.residual is None else [self.x, self.residual]


class Program:
    """A `forward` with its fusions. It names the children, so it holds only while they are as they were."""

    def __init__(self, module: nn.Module, trace: Trace, fused: Sequence[Fused]) -> None:
        by_end = {each.slot: each for each in fused}
        absorbed = {part.slot for each in fused for part in each.parts}
        steps = [by_end.get(s.slot, s) for s in trace.steps if s.slot in by_end or s.slot not in absorbed]
        last_use = {slot: at for at, step in enumerate(steps) for slot in (step.slot, *step.inputs)}
        last_use.pop(trace.result, None)
        # With each step, the values that nothing needs after it.
        self._steps = [(step, [s.index for s, last in last_use.items() if last == at]) for at, step in enumerate(steps)]
        self._result = trace.result.index
        self._absent = tuple(trace.absent)
        self._children = [(name, type(child)) for name, child in module._modules.items()]
        names = {part.target for each in fused for part in each.parts if isinstance(part.target, str)}
        self._bypassed = sorted(names)
        gelus = [name for name in self._bypassed if kind(module._modules[name]) is nn.GELU]
        self._gelus = [(name, module._modules[name].approximate) for name in gelus]
        self.joined = [each.layers for each in fused if len(each.layers) > 1]

    def holds(self, module: nn.Module) -> bool:
        children = module._modules
        if not inferring() or [(name, type(child)) for name, child in children.items()] != self._children:
            return False
        for name in self._bypassed:
            if not unobserved(children[name]):
                return False
        for name, approximate in self._gelus:
            if children[name].approximate != approximate:
                return False
        return all(getattr(module, name) is None for name in self._absent)

    def run(self, module: nn.Module, x: torch.Tensor) -> Any:
        children, values = module._modules, {0: x}
        for step, finished in self._steps:
            if isinstance(step, Fused):
                _run_fused(step, children, values)
            else:
                _run_step(step, children, values)
            for index in finished:
                del values[index]
        return values[self._result]


def _run_step(step: Step, children: dict[str, nn.Module], values: Values) -> None:
    target = children[step.target] if isinstance(step.target, str) else step.target
    arguments = [values[each.index] if isinstance(each, Slot) else each for each in step.arguments]
    keywords = {name: values[each.index] if isinstance(each, Slot) else each for name, each in step.keywords.items()}
    values[step.slot.index] = target(*arguments, **keywords)


def _run_fused(step: Fused, children: dict[str, nn.Module], values: Values) -> None:
    x = values[step.x.index]
    if len(step.layers) > 1:
        values[step.slot.index] = step.run([children[name] for name in step.layers], x, step.epilogue)
    elif step.residual is None:
        values[step.slot.index] = step.run(children[step.layers[0]], x, step.epilogue)
    elif isinstance(residual := values[step.residual.index], torch.Tensor) and residual.dtype == x.dtype:
        values[step.slot.index] = step.run(children[step.layers[0]], x, step.epilogue, residual)
    else:  # + and += differ in the dtype that they give
        for part in step.parts:
            _run_step(part, children, values)


def fuse(module: nn.Module, trace: Trace) -> Program | None:
    finder = _Finder(module, trace)
    fused = [found for step in trace.steps if (found := finder.starting_at(step))]
    return Program(module, trace, fused) if fused else None


class _Finder:
    def __init__(self, module: nn.Module, trace: Trace) -> None:
        self._children = module._modules
        self._trace = trace
        self._taken: set[Slot] = set()

    def starting_at(self, first: Step) -> Fused | None:
        layer = self._child(first)
        if kind(layer) is not nn.Linear and not (kind(layer) in CONVOLUTIONS and zero_padded(layer)):
            return None
        run = run_linear if kind(layer) is nn.Linear else run_conv
        parts, stages, residual, best = [first], list[str](), None, None
        names, x = (str(first.target),), first.arguments[0]
        while (user := self._only_user(parts[-1])) and self._can_wait([*parts, user]):
            other = self._other_operand(user, parts[-1].slot)
            if user.target is operator.mul and stages == ["silu"] and (up := self._gated(first, other)):
                group = tuple(sorted([*parts, up, user], key=lambda part: part.slot.index))
                if self._can_wait(group):
                    best = Fused(group, (*names, str(up.target)), run_joined, x, "swiglu")
                break
            if user.target in (operator.add, operator.iadd) and other and residual is None:
                stage, residual = "residual", other
            elif (found := self._stage(user)) is not None and found not in stages:
                stage = found
            else:
                break
            parts.append(user)
            if stage:
                stages.append(stage)
                best = Fused(tuple(parts), names, run, x, "+".join(stages), residual)
        if best is not None:
            self._taken.update(part.slot for part in best.parts)
        return best

    def _child(self, step: Step) -> Any:
        """The child that the step calls on one tensor, if it can be bypassed."""
        simple = len(step.arguments) == 1 and isinstance(step.arguments[0], Slot) and not step.keywords
        if not isinstance(step.target, str) or not simple or step.slot in self._taken:
            return None
        child = self._children[step.target]
        return child if unobserved(child) else None

    def _only_user(self, step: Step) -> Step | None:
        users = [other for other in self._trace.steps for slot in other.inputs if slot == step.slot]
        alone = len(users) == 1 and step.slot != self._trace.result
        return users[0] if alone and users[0].slot not in self._taken else None

    def _other_operand(self, step: Step, ours: Slot) -> Slot | None:
        if len(step.inputs) != 2 or len(step.arguments) != 2:
            return None
        left, right = step.inputs
        # `other += ours` changes the other tensor, which someone else may hold.
        return right if left == ours else None if step.target is operator.iadd else left

    def _gated(self, gate: Step, slot: Slot | None) -> Step | None:
        """The step that made this slot, if it is the gate's twin."""
        up = next((step for step in self._trace.steps if step.slot == slot), None)
        if up is None or up.arguments != gate.arguments or self._only_user(up) is None:
            return None
        layers = [self._child(gate), self._child(up)]
        return up if joinable(layers) and layers[0].weight.shape == layers[1].weight.shape else None

    def _stage(self, step: Step) -> str | None:
        if not isinstance(step.target, str):
            if step.target is functional.gelu:
                return _GELUS.get(step.keywords.get("approximate", "none"))
            return _STAGES.get(step.target)
        child = self._child(step)
        if kind(child) is nn.GELU:
            return _GELUS.get(child.approximate)
        if kind(child).__module__ == "transformers.activations":
            return _TRANSFORMERS_STAGES.get(kind(child).__name__)
        return _STAGES.get(kind(child))

    def _can_wait(self, parts: Sequence[Step]) -> bool:
        """Whether the parts may all run in the place of the last."""
        between = self._trace.steps[parts[0].slot.index : parts[-1].slot.index]
        return all(step in parts or self._only_reads(step) for step in between)

    def _only_reads(self, step: Step) -> bool:
        if isinstance(step.target, str):
            return all(kind(each) in _READING_LAYERS for each in self._children[step.target].modules())
        return step.target in (operator.add, operator.mul, torch.flatten)
