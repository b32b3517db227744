"""RMS norm, layer norm and the quantising of activations."""

from .problem import Norm

__all__ = ["Norm"]
