"""Attention."""

from .problem import Attention

__all__ = ["Attention"]
