"""GEMM."""

from .problem import Gemm

__all__ = ["Gemm"]
