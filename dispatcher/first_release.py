"""Results as 0.1.0 gave them, where the id of one of our instances was its source hash."""

from dataclasses import replace

from ..kernels.device import parse_device
from ..kernels.evidence import logical_id
from ..kernels.instance import OWN_LIBRARY, Instance
from ..kernels.measurement import Measurement
from .records import read_key


def current_id(instance: Instance, device: str, key: str) -> str:
    """The id of an instance that ran this problem. It stays as it is if the operation is not installed."""
    if instance.library != OWN_LIBRARY or (problem := read_key(key)) is None:
        return instance.id
    return logical_id(parse_device(device).arch, problem, instance.name)


def upgraded(measurement: Measurement) -> Measurement:
    """Under its logical id, if it comes from a daemon, spool or export of 0.1.0."""
    instance = measurement.instance
    if measurement.source_hash or instance.library != OWN_LIBRARY:
        return measurement
    known = current_id(instance, measurement.device, measurement.problem.key)
    if known == instance.id:
        return measurement
    return replace(measurement, instance=replace(instance, id=known), source_hash=instance.id)
