"""The fields of attention's examples and probes."""

from collections.abc import Iterator
from typing import Any

Fields = dict[str, Any]

MIN_SCALE, MAX_SCALE = 1e-12, 1e6

_PREFILL: Fields = {"seq_q": 128, "seq_kv": 128, "heads": 4, "kv_heads": 2, "causal": True, "dtype": "bf16"}
_DECODE: Fields = _PREFILL | {"batch": 2, "seq_q": 1, "page_size": 16}
EXAMPLES = (
    _PREFILL | {"head_dim": 128},
    _PREFILL | {"head_dim": 64, "dtype": "fp16", "batch": 3, "varlen": True, "lse": True, "window": 48},
    _DECODE | {"head_dim": 256},
    _DECODE | {"head_dim": 128, "seq_q": 9, "varlen": True, "kv_dtype": "fp8", "sinks": True},
    _DECODE | {"head_dim": 576, "v_dim": 512, "kv_heads": 1, "latent": True},
    _PREFILL | {"head_dim": 72, "causal": False, "softcap": 30, "alibi": True, "mask": "additive"},
    _PREFILL | {"head_dim": 128, "direction": "backward"},
)

_SHAPES: tuple[Fields, ...] = (
    # More queries than keys, so the first rows are fully masked.
    {"batch": 1, "seq_q": 203, "seq_kv": 139, "heads": 2, "kv_heads": 1, "causal": True},
    {"batch": 3, "seq_q": 3, "seq_kv": 531, "heads": 6, "kv_heads": 2, "layout": "bhsd"},
    # A large scale makes the row maxima move, and with them the earlier sums.
    {"batch": 2, "seq_q": 67, "seq_kv": 405, "heads": 1, "window": 151, "scale": 2},
    {"batch": 1, "seq_q": 1, "seq_kv": 1, "heads": 1},
    # The ends of the scale's range. A mask that is a large negative score fails under the smaller.
    {"batch": 1, "seq_q": 35, "seq_kv": 277, "heads": 1, "causal": True, "scale": MIN_SCALE},
    {"batch": 1, "seq_q": 35, "seq_kv": 277, "heads": 1, "causal": True, "scale": MAX_SCALE},
)
_PAGE_SIZES = (16, 64, 256, 1, 16, 128)
_MASK_AXES = ("bqk", "bhqk", "bk", "bqk", "qk", "qk")


def probe_fields(spec: Any) -> Iterator[Fields]:
    backward = spec.direction == "backward"
    # The backward pass has no maxima to move, and under an extreme scale its weights would all vanish.
    for shape, page_size, mask_axes in zip(_SHAPES[: 4 if backward else None], _PAGE_SIZES, _MASK_AXES, strict=False):
        fields = shape | {name: getattr(spec, name) for name in spec.compiled}
        if backward and "scale" in fields:
            fields["scale"] = 0.05
        if spec.kv_cache == "paged":
            fields["page_size"] = page_size
        if spec.varlen:
            fields["q_tokens"] = max(shape["seq_q"], shape["batch"] * shape["seq_q"] * 3 // 5)
        if spec.varlen and spec.kv_cache == "none":
            fields["kv_tokens"] = max(shape["seq_kv"], shape["batch"] * shape["seq_kv"] * 4 // 7)
        if spec.scaled:
            fields["scaling"] = "head"
        if spec.mask != "none":
            fields["mask_axes"] = mask_axes
        yield fields
