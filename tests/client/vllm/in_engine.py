"""The plug-in inside the real vLLM, on the CPU. test_plugin.py runs this file in a process of its own."""

import json
import logging
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from rigs import vllm_on_cpu  # before anything of vLLM's

# isort: split
import torch
from vllm import LLM, SamplingParams, plugins
from vllm.compilation import backends
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.compilation.compiler_interface import EagerAdaptor
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.linear import RowParallelLinear

import tilepick.client.torch as tp
from rigs.checking import runtime
from rigs.codegen import snapshot_of
from rigs.pytorch import device_of, kernel_for
from rigs.samples import workload
from rigs.service import SETTINGS, Service, serving
from tilepick.client import Dispatcher
from tilepick.client.vllm import LOG, engine, fusions, layers, results, tell_left
from tilepick.dispatcher.results import joint_toolchain
from tilepick.kernels import vllm_engine
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.kernels.ranges import ProblemRange, parse_tunable
from tilepick.profiler.providers.pytorch import VllmCandidate
from tilepick.profiler.recipes import Rigour
from tilepick.profiler.verify import Verifier

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
from vllm_models import config_of, write_checkpoint

CPU = device_of("cpu")
TOKENS = 16


def tuned_for(name, **options):
    """What `tune --engine vllm` gives. The rig's layers are Hopper's, but the CPU has no GEMM for fragments."""
    keys, _ = workload(
        json.dumps(config_of(name, 2, toy=True)),
        engine="vllm",
        tokens=((1, TOKENS),),
        device="sm90-132-h100",
        **options,
    )
    return [parse_tunable(key.replace(",b_format=fragments", "")) for key in keys]


def made_up(ranges, wins_to=TOKENS, installation=None):
    """A snapshot in which our kernels win up to that many tokens, and vLLM's above."""
    toolchain = CodeCache().toolchain(CPU.target)
    theirs = joint_toolchain(toolchain, f"torch {installation or vllm_engine.installation()}")
    timed = (1, 2, 4, 8, 9, 16)
    ranges = [
        each.with_axes([[size for size in timed if size <= axis[-1]] for axis in each.axes.values()]) for each in ranges
    ]
    rows = []
    for tuned in ranges:
        kernel = kernel_for(tuned.largest, CPU)
        if "q_tokens" in tuned.fields:
            kernel = next(each for each in tuned.largest.kernels(CPU.target) if each.schedule == "planned")
        probe = next(filter(kernel.supports, tuned.specialisation.probes()))
        rows.append(Measurement(CPU.name, probe, kernel.instance, "ok", "probe", "test", toolchain=toolchain))
        for sizes in tuned.points():
            ours = Measurement(
                CPU.name, tuned.at(sizes), kernel.instance, "ok", "final", "test", 10.0, toolchain=toolchain
            )
            baseline = foreign_instance("vendor", tuned.op, vllm_engine.baseline_name(tuned.op), multiples={})
            rows += [
                ours,
                replace(ours, instance=baseline, time_us=90.0 if sizes[0] <= wins_to else 1.0, toolchain=theirs),
            ]
    return snapshot_of(rows, ranges)


class Rig:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self.log, self.llm = folder, monkeypatch, [], None
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(folder / "cache"))
        monkeypatch.setattr(LOG, "handle", lambda record: self.log.append(record.getMessage()))
        LOG.setLevel(logging.INFO)

    def start(self, name, source, **options):
        """With the plug-in as a new process would have it."""
        self.stop()
        self.exact = write_checkpoint(config_of(name, 2, toy=True), self.folder / name)
        if not isinstance(source, str):
            Dispatcher(source, CPU).save(source := self.folder / "snapshot")
        self._monkeypatch.setenv("TILEPICK_VLLM", str(source))
        plugins.plugins_loaded = False
        options = {
            "enforce_eager": True,
            "max_num_batched_tokens": TOKENS,
            "max_num_seqs": 4,
            "max_model_len": 64,
        } | options
        sizes = {"kv_cache_memory_bytes": 1 << 22, "gpu_memory_utilization": 0.01, "block_size": 16}
        logits = {"max_logprobs": -1, "logprobs_mode": "raw_logits", "skip_tokenizer_init": True}
        self.llm = LLM(
            str(self.folder / name), kernel_config={"enable_jit_warmup": False}, **sizes, **logits, **options
        )
        vllm_on_cpu.CALLS.clear()

    def stop(self):
        if self.llm:  # left to the garbage collector, it would take down the groups of a later engine
            self.llm.llm_engine.engine_core._finalizer()
        self.llm = None
        cleanup_dist_env_and_memory()
        torch.compiler.reset()
        tp.use()
        for cached in (results.results, engine._say_why, fusions.wins_throughout, fusions._tell, tell_left):
            cached.cache_clear()
        self.log.clear()

    def error(self):
        """Of the logits beside fp32's, over chunked prefill, a cached prefix, and batches of two and of one."""
        prefix = torch.randint(300, (43,), generator=torch.Generator().manual_seed(1)).tolist()
        settings = SamplingParams(temperature=0, max_tokens=3, logprobs=-1, ignore_eos=True, detokenize=False)
        errors = []
        for prompts in ([prefix], [prefix[:37], [1, 2, 3]]):
            answers = self.llm.generate([{"prompt_token_ids": each} for each in prompts], settings, use_tqdm=False)
            for prompt, (output,) in zip(prompts, (answer.outputs for answer in answers), strict=True):
                exact = self.exact(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
                got = torch.tensor(
                    [[step[token].logprob for token in range(exact.shape[1])] for step in output.logprobs]
                )
                errors += ((got - exact).norm(dim=1) / exact.norm(dim=1)).tolist()
        return sorted(errors)[len(errors) * 3 // 4]  # rounding may send a token to another expert

    def launched(self):
        return [row.what for row in tp.report().rows if row.kernel]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    with torch.no_grad():
        yield rig
    rig.stop()


def ranges_of(problems, ranges):
    """Those that hold the problems. Each problem must lie in one."""
    return {next(each for each in ranges if problem in each) for problem in problems}


def needs_a_graph(tuned):
    problem = tuned.largest
    if problem.op == "gemm":
        return problem.fused.gated
    return problem.op == "kv_write" or (problem.op == "norm" and problem.kind != "none")


# About twice vLLM's own. Wrong weights give over 0.5.
ERRORS = {"llama": 0.012, "llama-int4": 0.012, "llama-awq": 0.012, "qwen-moe": 0.012}
FOUR_BIT_EXPERTS = ["qwen-moe-int4", "qwen-moe-awq", "qwen-moe-compressed"]
ERRORS |= dict.fromkeys(FOUR_BIT_EXPERTS, 0.012)
FP8_ERROR = 0.09


@pytest.mark.parametrize(
    "name", ["llama", "llama-fp8-tensor", "llama-int4", "llama-awq", "qwen-moe", "qwen-moe-fp8", *FOUR_BIT_EXPERTS]
)
def test_every_layer_runs_what_was_tuned_for_it(rig, name):
    rig.start(name, "")
    theirs, tuned = rig.error(), tuned_for(name)
    rig.start(name, made_up(tuned))
    ours = rig.error()
    print(f"errors of {name}: {theirs:.4f} in vLLM, {ours:.4f} with the plug-in")
    assert ours < min(1.2 * theirs, ERRORS.get(name, FP8_ERROR))
    assert ranges_of(rig.launched(), tuned) == {
        each for each in tuned if not needs_a_graph(each) and each.op != "attention"
    }
    # Only the cache write, the router's product, and its choice for more than two tokens, are left to vLLM.
    assert set(vllm_on_cpu.CALLS) <= {"cache write", *(["unquantised", "router"] if "moe" in name else [])}
    (account,) = rig.log
    left = [line.strip() for line in account.splitlines() if "vLLM's" in line]
    router = "vllm.model_executor.layers.fused_moe.router.gate_linear.GateLinear"
    assert left == [f"2 x gate: vLLM's (we do not know its class, {router})"] * ("moe" in name)
    assert "ours at 1..16 (" in account and "are not fused" in account


def test_a_layer_that_another_plug_in_has_replaced_is_named(rig, monkeypatch):
    other = type("Other", (RowParallelLinear,), {"__module__": "elsewhere"})
    monkeypatch.setitem(op_registry_oot, "RowParallelLinear", other)
    rig.start("qwen-moe", made_up(tuned_for("qwen-moe")))
    reason = "another plug-in has replaced RowParallelLinear with elsewhere.Other"
    assert "".join(rig.log).count(f"2 x o_proj: vLLM's ({reason})") == 1
    assert "2 x qkv_proj: ours at 1..16" in rig.log[0]


@pytest.mark.parametrize(
    ("name", "theirs"), [("qwen-moe-fp8", {"deep_gemm", "experts"}), ("llama-fp8-tensor", {"cutlass"})]
)
def test_vllms_kernel_runs_where_it_won(rig, name, theirs):
    rig.start(name, made_up(tuned_for(name), wins_to=8))
    assert rig.error() < FP8_ERROR
    assert theirs <= set(vllm_on_cpu.CALLS)
    assert {getattr(each, each.ranging[0]) for each in rig.launched()} <= set(range(1, 9))
    assert "ours at 1..8 (" in rig.log[0] and "vLLM's at 9..16 (no kernel of ours was faster)" in rig.log[0]


def test_four_bit_weights_stay_vllms_unless_ours_wins_at_every_size(rig):
    rig.start("llama-int4", made_up(tuned_for("llama-int4"), wins_to=8))
    assert rig.error() < ERRORS["llama-int4"]
    assert {problem.b_dtype for problem in rig.launched()} == {None} and vllm_on_cpu.CALLS["machete"]
    assert "must win at every size; at 9" in rig.log[0]


@pytest.mark.parametrize("wins_to", [8, TOKENS])
def test_experts_that_vllm_would_reorder_are_ours_only_if_we_win_at_every_size(rig, monkeypatch, wins_to):
    swapping = vllm_on_cpu.UnquantizedMoeBackend.FLASHINFER_CUTLASS, type("Swapping", (vllm_on_cpu.TritonExperts,), {})
    monkeypatch.setattr(
        vllm_on_cpu.unquantized_fused_moe_method, "select_unquantized_moe_backend", lambda **_: swapping
    )
    rig.start("qwen-moe", made_up(tuned_for("qwen-moe"), wins_to))
    error, ours = rig.error(), [problem for problem in rig.launched() if problem.op == "moe"]
    if wins_to == TOKENS:
        assert ours and error < ERRORS["qwen-moe"] and "experts" not in vllm_on_cpu.CALLS
    else:
        assert not ours and "Swapping reorders the weights" in rig.log[0]


def test_four_bit_experts_stay_vllms_unless_ours_wins_at_every_size(rig):
    rig.start("qwen-moe-int4", made_up(only("moe", tuned_for("qwen-moe-int4")), wins_to=8))
    assert rig.error() < ERRORS["qwen-moe-int4"] and vllm_on_cpu.CALLS["experts"] and not rig.launched()
    assert "reorders the weights, so ours must win at every size; at 9" in rig.log[0]


@pytest.mark.parametrize("name", ["qwen-moe-fp8", "qwen-moe-awq"])
def test_a_rank_runs_only_its_own_experts(rig, monkeypatch, name):
    """The layers are those of the second rank of two. Nothing is added to their results."""
    make = FusedMoEParallelConfig.make
    second = {"use_ep": True, "ep_size": 2, "ep_rank": 1}
    monkeypatch.setattr(FusedMoEParallelConfig, "make", lambda **sizes: replace(make(**sizes), **second))
    tuned = only("moe", tuned_for(name, tensor_parallel=2, expert_parallel=True))
    rig.start(name, made_up(tuned))
    for layer in rig.exact.model.layers:
        layer.mlp.experts.down_proj[:2] = 0
    assert rig.error() < ERRORS.get(name, FP8_ERROR) and "experts" not in vllm_on_cpu.CALLS
    assert ranges_of(rig.launched(), tuned) == set(tuned)


def test_a_win_over_another_vllm_does_not_count(rig):
    rig.start("llama", made_up(tuned_for("llama"), installation="vllm-0.36.0-another"))
    assert rig.error() < ERRORS["llama"] and not rig.launched()
    assert "not timed beside this installation" in rig.log[0] and "--retune" in rig.log[0]


@pytest.mark.parametrize("name", ["llama-awq", "qwen-moe-fp8", "qwen-moe-awq"])
def test_reloaded_weights_are_used(rig, name):
    rig.start(name, made_up(tuned_for(name)))
    rig.exact = write_checkpoint(config_of(name, 2, toy=True), rig.folder / "other", seed=1)
    assert rig.error() > 0.5
    rig.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(rig.folder / "other")})
    rig.llm.reset_prefix_cache()
    assert rig.error() < ERRORS.get(name, FP8_ERROR) and rig.launched()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["llama", "llama-fp8", "llama-int4", "qwen-moe-fp8"])
def test_compiled_graphs_are_fused_and_cached(rig, name):
    tuned = tuned_for(name)
    snapshot, fused = made_up(tuned), {each for each in tuned if needs_a_graph(each) and each.op != "kv_write"}
    if name == "llama-fp8":  # the gate is then fused further
        fused = {each for each in fused if each.op == "norm" or "scale_c" in each.fields}
    for is_cached in (False, True):
        rig.start(name, snapshot, enforce_eager=False)
        assert rig.error() < ERRORS.get(name, FP8_ERROR)
        assert ranges_of(rig.launched(), tuned) >= fused
        assert not {"decode", "prefill", "cache write"} & set(vllm_on_cpu.CALLS)
        assert any("the graph for 1..16 tokens runs norm" in line for line in rig.log) != is_cached


@pytest.fixture
def traced(rig, monkeypatch):
    """Its graphs are traced and split, and then run as they are, which saves Inductor's time."""
    monkeypatch.setattr(backends, "make_compiler", lambda *_, **__: EagerAdaptor())
    monkeypatch.setenv("VLLM_USE_AOT_COMPILE", "0")
    monkeypatch.setenv("VLLM_USE_MEGA_AOT_ARTIFACT", "0")

    def start(name, wins_to=TOKENS):
        rig.start(name, made_up(only("kv_write", tuned_for(name)), wins_to), enforce_eager=False)
        return rig

    return start


def only(op, tuned):
    return [each for each in tuned if each.op == op]


@pytest.mark.parametrize("name", ["llama", "qwen-moe"])  # Transformers' rotary embedding; vLLM's, after norms
def test_the_cache_write_is_fused(traced, monkeypatch, name):
    rig = traced(name)
    assert rig.error() < ERRORS[name] and "cache write" not in vllm_on_cpu.CALLS
    assert f"tilepick: the graph for 1..16 tokens runs {only('kv_write', tuned_for(name))[0]}" in rig.log

    rig.llm.reset_prefix_cache()
    monkeypatch.setattr(results.results().judge, "launcher", lambda *_: None)  # as for operands that we cannot take
    assert rig.error() < ERRORS[name] and vllm_on_cpu.CALLS["cache write"]
    assert sum("leaves some cache writes to vLLM" in line for line in rig.log) == 1


def test_the_cache_write_stays_vllms_unless_ours_wins_at_every_size(traced):
    rig = traced("llama", wins_to=8)
    assert rig.error() < ERRORS["llama"] and vllm_on_cpu.CALLS["cache write"]
    (told,) = [line for line in rig.log if "kv_write" in line]
    assert told.endswith("to vLLM: at 9: no kernel of ours was faster")


def test_queries_that_a_model_changes_in_place_are_not_fused(traced, monkeypatch):
    def rotate(self, positions, q, k):
        q[:, 0] = 0
        return self.forward_native(positions, q, k)

    monkeypatch.setattr(vllm_on_cpu.RotaryEmbedding, "forward", rotate)
    rig = traced("qwen-moe")
    rig.error()
    assert vllm_on_cpu.CALLS["cache write"] and sum("not just slices" in line for line in rig.log) == 1


def test_attention_over_an_fp8_cache_is_as_accurate_as_vllms(rig):
    def scale(model):
        for layer in (each for each in model.modules() if hasattr(each, "_k_scale")):
            for name, value in (("_q_scale", 0.25), ("_k_scale", 0.03), ("_v_scale", 0.1)):
                getattr(layer, name).fill_(value)
                setattr(layer, f"{name}_float", value)

    errors = []
    for source in ("", made_up(only("attention", tuned_for("llama", fp8_cache=True)))):
        rig.start("llama", source, kv_cache_dtype="fp8")
        rig.llm.apply_model(scale)
        errors.append(rig.error())
    print(f"errors over an fp8 cache: {errors[0]:.4f} in vLLM, {errors[1]:.4f} with the plug-in")
    assert errors[1] < 1.2 * errors[0] < FP8_ERROR and not {"decode", "prefill"} & set(vllm_on_cpu.CALLS)


@pytest.mark.parametrize(("lost", "calls"), [("seq_kv=seq_q", 2), ("q_tokens", 6)])
def test_each_kind_of_prefill_goes_by_its_own_timings(rig, lost, calls):
    """Each of two layers sees a prompt's first chunk, its two others, and a step of two sequences."""
    rig.start("llama", made_up([each for each in only("attention", tuned_for("llama")) if lost not in each.key]))
    assert rig.error() < ERRORS["llama"]
    assert (vllm_on_cpu.CALLS["prefill"], vllm_on_cpu.CALLS["decode"]) == (calls, 0)


def test_prefill_that_a_cuda_graph_could_hold_stays_vllms(rig, monkeypatch):
    monkeypatch.setattr(engine.Engine, "most_captured", 12)
    rig.start("llama", made_up(only("attention", tuned_for("llama"))))
    assert rig.error() < ERRORS["llama"] and vllm_on_cpu.CALLS["prefill"] == 4  # the steps of 11 and of 8 tokens


def test_captured_sizes_get_their_own_graph_where_a_fusion_wins_only_there(rig, monkeypatch):
    start = engine.Engine.__init__

    def capturing(self, *arguments):
        start(self, *arguments)
        self._captured, self.fuses, self.gate = [8], True, "swiglu"  # as if it compiled, and the CPU had graphs

    monkeypatch.setattr(engine.Engine, "__init__", capturing)
    for wins_to, endpoints in ((8, [8, TOKENS]), (TOKENS, [TOKENS])):
        rig.start("llama", made_up(tuned_for("llama"), wins_to))
        assert rig.llm.llm_engine.vllm_config.compilation_config.compile_ranges_endpoints == endpoints


def test_the_compile_cache_is_kept_apart_for_other_results(rig):
    identities = []
    for wins_to in (8, 8, 16):
        rig.start("llama", made_up(tuned_for("llama"), wins_to))
        identities.append(compute_env_and_config_hashes(rig.llm.llm_engine.vllm_config)[1])
    assert identities[0] == identities[1] != identities[2]


def test_misses_reach_the_service(rig):
    service = Service.open(f"sqlite:///{rig.folder}/tuning.db", settings=SETTINGS)
    with serving(service) as url:
        rig.start("qwen-moe", url)
        assert "vLLM's at 1..16 (not tuned)" in rig.log[0]
        service.flush_misses()
        queued = [job.problem for job in service.list_jobs(limit=1000)]
        tuned = [each for each in tuned_for("qwen-moe") if not needs_a_graph(each)]
        assert any(isinstance(job, ProblemRange) for job in queued)
        for problem in (each.at((1,)) for each in tuned):
            assert problem in queued or any(problem in job for job in queued if isinstance(job, ProblemRange)), problem
    service.close()


def test_a_snapshot_that_is_missing_stops_the_start(rig):
    with pytest.raises(TilepickError, match="TILEPICK_VLLM must name a snapshot or a service"):
        rig.start("llama", str(rig.folder / "nowhere"))


BASELINES = [
    "gemm:m=5,n=128,k=256,dtype=bf16,epilogue=bias",
    "gemm:m=5,n=128,k=256,dtype=bf16,epilogue=swiglu",
    "gemm:m=5,n=128,k=256,dtype=fp8,scale_a=row,scale_b=row,epilogue=bias",
    "gemm:m=5,n=128,k=256,dtype=fp8,scale_a=block128,scale_b=block128,scale_a_transposed=true",
    "gemm:m=33,n=128,k=256,dtype=fp8,scale_a=block128,scale_b=block128,scale_a_transposed=true",
    "gemm:m=5,n=128,k=256,dtype=bf16,b_dtype=uint4,scale_b=group128",
    "gemm:m=5,n=128,k=256,dtype=bf16,b_dtype=uint4,scale_b=group64,zero_b=true,b_format=fragments,epilogue=bias",
    "gemm:m=5,n=256,k=256,dtype=fp8,scale_a=block128,scale_b=block128,scale_a_transposed=true,epilogue=swiglu,"
    "out_dtype=fp8,scale_c=block128_transposed",
    "moe:tokens=5,experts=4,top_k=2,hidden=128,intermediate=128,dtype=bf16",
    "moe:tokens=5,experts=4,top_k=2,hidden=128,intermediate=128,dtype=bf16,w_dtype=fp8,scale_w=block128,routing=given",
    "moe:tokens=5,experts=8,local_experts=2,top_k=2,hidden=128,intermediate=128,dtype=bf16,routing=given",
    "moe:tokens=5,experts=4,top_k=2,hidden=128,intermediate=128,dtype=bf16,w_dtype=uint4,scale_w=group32",
    "moe:tokens=5,experts=4,top_k=2,hidden=128,intermediate=128,dtype=bf16,w_dtype=uint4,scale_w=group64,zero_w=true,"
    "w_format=fragments,routing=given",
    "norm:rows=5,columns=256,dtype=bf16,residual=true",
    "norm:rows=5,columns=256,dtype=bf16,residual=true,out_dtype=fp8,scale=block128,scale_transposed=true",
    "norm:rows=5,columns=256,dtype=bf16,kind=none,out_dtype=fp8,scale=block128,scale_transposed=true",
    "kv_write:tokens=5,heads=4,kv_heads=2,head_dim=64,dtype=bf16,rotary=pairs,rotary_dim=32",
    make_problem("kv_write", vllm_engine.write_fields(4, 2, 64) | {"tokens": 5, "dtype": "bf16", "norm": "rms"}).key,
    "attention:batch=3,seq_q=1,seq_kv=48,heads=4,kv_heads=2,head_dim=64,dtype=bf16,page_size=16",
    "attention:batch=3,seq_q=5,seq_kv=48,heads=4,kv_heads=2,head_dim=64,dtype=fp8,page_size=16,varlen=true,q_tokens=9,"
    "causal=true",
]


@pytest.mark.parametrize("key", BASELINES)
def test_vllms_baseline_passes_the_reference(key, monkeypatch):
    monkeypatch.setattr(layers, "engine_of", lambda config: None)  # the profiler loads no plug-in
    problem, on = parse_key(key), runtime()
    vllm_engine._engine.cache_clear()  # an engine's end has taken its groups with it
    verifier = Verifier(on, problem, problem.reference(on.target), rigour=Rigour.EXACT)
    with closing(verifier), torch.compiler.set_stance("force_eager"):
        verdict = verifier.verify(VllmCandidate(problem.op, ""), confirm=False)
    assert verdict.outcome == "ok", verdict.detail


def test_batch_invariant_mode_is_left_alone(rig, monkeypatch):
    """This comes last, since the mode replaces PyTorch's own kernels for good."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    rig.start("llama", made_up(tuned_for("llama")))
    assert rig.log == ["tilepick is off: batch-invariant mode needs vLLM's own kernels"]
    (modules,) = rig.llm.apply_model(lambda model: list(model.modules()))
    assert not [each for each in modules if "tilepick" in type(each).__module__]
