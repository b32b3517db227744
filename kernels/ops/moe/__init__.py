"""A mixture-of-experts layer."""

from .problem import Moe

__all__ = ["Moe"]
