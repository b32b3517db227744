"""Providers of candidates."""

from collections.abc import Collection
from importlib.metadata import entry_points

from ...kernels.errors import FieldError
from .base import Candidate, Provider, Site, Unsupported
from .ck import CkProvider
from .hipblaslt import HipblasltProvider
from .own import OwnProvider
from .pytorch import TorchCandidate, VendorProvider

__all__ = ["Candidate", "Provider", "Site", "TorchCandidate", "Unsupported", "installed_providers"]

BUILT_IN: tuple[type[Provider], ...] = (OwnProvider, VendorProvider, CkProvider, HipblasltProvider)


def installed_providers(libraries: Collection[str] | None = None) -> list[Provider]:
    """The built-in ones and those of the entry point group `tilepick.providers`; all, or these libraries'."""
    kinds = [*BUILT_IN, *(point.load() for point in entry_points(group="tilepick.providers"))]
    known = [kind.library for kind in kinds]
    for library in libraries or ():
        if library not in known:
            raise FieldError("library", f"no provider for {library[:40]!r}; installed: {', '.join(known)}")
    return [kind() for kind in kinds if not libraries or kind.library in libraries]
