"""An instance as plain data: what is stored and served, whichever library it is from."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

OWN_LIBRARY = "tilepick"
VENDOR_LIBRARY = "vendor"

Trait = bool | int | float | str


@dataclass(frozen=True, slots=True)
class Instance:
    id: str
    name: str
    library: str
    op: str
    traits: Mapping[str, Trait] = field(default_factory=dict, compare=False)
    deterministic: bool | None = None  # None: not known
    # What a provider knows its instance to need: each named field of a problem is a multiple of the number.
    # None: not known, so the instance is predicted only for shapes as aligned as those it has run.
    multiples: Mapping[str, int] | None = field(default=None, compare=False)


def content_id(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def foreign_instance(
    library: str,
    op: str,
    name: str,
    traits: Mapping[str, Trait] | None = None,
    *,
    deterministic: bool | None = None,
    multiples: Mapping[str, int] | None = None,
) -> Instance:
    """Another library's instance. Its names are not always unique, so the traits count towards the id."""
    traits = dict(traits or {})
    return Instance(content_id(library, op, name, traits), name, library, op, traits, deterministic, multiples)
