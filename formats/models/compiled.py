"""The problems that `torch.compile(model, backend="tilepick")` finds in Transformers' own model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...kernels.ranges import Tunable
from ..report import RowError
from .layers import Attention, Experts, Layer, Linear, Norm, Routing
from .problems import Plain, Tokens

_FUSED = ("swiglu", "gelu", "gelu_tanh", "relu", "silu")


@dataclass(frozen=True)
class Compiled(Plain):
    """Decode's attention and the rotary embedding depend on the caller's cache, so only a recording has them."""

    def problems(self, before: Layer | None, layer: Layer, after: Layer | None) -> Iterable[Tunable]:
        if isinstance(layer, Linear | Experts) and layer.scheme:
            raise RowError("a quantiser's own modules decide what the back end meets: record the model instead")
        return super().problems(before, layer, after)

    def linear(self, layer: Linear, *, normed: bool) -> Iterator[Tunable]:
        stages = ["bias"] * layer.bias + [layer.activation] * (layer.activation in _FUSED)
        fields = {"batch": layer.batch, "layout": "rrr" if layer.transposed else "rcr", "epilogue": "+".join(stages)}
        fields |= {"joined": len(layer.weights)} | ({"dtype": "fp32"} if layer.fp32 else {})
        fields |= {name: weight.n for name, weight in zip(("n2", "n3"), layer.weights[1:], strict=False)}
        yield self.problem("gemm", m=self.rows(layer.rows), n=layer.n, k=layer.k, **fields)

    def norm(self, layer: Norm, reader: Linear | None) -> Iterator[Tunable]:
        """Inductor folds the others into their neighbours."""
        if layer.residual:
            yield from super().norm(layer, None)

    def attention(self, layer: Attention) -> Iterator[Tunable]:
        if self.tokens.high > 1:
            yield self.prefill(layer, Tokens(max(self.tokens.low, 2), self.tokens.high), **self._strides(layer))

    def _strides(self, layer: Attention) -> dict[str, int]:
        """With one weight for Q, K and V, each is a view of its result, unless a rotary embedding has copied it."""
        layers = self.model.layers
        before = layers[layers.index(layer) - 1]
        if isinstance(before, Linear) and before.role == "qkv" and before.transposed and len(before.weights) == 1:
            return {f"{name}_token_stride": before.n for name in "qkv"}
        return {}

    def experts(self, layer: Experts) -> Iterable[Tunable]:
        return super().experts(replace(layer, routing=Routing()))
