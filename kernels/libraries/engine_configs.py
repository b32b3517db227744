"""The configurations of vLLM's and SGLang's Triton kernels, as instances and back."""

from collections.abc import Mapping
from functools import cache
from itertools import product

from ..instance import Instance, Trait, foreign_instance
from ..targets import Target

VLLM, SGLANG = "vllm_triton", "sglang_triton"

Config = dict[str, Trait]

# The predictor knows a tile by these names. Other keys, such as AMD's `waves_per_eu`, are traits as they stand.
_TRAITS = {
    "BLOCK_SIZE_M": "block_m",
    "BLOCK_SIZE_N": "block_n",
    "BLOCK_SIZE_K": "block_k",
    "GROUP_SIZE_M": "group_m",
    "num_warps": "warps",
    "num_stages": "stages",
}
_KEYS = {trait: key for key, trait in _TRAITS.items()}
_LABELS = {"block_m": "", "block_n": "x", "block_k": "x", "group_m": "_g", "warps": "_w", "stages": "_s"}


def config_instance(library: str, op: str, config: Mapping[str, Trait]) -> Instance:
    # The engines set SPLIT_K to 1 whatever a file says.
    named = {_TRAITS.get(key, key): value for key, value in config.items() if key != "SPLIT_K"}
    traits = {name: named[name] for name in [*_KEYS, *sorted(named)] if name in named}
    name = "".join(f"{_LABELS.get(name, f'_{name}')}{value}" for name, value in traits.items())
    return foreign_instance(library, op, f"{library}_{op}_{name}", traits, deterministic=True)


def config_of(instance: Instance) -> Config:
    """As the engines' files have it."""
    traits = instance.traits
    return {_KEYS.get(name, name): traits[name] for name in [*_KEYS, *traits] if name in traits}


@cache
def configs(target: Target, element_bytes: int, longest_k: int) -> list[Config]:
    """What the engines' own tuners try, less those that cannot fit shared memory. For NVIDIA they try 1,920."""
    values: dict[str, tuple[int, ...]] = {
        "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
        "BLOCK_SIZE_N": (32, 64, 128, 256),
        "BLOCK_SIZE_K": (64, 128, 256),
        "GROUP_SIZE_M": (1, 16, 32, 64),
        "num_warps": (4, 8),
        "num_stages": (2, 3, 4, 5),
    }
    if target.platform == "hip":
        values |= {"BLOCK_SIZE_K": (32, 64, 128, 256), "GROUP_SIZE_M": (1, 4, 16), "num_warps": (2, 4, 8)}
        values |= {"num_stages": (2,), "waves_per_eu": (0, 2, 4)}
        if target.wave_size == 64:
            values |= {"matrix_instr_nonkdim": (16, 32), "kpack": (1,) if target.arch == "gfx950" else (1, 2)}
    found: list[Config] = []
    for row in product(*values.values()):
        m, n, k, _, _, stages, *_ = row
        config: Config = dict(zip(values, row, strict=True))
        fits = (m + n) * k * element_bytes * (stages - 1) <= target.shared_bytes
        if fits and k <= longest_k and int(config.get("matrix_instr_nonkdim", 0)) <= min(m, n):
            found.append(config)
    return found
