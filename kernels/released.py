"""Whether a family is still launched as in 0.1.0, whose results have no launch hash to compare with.

`released.json` was written by that release. For each operation, platform and kind of kernel it has
a few instances that between them make every choice that the traits offer, with their launches on several problems.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from .device import parse_device
from .instance import Instance
from .kernel import Kernel
from .problem import parse_key

# These have a pipeline of their own, so a change to it says nothing of the rest, whose samples make every choice too.
_BLOCK_SCALES = "block128"

_unchanged: dict[tuple[type[Kernel], str, bool], bool] = {}


def launched_as_released(kernel: Kernel, stored: Instance) -> bool:
    """`stored` is the kernel as 0.1.0 described it. A plug-in's launches are its own, and no upgrade changes them."""
    if stored.op not in _samples():
        return True
    # The names of the traits tell a family's classes apart. Only `stem` was also a trait of the class without one.
    names = sorted(name for name, value in stored.traits.items() if value or name != "stem")
    kind = " ".join([kernel.target.platform, str(stored.traits.get("family")), *names])
    scope = type(kernel), kind, _BLOCK_SCALES in kernel.spec.key
    if scope not in _unchanged:
        # That release had one class for GEMM with and without the realigning pre-pass.
        realign = stored.traits.get("realign")
        samples = [sample for sample in _samples()[stored.op].get(kind, ()) if sample[1].get("realign") == realign]
        if not scope[-1]:
            samples = [sample for sample in samples if not any(_BLOCK_SCALES in key for key in sample[2])]
        _unchanged[scope] = bool(samples) and all(_matches(kernel, *sample) for sample in samples)
    return _unchanged[scope]


@cache
def _samples() -> dict[str, dict[str, list[Any]]]:
    samples: dict[str, dict[str, list[Any]]] = json.loads(Path(__file__).with_name("released.json").read_bytes())
    return samples


def _matches(kernel: Kernel, device_name: str, traits: dict[str, Any], launches: dict[str, str]) -> bool:
    device = parse_device(device_name)
    try:
        problems = {parse_key(key): launch_hash for key, launch_hash in launches.items()}
        sample = kernel.variant(target=device.target, spec=next(iter(problems)).specialisation, **traits)
        return all(sample.launch_hash(problem, device) == launch_hash for problem, launch_hash in problems.items())
    except Exception:  # the family no longer takes these traits, so it has changed
        return False
