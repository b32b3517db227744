"""vLLM's and SGLang's Triton kernels as providers. Each is called as its engine calls it, with one configuration.

The engines are imported only where a kernel runs, since that takes many seconds.
"""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from types import FunctionType
from typing import Any, ClassVar

from ..dtypes import DTYPES
from ..instance import Instance
from ..ops.gemm import Gemm
from ..ops.moe import Moe
from ..ops.moe.vllm_baseline import ACTIVATIONS
from ..problem import Problem
from ..provider import Candidate, Provider, Site
from ..targets import Target
from ..torch_candidate import TorchCandidate
from .engine_configs import SGLANG, VLLM, Config, config_instance, config_of, configs

Tensors = Mapping[str, Any]

_BLOCK = [128, 128]
_LONGEST_K = 256


class EngineCandidate(TorchCandidate):
    composite = True  # several kernels, which round between them; and each probe would compile them again

    def __init__(self, instance: Instance, toolchain: str) -> None:
        self.instance = instance
        self.toolchain = toolchain

    @classmethod
    @abstractmethod
    def takes(cls, problem: Problem) -> bool: ...

    @classmethod
    @abstractmethod
    def consult(cls, problem: Any) -> tuple[list[Config], str]:
        """What the engine would run, by its file and by default; and the file, under its folder of configurations."""

    def supports(self, problem: Problem) -> bool:
        return self.takes(problem)


def _is_fp8(problem: Moe) -> bool:
    return problem.weight_dtype.startswith("fp8")


def _block(problem: Moe) -> list[int] | None:
    return _BLOCK if problem.scale_w == "block128" else None


def _is_plain_layer(problem: Moe) -> bool:
    """The engines have other kernels for 4-bit weights."""
    whole_blocks = not _block(problem) or not (problem.hidden % 128 or problem.intermediate % 128)
    readable = problem.w_format == "plain" and (problem.w_dtype is None or _is_fp8(problem))
    return readable and whole_blocks and not problem.imported_only


def _weight_arguments(problem: Moe, tensors: Tensors) -> dict[str, Any]:
    """Those that both engines name alike."""
    scales = {name: tensors[name] for name in ("w1_scale", "w2_scale") if name in tensors}
    return {
        "w1": tensors["w1"],
        "w2": tensors["w2"],
        "activation": ACTIVATIONS[problem.activation],
        "use_fp8_w8a8": _is_fp8(problem),
        "per_channel_quant": problem.scale_w == "row",
        "block_shape": _block(problem),
        **{name: scale[..., None] if problem.scale_w == "row" else scale for name, scale in scales.items()},
    }


class VllmMoe(EngineCandidate):
    _PACKAGE = "vllm.model_executor.layers.fused_moe"

    @classmethod
    def takes(cls, problem: Problem) -> bool:
        return isinstance(problem, Moe) and _is_plain_layer(problem) and problem.activation in ACTIVATIONS

    @classmethod
    def consult(cls, problem: Moe) -> tuple[list[Config], str]:
        engine = import_module(f"{cls._PACKAGE}.fused_moe")
        tokens, experts, hidden, inner = problem.tokens, problem.local, problem.hidden, problem.intermediate
        dtype, block = "fp8_w8a8" if _is_fp8(problem) else None, _block(problem)
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        filed = engine.try_get_optimal_moe_config(*shapes, problem.top_k, dtype, tokens, block_shape=block)
        default = engine.get_default_config(tokens, experts, inner, hidden, problem.top_k, dtype, block)
        return [filed, default], engine.get_config_file_name(experts, inner, dtype, block)

    def call(self, torch: Any, problem: Moe, tensors: Tensors) -> Callable[[], Any]:
        package, engine = import_module(self._PACKAGE), import_module(f"{self._PACKAGE}.fused_moe")
        arguments = _weight_arguments(problem, tensors) | {"global_num_experts": problem.experts}
        arguments |= {name: tensors.get(name) for name in ("expert_map", "w1_bias", "w2_bias")}
        config, route = config_of(self.instance), self._router(problem, tensors)

        def layer() -> Any:
            weights, ids = route()[:2]
            (override := package.override_config(config)).__enter__()
            try:
                return engine.fused_experts_impl(tensors["x"], topk_weights=weights, topk_ids=ids, **arguments)
            finally:
                override.__exit__(None, None, None)  # told of an exception, it would leave the override in place

        return layer

    def _router(self, problem: Moe, tensors: Tensors) -> Callable[[], Sequence[Any]]:
        if problem.routing == "given":
            return lambda: (tensors["topk_weights"], tensors["topk_ids"])
        given = tensors["x"], tensors["logits"], problem.top_k, problem.renormalise
        if problem.groups == 1 and not problem.routing_bias and problem.routed_scale == 1:
            fused_topk = import_module(f"{self._PACKAGE}.router.fused_topk_router").fused_topk
            return partial(fused_topk, *given, scoring_func=problem.routing)
        grouped_topk = import_module(f"{self._PACKAGE}.router.grouped_topk_router").grouped_topk
        grouping = problem.groups, problem.top_groups, problem.routing, problem.routed_scale
        return partial(grouped_topk, *given, *grouping, tensors.get("routing_bias"))


class VllmBlockGemm(EngineCandidate):
    _MODULE = "vllm.model_executor.layers.quantization.utils.fp8_utils"
    # vLLM has this in the middle of a function.
    _DEFAULT: ClassVar[Config] = {
        "BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 32,
        "num_warps": 4, "num_stages": 2,
    }  # fmt: skip

    @classmethod
    def takes(cls, problem: Problem) -> bool:
        known = {"m", "n", "k", "dtype", "out_dtype", "scale_a", "scale_b", "scale_a_transposed"}
        if not (isinstance(problem, Gemm) and problem.fields.keys() <= known):
            return False
        return problem.dtype.startswith("fp8") and problem.scale_a == problem.scale_b == "block128"

    @classmethod
    def consult(cls, problem: Gemm) -> tuple[list[Config], str]:
        engine = import_module(cls._MODULE)
        filed = engine.get_w8a8_block_fp8_configs(problem.n, problem.k, *_BLOCK) or {1: cls._DEFAULT}
        device = engine.get_device_name_as_file_name()
        file = f"N={problem.n},K={problem.k},device_name={device},dtype=fp8_w8a8,block_shape=[128,128].json"
        return [filed[min(filed, key=lambda m: abs(m - problem.m))], cls._DEFAULT], file

    def call(self, torch: Any, problem: Gemm, tensors: Tensors) -> Callable[[], Any]:
        scale_a = tensors["scale_a"].mT if problem.fields.get("scale_a_transposed") else tensors["scale_a"]
        scales = scale_a.reshape(problem.m, -1), tensors["scale_b"].reshape(-(-problem.n // 128), -1)
        multiply = _with_config(self._MODULE, json.dumps(config_of(self.instance)))
        return partial(multiply, tensors["a"][0], tensors["b"][0].T, *scales, _BLOCK, tensors["c"].dtype)


@cache
def _with_config(module: str, config: str) -> Callable[..., Any]:
    """vLLM's function takes no configuration, so this is a copy of it that finds only that one in its file."""
    function, filed = import_module(module).w8a8_triton_block_scaled_mm, {1: json.loads(config)}
    return FunctionType(function.__code__, function.__globals__ | {"get_w8a8_block_fp8_configs": lambda *_: filed})


class SglangMoe(EngineCandidate):
    _PACKAGE = "sglang.srt.layers.moe.moe_runner.triton_utils"

    @classmethod
    def takes(cls, problem: Problem) -> bool:
        # Its routers need a running server's state. No configuration depends on them.
        if not (isinstance(problem, Moe) and problem.routing == "given" and not problem.expert_map):
            return False
        return _is_plain_layer(problem) and problem.activation in ("swiglu", "geglu")

    @classmethod
    def consult(cls, problem: Moe) -> tuple[list[Config], str]:
        engine = _sglang(f"{cls._PACKAGE}.fused_moe_triton_config")
        tokens, experts, hidden, inner = problem.tokens, problem.experts, problem.hidden, problem.intermediate
        dtype, block, by_row = "fp8_w8a8" if _is_fp8(problem) else None, _block(problem), problem.scale_w == "row"
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        filed = engine.try_get_optimal_moe_config(
            *shapes, problem.top_k, dtype, tokens, block_shape=block, per_channel_quant=by_row
        )
        default = engine.get_default_config(tokens, experts, inner, hidden, problem.top_k, dtype, False, block)
        folder = f"configs/triton_{engine.triton.__version__.replace('.', '_')}"
        return [filed, default], f"{folder}/{engine.get_config_file_name(experts, inner, dtype, block, by_row)}"

    def call(self, torch: Any, problem: Moe, tensors: Tensors) -> Callable[[], Any]:
        package, engine = _sglang(self._PACKAGE), _sglang(f"{self._PACKAGE}.fused_moe")
        arguments = _weight_arguments(problem, tensors) | {"b1": tensors.get("w1_bias"), "b2": tensors.get("w2_bias")}
        arguments |= {name: tensors[name] for name in ("topk_weights", "topk_ids")}
        config = config_of(self.instance)

        def layer() -> Any:
            with package.override_config(dict(config)):
                return engine.fused_experts_impl(tensors["x"], **arguments)

        return layer


@cache
def _sglang(module: str) -> Any:
    """Its kernels read the server's arguments and process group, so outside a server they get those of a lone GPU."""
    context = import_module("sglang.srt.runtime_context")
    if context.publish_role() is None:
        context.publish(import_module("sglang.srt.server_args").ServerArgs(model_path="dummy"), role="scheduler")
        context.get_parallel().override_permanently(tp_group=None)
    return import_module(module)


class EngineProvider(Provider):
    """The tuner narrows its candidates down before they meet the others; see profiler/narrowing.py."""

    on_request = True
    package: ClassVar[str]
    kinds: ClassVar[Sequence[type[EngineCandidate]]]

    def version(self, site: Site) -> str | None:
        return None if site.local.device.target.platform == "host" else _toolchain(self.package)

    def candidates(self, problem: Problem, site: Site) -> Sequence[Candidate]:
        if self.version(site) is None or not any(kind.takes(problem) for kind in self.kinds):
            return ()
        weights = problem.weight_dtype if isinstance(problem, Moe) else problem.tensors()[1].dtype
        longest_k = _BLOCK[1] if "block128" in problem.fields.values() else _LONGEST_K  # a step has one scale
        instances = _instances(self.library, problem.op, site.local.device.target, DTYPES[weights].bytes, longest_k)
        return [self.candidate(problem, instance) for instance in instances]

    def candidate(self, problem: Problem, instance: Instance) -> EngineCandidate:
        """Of any configuration, such as one from a file."""
        kind = next(kind for kind in self.kinds if kind.takes(problem))
        return kind(instance, _toolchain(self.package) or "")

    def find(self, instance: Instance, problem: Problem, site: Site) -> Candidate | None:
        return self.candidate(problem, instance) if self.candidates(problem, site) else None


class VllmProvider(EngineProvider):
    library, package, kinds = VLLM, "vllm", (VllmMoe, VllmBlockGemm)


class SglangProvider(EngineProvider):
    library, package, kinds = SGLANG, "sglang", (SglangMoe,)


@cache
def _instances(library: str, op: str, target: Target, element_bytes: int, longest_k: int) -> list[Instance]:
    return [config_instance(library, op, config) for config in configs(target, element_bytes, longest_k)]


@cache
def _toolchain(package: str) -> str | None:
    try:
        # Triton's distribution has other names on ROCm.
        return f"{package}-{version(package)} triton-{import_module('triton').__version__}"
    except (PackageNotFoundError, ModuleNotFoundError):
        return None
