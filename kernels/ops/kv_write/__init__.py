"""What stands between the QKV projection and attention over a paged cache."""

from .problem import KvWrite

__all__ = ["KvWrite"]
