"""A config as a model that Transformers builds, the layers that it runs on text, and notes on what they leave out.

Only Transformers' own classes are built. Code that a config names under `auto_map` is never fetched or run.
"""

import inspect
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from ..report import RowError
from .calls import layers_of
from .config import Config
from .layers import Attention, Layer, Linear, listed
from .recorder import DTYPES, IMPLEMENTATION, Recorder

_RECORD = "run it under tilepick.client.torch.record"
# Types that checkpoints were published under before Transformers had them, and its own names for them.
_RENAMED = {"minimax_m3": "minimax_m3_vl_text"}


def traced_layers(config: Config, dtype: str) -> tuple[tuple[Layer, ...], list[str]]:
    """The layers, and notes on what they leave out."""
    with _quiet():
        # A wrapper of a repository's own often holds a language model that Transformers has.
        source = config if _model_class(config) or not _model_class(config.text) else config.text
        if (kind := _model_class(source)) is None:
            raise RowError(_why_no_class(config.kind))
        with _refusing(kind):
            built = kind.config_class(**_values(kind, source))
        recorder = _run_text(kind, built, dtype)
    model, layers = recorder.model, layers_of(recorder.calls)
    gaps = Counter((type(module).__name__, gap) for gap, module in recorder.gaps)
    notes = [f"of the {count} {name} layers, {gap}" for (name, gap), count in gaps.items()]
    if not notes and not any(isinstance(layer, Attention) for layer in layers):
        notes.append("it has no attention, and only its norms and its matrix products with weights are read")
    if source is not config or type(model) is not kind:
        notes.append(f"only the language model is read, as {type(model).__name__}")
    elif config.architecture not in ("", kind.__name__):
        notes.append(f"Transformers has no {config.architecture[:60]!r}, so it is read as {kind.__name__}")
    if unused := _unused_modules(model, layers):
        notes.append(f"left out, as a pass over text shows no matrix product in them: {listed(unused)}")
    if unread := _unread_sizes(config.text, type(model), type(built.get_text_config())):
        notes.append(f"Transformers' {type(model).__name__} does not read {', '.join(unread)}")
    return layers, notes


def _model_class(config: Config) -> Any:
    """The one that it names, else its type's language model, else None."""
    names = [
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ]
    if not config.first("is_decoder"):  # most encoders also have a causal class
        names.insert(0, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES)
    kind = _RENAMED.get(config.kind, config.kind)
    for name in (config.architecture, *(each[kind] for each in names if kind in each)):
        if name in dir(transformers) and hasattr(model := getattr(transformers, name), "config_class"):
            return model
    return None


def _why_no_class(kind: str) -> str:
    if kind in configuration_auto.CONFIG_MAPPING_NAMES:
        return f"{kind!r} is no language model: {_RECORD}"
    return (
        f"Transformers {transformers.__version__} has no model_type {kind[:60]!r}, and a repository's own code "
        f"is never run: upgrade Transformers, or {_RECORD}"
    )


def _values(kind: Any, config: Config) -> dict[str, Any]:
    """For its config's class."""
    values = _shapes_only(config.values if "text_config" in kind.config_class.sub_configs else config.text.values)
    values.pop("model_type", None)
    if "text_config" not in kind.config_class.sub_configs:
        return values
    if config.text is config:  # the class would ignore these sizes, and take its defaults
        return {"text_config": values}
    return values | {"text_config": _shapes_only(config.text.values)}


def _shapes_only(values: Mapping[str, Any]) -> dict[str, Any]:
    """A quantiser would put its own modules in, and a kernel from the Hub is a repository's code."""

    def kept(part: dict[str, Any]) -> Any:
        if list(part) == ["__float__"]:  # as Transformers saves an infinity
            return float(part["__float__"])
        unwanted = ("auto_map", "quantization_config", "use_kernels")
        return {key: value for key, value in part.items() if key not in unwanted and "_implementation" not in key}

    return dict(json.loads(json.dumps(values), object_hook=kept))


@contextmanager
def _quiet() -> Iterator[None]:
    """Transformers warns of slow kernels and of token ids, neither of which matters here."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)


@contextmanager
def _refusing(kind: Any) -> Iterator[None]:
    try:
        yield
    except RowError:
        raise
    except NotImplementedError:  # of an operator that has no answer on the meta device
        raise RowError(f"the shapes in {kind.__name__} depend on its data: {_RECORD}") from None
    except Exception as error:  # a model's code may raise anything
        cause = " ".join(str(error).split())[:300]
        raise RowError(f"Transformers cannot run {kind.__name__} from it: {type(error).__name__}: {cause}") from error


def _run_text(kind: Any, config: Any, dtype: str) -> Recorder:
    """The whole model, or its language model alone where the rest needs an image or another package."""
    try:
        with _refusing(kind):
            return _run(kind, config, dtype)
    except RowError:
        parts = (getattr(config, name, None) for name in config.sub_configs if not config.is_encoder_decoder)
        for part in (each for each in parts if each is not None):
            is_text = part.get_text_config() is config.get_text_config()
            if is_text and (inner := _model_class(Config({"model_type": part.model_type, "is_decoder": True}))):
                with suppress(RowError):
                    return _run_text(inner, part, dtype)
        raise


def _run(kind: Any, config: Any, dtype: str) -> Recorder:
    parameters = inspect.signature(kind.forward).parameters
    if config.is_encoder_decoder or "input_ids" not in parameters:
        raise RowError(f"{kind.__name__} does not run on text alone: {_RECORD}")
    with torch.device("meta"):
        model = kind._from_config(config, dtype=DTYPES[dtype], attn_implementation="eager").eval()
    if "ALL_ATTENTION_FUNCTIONS" in vars(inspect.getmodule(kind)) or config.sub_configs:
        config._attn_implementation = IMPLEMENTATION
    recorder, wanted = Recorder(model), {"use_cache": False, "logits_to_keep": 1}
    recorder.run(**{name: value for name, value in wanted.items() if name in parameters})
    return recorder


def _unused_modules(model: Any, layers: tuple[Layer, ...]) -> list[str]:
    """The outermost that have a projection and no layer, such as a vision tower or cross-attention."""

    def parents(name: str) -> Iterator[str]:
        return accumulate(name.split("."), "{}.{}".format)

    weights = [weight.name for layer in layers if isinstance(layer, Linear) for weight in layer.weights]
    used = {parent for name in weights for parent in parents(name)}
    projections = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return [next(each for each in parents(name) if each not in used) for name in projections if name not in used]


def _unread_sizes(config: Config, *classes: type) -> list[str]:
    """A config that was written for a repository's own code may give a size under a name that Transformers lacks."""
    modules = {inspect.getmodule(kind) for kind in classes} | {transformers.configuration_utils}
    read = set(re.findall(r"\w+", " ".join(inspect.getsource(module) for module in modules if module)))
    sizes = [
        key for key, value in config.values.items() if isinstance(value, list) or (type(value) is int and value > 1)
    ]
    return [key[:40] for key in sizes if key not in read and config.values[key] and "token" not in key][:20]
