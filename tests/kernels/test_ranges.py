from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilepick.kernels.errors import FieldError
from tilepick.kernels.folding import fold, fold_calls, widened
from tilepick.kernels.problem import operations, parse_key
from tilepick.kernels.ranges import MAX_TIMED, ProblemRange, make_tunable, parse_tunable

LAYER = "n=64,k=128,dtype=bf16"
HEADS = "heads=4,head_dim=64,dtype=bf16"


def test_every_spelling_of_a_range_has_one_key():
    spellings = [f"gemm:m=1..512,{LAYER}", f"gemm:{LAYER},m=01..512,lda=128,layout=rcr,stride_a=128*m"]
    assert {parse_tunable(key).key for key in spellings} == {spellings[0]}
    assert parse_tunable(f"gemm:m=7..7,{LAYER}") == parse_key(f"gemm:m=7,{LAYER}")
    assert parse_tunable(f"gemm:m=1..16..512,{LAYER}").bounds.key == spellings[0]


def test_a_stride_that_is_packed_only_at_the_largest_size_is_kept():
    tuned = parse_tunable(f"gemm:m=8..512,{LAYER},layout=crr,lda=512")
    assert tuned.at((16,)).lda == 512
    assert parse_key(f"gemm:m=16,{LAYER},layout=crr") not in tuned


def test_fields_follow_a_size():
    tuned = parse_tunable(f"attention:seq_q=1..512,seq_kv=seq_q,{HEADS},k_token_stride=64,k_head_stride=64*seq_q")
    inside = parse_key(f"attention:seq_q=37,seq_kv=37,{HEADS},k_token_stride=64,k_head_stride={64 * 37}")
    assert tuned.sizes_of(inside) == (37,)
    assert inside.replace(seq_q=36) not in tuned
    assert inside.replace(k_head_stride=64 * 512) not in tuned
    assert parse_tunable(tuned.key) == tuned


def test_a_problem_with_a_shorter_spelling_is_still_inside():
    tuned = parse_tunable(f"attention:batch=1..8,seq_q=1,seq_kv=1..512,{HEADS},window=128")
    assert tuned.sizes_of(parse_key(f"attention:seq_q=1,seq_kv=100,{HEADS}")) == (1, 100)
    assert parse_key(f"attention:seq_q=1,seq_kv=200,{HEADS}") not in tuned


@pytest.mark.parametrize(
    ("key", "field"),
    [
        ("gemm:m=1,n=1..64,k=128,dtype=bf16", "n"),
        (f"gemm:m=512..1,{LAYER}", "m"),
        (f"gemm:m=0..8,{LAYER}", "m"),
        (f"gemm:m=1..,{LAYER}", "m"),
        (f"gemm:m=1..{1 << 37},{LAYER}", "m"),
        ("gemm:m=1..64,n=m,k=128,dtype=bf16", "n"),
        (f"gemm:m=1..64,{LAYER},rows=m", "rows"),
        (f"attention:batch=1..8,seq_q=1..8,seq_kv=1..8,{HEADS}", "seq_kv"),
    ],
)
def test_a_bad_range_names_its_field(key, field):
    with pytest.raises(FieldError) as refusal:
        parse_tunable(key)
    assert refusal.value.field == field


@pytest.mark.parametrize("op", operations())
def test_each_size_that_an_operation_declares_can_range(op):
    example = operations()[op].examples()[0]
    for name in example.ranging:
        if (size := getattr(example, name)) is not None:
            tuned = make_tunable(op, {**example.fields, name: f"{size}..{4 * size}"})
            assert isinstance(tuned, ProblemRange)
            assert tuned.sizes_of(example) == (size,)
            assert tuned.specialisation == example.specialisation


def decode(length, batch=1):
    """As Transformers' cache lies in memory."""
    strides = f"k_token_stride=64,k_head_stride={64 * length},q_token_stride=768"
    return parse_key(f"attention:batch={batch},seq_q=1,seq_kv={length},{HEADS},{strides}")


def test_a_models_calls_fold_into_ranges_once_some_layer_has_had_several_sizes():
    linear = [parse_key(f"gemm:m={m},{LAYER}") for m in (1, 24)]
    head = parse_key("gemm:m=1,n=999,k=128,dtype=bf16")
    prefill = parse_key(f"attention:seq_q=24,seq_kv=24,{HEADS},causal=true,q_token_stride=768")
    assert fold_calls(Counter([*linear, prefill, decode(25)])) == Counter([*linear, prefill, decode(25)])
    folded = fold_calls(Counter([*linear, head, prefill, *map(decode, range(25, 30))]))
    assert list(folded.values()) == [2, 1, 1, 5] and head in folded
    ranges = [each for each in folded if isinstance(each, ProblemRange)]
    for unseen in (linear[0].replace(m=77), prefill.replace(seq_q=77, seq_kv=77), decode(101)):
        assert any(unseen in each for each in ranges)


@given(st.sets(st.tuples(st.integers(1, 64), st.integers(2, 20_000)), min_size=1, max_size=12))
@settings(max_examples=30, deadline=None)
def test_folding_loses_no_call(sizes):
    calls = Counter(decode(length, batch) for batch, length in sizes)
    folded = fold_calls(calls)
    assert folded.total() == calls.total()
    assert all(p in folded or any(p in each for each in folded if isinstance(each, ProblemRange)) for p in calls)
    assert all(parse_tunable(each.key) == each for each in folded)


def test_a_range_is_widened_only_where_a_size_lies_outside_and_only_for_its_own_layer():
    (known,) = fold([decode(length, batch) for length in (30, 31) for batch in (2, 3)])
    assert known.axes == {"batch": (1, 4), "seq_kv": (1, 128)}
    assert widened(known, decode(129, 2)).axes == {"batch": (1, 4), "seq_kv": (1, 1024)}
    assert widened(known, decode(129).replace(heads=2)) is None


def test_a_ladder_has_no_more_sizes_than_may_be_timed():
    ladder = parse_tunable(f"attention:batch=1..256,seq_q=1,seq_kv=1..100..100000,{HEADS}").ladder
    assert 40 < len(list(ladder.points())) <= MAX_TIMED and {1, 100, 100_000} < set(ladder.axes["seq_kv"])
