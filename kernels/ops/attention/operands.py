"""What every attention kernel, references included, is told of a problem's tensors."""

from collections.abc import Iterable
from functools import lru_cache

from ...arithmetic import maximum
from ...dtypes import DTYPES
from ...instance import Trait
from ...launch import Argument, Pointer, reciprocal
from .problem import Attention, Axes

HALF_TYPES = ("fp16", "bf16")
NARROW_TYPES = ("fp8", "fp8_fnuz")


def operand_members(spec: Attention) -> dict[str, Trait]:
    types = {"Q": spec.dtype, "KV": spec.type_of("k"), "Out": spec.out_type}
    types["Mask"] = spec.out_type if spec.mask == "additive" else "bool"
    return {
        **{name: str(DTYPES[dtype].cpp) for name, dtype in types.items()},
        "head_dim": spec.head_dim,
        "v_dim": spec.width("v"),
        "varlen": spec.varlen,
        "cached": spec.kv_cache != "none",
        "paged": spec.kv_cache == "paged",
        "latent": spec.latent,
        "lse": spec.lse,
        "capped": spec.softcap > 0,
        "sinks": spec.sinks,
        "alibi": spec.alibi,
        "masked": spec.mask != "none",
        "additive": spec.mask == "additive",
    }


def has_known_types(spec: Attention) -> bool:
    """16 bits throughout, or an 8-bit cache under queries of 16 bits or of its own type."""
    q, kv, out = spec.dtype, spec.type_of("k"), spec.out_type
    return out in HALF_TYPES and (q == kv == out or (kv in NARROW_TYPES and q in (kv, out)))


def size_arguments(problem: Attention) -> dict[str, Argument]:
    before, after = problem.reach
    sizes: dict[str, Argument] = {
        name: getattr(problem, name) for name in ("batch", "seq_q", "seq_kv", "heads", "group")
    }
    sizes |= {"tokens": problem.sizes("q").token, "before": before, "after": after}
    if problem.kv_cache == "paged":
        page_size = problem.sizes("k").token
        sizes |= {"page_size": page_size, "by_page": reciprocal(page_size), "table_ld": problem.table_ld}
    if problem.scaled:
        sizes |= {"scale_head": int(problem.scaling == "head"), "v_scale": Pointer(f"{problem.scaled[-1]}_scale")}
    if problem.mask != "none":
        batch, heads, queries, _ = problem.mask_shape
        strides = {"b": heads * queries, "h": queries, "q": 1}
        for name, axis in zip(("mask_batch", "mask_head", "mask_token"), "bhq", strict=True):
            sizes[name] = strides[axis] if axis in problem.mask_axes else 0
        sizes |= {"mask_ld": problem.mask_ld, "mask_rows": batch * heads * queries}
    return sizes


def small_tensors(problem: Attention) -> dict[str, Argument]:
    """The addresses of all but Q, K, V, the output and their gradients."""
    names = [tensor.name for tensor in problem.tensors()]
    return {name: Pointer(name) for name in names if name.removeprefix("d_") not in ("q", "k", "v", "out")}


def tensor_of(problem: Attention, name: str) -> str:
    return "k" if name == "v" and problem.latent else name


def strided(problem: Attention, names: Iterable[str], **renamed: str) -> dict[str, Argument]:
    """The address and strides of each operand, under its own name or the keyword that gives it."""
    arguments: dict[str, Argument] = {}
    for alias, name in ({name: name for name in names} | renamed).items():
        arguments[alias] = Pointer(tensor_of(problem, name))
        arguments |= {f"{alias}_{axis}": step for axis, step in zip(Axes._fields, problem.strides(name), strict=True)}
    return arguments


@lru_cache(maxsize=64)
def unreachable(problem: Attention) -> str | None:
    """What rules out every instance. A selection asks for each of them."""
    if any(stride % 8 for name in "qkv" for stride in problem.strides(name)):
        return "it needs the strides of Q, K and V to be multiples of 8 elements"
    tokens = [problem.strides(name).token for name in ("qkv" if problem.direction == "backward" else "kv")]
    if maximum(*tokens) >= 1 << 31:
        return "it needs fewer than 2^31 elements from one token to the next"
    if maximum(*problem.sizes("q"), problem.sizes("k").token, problem.seq_q, problem.seq_kv) >= 1 << 28:
        return "it counts in 32 bits, and takes fewer than 2^28 tokens"
    return None
