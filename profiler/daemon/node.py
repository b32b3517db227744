"""This machine as a part of the fleet: a worker for each of its devices."""

import hashlib
import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from platformdirs import user_state_path

from ...client.backend import Backend
from ...dispatcher.records import Worker
from ...kernels.cache import CodeCache
from ...kernels.libraries.engines import EngineProvider
from ...kernels.runtimes import LocalDevice
from ...kernels.targets import Target
from ..carry_over import carry_over, unbuilt
from ..providers import Site, installed_providers
from ..tuner import Tuner
from .spool import Spool
from .worker import DeviceWorker, Pace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    name: str | None = None  # default: the host's
    bundles: Sequence[Path] = ()
    libraries: Sequence[str] = ()  # default: every installed provider
    spool_folder: Path | None = None

    def identities(self, devices: Sequence[LocalDevice]) -> list[Worker]:
        """Named by bus address, since two processes with different visible devices both have an ordinal 0."""
        node, cache = self.name or socket.gethostname(), CodeCache(self.bundles)
        buses = [local.bus_id for local in devices]
        identities = []
        for index, (local, bus) in enumerate(zip(devices, buses, strict=True)):
            partition = buses[:index].count(bus)  # those of one board may share its address
            name = f"{node}/{bus}#{partition}" if partition else f"{node}/{bus}"
            toolchain = cache.toolchain(local.device.target)
            versions = {each.library: each.version(Site(local, cache)) for each in installed_providers(self.libraries)}
            libraries = {library: version for library, version in versions.items() if version is not None}
            identities.append(
                Worker(name=name, node=node, device=local.device.name, toolchain=toolchain, libraries=libraries)
            )
        return identities

    @contextmanager
    def workers(
        self, service: Backend, devices: Sequence[LocalDevice], pace: Pace, *, carrying: bool = False
    ) -> Iterator[list[DeviceWorker]]:
        """Raises SpoolTaken if a device has its worker. With `carrying`, they first carry results into this release."""
        cache = CodeCache(self.bundles)
        turn, carried = threading.Lock(), set()

        def carry(target: Target, node: str, stop: threading.Event) -> None:
            with turn:
                if target not in carried and (kernels := unbuilt(service, target, cache)):
                    log.info("%s: compiling %d instances whose source has changed", node, len(kernels))
                    carry_over(service, kernels, cache, node, stop=stop)
                carried.add(target)

        folder = self.spool_folder or user_state_path("tilepick") / "spool"
        with ExitStack() as stack:
            workers = []
            for local, identity in zip(devices, self.identities(devices), strict=True):
                digest = hashlib.sha256(f"{service.address}\n{identity.name}".encode()).hexdigest()[:20]
                spool = stack.enter_context(closing(Spool(folder / f"{digest}.spool")))
                tuner = Tuner(local, cache, providers=installed_providers(self.libraries), node=identity.node)
                prepare = partial(carry, local.device.target, identity.node) if carrying else None
                whole = any(isinstance(each, EngineProvider) for each in tuner.providers)  # to start from neighbours
                workers.append(DeviceWorker(service, tuner, identity, spool, pace, prepare, whole_snapshots=whole))
            yield workers
