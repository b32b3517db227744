"""What stands between the QKV projection and attention over a paged cache."""

from typing import Any

import torch

from ...kernels.errors import FieldError
from ...kernels.ops.kv_write.baselines import write
from ...kernels.ops.norm.problem import DEFAULT_EPS
from ...kernels.problem import make_problem
from .launching import Call, dtype_name
from .operators import HALF_DTYPES, Operator


def kv_write(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    positions: torch.Tensor | None = None,
    cos_sin: torch.Tensor | None = None,
    pairs: bool = False,
    q_weight: torch.Tensor | None = None,
    k_weight: torch.Tensor | None = None,
    eps: float = DEFAULT_EPS,
    plus_one: bool = False,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Normalise and rotate each head of Q and K, write K and V to their slots of the caches, and return Q.

    Q, K and V are indexed by token, head and dimension, and the caches by page, token, head and dimension.
    """
    for field, wrong, message in (
        ("cos_sin", (positions is None) != (cos_sin is None), "goes with positions"),
        ("k_weight", (q_weight is None) != (k_weight is None), "goes with q_weight"),
        ("k_scale", (k_cache.itemsize == 1) != (k_scale is not None), "is required for 8 bits, and for no other cache"),
        ("v_scale", (v_cache.itemsize == 1) != (v_scale is not None), "is required for 8 bits, and for no other cache"),
    ):
        if wrong:
            raise FieldError(field, message)
    tensors = (q, k, v, k_cache, v_cache, slots, positions, cos_sin, q_weight, k_weight, k_scale, v_scale)
    result: torch.Tensor = KV_WRITE.call(tensors, (plus_one, eps, pairs))
    if not torch.compiler.is_compiling():  # as after any change in place
        torch.autograd.graph.increment_version((k_cache, v_cache))
    return result


class KvWrite(Operator):
    name = "kv_write"
    schema = (
        "Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor? positions, "
        "Tensor? cos_sin, Tensor? q_weight, Tensor? k_weight, Tensor? k_scale, Tensor? v_scale, "
        "bool plus_one, float eps, bool pairs"
    )
    operands = (
        "q", "k", "v", "k_cache", "v_cache", "slots",
        "positions", "cos_sin", "q_weight", "k_weight", "k_scale", "v_scale",
    )  # fmt: skip

    def pytorch(self, *arguments: Any) -> Any:
        return write(torch, dict(zip(self.operands, arguments, strict=False)), *arguments[-3:])

    def limit(self, *arguments: Any) -> str | None:
        q, k, v, k_cache, v_cache, *_ = arguments
        if q.dtype not in HALF_DTYPES:
            return f"we write no cache from {q.dtype}"
        regular = q.dim() == k.dim() == v.dim() == 3 and k_cache.dim() == v_cache.dim() == 4
        return None if regular else "Q, K and V do not have three axes, or the caches four"

    def output(self, *arguments: Any) -> Any:
        return arguments[0].new_empty(arguments[0].shape)

    def describe(self, output: Any, *arguments: Any) -> Call:
        views = {name: each for name, each in zip(self.operands, arguments, strict=False) if each is not None}
        views |= {name: each.reshape(-1) for name, each in views.items() if name.endswith("_scale")}
        (plus_one, eps, pairs), q, cache = arguments[-3:], views["q"], views["k_cache"]
        fields: dict[str, Any] = dict(zip(("tokens", "heads", "head_dim"), q.shape, strict=True))
        fields |= {
            "kv_heads": views["k"].shape[1],
            "page_size": cache.shape[1],
            "dtype": dtype_name(q.dtype),
            "eps": eps,
        }
        fields["kv_dtype"] = None if cache.dtype == q.dtype else dtype_name(cache.dtype)
        fields["norm"] = "none" if "q_weight" not in views else "plus_one" if plus_one else "rms"
        fields["rotary"] = "none" if "cos_sin" not in views else "pairs" if pairs else "halves"
        fields["rotary_dim"] = views["cos_sin"].shape[-1] if "cos_sin" in views else None
        fields |= {f"{name}_token_stride": views[name].stride(0) for name in "qkv"}
        axes = zip(("page", "token", "head"), cache.stride(), strict=False)
        fields |= {f"cache_{axis}_stride": stride for axis, stride in axes}
        return Call(make_problem("kv_write", fields), views | {"out": output}, pools=("k_cache", "v_cache", "cos_sin"))


KV_WRITE = KvWrite()
