"""CK's type strings, as instances with traits."""

import re

from ...instance import Instance, Trait, foreign_instance

LIBRARY = "ck"
_TILE = ("block_size", "block_m", "block_n", "block_k")
_WAVES = ("atom_m", "atom_n", "repeat_m", "repeat_n", "vector_a", "vector_b")
# What the leading numbers between the angle brackets are, by the start of the name. All others start with _TILE.
_NUMBERS = {
    "DeviceGemm_Xdl_CShuffle<": (*_TILE, "ak1", "bk1", *_WAVES),
    "DeviceGroupedGemm": (*_TILE, "ak1", "bk1", *_WAVES),
    "DeviceGroupedConvFwdMultipleABD_Xdl": (*_TILE, *_WAVES, "vector_c"),
    "DeviceGemmXdl<": (*_TILE, "k1", *_WAVES[:4]),
    "DeviceGemmDl<": (*_TILE, "k1"),
}
_LABELS = {
    "BlkSize": ("block_size",),
    "BlkTile": _TILE[1:],
    "WaveTile": _WAVES[:2],
    "WaveMap": _WAVES[2:4],
    "VmemReadVec": _WAVES[4:],
    "BlkGemmPipelinePrefetchStages": ("stages",),
    "NumPrefetch": ("stages",),
    "BlkGemmPipelineScheduler": ("scheduler",),
    "LoopScheduler": ("scheduler",),
    "BlkGemmPipelineVersion": ("pipeline",),
    "PipelineVersion": ("pipeline",),
}
_SPECIALISATION = re.compile(r"\b(Default|[MNK]{1,3}Padding|Filter\w+|OddC)\b")


def ck_instance(op: str, name: str, split_k: int = 1, variant: int = 0) -> Instance:
    """`variant` tells apart the instances that share a type string, in the order in which CK lists them."""
    arguments = name.partition("<")[2].partition(">")[0]
    numbers = [int(word) for word in re.split(r",\s*", arguments) if re.fullmatch(r"[0-9]{1,6}", word)]
    meanings = next((names for start, names in _NUMBERS.items() if name.startswith(start)), _TILE)
    traits: dict[str, Trait] = {"family": name.partition("<")[0]}
    traits.update(zip(meanings, numbers if len(numbers) >= len(_TILE) else (), strict=False))
    if "k1" in traits:  # these count K in vectors
        traits["block_k"] = numbers[3] * numbers[4]
    if specialisation := _SPECIALISATION.search(arguments):
        traits["specialisation"] = specialisation[1]
    for label, value in re.findall(r"\b(\w+): (\w+)", name):
        parts = [int(part) if re.fullmatch("[0-9]{1,6}", part) else part.lower() for part in value.split("x")]
        traits.update(zip(_LABELS.get(label, ()), parts, strict=False))
    traits["split_k"] = split_k
    if variant:
        traits["variant"] = variant
    # CK adds the parts of a split K with atomics, except in its two-stage kernels.
    atomic = split_k > 1 and "TwoStage" not in name
    return foreign_instance(LIBRARY, op, name, traits, deterministic=False if atomic else None)
