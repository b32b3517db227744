"""A mixture-of-experts layer in NumPy, written from docs/moe.md, with the roundings and faults that a test asks for."""

from math import erf

import ml_dtypes
import numpy as np

from rigs.numpy_candidates import NumpyCandidate
from tilepick.kernels.arrays import dequantised
from tilepick.kernels.dtypes import DTYPES


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


GATES = {
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up: gate * (1 + np.vectorize(erf)(gate / 2**0.5)) / 2 * up,
    "geglu_tanh": lambda gate, up: gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up,
    "swiglu_clamped": lambda gate, up: (
        np.minimum(gate, 7) * sigmoid(1.702 * np.minimum(gate, 7)) * (up.clip(-7, 7) + 1)
    ),
}


def route(problem, operands, fault=""):
    """Each token's experts on this rank, or -1, and their weights."""
    if problem.routing == "given":
        ids, weights = operands["topk_ids"].astype(int), operands["topk_weights"]
    else:
        logits = operands["logits"]
        powers = np.exp(logits - logits.max(1, keepdims=True))
        scores = sigmoid(logits) if problem.routing == "sigmoid" else powers / powers.sum(1, keepdims=True)
        ranks = scores + operands["routing_bias"] if problem.routing_bias else logits
        best = -np.sort(-ranks.reshape(problem.tokens, problem.groups, -1))[..., : 1 + problem.routing_bias].sum(-1)
        left_out = np.argsort(np.argsort(-best, kind="stable")) >= problem.top_groups + (fault == "one more group")
        left_out = left_out.repeat(problem.experts // problem.groups, 1)
        ties = np.broadcast_to(np.arange(problem.experts) * (-1 if fault == "ties go up" else 1), ranks.shape)
        ids = np.lexsort((ties, -ranks, left_out))[:, : problem.top_k]
        weights = np.take_along_axis(ranks if fault == "weighs with the bias" else scores, ids, 1)
        weights = weights * problem.routed_scale / (weights.sum(1, keepdims=True) if problem.renormalise else 1)
    places = operands["expert_map"].astype(int) if problem.expert_map else np.arange(problem.experts)
    known = (ids >= 0) & (ids < problem.experts)
    return np.where(known, places[ids * known], -1), weights


def in_fp8(rows, block):
    """With a scale for each `block` columns of a row."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % block)]).reshape(len(rows), -1, block)
    scales = np.maximum(abs(padded).max(-1, keepdims=True), 1e-30) / 448
    return ((padded / scales).astype(ml_dtypes.float8_e4m3fn) * scales).reshape(len(rows), -1)[:, : rows.shape[1]]


class NumpyMoe(NumpyCandidate):
    """It rounds wherever a right kernel may. With `block`, it quantises both products' rows too."""

    op, block, fault = "moe", 0, ""

    def compute(self, problem, **operands):
        def rounded(values):
            return values.astype(DTYPES[problem.dtype].numpy).astype(float)

        def linear(rows, name, expert):
            rows = in_fp8(rows, self.block) if self.block else rows.copy()
            if self.fault == f"drops a step of {name}":
                rows[:, -64:] = 0
            matrix = matrices[name][expert]
            unbiased = not problem.bias or self.fault == f"no bias after {name}"
            bias = 0 if unbiased else operands[f"{name}_bias"][expert]
            return rounded(rows @ (matrix if self.block else rounded(matrix)).T + bias)

        matrices = {t.name: dequantised(t, operands) for t in problem.tensors() if t.name in ("w1", "w2")}
        ids, weights = route(problem, operands, self.fault)
        if self.fault == "drops an expert":
            ids[-1, -1] = -1
        if self.fault == "swaps two weights":
            weights[:, [0, -1]] = weights[:, [-1, 0]]
        if self.fault == "a weight is a tenth off":
            weights[:, 0] *= 1.1
        gate = GATES[self.fault if self.fault in GATES else problem.activation]
        y = np.zeros((problem.tokens, problem.hidden))
        for expert in np.unique(ids[ids >= 0]):
            tokens, slots = np.nonzero(ids == expert)
            gated = rounded(gate(*np.split(linear(operands["x"][tokens], "w1", expert), 2, axis=1)))
            np.add.at(y, tokens, weights[tokens, slots, None] * linear(gated, "w2", expert))
        return y
