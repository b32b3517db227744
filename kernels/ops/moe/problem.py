"""A mixture-of-experts layer: y[t] = sum over the experts e that token t chooses of weight * w2[e] gate(w1[e] x[t])."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import log2, sqrt
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from ...dtypes import DTYPES
from ...epilogue import Epilogue, parse_epilogue
from ...errors import FieldError
from ...launch import ceil_div, round_up
from ...problem import Extents, check_bytes
from ...quantisation import Quantisation
from ...scalings import Scaling, batched_weights, is_weight_only, packing
from ...tensor import Tensor
from ..built_in import BuiltIn

# routing.hpp has the same three.
MAX_EXPERTS = 1024
MAX_TOP_K = 32
MAX_GROUPS = 32

Routing = Literal["softmax", "sigmoid", "given"]
_Width = Annotated[int, Field(ge=1, le=1 << 17)]

_ONLY_FOR_LOGITS = ("renormalise", "routed_scale", "groups", "top_groups", "routing_bias", "logits_dtype")
# The root mean square of random stored weights, less their zero point.
_STORED_SPREAD = {"uint4": 4.6, "fp4": 2.9}
_FLOAT_SPREAD = sqrt(1 / 3)


class Moe(BuiltIn):
    op: ClassVar[str] = "moe"
    ranging: ClassVar[tuple[str, ...]] = ("tokens",)
    compiled: ClassVar[tuple[str, ...]] = (
        "dtype", "w_dtype", "scale_w", "zero_w", "w_format", "activation", "bias",
        "routing", "routing_bias", "logits_dtype", "expert_map", "a_dtype", "weigh_first",
    )  # fmt: skip

    tokens: Annotated[int, Field(ge=1, le=1 << 20)]
    experts: Annotated[int, Field(ge=1, le=MAX_EXPERTS, description="That the router chooses among, on all ranks")]
    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)]
    hidden: _Width
    intermediate: Annotated[_Width, Field(description="Of one expert, on this rank")]
    dtype: Annotated[Literal["fp16", "bf16"], Field(description="Of x and y, and by default of the weights")]
    w_dtype: Literal["fp16", "bf16", "fp8", "fp8_fnuz", "uint4", "fp4"] | None = None
    scale_w: Scaling = "none"
    zero_w: Annotated[bool, Field(description="uint4 weights have a zero point beside each scale")] = False
    w_format: Literal["plain", "fragments", "strips"] = "plain"
    activation: Literal["swiglu", "geglu", "geglu_tanh", "swiglu_clamped"] = "swiglu"
    bias: Annotated[bool, Field(description="Each expert has a bias after w1 and after w2")] = False
    routing: Annotated[Routing, Field(description="How logits become scores; or ids and weights are given")] = "softmax"
    renormalise: Annotated[bool, Field(description="A token's chosen scores are divided by their sum")] = True
    routed_scale: Annotated[float, Field(ge=1e-3, le=1e3, description="Multiplies the routing weights")] = 1.0
    groups: Annotated[int, Field(ge=1, le=MAX_GROUPS, description="Of adjacent experts")] = 1
    top_groups: Annotated[int, Field(ge=1, le=MAX_GROUPS, description="From which a token chooses")] = 1
    routing_bias: Annotated[bool, Field(description="Is added to the scores, for choosing only")] = False
    logits_dtype: Literal["fp32", "fp16", "bf16"] = "fp32"
    expert_map: Annotated[bool, Field(description="A tensor gives each expert's place on this rank, or -1")] = False
    local_experts: Annotated[int | None, Field(ge=1, description="On this rank; fewer than all implies a map")] = None
    # Known from other libraries' tables only, with no kernels or reference of ours.
    a_dtype: Annotated[Literal["fp8", "fp4"] | None, Field(description="Of x in the products, in blocks of 32")] = None
    weigh_first: Annotated[bool, Field(description="The routing weights apply after w1, and not after w2")] = False

    def canonical(self) -> dict[str, Any]:
        self._check_weights()
        short = self._check_routing()
        if self.local > self.experts:
            raise FieldError("local_experts", "must not exceed experts")
        check_bytes(self, self.local * 2 * self.intermediate * self.hidden, self.weight_dtype)
        return short | {
            "w_dtype": None if self.w_dtype == self.dtype else self.w_dtype,
            "local_experts": None if self.local == self.experts else self.local,
            "expert_map": self.expert_map or self.local < self.experts,
        }

    def _check_weights(self) -> None:
        dtype, scaling = self.weight_dtype, self.scale_w
        four_bits = is_weight_only(self.dtype, dtype, scaling)
        eight_bits = dtype.startswith("fp8") and scaling in ("tensor", "row", "block128")
        if not (four_bits or eight_bits or (dtype, scaling) == (self.dtype, "none")):
            raise FieldError(
                "scale_w" if self.w_dtype else "w_dtype",
                "weights are in dtype with no scales; fp8 by tensor, row or block128; uint4 by group or channel; "
                "or, under bf16, fp4 by block32",
            )
        if self.a_dtype and dtype != "fp4":
            raise FieldError("a_dtype", "needs fp4 weights")
        if self.zero_w and dtype != "uint4":
            raise FieldError("zero_w", "needs uint4 weights")
        if self.w_format == "fragments" and not four_bits:
            raise FieldError("w_format", "fragments is for 4-bit weights")
        for name in ("hidden", "intermediate"):
            if getattr(self, name) % self.width_multiple:
                raise FieldError(name, f"must be a multiple of {self.width_multiple} with these weights")

    def _check_routing(self) -> dict[str, Any]:
        if self.top_k > self.experts:
            raise FieldError("top_k", "must not exceed experts")
        if self.routing == "given":
            for name in _ONLY_FOR_LOGITS:
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise FieldError(name, "does not apply to routing=given")
            return {}
        if self.experts % self.groups:
            raise FieldError("groups", "must divide experts")
        if self.top_groups > self.groups:
            raise FieldError("top_groups", "must not exceed groups")
        if self.top_groups == self.groups:
            return {"groups": 1, "top_groups": 1}
        if self.top_groups * (self.experts // self.groups) < self.top_k:
            raise FieldError("top_groups", "leaves fewer experts than top_k")
        if self.routing_bias and self.groups == self.experts:
            raise FieldError("groups", "under a routing bias need two experts each, whose sum ranks them")
        return {}

    @property
    def imported_only(self) -> bool:
        return bool(self.a_dtype or self.weigh_first)

    @property
    def weight_dtype(self) -> str:
        return self.w_dtype or self.dtype

    @property
    def width_multiple(self) -> int:
        """Of hidden and intermediate: a row of weights is whole chunks of 16 bytes, and a packed matrix whole tiles."""
        order = packing(self.weight_dtype, self.w_format)
        return max(order.tile) if order else 128 // DTYPES[self.weight_dtype].bits

    @property
    def weight_format(self) -> Quantisation:
        """Of w1 and of w2."""
        return batched_weights(self.weight_dtype, self.scale_w, self.dtype, self.zero_w, self.w_format)

    @property
    def fused(self) -> Epilogue:
        """What follows w1."""
        return parse_epilogue(f"bias+{self.activation}" if self.bias else self.activation)

    @property
    def local(self) -> int:
        """Experts on this rank."""
        return self.experts if self.local_experts is None else self.local_experts

    @property
    def pairs(self) -> int:
        """Of a token and one of its top_k slots."""
        return self.tokens * self.top_k

    # The work that is expected when every expert is as likely as any other.

    @property
    def _local_pairs(self) -> int:
        return ceil_div(self.pairs * self.local, self.experts)

    @property
    def _busy_experts(self) -> int:
        return max(round(self.local * (1 - (1 - self.top_k / self.experts) ** self.tokens)), 1)

    @property
    def flops(self) -> int:
        return 6 * self._local_pairs * self.hidden * self.intermediate

    @property
    def extents(self) -> Extents:
        """The product with w2 counts as more columns of that with w1."""
        busy = self._busy_experts
        return Extents(busy, ceil_div(self._local_pairs, busy), 3 * self.intermediate, self.hidden)

    @property
    def traffic_bytes(self) -> int:
        """The weights of an expert that no token chooses are not read."""
        total = 0
        for tensor in self.tensors():
            by_expert = tensor.name.startswith(("w1", "w2"))
            total += tensor.span_bytes * self._busy_experts // self.local if by_expert else tensor.span_bytes
        return total

    @property
    def fusible(self) -> bool:
        return True

    def tensors(self) -> Sequence[Tensor]:
        tokens, hidden, intermediate = self.tokens, self.hidden, self.intermediate
        # Random gates then have a spread near 3, where the activations bend, and so has y.
        w1 = self._weights("w1", 2 * intermediate, hidden, gain=3 / _FLOAT_SPREAD)
        w2 = self._weights("w2", hidden, intermediate, gain=0.5)
        x, y = (
            Tensor.packed("x", self.dtype, (tokens, hidden)),
            Tensor.packed("y", self.dtype, (tokens, hidden), "output"),
        )
        return [x, *self._routing_tensors(), *w1, *w2, y]

    def _routing_tensors(self) -> list[Tensor]:
        shapes: dict[str, tuple[str, tuple[int, ...]]]
        if self.routing == "given":
            slots = (self.tokens, self.top_k)
            shapes = {"topk_ids": ("int32", slots), "topk_weights": ("fp32", slots)}
        else:
            shapes = {"logits": (self.logits_dtype, (self.tokens, self.experts))}
        if self.routing_bias:
            shapes["routing_bias"] = ("fp32", (self.experts,))
        if self.expert_map:
            shapes["expert_map"] = ("int32", (self.experts,))
        return [Tensor.packed(name, *each, "index", partial(self._contents, name)) for name, each in shapes.items()]

    def _contents(self, name: str, seed: int) -> Any:
        return getattr(self.part("loads"), name)(self, seed).ravel()

    def _weights(self, name: str, rows: int, depth: int, gain: float) -> list[Tensor]:
        """One matrix an expert, with its scales, zero points and bias. It multiplies a vector's spread by `gain`."""
        magnitude = 2.0 ** round(log2(gain / sqrt(depth) / _STORED_SPREAD.get(self.weight_dtype, _FLOAT_SPREAD)))
        values = Tensor.packed(name, self.weight_dtype, (self.local, rows, depth))
        if self.scale_w == "none":
            tensors = [replace(values, magnitude=magnitude)]
            if self.w_format != "plain":
                tensors = tensors[0].quantised(self.weight_format)
        else:
            values, scales, *zeros = values.quantised(self.weight_format)
            # The activation squares w1's scale, and a kernel may keep that result in x's type.
            exponent = 2 if self.dtype == "fp16" else 12
            tensors = [values, replace(scales, magnitude=magnitude, extreme_exponent=exponent), *zeros]
        if self.bias:
            tensors.append(replace(Tensor.packed(f"{name}_bias", self.dtype, (self.local, rows)), magnitude=2.0))
        return tensors

    @classmethod
    def examples(cls) -> Sequence[Self]:
        shape: dict[str, Any] = {"tokens": 6, "experts": 8, "top_k": 2, "hidden": 256, "intermediate": 128}
        deepseek: dict[str, Any] = {"routing": "sigmoid", "routing_bias": True, "groups": 4, "top_groups": 2}
        gpt_oss: dict[str, Any] = {"activation": "swiglu_clamped", "bias": True, "logits_dtype": "bf16"}
        return [
            cls(**shape, dtype="bf16"),
            cls(**shape, dtype="bf16", w_dtype="fp8", scale_w="block128", **deepseek, routed_scale=2.5),
            cls(**shape, dtype="bf16", w_dtype="fp4", scale_w="block32", **gpt_oss),
            cls(**shape, dtype="fp16", w_dtype="fp8_fnuz", scale_w="row", routing="given", local_experts=4),
            cls(**shape, dtype="fp16", w_dtype="uint4", scale_w="group128", zero_w=True, activation="geglu_tanh"),
        ]

    def probes(self) -> Sequence[Self]:
        compiled = {name: getattr(self, name) for name in self.compiled}
        grouped: dict[str, Any] = {"groups": 5, "top_groups": 3, "renormalise": False, "routed_scale": 2.5}
        # Several tiles an expert, as ragged as the weights allow; the same in whole blocks of scales;
        # few tokens, with more experts and slots than a wave has lanes or takes at once; the smallest.
        shapes = [(150, 4, 3, 136, 136), (70, 3, 2, 384, 256), (3, 70, 11, 264, 136), (1, 1, 1, 8, 8)]
        probes = []
        for tokens, experts, top_k, *widths in shapes:
            hidden, intermediate = (round_up(width, self.width_multiple) for width in widths)
            fields = grouped if experts == 70 and self.routing != "given" else {}
            sizes: dict[str, Any] = {"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": hidden}
            local = ceil_div(2 * experts, 3) if self.expert_map else None
            probes.append(type(self)(**sizes, intermediate=intermediate, local_experts=local, **fields, **compiled))
        return probes
