"""Stand-ins for another release, and for the compiler that tells whether its code is the same."""

from dataclasses import replace

from tilepick.dispatcher import standing
from tilepick.dispatcher.catalogue import catalogue
from tilepick.dispatcher.records import BuildRecord
from tilepick.kernels import kernel, released
from tilepick.kernels.device import parse_device


def same_code(results):
    """Builds that say that each of our instances compiles, as it is now, to the code that these results ran."""
    builds = {}
    for result in results:
        if found := catalogue(result.problem, parse_device(result.device)).find(result.instance):
            made = {"toolchain": result.toolchain, "code_hash": result.code_hash, "node": "compiler"}
            builds[found.id] = BuildRecord(instance=found.id, source_hash=found.source_hash, **made)
    return list(builds.values())


def edit_sources(monkeypatch):
    """As a comment in a header would."""
    before = kernel.Kernel.source_hash.func
    monkeypatch.setattr(kernel.Kernel, "source_hash", property(lambda self: f"edited-{before(self)}"))


def edit_launches(monkeypatch, family):
    """Give a family one block too many, which changes no code."""
    steps = family.steps

    def wider(self, problem, device):
        return [replace(step, grid=(step.grid[0] + 1, *step.grid[1:])) for step in steps(self, problem, device)]

    monkeypatch.setattr(family, "steps", wider)
    monkeypatch.setattr(released, "_unchanged", {})
    monkeypatch.setattr(standing, "_probe_change", standing.launch_change)
