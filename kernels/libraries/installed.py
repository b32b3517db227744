"""Every provider whose winners a client can launch."""

from ..provider import Provider, added_providers
from .engines import SglangProvider, VllmProvider

ENGINES: tuple[type[Provider], ...] = (VllmProvider, SglangProvider)


def launching_providers() -> list[type[Provider]]:
    return [*ENGINES, *added_providers()]
