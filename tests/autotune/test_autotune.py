"""`tilepick.client.triton.autotune`, in Triton's interpreter. A table stands in for the clock."""

import json
import os
import subprocess
import sys
import warnings
from itertools import product

import httpx
import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction as interpreted  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from rigs.cli import tilepick  # noqa: E402
from rigs.manual import blocks  # noqa: E402
from rigs.service import serving  # noqa: E402
from tilepick.api.service import Service  # noqa: E402
from tilepick.autotune import autotuner, trials  # noqa: E402
from tilepick.autotune.identity import source_text  # noqa: E402
from tilepick.client.triton import autotune  # noqa: E402
from tilepick.dispatcher.records import MeasurementQuery  # noqa: E402
from tilepick.kernels.errors import FieldError, TilepickError  # noqa: E402

RIGHT, HALF, NOTHING, OVERRUN, OFF, RAISES, SPOILS_INPUT, WILD = range(8)


def double(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    tl.static_assert(FAULT != 5)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n) * (2.1 if FAULT == 4 else 2)
    tl.store(y + at, values, at < (n // 2 if FAULT == 1 else 0 if FAULT == 2 else n + 1 if FAULT == 3 else n))
    if FAULT == 6:
        tl.store(x + at, values, at < n)
    if FAULT == 7:
        tl.store(y + (1 << 60), 0.0)


def accumulate(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + tl.load(y + at, at < n) * (FAULT == 0), at < n)


def configs(*faults, blocks=(16, 32, 64)):
    right = [triton.Config({"BLOCK": block, "FAULT": RIGHT}) for block in blocks]
    return right + [triton.Config({"BLOCK": 64, "FAULT": fault}) for fault in faults]


class Clock:
    """A faulty configuration is the fastest, and then the block that is nearest to half of n."""

    def __init__(self):
        self.timed = []

    def grid(self, meta):
        self.last = {name: getattr(meta[name], "handle", None) or meta[name] for name in ("BLOCK", "FAULT")}
        return (triton.cdiv(self.n, meta["BLOCK"]),)

    def __call__(self, launch, quantiles):
        launch()
        self.timed.append(self.last)
        return [0.1 if self.last["FAULT"] else 1 + abs(self.last["BLOCK"] - self.n / 2)] * 3


class Tuned:
    def __init__(self, listed, kernel=double, decorator=autotune, **options):
        self.clock = Clock()
        self.kernel = decorator(listed, ["n"], do_bench=self.clock, **options)(interpreted(kernel))

    def __call__(self, x, y=None):
        self.clock.n, y = len(x), torch.zeros_like(x) if y is None else y
        self.kernel[self.clock.grid](x, y, len(x))
        return y

    @property
    def best(self):
        return tuple(self.kernel.best_config.kwargs.values())


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_DB", url := f"sqlite:///{tmp_path}/tuning.db")
    return url


def values(n=70):
    return torch.randn(n, generator=torch.Generator().manual_seed(n))


@pytest.mark.parametrize("prefilled", [False, True])
def test_fast_and_wrong_configurations_are_never_chosen_and_a_failure_costs_only_itself(db, prefilled):
    x, tuned = values(), Tuned(configs(HALF, NOTHING, OVERRUN, OFF, RAISES, SPOILS_INPUT, WILD))
    with pytest.warns(match="left out 5 wrong"):
        y = tuned(x, 2 * x if prefilled else None)
    assert tuned.best == (32, RIGHT) and torch.equal(x, values()) and torch.equal(y, 2 * x)
    stored = Service.open(db).measurements(MeasurementQuery(op="triton"))
    outcomes = {each.instance.traits["FAULT"]: each.outcome for each in stored}
    assert outcomes == {RIGHT: "ok", RAISES: "unsupported", WILD: "unsupported"} | dict.fromkeys(
        (1, 2, 3, 4, 6), "wrong"
    )


def test_triton_picks_the_wrong_one():
    theirs = Tuned(configs(OFF), decorator=triton.autotune)
    theirs(values())
    assert theirs.best == (64, OFF)


def test_a_reference_outvotes_the_majority_and_a_tie_is_refused():
    listed = [*configs(blocks=[16]), *(triton.Config({"BLOCK": block, "FAULT": OFF}) for block in (32, 64))]
    tuned = Tuned(listed, reference=lambda arguments: {"y": 2 * arguments["x"]})
    with pytest.warns(match="left out 2 wrong"):
        tuned(values())
    assert tuned.best == (16, RIGHT)
    with pytest.raises(TilepickError, match=r"double: its configurations disagree.*element \d+ of y"):
        Tuned(listed[:2])(values())
    Tuned(listed[:2], tolerance=0.1)(values())
    with pytest.raises(TilepickError, match="no configuration of double runs and is right"):
        Tuned(listed[1:], reference=lambda arguments: {"y": 2 * arguments["x"]})(values())
    with pytest.raises(FieldError, match="out of x, y"):
        Tuned(listed, reference=lambda arguments: arguments["x"])(values())


def test_a_wrong_majority_among_the_first_voters_is_outvoted(monkeypatch):
    monkeypatch.setattr(trials, "explore", lambda traits, screen, *_: (screen([3, 4, 0]), screen([1, 2])))
    tuned = Tuned([*configs(OFF), triton.Config({"BLOCK": 32, "FAULT": OFF})])
    with pytest.warns(match="left out 2 wrong"):
        tuned(values())
    assert tuned.best == (32, RIGHT)


@pytest.mark.parametrize("options", [{}, {"restore_value": ["y"]}, {"reset_to_zero": ["y"]}])
def test_a_tensor_that_is_updated_in_place_is_updated_once(options):
    x, y = values(), torch.ones(200)[100:170]
    tuned = Tuned(configs() if "reset_to_zero" in options else configs(OFF), accumulate, **options)
    with warnings.catch_warnings(action="ignore"):
        tuned(x, y)
    assert tuned.best == (32, RIGHT) and torch.equal(y, x + ("reset_to_zero" not in options))


def test_arguments_that_share_memory_still_do_in_the_trials():
    x = values()
    Tuned(configs(), reference=lambda arguments: {"x": 2 * arguments["y"]})(x, x)
    assert torch.equal(x, 2 * values())


def test_descriptors_hooks_heuristics_and_pruning(monkeypatch):
    monkeypatch.setattr(triton, "autotune", autotune)

    def copy(source, target, n, BLOCK: tl.constexpr, STEP: tl.constexpr):
        target.store([tl.program_id(0) * STEP], source.load([tl.program_id(0) * STEP]))

    def shape(arguments):
        arguments["source"].block_shape = arguments["target"].block_shape = [arguments["BLOCK"]]

    listed = [triton.Config({"BLOCK": block}, pre_hook=shape) for block in (16, 32, 64)]
    prune = {"early_config_prune": lambda given, named, **_: [c for c in given if c.kwargs["BLOCK"] < named["n"]]}
    stepped = triton.heuristics({"STEP": lambda arguments: arguments["BLOCK"]})(interpreted(copy))
    kernel, x, y = autotune(listed, ["n"], prune)(stepped), values(64), torch.zeros(64)
    kernel[lambda meta: (64 // meta["BLOCK"],)](*(TensorDescriptor.from_tensor(each, [8]) for each in (x, y)), 64)
    assert torch.equal(x, y) and set(kernel.configs_timings) == set(listed[:2])
    assert kernel.cache == {(64,): kernel.best_config}


def test_a_stored_winner_is_launched_with_no_timing_and_is_shown(db):
    first, second, edited = Tuned(configs()), Tuned(configs()), Tuned(configs(blocks=(16, 32)))
    for tuned in (first, second, edited):
        tuned(values())
    assert second.best == first.best and first.clock.timed and edited.clock.timed and not second.clock.timed
    second(values().half())
    assert second.clock.timed
    service = Service.open(db)
    result = next(service.measurements(MeasurementQuery(op="triton")))
    assert (
        "BLOCK=32"
        in json.loads(tilepick("select", result.problem.key, "--device", "cpu", "--json").out)["instance"]["name"]
    )
    with serving(service) as url, httpx.Client(base_url=url) as web:
        for page in ("/", "/device", "/problem"):
            assert web.get(page, params={"device": result.device, "key": result.problem.key}).status_code == 200


def test_a_service_shares_winners_and_a_token_that_cannot_write_still_tunes(db, monkeypatch):
    service = Service.open(db)
    with serving(service) as url:
        monkeypatch.setenv("TILEPICK_URL", url)
        with pytest.warns(match="cannot store"):
            Tuned(configs())(values())
        monkeypatch.setenv("TILEPICK_TOKEN", service.create_token("ranks", "admin").secret)
        first, second = Tuned(configs()), Tuned(configs())
        first(values()), second(values())
    assert second.best == first.best and first.clock.timed and not second.clock.timed


def test_of_two_searches_at_once_the_first_stored_counts(monkeypatch):
    first, second, search = Tuned(configs()), Tuned(configs()), trials.Trials.search
    second.kernel._do_bench = lambda launch, quantiles: (launch(), 1 / second.clock.last["BLOCK"])[1]

    def meanwhile(*arguments):
        monkeypatch.setattr(trials.Trials, "search", search)
        first(values())
        search(*arguments)

    monkeypatch.setattr(trials.Trials, "search", meanwhile)
    second(values())
    assert second.best == first.best == (32, RIGHT)


def test_under_capture_a_new_key_is_predicted_and_tuned_later(monkeypatch):
    tuned = Tuned(configs(OFF)[::-1])
    with pytest.warns(match="wrong"):
        tuned(values(30)), tuned(values(130))
    tuned.clock.timed.clear()
    with monkeypatch.context() as patch:
        patch.setattr(autotuner, "_capturing", lambda device: True)
        for n, block in ((34, 16), (120, 64), (70, 64)):
            assert torch.equal(tuned(values(n)), 2 * values(n)) and tuned.best == (block, RIGHT)
    assert not tuned.clock.timed
    with pytest.warns(match="wrong"):
        tuned(values(70))
    assert tuned.best == (32, RIGHT)


def test_a_configuration_that_faulted_the_device_is_not_run_again(monkeypatch):
    def faulted(self):
        if self._failures:
            raise RuntimeError("an illegal memory access")

    with monkeypatch.context() as patch, pytest.raises(TilepickError, match=r"FAULT=5.*faulted the GPU"):
        patch.setattr(trials.Trials, "_rehearse", lambda self, at: None)
        patch.setattr(trials.Trials, "_synchronize", lambda self: hasattr(self, "_failures") and faulted(self))
        Tuned(configs(RAISES))(values())
    Tuned(configs(RAISES))(values(50))
    stored = Service.open().measurements(MeasurementQuery(op="triton"))
    assert [each.outcome for each in stored if each.instance.traits["FAULT"]] == ["crashed"]


def test_with_no_database_it_still_tunes(monkeypatch, tmp_path):
    (tmp_path / "damaged.db").write_text("no database" * 100)
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/damaged.db")
    tuned = Tuned(configs())
    with pytest.warns(match="cannot (read|store) tuning results"):
        tuned(values())
    assert tuned.best == (32, RIGHT)


@pytest.mark.slow
def test_many_configurations_are_searched_and_the_finalists_timed_in_turns(monkeypatch):
    def clock(launches):
        chosen = [listed[launch.run.args[0]] for launch in launches]
        return [10 + abs(c.kwargs["BLOCK"] - 32) + abs(c.num_warps - 8) + abs(c.num_stages - 5) / 4 for c in chosen]

    monkeypatch.setattr(trials, "host_clock", clock)
    monkeypatch.setattr(trials, "device_clock", clock)
    shapes = product((8, 16, 32, 64, 128), (1, 2, 4, 8, 16), range(1, 11))
    listed = [triton.Config({"BLOCK": block, "FAULT": RIGHT}, warps, stages) for block, warps, stages in shapes]
    kernel = autotune(listed, ["n"])(interpreted(double))
    kernel[(1,)](values(8), torch.zeros(8), 8)
    assert kernel.best_config == triton.Config({"BLOCK": 32, "FAULT": RIGHT}, 8, 5)
    assert len(kernel.configs_timings) < len(listed) / 2


def test_the_source_covers_called_functions_and_constants_but_not_comments(tmp_path):
    def text(name, step="1", helper="x", comment=""):
        (path := tmp_path / f"{name}.py").write_text(
            f"import triton, triton.language as tl\n{comment}\nSTEP = tl.constexpr({step})\n"
            f"@triton.jit\ndef helper(x):\n    return {helper}\n"
            f"@triton.jit\ndef kernel(p):\n    tl.store(p, helper(STEP))  {comment}\n"
        )
        exec(compile(path.read_text(), str(path), "exec"), scope := {"__name__": name})
        return source_text(scope["kernel"])

    assert text("a") == text("b", comment="# one\n# two")
    assert len({text("c"), text("d", step="2"), text("e", helper="x + 1")}) == 3


@pytest.mark.slow
def test_the_manuals_example_is_tuned_by_one_process_for_the_next(tmp_path):
    (script := tmp_path / "example.py").write_text(blocks("docs/triton.md", "Triton")[0].text)
    settings = os.environ | {"TRITON_INTERPRET": "1", "TRITON_PRINT_AUTOTUNING": "1"}
    first, second = (subprocess.check_output([sys.executable, script], env=settings, text=True) for _ in range(2))
    assert "tried 12 of 12" in first and first.splitlines()[1:] == second.splitlines()
