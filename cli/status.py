"""tilepick status"""

import json
from collections.abc import Sequence

from ..client.backend import Backend
from ..dispatcher.records import Record
from .connection import takes_service
from .listing import show
from .options import Json

SHOWN = 20


@takes_service
def status(service: Backend, as_json: Json = False) -> None:
    """Show the devices, the queue, the workers, the jobs that were parked, and the latest bars."""
    sections: dict[str, tuple[Sequence[Record], list[str]]] = {
        "devices": (service.devices(), ["name", "problems", "toolchain"]),
        "queue": (service.queue(), ["device", "queued", "running", "done", "parked", "oldest_s", "starved"]),
        "workers": (service.workers(), ["name", "device", "toolchain", "release", "state", "alive", "seen", "detail"]),
        "parked": (service.list_jobs(state="parked", limit=SHOWN), ["device", "problem", "reason"]),
        "bars": (service.bars()[:SHOWN], ["instance", "name", "effect", "outcome", "node", "confirmed"]),
    }
    if as_json:
        plain = {title: [each.model_dump(mode="json") for each in records] for title, (records, _) in sections.items()}
        print(json.dumps(plain, indent=2))
        return
    for title, (records, fields) in sections.items():
        print(f"{title.capitalize()}:")
        show(records, fields, False, "none")
        print()
