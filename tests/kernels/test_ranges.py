import pytest

from tilepick.kernels.errors import FieldError
from tilepick.kernels.problem import operations, parse_key
from tilepick.kernels.ranges import ProblemRange, make_tunable, parse_tunable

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
