"""Convolution."""

from .problem import Conv

__all__ = ["Conv"]
