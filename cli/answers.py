"""Answers as text. Nothing heavy is imported here, since a remote `select` prints through it."""

from collections.abc import Mapping
from typing import Any

from ..kernels.device import parse_device
from ..kernels.instance import OWN_LIBRARY
from ..kernels.problem import Problem
from .terminal import printable

Answer = Mapping[str, Any]


def choose_device(name: str | None) -> str:
    """The full name of the device that was asked for, or of this machine's first."""
    if name is not None and name.lower() != "gpu":
        return parse_device(name).name
    from ..kernels.runtimes import local_devices

    return local_devices(name)[0].device.name


def instance_label(instance: Mapping[str, Any]) -> str:
    library, name = instance["library"], instance["name"]
    return printable(name if library == OWN_LIBRARY else f"{library}/{name}")


def source_label(answer: Answer) -> str:
    return str(answer["source"]) + ("" if answer["verified"] else ", not verified on this device")


def describe(problem: Problem, device: str, answer: Answer) -> str:
    lines = [f"{problem} on {device}"]
    lines.append(f"  {answer['time_us']:10.2f} us  {instance_label(answer['instance'])}  ({source_label(answer)})")
    lines += [f"  {other['time_us']:10.2f} us  {instance_label(other['instance'])}" for other in answer["alternatives"]]
    return "\n".join(lines)
