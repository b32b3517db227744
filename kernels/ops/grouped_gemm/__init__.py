"""Grouped GEMM."""

from .problem import GroupedGemm

__all__ = ["GroupedGemm"]
