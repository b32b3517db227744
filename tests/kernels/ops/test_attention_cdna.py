"""CDNA's own attention families, in the simulator."""

import pytest

from rigs.checking import assert_right
from rigs.sampling import sampled
from rigs.simulator import assert_simulated, simulator
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.problem import parse_key
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.resources import read_resources

CDNA = ["gfx90a", "gfx942", "gfx950"]
SIZES = "attention:batch=2,seq_q=21,seq_kv=331,heads=3,kv_heads=1,causal=true"
FEATURES = {
    "dense": "head_dim=128,dtype=bf16",
    "packed": "head_dim=64,dtype=fp16,varlen=true,lse=true,window=150",
    "pages": "head_dim=128,dtype=bf16,varlen=true,page_size=48,window=100,sinks=true",
    "wide keys": "head_dim=192,v_dim=128,dtype=bf16,kv_cache=padded,layout=bhsd",
    "wide values": "head_dim=184,dtype=fp16,page_size=256",
    "biases": "head_dim=72,dtype=bf16,softcap=30,alibi=true,mask=additive",
    "fp8 cache": "head_dim=128,dtype=bf16,kv_dtype=fp8,page_size=16",
    "fnuz throughout": "head_dim=48,dtype=fp8_fnuz,out_dtype=fp16,page_size=16",
    "latent": "head_dim=576,v_dim=512,latent=true,dtype=bf16,page_size=16",
    "narrow latent": "head_dim=288,v_dim=256,latent=true,dtype=fp16,kv_dtype=fp8_fnuz,page_size=32",
}


def programs(problem, arch, family="cdna"):
    kernels = [kernel for kernel in problem.kernels(TARGETS[arch]) if kernel.family.startswith(family)]
    return list({kernel.program.id: kernel for kernel in kernels if kernel.split_k in (1, 3, 4)}.values())


def test_decode_over_pages():
    problem = parse_key(f"{SIZES},head_dim=64,dtype=bf16,page_size=16").replace(seq_q=1)
    assert_simulated("gfx942", problem, programs(problem, "gfx942", "cdna_decode")[:1])


def test_transposing_reads_of_the_values():
    problem = parse_key(f"{SIZES},head_dim=64,dtype=bf16").replace(batch=1, seq_kv=75)
    (kernel,) = (kernel for kernel in programs(problem, "gfx950") if kernel.traits.get("transposing"))
    assert_simulated("gfx950", problem, [kernel])


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("arch", CDNA)
def test_each_feature_is_right_and_does_not_spill(arch, name):
    problem = parse_key(f"{SIZES},{FEATURES[name]}")
    kernels = sampled(programs(problem, arch), 2)
    assert kernels and all(kernel.supports(problem) for kernel in kernels)
    assert_simulated(arch, problem, kernels)
    scratch = {
        k.name: max(used.scratch_bytes for used in read_resources(k, CodeCache().get(k.program))) for k in kernels
    }
    assert not any(scratch.values()), scratch


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["packed", "dense", "latent"])
def test_the_probes_move_the_maxima_and_bring_infinities(name):
    example = parse_key(f"{SIZES},{FEATURES[name]}")
    for kernel in sampled(programs(example, "gfx942"), 1):
        for probe in filter(kernel.supports, example.probes()):
            assert_right(probe, [kernel], simulator("gfx942"), guard_bytes=0)


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["dense", "packed"])
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_prefill_has_no_bank_conflicts(arch, name):
    problem, counters = parse_key(f"{SIZES},{FEATURES[name]}").replace(batch=1), simulator(arch).counters
    counters.clear()
    first, *others = programs(problem, arch)
    assert_simulated(arch, problem, [first, *[kernel for kernel in others if kernel.traits.get("transposing")][:1]])
    assert counters.shared_cycles > 0 and counters.conflict_cycles == 0


def test_pages_that_split_a_waves_keys_are_left_to_the_tiled_family():
    problem = parse_key(f"{SIZES},head_dim=64,dtype=bf16,page_size=24")
    assert {kernel.family for kernel in problem.kernels(TARGETS["gfx942"]) if kernel.supports(problem)} == {
        "tiled",
        "cdna",
    }
