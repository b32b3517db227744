"""Prometheus metrics: counters of this service's requests, and the fleet's state as the database has it."""

import collections
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from ..dispatcher.refusals import Unavailable
from .bars import effect
from .service import Service

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # where several worker processes add up their counters
ANSWERING_S = 5


class Metrics:
    def __init__(self, service: Service) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._registry.register(_Fleet(service))
        own = None if SHARED_FOLDER in os.environ else self._registry
        if own is None:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]

        def counter(name: str, text: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"tilepick_{name}", text, labels, registry=own).labels)

        self.answers = counter("answers", "Selections answered", "op", "source")
        self._requests = counter("requests", "Requests answered", "route", "status")
        self._seconds = counter("request_seconds", "Time spent answering them", "route")

    def request(self, route: str, status: int, took_s: float) -> None:
        self._requests(route, status).inc()
        self._seconds(route).inc(took_s)

    def text(self) -> bytes:
        return generate_latest(self._registry)


def _gauge(name: str, text: str, labels: list[str], rows: Iterable[tuple[list[str], float]]) -> Metric:
    gauge = GaugeMetricFamily(f"tilepick_{name}", text, labels=labels)
    for values, value in rows:
        gauge.add_metric(values, value)
    return gauge


class _Fleet(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, replica = self._service, self._service.replica
        age_s = time.monotonic() - replica.refreshed_at
        for name, text, value in (
            ("database_up", "Whether the database can be read and written", not service.database_trouble),
            ("snapshot_age_seconds", "Since the database was last read", age_s),
            ("measurements", "Measurements in memory", replica.live.count),
            ("misses_dropped", "Missed shapes that this process found no room for", service.misses.dropped),
        ):
            yield _gauge(name, text, [], [([], value)])
        live = replica.live
        claimed = collections.Counter((c.run.device, c.run.origin.node, effect(live, c)) for c in live.claims)
        bars = ((list(labels), count) for labels, count in claimed.items())
        yield _gauge("bars", "Claims against instances that stand", ["device", "node", "effect"], bars)
        # A query to a database that hangs would hang the scrape, and with it the alert.
        if replica.connected_at is None or age_s > ANSWERING_S:
            return
        try:
            queues, workers = service.queue(), service.workers()
        except Unavailable:
            return
        states = ("queued", "running", "done", "parked")
        counts = (([queue.device, state], getattr(queue, state)) for queue in queues for state in states)
        yield _gauge("jobs", "Jobs by state", ["device", "state"], counts)
        ages = (([queue.device], queue.oldest_s) for queue in queues)
        yield _gauge("queue_age_seconds", "How long the oldest queued job has waited", ["device"], ages)
        starved = (([queue.device], bool(queue.starved)) for queue in queues)
        yield _gauge("queue_starved", "Whether jobs are queued that no worker can run now", ["device"], starved)
        alive = (([worker.name, worker.device, worker.state], worker.alive) for worker in workers)
        yield _gauge("worker_up", "Whether a worker has been heard from lately", ["worker", "device", "state"], alive)
