"""Stand-ins for another release, and for the compiler that tells whether its code is the same."""

from contextlib import closing
from dataclasses import replace

from rigs.selecting import DEVICE, gemm, result
from rigs.service import SETTINGS
from tilepick.api.service import Service
from tilepick.dispatcher import standing
from tilepick.dispatcher.builds import Build
from tilepick.dispatcher.catalogue import catalogue
from tilepick.dispatcher.records import BuildRecord, MeasurementQuery
from tilepick.dispatcher.results import Results
from tilepick.kernels import kernel, released
from tilepick.kernels.device import parse_device


def ran(kernel, time_us, problem=None, code=None, source=None, **fields):
    """A result of one of our kernels as it is now. Its code is made up, and by default named after it."""
    evidence = {"code_hash": code or kernel.name, "launch_hash": kernel.launch_hash(problem or gemm(), DEVICE)}
    return result(kernel.instance, time_us, problem, source_hash=source or kernel.source_hash, **evidence, **fields)


def built(snapshot, *kernels, code=None):
    builds = [Build(each.id, each.source_hash, "one", code or each.name, "compiler") for each in kernels]
    return snapshot.with_results(replace(Results.of([]), builds=builds))


def same_code(results):
    """Builds that say that each of our instances compiles, as it is now, to the code that these results ran."""
    builds = {}
    for each in results:
        if found := catalogue(each.problem, parse_device(each.device)).find(each.instance):
            made = {"toolchain": each.toolchain, "code_hash": each.code_hash, "node": "compiler"}
            builds[found.id] = BuildRecord(instance=found.id, source_hash=found.source_hash, **made)
    return list(builds.values())


def as_if_built(db):
    """What `tilepick build` finds if the kernels still compile to the code that was measured."""
    with closing(Service.open(db, settings=SETTINGS)) as service:
        service.add_builds(same_code(service.measurements(MeasurementQuery())))


def edit_sources(monkeypatch):
    """As a comment in a header would."""
    before = vars(kernel.Kernel)["source_hash"]
    before = getattr(before, "fget", None) or before.func
    monkeypatch.setattr(kernel.Kernel, "source_hash", property(lambda self: f"edited-{before(self)}"))


def edit_launches(monkeypatch, family):
    """Give a family one block too many, which changes no code."""
    steps = family.steps

    def wider(self, problem, device):
        return [replace(step, grid=(step.grid[0] + 1, *step.grid[1:])) for step in steps(self, problem, device)]

    replace_steps(monkeypatch, family, wider)


def replace_steps(monkeypatch, family, steps):
    monkeypatch.setattr(family, "steps", steps)
    monkeypatch.setattr(kernel, "_planned", getattr(kernel._planned, "__wrapped__", kernel._planned))
    monkeypatch.setattr(released, "_unchanged", {})
    monkeypatch.setattr(standing, "_probe_change", standing.launch_change)
