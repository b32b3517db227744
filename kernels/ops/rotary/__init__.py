"""The rotary position embedding."""

from .problem import Rotary

__all__ = ["Rotary"]
