"""A checkpoint's config, from a file, a folder or the Hugging Face Hub, as a `Model`. No weights are read."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...kernels.dtypes import DTYPES
from .. import values
from ..options import Options
from ..report import FormatError, RowError
from .config import Config, Missing
from .known import known_layers
from .layers import Model
from .quantisation import has_simple_lists, quantised

CONFIG = "config.json"
# Quantisers that leave config.json as it was write one of these beside it.
QUANTISATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
MAX_BYTES = 1 << 24
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.(json|csv|tsv|txt|log|ya?ml|gz|bz2|xz|export|snapshot)$", re.IGNORECASE)
_ON_THE_COMMAND_LINE = "give what `tilepick export --format workload MODEL` prints"
_INSTALL = "pip install 'tilepick[models]'"


def locate(path: Path) -> Path:
    """The config of a model's folder or Hub name. Any other path is returned as it is."""
    if path.is_dir():
        return path / CONFIG
    name = path.as_posix()
    # A mistyped file's name is not sent to the Hub.
    if path.parent.exists() or not _HUB_NAME.fullmatch(name) or _FILE_SUFFIX.search(name):
        return path
    if not find_spec("huggingface_hub"):
        raise FormatError(f"{name}: is no file or folder. To read a model of the Hugging Face Hub, {_INSTALL}")
    from huggingface_hub import errors, hf_hub_download

    try:
        config = Path(hf_hub_download(name, CONFIG))
        for other in QUANTISATION_FILES:
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(name, other)
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        cause = " ".join(str(error).split())[:300]
        raise FormatError(f"{name}: is no file or folder, and the Hugging Face Hub gave no config: {cause}") from None
    return config


def parse(text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(f"is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RowError("is not a JSON object")
    return parsed


def _quantisation(config: Config, path: Path | None) -> Mapping[str, Any]:
    if stated := config.part("quantization_config").values or config.text.part("quantization_config").values:
        return stated
    if path is not None and path.name.endswith(CONFIG):
        for name, method in QUANTISATION_FILES.items():
            if (beside := path.with_name(path.name.removesuffix(CONFIG) + name)).is_file():
                try:
                    with beside.open(encoding="utf-8-sig", errors="replace") as file:
                        separate = Config(parse(file.read(MAX_BYTES)))
                except (OSError, RowError) as error:
                    raise RowError(f"{beside.name}, beside it: {error}") from None
                return {"quant_method": method, **(separate.part("quantization").values or separate.values)}
    return {}


def read_model(stated: Mapping[str, Any], path: Path | None, options: Options) -> Model:
    """The whole model. `path` is the config's own, and the options' `dtype` overrides its type or its quantisation."""
    dtype = options.dtype
    config = Config({**stated, "quantization_config": _quantisation(Config(stated), path)})
    given = values.dtype("--dtype", dtype) if dtype else ""
    narrow = given if given and DTYPES[given].bits < 16 else ""
    own = config.text.first("dtype", "torch_dtype") or config.first("dtype", "torch_dtype")
    # Engines serve an fp32 checkpoint in 16 bits.
    wide = given if given and not narrow else "fp16" if own in ("float16", "half") else "bf16"
    if wide not in ("bf16", "fp16", "fp32"):
        raise RowError(f"a model cannot run in {wide}")
    if options.untrusted and not has_simple_lists(config.part("quantization_config")):
        raise RowError(f"its quantisation has regular expressions, or many patterns: {_ON_THE_COMMAND_LINE}")
    notes: list[str] = []
    _ = config.text.layers  # refuses a depth that would take too long to trace
    try:
        layers = known_layers(config, wide)
    except Missing as reason:
        if options.untrusted:
            raise RowError(f"{reason}, so it takes Transformers to read: {_ON_THE_COMMAND_LINE}") from None
        if not (find_spec("transformers") and find_spec("torch")):
            raise RowError(f"{reason}, so it takes Transformers to read: {_INSTALL}") from None
        from .tracing import traced_layers

        layers, notes = traced_layers(config, wide)
    positions = config.text.size(*_POSITIONS, default=0, least=0, most=1 << 40) or None
    model = Model(layers, wide, positions, config=config.values, notes=tuple(notes))
    return model if given and not narrow else quantised(model, narrow)
