import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.selecting import DEVICE, added, gemm, other, result, snapshot_of
from tilepick.dispatcher.predictor.fitting import refit
from tilepick.dispatcher.ranking import rankings
from tilepick.dispatcher.results import Results
from tilepick.dispatcher.selection import select
from tilepick.dispatcher.snapshot import Policy, Snapshot
from tilepick.dispatcher.storage import dump_snapshot, load_snapshot
from tilepick.kernels.errors import TilepickError

PROBLEMS = [gemm(1), gemm(2)]
measurements = st.builds(
    result,
    st.sampled_from("abc"),
    st.floats(1, 2),
    st.sampled_from(PROBLEMS),
    device=st.sampled_from([DEVICE.name, DEVICE.family.name, "gfx942-80"]),
    stage=st.sampled_from(["screen", "final", "import"]),
    outcome=st.sampled_from(["ok", "ok", "ok", "wrong", "crashed"]),
    toolchain=st.sampled_from(["one", "two"]),
    reproduced=st.booleans(),
)


def ranked(snapshot):
    return [rankings(snapshot, DEVICE, problem) for problem in PROBLEMS]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(measurements, max_size=12), st.randoms())
def test_replicas_converge_whatever_the_order_and_the_repeats(results, chance):
    numbered = list(enumerate(results, 1))
    whole = Snapshot().with_results(Results.of(numbered))
    pieces, stream = Snapshot(), chance.sample(numbered * 2, 2 * len(numbered))
    for start in range(0, len(stream), 3):
        ranked(pieces)  # so that anything derived from an earlier state would show
        pieces = pieces.with_results(Results.of(stream[start : start + 3]))
    assert (pieces.version, pieces.count) == (whole.version, len(results))
    assert dump_snapshot(pieces) == dump_snapshot(whole)
    assert ranked(pieces) == ranked(whole) == ranked(load_snapshot(dump_snapshot(whole.subset(DEVICE))))


def test_an_update_leaves_the_old_snapshot_and_other_problems_alone():
    old = snapshot_of(result("a", 2, gemm(1)), result("b", 3, gemm(2)))
    stamps = [old.stamp(DEVICE, problem.key) for problem in PROBLEMS]
    new = added(old, result("b", 1, gemm(1)))
    assert [select(each, DEVICE, gemm(1)).instance.name for each in (old, new)] == ["a", "b"]
    assert [new.stamp(DEVICE, p.key) == stamp for p, stamp in zip(PROBLEMS, stamps, strict=True)] == [False, True]
    revoked = new.with_policy(Policy(frozenset({other("b").id})))
    assert revoked.stamp(DEVICE, gemm(2).key) != stamps[1]
    assert len({old.version, new.version, revoked.version}) == 3


def test_a_stored_snapshot_predicts_the_same_and_takes_more_results():
    snapshot = snapshot_of(*(result(other(f"{m}", traits={"block_m": m}), m, gemm(m)) for m in (1, 16, 64)))
    snapshot = snapshot.with_models({(DEVICE.name, "gemm"): refit(snapshot, DEVICE, "gemm")})
    loaded = load_snapshot(dump_snapshot(snapshot))
    assert loaded.version == snapshot.version
    assert select(loaded, DEVICE, gemm(128)).to_json() == select(snapshot, DEVICE, gemm(128)).to_json()
    assert select(added(loaded, result("new", 1, gemm(128))), DEVICE, gemm(128)).source == "measured"


def test_a_cut_or_a_flipped_bit_anywhere_is_noticed():
    stored = dump_snapshot(snapshot_of(result("a", 1)))
    for place, byte in enumerate(stored):
        for damaged in (stored[:place], stored[:place] + bytes([byte ^ 0x40]) + stored[place + 1 :]):
            with pytest.raises(TilepickError):
                load_snapshot(damaged)


def test_a_newer_format_and_another_kind_of_file_are_named():
    snapshot = snapshot_of(result("a", 1))
    stored = dump_snapshot(snapshot)
    with pytest.raises(TilepickError, match="newer release"):
        load_snapshot(stored[:8] + struct.pack("<I", 2) + stored[12:])
    with pytest.raises(TilepickError, match="model, not a snapshot"):
        load_snapshot(refit(snapshot, DEVICE, "gemm").to_bytes())


def test_the_changed_keys_are_found_after_one_update_or_several():
    first = snapshot_of(result("a", 1), result("a", 1, gemm(8)))
    second = added(first, result("a", 2, gemm(8)), result("a", 2, gemm(9)))
    third = added(second, result("a", 3, gemm(10)))
    assert second.changed_since(first) == {gemm(8).key, gemm(9).key}
    assert third.changed_since(first) == {gemm(m).key for m in (8, 9, 10)}
    assert load_snapshot(dump_snapshot(third)).changed_since(second) == {gemm(10).key}


@pytest.mark.parametrize(
    ("instance", "fields", "kept"),
    [("a", {}, True), ("a", {"toolchain": "two"}, False), ("a", {"stage": "screen"}, False), ("b", {}, False)],
)
def test_what_was_derived_outlasts_a_new_node_that_only_repeats_a_trusted_one(instance, fields, kept):
    earlier = snapshot_of(result("a", 1, node="old"), result("b", 1, node="revoked"))
    earlier = earlier.with_policy(Policy(revoked_nodes=frozenset(["revoked"])))
    earlier.verdicts(DEVICE.name)
    later = added(earlier, result(instance, 1, gemm(8), node="new", **fields))
    assert (later.derived is earlier.derived) == kept
