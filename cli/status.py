"""tilepick status"""

import json
from collections.abc import Sequence

from ..client.backend import Backend
from ..dispatcher.records import Record
from .connection import takes_service
from .listing import show
from .options import Json

PARKED_SHOWN = 20


@takes_service
def status(service: Backend, as_json: Json = False) -> None:
    """Show the devices, the queue, the workers, and the jobs that were parked, with their reasons."""
    sections: dict[str, tuple[Sequence[Record], list[str]]] = {
        "devices": (service.devices(), ["name", "problems", "toolchain"]),
        "queue": (service.queue(), ["device", "queued", "running", "done", "parked", "oldest_s", "starved"]),
        "workers": (service.workers(), ["name", "device", "toolchain", "state", "alive", "seen", "detail"]),
        "parked": (service.list_jobs(state="parked", limit=PARKED_SHOWN), ["device", "problem", "reason"]),
    }
    if as_json:
        plain = {title: [each.model_dump(mode="json") for each in records] for title, (records, _) in sections.items()}
        print(json.dumps(plain, indent=2))
        return
    for title, (records, fields) in sections.items():
        print(f"{title.capitalize()}:")
        show(records, fields, False, "none")
        print()
