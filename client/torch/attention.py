"""Attention, on tensors indexed as `scaled_dot_product_attention` indexes them: batch, head, token, dimension."""

from math import prod
from typing import Any, ClassVar

import torch
from torch._C._nn import scaled_dot_product_attention as torch_attention

from ...kernels.errors import FieldError
from ...kernels.ops.attention import Attention as AttentionProblem
from ...kernels.ops.attention.space import why_no_kernels
from ...kernels.ops.attention.torch_calls import Operands, Settings, attend, attend_with_lse, gradients
from ...kernels.problem import make_problem
from .launching import Call, dtype_name, layout_name
from .operators import HALF_DTYPES, NEEDS_GRADIENT, Operator, Options, Tensors
from .state import STATE

UNUSUAL = "it has dropout, or a causal mask over unequal lengths or beside a mask tensor"
_NARROW_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    kv_lengths: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    q_starts: torch.Tensor | None = None,
    kv_starts: torch.Tensor | None = None,
    seq_q: int | None = None,
    seq_kv: int | None = None,
    mask: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    q_scale: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    v_dim: int | None = None,
) -> torch.Tensor:
    """Masks align each sequence's last query with its last key. K and V may have fewer heads than Q.

    `kv_lengths` counts each sequence's keys. With a `page_table`, the first axis of K and V is a pool of pages.
    With `q_starts` the sequences are packed in a batch of one, and `seq_q` bounds their queries; likewise `kv_starts`
    and `seq_kv`, where there is no cache. With no `v`, the values are the first `v_dim` elements of the keys.
    """
    sinks, slopes = (None if each is None else each.float() for each in (sinks, slopes))
    indices = (kv_lengths, page_table, q_starts, kv_starts)
    given = Operands(q, k, v, *indices, mask, sinks, slopes, q_scale, k_scale, v_scale)
    settings = Settings(causal, window, scale, softcap, v_dim, seq_q, seq_kv)
    if given.has_only("kv_lengths", "page_table") and not (softcap or v_dim) and min(q.itemsize, k.itemsize) > 1:
        _check_cache(given, settings)
        return ATTENTION.call((q, k, v, kv_lengths, page_table), (causal, window, scale))
    _check(given, settings)
    return GENERAL.call(tuple(given), tuple(settings))


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Takes the place of PyTorch's, which still gets dropout, and causal calls with unequal lengths or a mask."""
    if not dropout_p and query.dim() == key.dim() == value.dim() == 4 and not query.is_nested:
        (_, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
        if (enable_gqa or heads == key_heads) and (not is_causal or (queries == keys and attn_mask is None)):
            if attn_mask is None:
                return ATTENTION.call((query, key, value, None, None), (is_causal, None, scale))
            return GENERAL.call(tuple(Operands(query, key, value, mask=attn_mask)), tuple(Settings(scale=scale)))
    result = torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if not torch.compiler.is_compiling():
        ATTENTION.count_left(UNUSUAL, (query, key, value, None, None), (is_causal, None, scale))
    return result


def _check_cache(given: Operands, settings: Settings) -> None:
    if given.page_table is not None and given.kv_lengths is None:
        raise FieldError("kv_lengths", "is required with a page_table")
    if settings.window is not None and settings.window < 1:
        raise FieldError("window", "must be at least 1")


def _check(given: Operands, settings: Settings) -> None:
    _check_cache(given, settings)
    packed, packed_keys = given.q_starts is not None, given.kv_starts is not None
    for field, wrong, message in (
        ("v_dim", (given.v is None) == (settings.v_dim is None), "takes the place of v; give one of the two"),
        ("softcap", (settings.softcap or 0) < 0, "must be positive"),
        ("q_starts", packed and given.q.shape[0] != 1, "needs a batch of one, in which the sequences are packed"),
        ("seq_q", packed and not settings.seq_q, "is required with q_starts"),
        ("seq_kv", packed_keys and not settings.seq_kv, "is required with kv_starts"),
        (
            "kv_starts",
            packed_keys != (packed and given.kv_lengths is None),
            "goes with q_starts, unless kv_lengths does",
        ),
        ("mask", packed and given.mask is not None, "does not go with q_starts"),
    ):
        if wrong:
            raise FieldError(field, message)
    for name, tensor, scale in zip("qkv", given[:3], given[-3:], strict=True):
        if (tensor is not None and tensor.itemsize == 1) != (scale is not None):
            raise FieldError(f"{name}_scale", f"is required for a {name} of 8 bits, and for no other")


class Attention(Operator):
    name = "attention"
    schema = (
        "Tensor q, Tensor k, Tensor v, Tensor? kv_lengths, Tensor? page_table, bool causal, int? window, float? scale"
    )
    operands: ClassVar[tuple[str, ...]] = ("q", "k", "v", "kv_lengths", "page_table")

    def unpack(self, arguments: Any) -> tuple[Operands, Settings]:
        count = min(len(self.operands), len(Operands._fields))
        return Operands(*arguments[:count]), Settings(*arguments[len(self.operands) :])

    def pytorch(self, *arguments: Any) -> Any:
        return attend(torch, *self.unpack(arguments))

    def limit(self, *arguments: Any) -> str | None:
        given, _ = self.unpack(arguments)
        q, k, v = given.q, given.k, given.k if given.v is None else given.v
        if q.dtype not in HALF_DTYPES and (q.dtype not in _NARROW_DTYPES or given.q_scale is None):
            return f"we have no attention in {q.dtype}"
        if not q.dim() == k.dim() == v.dim() == 4:
            return "its tensors do not have four axes"
        own_batch = given.page_table is not None or given.q_starts is not None or k.shape[0] == q.shape[0]
        return None if k.shape[:3] == v.shape[:3] and own_batch else "its keys or values are broadcast"

    def flops(self, *arguments: Any) -> int:
        q, k, v, *_ = arguments
        flops: int = 2 * prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + (k if v is None else v).shape[-1])
        return flops

    def output(self, *arguments: Any) -> Any:
        given, settings = self.unpack(arguments)
        q, width = given.q, settings.v_dim if given.v is None else given.v.shape[3]
        return _empty((*q.shape[:3], width), q, torch.bfloat16 if q.itemsize == 1 else q.dtype)

    def describe(self, output: Any, *arguments: Any) -> Call:
        return _describe(*self.unpack(arguments), {"out": output})

    def _train(self, tensors: Tensors, options: Options) -> Any:
        """As for any operator, but the forward pass that has to have a winner is the one with a log-sum-exp."""
        given, settings = self.unpack((*tensors, *options))
        plain = given.has_only("q_starts", "kv_starts") and not settings.softcap
        if not plain or (plan := WITH_LSE._plan(tuple(given), tuple(settings))) is None:
            return self.leave(NEEDS_GRADIENT, tensors, options)
        if plan.launcher is not None or (plan.problem is not None and STATE.recordings):
            return _WithGradients.apply(*given[:3], given.q_starts, given.kv_starts, settings)
        self._count(plan, tensors, options)
        return self.pytorch(*tensors, *options)


_TENSORS = "Tensor q, Tensor k, " + ", ".join(f"Tensor? {name}" for name in Operands._fields[2:])
_SETTINGS = "bool causal, int? window, float? scale, float? softcap, int? v_dim, SymInt? seq_q, SymInt? seq_kv"


class GeneralAttention(Attention):
    """With every operand. `attention` keeps its short schema, which costs an eager call less."""

    name = "general_attention"
    schema = f"{_TENSORS}, {_SETTINGS}"
    operands: ClassVar[tuple[str, ...]] = Operands._fields


class AttentionWithLse(GeneralAttention):
    name = "attention_with_lse"
    returns = "Tensor[]"

    def pytorch(self, *arguments: Any) -> Any:
        return list(attend_with_lse(torch, *self.unpack(arguments)))

    def output(self, *arguments: Any) -> Any:
        return [super().output(*arguments), arguments[0].new_empty(arguments[0].shape[:3], dtype=torch.float32)]

    def describe(self, output: Any, *arguments: Any) -> Call:
        return _describe(*self.unpack(arguments), dict(zip(("out", "lse"), output, strict=True)), lse=True)


class AttentionGradients(GeneralAttention):
    """Those of Q, K and V."""

    name = "attention_gradients"
    schema = f"{_TENSORS}, Tensor out, Tensor lse, Tensor d_out, {_SETTINGS}"
    returns = "Tensor[]"
    operands = (*Operands._fields, "out", "lse", "d_out")

    def _results(self, arguments: Any) -> dict[str, torch.Tensor]:
        return dict(list(zip(self.operands, arguments, strict=False))[-3:])

    def pytorch(self, *arguments: Any) -> Any:
        return list(gradients(torch, *self.unpack(arguments), **self._results(arguments)))

    def flops(self, *arguments: Any) -> int:
        return super().flops(*arguments) * 5 // 2

    def output(self, *arguments: Any) -> Any:
        return [_empty(each.shape, self._results(arguments)["out"], each.dtype) for each in arguments[:3]]

    def describe(self, output: Any, *arguments: Any) -> Call:
        results = self._results(arguments) | dict(zip(("d_q", "d_k", "d_v"), output, strict=True))
        return _describe(*self.unpack(arguments), results, direction="backward")


ATTENTION, GENERAL, WITH_LSE, GRADIENTS = Attention(), GeneralAttention(), AttentionWithLse(), AttentionGradients()


class _WithGradients(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, q: Any, k: Any, v: Any, q_starts: Any, kv_starts: Any, settings: Settings) -> Any:
        given = Operands(q, k, v, q_starts=q_starts, kv_starts=kv_starts)
        # So the backward pass is one problem, whoever wins this one.
        out, lse = WITH_LSE._run(tuple(given), tuple(settings), exact_strides=True)
        context.save_for_backward(q, k, v, q_starts, kv_starts, out, lse)
        context.settings = settings
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, d_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, q_starts, kv_starts, out, lse = context.saved_tensors
        if d_out.stride() != out.stride():
            d_out = torch.empty_like(out).copy_(d_out)
        given = Operands(q, k, v, q_starts=q_starts, kv_starts=kv_starts)
        results = GRADIENTS.call((*given, out, lse, d_out), tuple(context.settings))
        if q_starts is not None:  # tokens that no sequence has were left unwritten
            for result, starts in zip(results, (q_starts, kv_starts, kv_starts), strict=True):
                tokens = torch.arange(result.shape[2], device=result.device).unsqueeze(-1)
                result.masked_fill_((tokens < starts[0]) | (tokens >= starts[-1]), 0)
        return *results, None, None, None


def _empty(shape: Any, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Packed in the layout of `like`, as PyTorch's results are."""
    _, heads, tokens, width = shape
    if layout_name(like) == "bhsd":
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty_strided(shape, (tokens * heads * width, width, heads * width, 1), dtype=dtype)


def _describe(given: Operands, settings: Settings, results: dict[str, torch.Tensor], **more: Any) -> Call:
    q, k, v = given[:3]
    views = {name: tensor for name, tensor in (given._asdict() | results).items() if tensor is not None}
    fields: dict[str, Any] = dict(zip(("batch", "heads", "seq_q", "head_dim"), q.shape, strict=True)) | more
    fields |= {"kv_heads": k.shape[1], "seq_kv": k.shape[2], "v_dim": settings.v_dim if v is None else v.shape[3]}
    fields |= {"dtype": dtype_name(q.dtype), "kv_dtype": dtype_name(k.dtype), "layout": layout_name(views["out"])}
    fields |= {"causal": settings.causal, "window": settings.window, "scale": settings.scale}
    fields |= {"softcap": settings.softcap or 0, "sinks": "sinks" in views, "alibi": "slopes" in views}
    fields["latent"] = v is None
    for name in [name for name in views if name.removeprefix("d_") in ("q", "k", "v", "out")]:
        views[name] = views[name].transpose(1, 2)
        if name in ("q", "k", "v"):
            axes = zip(("batch", "token", "head"), views[name].stride(), strict=False)
            fields |= {f"{name}_{axis}_stride": stride for axis, stride in axes}
    for name in [name for name in views if name.endswith("_scale")]:
        views[name] = views[name].view(1) if views[name].numel() == 1 else views[name]
        fields["scaling"] = "head" if views[name].numel() > 1 else "tensor"
    if given.mask is not None:
        views["mask"] = _unexpanded(given.mask)
        fields |= _mask_fields(views["mask"])
    problem = make_problem("attention", fields | _length_fields(given, settings))
    assert isinstance(problem, AttentionProblem)
    if reason := why_no_kernels(problem):
        raise FieldError("head_dim", reason)
    return Call(problem, views, pools=() if given.page_table is None else ("k", "v"))


def _length_fields(given: Operands, settings: Settings) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if given.kv_lengths is not None:
        fields["kv_cache"] = "padded"
    if (table := given.page_table) is not None:
        if given.kv_lengths is None or table.dim() != 2:
            raise FieldError("page_table", "must have two axes, and go with kv_lengths")
        page_size = given.k.shape[2]
        fields |= {"kv_cache": "paged", "page_size": page_size, "seq_kv": table.shape[1] * page_size}
        fields["table_stride"] = table.stride(0) if len(table) > 1 else None
    if given.q_starts is not None:
        batch = given.q_starts.numel() - 1
        fields |= {"varlen": True, "batch": batch}
        for name, longest, tensor in (("q", settings.seq_q, given.q), ("kv", settings.seq_kv, given.k)):
            if getattr(given, f"{name}_starts") is not None:
                # A looser bound lets the tensor have tokens past the last sequence.
                tokens = tensor.shape[2]
                fields |= {f"{name}_tokens": tokens, f"seq_{name}": max(longest or tokens, -(-tokens // max(batch, 1)))}
    return fields


def _unexpanded(mask: torch.Tensor) -> torch.Tensor:
    """With four axes, of which those that repeat one element have a size of one."""
    if mask.dim() > 4:
        raise FieldError("mask", "has more than four axes")
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:3])]


def _mask_fields(mask: torch.Tensor) -> dict[str, Any]:
    outer = [axis for axis in range(3) if mask.shape[axis] > 1]
    return {
        "mask": "bool" if mask.dtype == torch.bool else "additive",
        "mask_axes": "".join("bhq"[axis] for axis in outer) + "k",
        "mask_stride": mask.stride(outer[-1]) if outer else None,
    }
