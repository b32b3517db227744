"""Every provider whose winners a client can launch."""

from ..provider import Provider, added_providers
from .ck.provider import CkShimProvider
from .engines import SglangProvider, VllmProvider

ENGINES: tuple[type[Provider], ...] = (VllmProvider, SglangProvider)


def launching_providers() -> list[type[Provider]]:
    return [CkShimProvider, *ENGINES, *added_providers()]
