"""Callers' side: the in-process dispatcher, the HTTP client and the PyTorch operators."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

__all__ = ["Dispatcher"]


def __getattr__(name: str) -> Any:
    # The dispatcher brings in NumPy, which a command that only speaks HTTP should not wait for.
    if name == "Dispatcher":
        from .dispatcher import Dispatcher

        return Dispatcher
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
