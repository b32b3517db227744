"""The values of a config, checked as they are read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..report import RowError

MAX_LAYERS = 1000
MAX_SIZE = 1 << 24


class Missing(RowError):
    """Transformers may have a default for it."""


@dataclass(frozen=True, slots=True)
class Config:
    values: Mapping[str, Any]

    def first(self, *names: str) -> Any:
        return next((self.values[name] for name in names if self.values.get(name) is not None), None)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.values.get(name, default)
        if value not in (True, False, None):
            raise RowError(f"{name} is neither true nor false")
        return bool(value)

    def size(self, *names: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.first(*names)
        if value is None:
            if default is None:
                raise Missing(f"{names[0]} is missing")
            return default
        if type(value) is not int or not least <= value <= most:
            raise RowError(f"{names[0]} is not a whole number from {least} to {most:,}")
        return value

    def optional_size(self, name: str, absent: int | None) -> int | None:
        """One for which null means something other than its default."""
        return self.size(name, default=0, least=0) or None if name in self.values else absent

    def number(self, name: str, default: float) -> float:
        value = self.first(name)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
            raise RowError(f"{name} is not a positive number")
        return default if value is None else float(value)

    def items(self, *names: str) -> list[Any]:
        """Of all the lists with these names."""
        return [item for name in names if isinstance(value := self.values.get(name), list) for item in value]

    def part(self, *names: str) -> "Config":
        value = self.first(*names)
        return Config(value if isinstance(value, dict) else {})

    @property
    def kind(self) -> str:
        return str(self.values.get("model_type", ""))

    @property
    def architecture(self) -> str:
        """The name of the model's class, if it gives one."""
        return str(next(iter(self.items("architectures")), ""))

    @property
    def text(self) -> "Config":
        """The language model's part of a multimodal config, or the whole of another."""
        nested = self.part("text_config", "llm_config", "language_config")
        return nested if nested.values else self

    @property
    def layers(self) -> int:
        layers = self.size("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=0)
        if layers > MAX_LAYERS:
            raise RowError(f"num_hidden_layers is over the limit of {MAX_LAYERS:,}")
        return layers
