"""Providers of candidates."""

from collections.abc import Collection

from ...kernels.errors import FieldError
from ...kernels.libraries.installed import ENGINES
from ...kernels.provider import Candidate, Provider, Site, Unsupported, added_providers
from ...kernels.torch_candidate import TorchCandidate
from .ck import CkProvider
from .hipblaslt import HipblasltProvider
from .own import OwnProvider
from .pytorch import VendorProvider

__all__ = ["Candidate", "Provider", "Site", "TorchCandidate", "Unsupported", "installed_providers"]

BUILT_IN: tuple[type[Provider], ...] = (OwnProvider, VendorProvider, CkProvider, HipblasltProvider)


def installed_providers(libraries: Collection[str] | None = None) -> list[Provider]:
    """The built-in ones and those of the entry point group `tilepick.providers`; the usual, or these libraries'."""
    kinds = [*BUILT_IN, *ENGINES, *added_providers()]
    known = [kind.library for kind in kinds]
    for library in libraries or ():
        if library not in known:
            raise FieldError("library", f"no provider for {library[:40]!r}; installed: {', '.join(known)}")
    return [kind() for kind in kinds if (kind.library in libraries if libraries else not kind.on_request)]
