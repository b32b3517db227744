"""Which results and claims hold for a reader, whatever release measured them."""

from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.releases import built, edit_launches, edit_sources, ran, replace_steps
from rigs.selecting import DEVICE, added, gemm, other, result, snapshot_of
from tilepick.dispatcher.predictor.fitting import refit
from tilepick.dispatcher.records import installed_release
from tilepick.dispatcher.selection import Constraints, NoInstance, select
from tilepick.dispatcher.snapshot import Policy, Snapshot
from tilepick.dispatcher.standing import barred, others_passed
from tilepick.dispatcher.storage import dump_snapshot, load_snapshot
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.kernel import trait
from tilepick.kernels.problem import operations
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.code import Code

PROBE = gemm(64, 128, 256, batch=2)
KERNELS = [k for k in gemm().kernels(DEVICE.target) if k.supports(gemm()) and k.supports(PROBE) and k.family == "tiled"]
FIRST, SECOND, THIRD = KERNELS[:3]
VENDOR = other("default", "vendor")


def answer(snapshot, problem=None):
    selection = select(snapshot, DEVICE, problem or gemm())
    return selection.kernel or selection.instance, selection.source, selection.is_miss


def tuned(*times_us, **fields):
    """Of FIRST, SECOND and the vendor."""
    probes = [ran(kernel, None, PROBE, stage="probe", **fields) for kernel in (FIRST, SECOND)]
    finals = [ran(FIRST, times_us[0], **fields), ran(SECOND, times_us[1], **fields)]
    return [*probes, *finals, result(VENDOR, times_us[2], node=fields.get("node", ""))]


def test_an_id_is_unique_and_outlives_an_edit_and_a_new_trait(monkeypatch):
    specs = {each.specialisation for kind in operations().values() for each in kind.examples()[:3]}
    specs |= {gemm(dtype="fp8", **{side: "row"}).specialisation for side in ("scale_a", "scale_b")}
    ids = [kernel.id for spec in specs for arch in ("gfx942", "gfx950") for kernel in spec.kernels(TARGETS[arch])]
    assert len(ids) == len(set(ids))

    @dataclass(frozen=True, kw_only=True)
    class Later(type(FIRST)):
        novel: int = trait("n{}", default=1)

    edit_sources(monkeypatch)
    traits = {name: value for name, value in FIRST.traits.items() if name != "family"}
    assert Later(target=FIRST.target, spec=FIRST.spec, **traits).id == FIRST.id


def test_results_hold_in_a_release_with_the_same_code_once_someone_has_compiled_it(monkeypatch):
    snapshot = snapshot_of(*tuned(10, 11, 12))
    assert answer(snapshot) == (FIRST, "measured", False)
    edit_sources(monkeypatch)
    waiting = select(snapshot, DEVICE, gemm())
    assert (waiting.kernel, waiting.source, waiting.verified) == (FIRST, "stale", False)
    assert "tilepick tune, build or daemon" in waiting.evidence["stale_because"]
    carried = built(snapshot, FIRST, SECOND)
    for each in (carried, snapshot.under(carried), load_snapshot(dump_snapshot(carried.subset(DEVICE)))):
        assert answer(each) == (FIRST, "measured", False)
        assert select(each, DEVICE, gemm(17), Constraints(frozenset({"tilepick"}))).verified
    assert answer(carried.with_policy(Policy(revoked_nodes=frozenset({"compiler"}))))[1] == "stale"
    monkeypatch.undo()
    assert answer(carried) == (FIRST, "measured", False), "going back"


def test_code_that_one_release_had_in_common_with_each_of_two_others_is_the_same(monkeypatch):
    snapshot = snapshot_of(replace(ran(FIRST, 10), code_hash="file", launch_hash=""))
    edit_sources(monkeypatch)
    snapshot = built(snapshot, FIRST, code="machine:file")
    edit_sources(monkeypatch)
    assert answer(built(snapshot, FIRST, code="machine:renamed"))[1] == "measured"
    assert answer(built(snapshot, FIRST, code="other:renamed"))[1] == "stale"


@pytest.mark.parametrize(
    ("times_us", "served"), [((10, 11, 12), (SECOND, "measured")), ((10, 13, 12), (FIRST, "stale"))]
)
def test_a_changed_winner_gives_way_only_to_what_beat_the_vendor(monkeypatch, times_us, served):
    snapshot = snapshot_of(*tuned(*times_us))
    edit_sources(monkeypatch)
    snapshot = built(built(snapshot, SECOND), FIRST, code="changed")
    assert answer(snapshot) == (*served, True)
    retuned = added(snapshot, ran(FIRST, 20, code="changed"), result(VENDOR, 12))
    assert answer(retuned) == (VENDOR, "measured", False), "it cannot defend itself with the time of its old code"


def test_a_changed_grid_or_argument_is_noticed_for_the_problem_at_hand(monkeypatch):
    snapshot = snapshot_of(*tuned(10, 13, 12), ran(FIRST, 10, gemm(32)))
    steps = type(FIRST).steps

    def changed(self, problem, device):
        first, *rest = steps(self, problem, device)
        renamed = {
            f"{name}_": value + 1 if name == "m" and value == 16 else value for name, value in first.arguments.items()
        }
        return [replace(first, arguments=renamed), *rest]

    replace_steps(monkeypatch, type(FIRST), changed)
    assert [answer(snapshot, gemm(m))[:2] for m in (16, 32)] == [(FIRST, "stale"), (FIRST, "measured")]
    edit_launches(monkeypatch, type(FIRST))
    selection = select(snapshot, DEVICE, gemm(32))
    assert (selection.source, selection.verified) == ("stale", False)
    assert not select(snapshot.with_policy(Policy(lifted=frozenset("x"))), DEVICE, gemm(33)).verified


def test_a_launch_is_taken_on_trust_only_if_this_very_release_made_all_of_them(monkeypatch):
    def by(release, m):
        measured = ran(FIRST, 10, gemm(m))
        return replace(measured, launch_hash=f"{measured.launch_hash}:{release}")

    ours, theirs = by(installed_release(), 16), by("another", 32)
    assert answer(snapshot_of(ours, theirs), gemm(32))[1] == "measured"
    edit_launches(monkeypatch, type(FIRST))  # in memory, which leaves the release's digest as it is
    assert answer(snapshot_of(ours))[1] == "measured"
    assert answer(snapshot_of(ours, theirs), gemm(32))[1] == "stale"


def test_another_releases_results_change_nothing_for_this_one():
    canary = {"code": "next", "source": "next", "node": "canary"}
    snapshot = snapshot_of(*tuned(10, 11, 12))
    for news in (
        tuned(30, 5, 12, **canary),
        [ran(FIRST, None, outcome="crashed", **canary)],
        [ran(FIRST, None, PROBE, stage="probe", outcome="wrong", reproduced=True, **canary)],
    ):
        assert answer(added(snapshot, *news)) == (FIRST, "measured", False)
    assert answer(added(snapshot, ran(THIRD, 5, **canary)))[:2] == (FIRST, "measured")


def test_a_revocation_and_a_bar_outlast_an_edit_and_only_the_bar_falls_to_a_fix(monkeypatch):
    wrong = ran(SECOND, None, PROBE, stage="probe", outcome="wrong", reproduced=True)
    snapshot = snapshot_of(*tuned(10, 11, 12), wrong).with_policy(Policy(frozenset({FIRST.id})))
    edit_sources(monkeypatch)
    assert barred(snapshot, "one") == barred(built(snapshot, FIRST, SECOND), "one") == {FIRST.id, SECOND.id}
    assert barred(built(snapshot, FIRST, SECOND, code="fixed"), "one") == {FIRST.id}
    edit_launches(monkeypatch, type(SECOND))
    assert barred(built(snapshot, SECOND), "one") == {FIRST.id}


@pytest.mark.parametrize(
    ("story", "stays"),
    [
        ("a:wrong a:ok", True),
        ("a:wrong b:ok", False),
        ("a:wrong b:wrong c:ok", True),
        ("a:wrong b:ok c:wrong b:ok", True),
    ],
)
def test_one_node_overrules_one_other_and_no_more(story, stays):
    words = [word.split(":") for word in story.split()]
    checks = [ran(FIRST, None, PROBE, stage="probe", node=n, outcome=o, reproduced=o == "wrong") for n, o in words]
    old = snapshot_of(*tuned(10, 11, 12))
    live = added(old, *checks)
    for snapshot in (live, old.under(live), old.under(added(old, checks[0])).under(live)):
        assert answer(snapshot)[0] == (SECOND if stays else FIRST)


def test_a_providers_fix_does_not_vouch_for_the_version_that_was_wrong():
    def of(version, time_us, problem=None, **fields):
        return result("theirs", time_us, problem, toolchain=f"one with {version}", **fields)

    snapshot = snapshot_of(of("v1", 1), of("v1", None, PROBE, stage="probe", outcome="wrong", reproduced=True))
    fixed = added(snapshot, of("v2", None, PROBE, stage="probe"), of("v2", 1, gemm(32)))
    assert [answer(fixed, gemm(m))[1] for m in (16, 32)] == ["stale", "measured"]
    assert others_passed(fixed, DEVICE.name, "one") == {other("theirs").id: ["v2"]}


def test_only_the_code_that_was_measured_may_be_launched(tmp_path):
    def code(key):
        made = Code(tmp_path, "one")
        made.__dict__["key"] = key
        return made

    snapshot = built(snapshot_of(*tuned(10, 11, 12, code="machine:file")), FIRST, code="another:compiler")
    measured, guess = select(snapshot, DEVICE, gemm()), select(snapshot, DEVICE, gemm(17))
    for selection in (measured, guess):
        selection.check_code(code("machine:renamed"))
        with pytest.raises(TilepickError, match="verified as"):
            selection.check_code(code("not:it"))
    with pytest.raises(TilepickError):
        measured.check_code(code("another:compiler"))


def test_a_search_that_was_cut_short_is_not_measured():
    snapshot = snapshot_of(ran(FIRST, 99, stage="screen"), result(VENDOR, 50, stage="screen"))
    assert answer(snapshot)[1:] == ("default", True)
    alone = snapshot_of(result(VENDOR, 50, stage="screen", protocol="cold-graph-1"))
    assert answer(alone)[1] == "default"
    assert answer(snapshot_of(result("a", 1, stage="screen", protocol="ckProfiler")))[1] == "measured"


@pytest.mark.parametrize(
    "policy", [Policy(toolchains={DEVICE.name: "two"}), Policy(libraries={(DEVICE.name, "ck"): frozenset({"ck-2"})})]
)
def test_a_stale_result_does_not_pass_a_workspace_limit_on_its_old_need(policy):
    snapshot = snapshot_of(result("a", 1, toolchain="one with ck-1", workspace_bytes=0))
    snapshot = snapshot.with_models({(DEVICE.name, "gemm"): refit(snapshot, DEVICE, "gemm")})
    frugal = Constraints(frozenset({"ck"}), max_workspace=0)
    assert select(snapshot, DEVICE, gemm(), frugal).source == "measured"
    assert answer(snapshot.with_policy(policy))[1] == "stale"
    with pytest.raises(NoInstance):
        select(snapshot.with_policy(policy), DEVICE, gemm(), frugal)


runs = st.builds(
    ran,
    st.sampled_from([FIRST, SECOND]),
    st.floats(1, 2),
    st.sampled_from([gemm(), PROBE]),
    code=st.sampled_from([None, "next"]),
    stage=st.sampled_from(["probe", "screen", "final", "final"]),
    outcome=st.sampled_from(["ok", "ok", "ok", "wrong", "crashed"]),
    node=st.sampled_from("ab"),
    reproduced=st.booleans(),
).map(lambda run: replace(run, source_hash="next") if run.code_hash == "next" else run)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(runs, max_size=10))
def test_what_is_measured_is_this_code_and_every_copy_of_a_snapshot_agrees(results):
    snapshot = Snapshot()
    for each in results:
        select(snapshot, DEVICE, gemm())  # so that anything derived from an earlier state would show
        snapshot = added(snapshot, each)
    selection = select(snapshot, DEVICE, gemm())
    if selection.source == "measured":
        timed = [each for each in results if (each.problem, each.instance) == (gemm(), selection.instance)]
        assert any(e.code_hash != "next" and e.time_us == pytest.approx(selection.time_us) for e in timed)
    for copy in (snapshot, snapshot.subset(DEVICE), snapshot.subset(DEVICE, [gemm().key])):
        assert select(load_snapshot(dump_snapshot(copy)), DEVICE, gemm()).to_json() == selection.to_json()
