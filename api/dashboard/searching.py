"""A device's search: words of a key, in any of the ways that people write a problem."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import get_args

from ...kernels.errors import TilepickError
from ...kernels.problem import operations
from ...kernels.ranges import Tunable, make_tunable

DEFAULT_DTYPE = "bf16"
_SHAPE = re.compile(r"([\d.]+) ?[x\N{MULTIPLICATION SIGN}] ?(\d+) ?[x\N{MULTIPLICATION SIGN}] ?(\d+)")


def words_of(search: str) -> list[str]:
    spelled = _SHAPE.sub(r"m=\1 n=\2 k=\3", re.sub(r"\s+=\s*|=\s+(?=[\w.]+(?:[\s,]|$))", "=", search.lower()))
    return list(dict.fromkeys(re.findall(r"[^\s,:]+", spelled)))


@cache
def _defaults() -> dict[str, list[tuple[str, str]]]:
    """The operations and fields of which a word gives the default, which a key leaves out."""
    found: dict[str, list[tuple[str, str]]] = {}
    for op, kind in operations().items():
        for name, field in kind.model_fields.items():
            if not field.is_required() and field.default not in (None, ""):
                value = str(field.default).lower()
                for word in (f"{name}={value}", *([value] if isinstance(field.default, str) else [])):
                    found.setdefault(word, []).append((op, name))
    return found


def matching(keys: Sequence[str], search: str) -> Sequence[str]:
    """Every word has to hold of the key, and `m=16` is neither `m=160` nor `head_dim=16`."""
    for word in words_of(search):
        spellings = [f"[:,]{re.escape(word)}(,|$)" if "=" in word.strip("=") else re.escape(word)]
        spellings += [f"^{re.escape(op)}(?!.*[:,]{name}=):" for op, name in _defaults().get(word, ())]
        keys = list(filter(re.compile("|".join(spellings), re.IGNORECASE).search, keys))
    return keys


def described(search: str) -> Tunable | None:
    """The one problem or range that the words give in full, with or without its operation and its fields' names."""
    words = words_of(search)
    pairs = dict(word.split("=", 1) for word in words if "=" in word)
    named = [word for word in words if word in operations()]
    for op in named or operations():
        fields, model = {"dtype": DEFAULT_DTYPE, **pairs}, operations()[op].model_fields
        for word in (word for word in words if "=" not in word and word != op):
            fields[next((name for name in model if word in get_args(model[name].annotation)), word)] = word
        with suppress(TilepickError):
            return make_tunable(op, fields)
    return None
