"""Attention and its gradients in PyTorch's operators. Nothing waits for the device, so a graph can capture them.

Tensors are indexed by batch, head, token and dimension.
"""

from typing import Any, NamedTuple


class Operands(NamedTuple):
    """Named as the problem's tensors are. Latent keys have no `v`."""

    q: Any
    k: Any
    v: Any = None
    kv_lengths: Any = None
    page_table: Any = None
    q_starts: Any = None
    kv_starts: Any = None
    mask: Any = None
    sinks: Any = None
    slopes: Any = None
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None

    def has_only(self, *names: str) -> bool:
        """Beside Q, K and V."""
        extras = zip(self._fields[3:], self[3:], strict=True)
        return self.v is not None and all(tensor is None or name in names for name, tensor in extras)


class Settings(NamedTuple):
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    v_dim: int | None = None  # of latent keys
    seq_q: int | None = None  # bounds on the lengths of packed sequences
    seq_kv: int | None = None


def attend(torch: Any, given: Operands, settings: Settings, out_dtype: Any = None) -> Any:
    """By `scaled_dot_product_attention` where it can take the scores' terms, as a mask that is spelled out."""
    q, k, v = given[:3]
    sdpa = torch._C._nn.scaled_dot_product_attention
    options = {"scale": settings.scale, "enable_gqa": _shares_heads(given)}
    if settings.softcap or given.sinks is not None:
        return spelled_out(torch, given, settings, out_dtype)[0]
    causal = True if settings.causal and q.shape[-2] > 1 else False  # noqa: SIM210 (a symbolic size compares to no bool)
    if given.has_only("mask") and (not causal or given.mask is None) and _is_square(given, settings):
        return sdpa(q, k, v, given.mask, is_causal=causal, **options)
    dense = _Dense(torch, given, settings, out_dtype)
    # What a row with no key gives depends on the back end, so it sees all and is cleared afterwards.
    blind = ~dense.visible.any(-1, keepdim=True)
    if dense.bias is None:
        mask = dense.visible | blind
    else:
        mask = dense.bias.where(dense.visible, -torch.inf).masked_fill(blind, 0).to(dense.q.dtype)
    return dense.of_queries(sdpa(dense.q, dense.k, dense.v, mask, **options).masked_fill(blind, 0))


def spelled_out(torch: Any, given: Operands, settings: Settings, out_dtype: Any = None) -> tuple[Any, Any]:
    """The output and the log-sum-exp, through a matrix of all the scores."""
    dense = _Dense(torch, given, settings, out_dtype)
    scores = dense.scores()
    if given.sinks is not None:
        scores = torch.cat([scores, given.sinks.to(scores.dtype).view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)[..., : dense.k.shape[-2]]
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(blind, -torch.inf)
    out = dense.ungrouped(dense.grouped(weights.to(dense.v.dtype)) @ dense.v)
    return dense.of_queries(out), dense.of_queries(lse).squeeze(-1)


def attend_with_lse(torch: Any, given: Operands, settings: Settings) -> tuple[Any, Any]:
    """By the operator that PyTorch trains with, where it has one."""
    aten, (q, k, v), scale = torch.ops.aten, given[:3], settings.scale
    causal = settings.causal and q.shape[2] > 1
    match _trainer(torch, given, settings):
        case "cpu":
            results = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
        case "cudnn":
            results = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)
        case "flash":
            results = flash(torch, given, settings)
        case _:
            results = spelled_out(torch, given, settings)
    return results[0], results[1].reshape(q.shape[:3])


def gradients(torch: Any, given: Operands, settings: Settings, out: Any, lse: Any, d_out: Any) -> tuple[Any, ...]:
    """Of Q, K and V, given the forward pass's results."""
    aten, (q, k, v), scale = torch.ops.aten, given[:3], settings.scale
    causal = settings.causal and q.shape[2] > 1
    trainer = _trainer(torch, given, settings)
    if trainer == "cpu":
        call = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return tuple(call(d_out, q, k, v, out, lse, 0.0, causal, scale=scale))
    if trainer is None:
        return _spelled_out_gradients(torch, given, settings, out, lse, d_out)
    seed = q.new_empty((), dtype=torch.int64)  # of the dropout, which is off
    if trainer == "cudnn":
        rest = (seed, seed, None, None, None, q.shape[2], k.shape[2], 0.0, causal)
        call = aten._scaled_dot_product_cudnn_attention_backward
        return tuple(call(d_out, q, k, v, out, lse.unsqueeze(-1), *rest, scale=scale))
    packed = given.q_starts is not None
    operands = [_for_flash(each, packed) for each in (d_out, q, k, v, out)]
    sizes, options = _flash_arguments(given, settings)
    state = q.new_empty(2, dtype=torch.uint64)
    results = aten._flash_attention_backward(*operands, lse[0] if packed else lse, *sizes, state, seed, **options)
    return tuple(_from_flash(each, packed) for each in results)


def flash(torch: Any, given: Operands, settings: Settings) -> tuple[Any, Any]:
    """The operator under SDPA's flash back end, which also takes windows and packed sequences."""
    packed = given.q_starts is not None
    sizes, options = _flash_arguments(given, settings)
    operands = [_for_flash(each, packed) for each in given[:3]]
    out, lse, *_ = torch.ops.aten._flash_attention_forward(*operands, *sizes, False, **options)
    return _from_flash(out, packed), lse


def has_flash(torch: Any, given: Operands, settings: Settings) -> bool:
    usable = given.q.is_cuda and given.has_only("q_starts", "kv_starts") and not settings.softcap
    return bool(usable and torch.backends.cuda.can_use_flash_attention(_sdpa_parameters(torch, given)))


def _trainer(torch: Any, given: Operands, settings: Settings) -> str | None:
    """Which of PyTorch's fused operators gives a log-sum-exp here, and takes one for the gradients."""
    q, k, v = given[:3]
    if given.has_only() and not settings.softcap and _is_square(given, settings):
        if q.device.type == "cpu":
            return "cpu" if q.shape[-1] == v.shape[-1] and q.numel() and k.numel() else None
        usual = q.is_cuda and max(q.shape[-1], v.shape[-1]) <= 128 and min(q.shape[2], k.shape[2]) > 1
        if usual and torch.backends.cuda.can_use_cudnn_attention(_sdpa_parameters(torch, given)):
            return "cudnn"
    return "flash" if has_flash(torch, given, settings) else None


def _sdpa_parameters(torch: Any, given: Operands) -> Any:
    return torch.backends.cuda.SDPAParams(*given[:3], None, 0.0, False, _shares_heads(given))


def _shares_heads(given: Operands) -> bool:
    return True if given.q.shape[-3] != given.k.shape[-3] else False  # noqa: SIM210 (as above)


def _is_square(given: Operands, settings: Settings) -> bool:
    """Whether `is_causal`, which aligns the first query with the first key, can say what a query sees."""
    return settings.window is None and (not settings.causal or given.q.shape[-2] in (1, given.k.shape[-2]))


def _flash_arguments(given: Operands, settings: Settings) -> tuple[tuple[Any, ...], dict[str, Any]]:
    longest = (settings.seq_q or given.q.shape[2], settings.seq_kv or given.k.shape[2])
    options: dict[str, Any] = {"scale": settings.scale}
    if settings.window is not None:
        options["window_size_left"] = settings.window - 1
        options["window_size_right"] = 0 if settings.causal else settings.window - 1
    return (given.q_starts, given.kv_starts, *longest, 0.0, settings.causal), options


def _for_flash(tensor: Any, packed: bool) -> Any:
    return tensor.transpose(1, 2)[0] if packed else tensor.transpose(1, 2)


def _from_flash(tensor: Any, packed: bool) -> Any:
    return (tensor[None] if packed else tensor).transpose(1, 2)


def _spelled_out_gradients(
    torch: Any, given: Operands, settings: Settings, out: Any, lse: Any, d_out: Any
) -> tuple[Any, ...]:
    dense = _Dense(torch, given, settings)
    terms = (lse.unsqueeze(-1), d_out.float(), (d_out.float() * out).sum(-1, keepdim=True))
    lse, d_out, delta = (dense.padded_queries(each) for each in terms)
    weights = dense.grouped((dense.scores() - lse).exp().where(dense.visible, 0))
    q, d_out, delta = map(dense.grouped, (dense.q.float(), d_out, delta))
    d_scores = weights * (d_out @ dense.v.float().mT - delta) * dense.scale
    d_q = dense.of_queries(dense.ungrouped(d_scores @ dense.k.float()))
    results = d_q, dense.of_keys(d_scores.mT @ q), dense.of_keys(weights.mT @ d_out)
    return tuple(each.to(given.q.dtype) for each in results)


class _Dense:
    """The operands as a dense batch of 16 bits or more, with what each query sees and what is added to its scores."""

    def __init__(self, torch: Any, given: Operands, settings: Settings, out_dtype: Any = None) -> None:
        self._torch, self._given, self._settings = torch, given, settings
        self.scale = settings.scale or given.q.shape[-1] ** -0.5
        dtype = out_dtype or (torch.bfloat16 if given.q.itemsize == 1 else given.q.dtype)
        latent = given.v is None
        self.q = self.padded_queries(self._widened(given.q, given.q_scale, dtype))
        self.k = self._gathered(given.k, given.k_scale, dtype)
        self.v = self.k[..., : settings.v_dim] if latent else self._gathered(given.v, given.v_scale, dtype)

        rows, keys = (torch.arange(each.shape[-2], device=given.q.device) for each in (self.q, self.k))
        queries = self.q.shape[-2] if given.q_starts is None else given.q_starts.diff().view(-1, 1, 1, 1)
        counts = given.kv_lengths if given.kv_starts is None else given.kv_starts.diff()
        lengths = self.k.shape[-2] if counts is None else counts.view(-1, 1, 1, 1)
        behind = rows.view(-1, 1) - queries + lengths - keys
        self.visible = (keys < lengths) & (rows.view(-1, 1) < queries)
        if settings.causal:
            self.visible = self.visible & (behind >= 0)
        if settings.window is not None:
            self.visible = self.visible & (behind.abs() < settings.window)
        if counts is not None:  # a masked NaN would still spread
            self.k, self.v = (each.where(self.visible.any(-2).unsqueeze(-1), 0) for each in (self.k, self.v))
        self.bias = None if given.slopes is None else -given.slopes.view(-1, 1, 1) * behind.abs()
        if given.mask is not None and given.mask.dtype == torch.bool:
            self.visible = self.visible & given.mask
        elif given.mask is not None:
            self.visible = self.visible & (given.mask != -torch.inf)
            self.bias = given.mask if self.bias is None else self.bias + given.mask

    def scores(self) -> Any:
        wide = self._torch.promote_types(self.q.dtype, self._torch.float32)
        scores = self.ungrouped(self.grouped(self.q).to(wide) @ self.k.to(wide).mT) * self.scale
        if softcap := self._settings.softcap:
            scores = softcap * (scores / softcap).tanh()
        return (scores if self.bias is None else scores + self.bias).where(self.visible, -self._torch.inf)

    def grouped(self, rows: Any) -> Any:
        """With the query heads that share their keys as one head of more tokens."""
        return rows.unflatten(-3, (self.k.shape[-3], -1)).flatten(-3, -2)

    def ungrouped(self, rows: Any) -> Any:
        return rows.unflatten(-2, (-1, self.q.shape[-2])).flatten(-4, -3)

    def padded_queries(self, packed: Any) -> Any:
        return self._padded(packed, self._given.q_starts, self._settings.seq_q)

    def of_queries(self, padded: Any) -> Any:
        return self._packed(padded, self._given.q_starts, self._given.q.shape[-2])

    def of_keys(self, padded: Any) -> Any:
        return self._packed(padded, self._given.kv_starts, self._given.k.shape[-2])

    def _widened(self, tensor: Any, scale: Any, dtype: Any) -> Any:
        if scale is None:
            return tensor
        by_head = scale.reshape(-1, 1).expand(-1, tensor.shape[-3] // scale.numel())
        return (tensor.float() * by_head.reshape(-1, 1, 1)).to(dtype)

    def _gathered(self, keys: Any, scale: Any, dtype: Any) -> Any:
        if (table := self._given.page_table) is not None:
            pool = keys.view(self._torch.uint8) if keys.itemsize == 1 else keys  # not every type can be indexed
            # Entries past a sequence's last page may hold anything.
            pages = pool[table.clamp(0, keys.shape[0] - 1)].transpose(1, 2).flatten(2, 3)
            keys = pages.view(keys.dtype) if keys.itemsize == 1 else pages
        return self._padded(self._widened(keys, scale, dtype), self._given.kv_starts, self._settings.seq_kv)

    def _padded(self, packed: Any, starts: Any, longest: int | None) -> Any:
        """Each sequence in a row of its own, with zeros past its end."""
        if starts is None:
            return packed
        places = starts[:-1, None] + self._torch.arange(longest, device=starts.device)
        rows = packed[0][:, places.clamp(max=packed.shape[2] - 1)]
        return rows.where((places < starts[1:, None]).unsqueeze(-1), 0).transpose(0, 1)

    def _packed(self, padded: Any, starts: Any, tokens: int) -> Any:
        if starts is None:
            return padded
        places = self._torch.arange(tokens, device=starts.device, dtype=starts.dtype)
        sequences = self._torch.searchsorted(starts[1:-1], places, right=True)
        within = (places - starts[sequences]).clamp(0, padded.shape[2] - 1)
        return padded[sequences, :, within].transpose(0, 1)[None]
