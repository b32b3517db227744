"""Device runtimes, and finding the devices of this machine."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module

from ..cache import CodeCache
from ..device import Device, parse_device
from ..errors import MissingDevice
from ..targets import Platform
from .base import Runtime

GPU_PLATFORMS: tuple[Platform, ...] = ("hip", "cuda")


def runtime_class(platform: Platform) -> type[Runtime]:
    """The back end in the module of that name. Raises MissingDevice where its bindings are not installed."""
    kind: type[Runtime] = getattr(import_module(f"{__name__}.{platform}"), f"{platform.title()}Runtime")
    return kind


@dataclass(frozen=True, slots=True)
class LocalDevice:
    """A device of this machine, not yet opened."""

    device: Device
    ordinal: int = 0  # among the visible devices of its platform

    @property
    def bus_id(self) -> str:
        return runtime_class(self.device.target.platform).bus_id(self.ordinal)

    def open(self, cache: CodeCache) -> Runtime:
        return runtime_class(self.device.target.platform)(self.ordinal, cache)


def platform_devices(platform: Platform) -> list[LocalDevice]:
    """Raises MissingDevice, which says what to install."""
    return [LocalDevice(device, ordinal) for ordinal, device in enumerate(runtime_class(platform).devices())]


def local_gpus() -> list[LocalDevice]:
    gpus = []
    for platform in GPU_PLATFORMS:
        with suppress(MissingDevice):
            gpus += platform_devices(platform)
    return gpus


def local_devices(name: str | None = None) -> list[LocalDevice]:
    """Those that match `cpu`, `gpu` or a device's name, at least one. By default the GPUs, or else the host."""
    if name is None:
        return local_gpus() or platform_devices("host")
    if name.lower() == "gpu":
        reasons = []
        for platform in GPU_PLATFORMS:
            try:
                return platform_devices(platform)
            except MissingDevice as error:
                reasons.append(str(error))
        raise MissingDevice("no GPU found: " + "; ".join(reasons))
    wanted = parse_device(name)
    present = platform_devices(wanted.target.platform)
    if matching := [local for local in present if wanted in (local.device, local.device.family)]:
        return matching
    raise MissingDevice(f"this machine has no {wanted.name}, but {', '.join(local.device.name for local in present)}")
