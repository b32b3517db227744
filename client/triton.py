"""`autotune`, which takes the place of `triton.autotune`."""

from ..autotune.autotuner import autotune

__all__ = ["autotune"]
