"""Devices and measurements, and whole files in and out."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from math import inf
from pathlib import Path
from typing import IO

from ...dispatcher.builds import Build
from ...dispatcher.records import (
    MAX_BATCH,
    BuildRecord,
    DeviceStatus,
    Imported,
    ImportOptions,
    MeasurementQuery,
    Pruned,
    Result,
    Stored,
    storable,
)
from ...dispatcher.superseded import superseded
from ...formats.options import MAX_BYTES, Options
from ...kernels.measurement import Measurement
from ...tuning_db import archive, pruning, results
from ...tuning_db.first_release import logical_id_of
from .. import comparison, refit
from ..tuned import tuned_keys
from .core import SETTLE_S, Core


class ResultCalls(Core):
    def devices(self) -> list[DeviceStatus]:
        self.replica.catch_up()
        live = self.replica.live
        return [
            DeviceStatus(
                name=name,
                toolchain=live.toolchain(name),
                toolchains=comparison.toolchains(live, name),
                problems=len(tuned_keys(live, name)),
            )
            for name in sorted({*live.devices, *live.policy.toolchains})
        ]

    def measurements(self, query: MeasurementQuery) -> Iterator[Measurement]:
        after = 0
        while page := self.measurement_page(query, after, MAX_BATCH):
            yield from (measurement for _, measurement in page)
            after = page[-1][0]

    def measurement_page(self, query: MeasurementQuery, after: int, limit: int) -> list[tuple[int, Measurement]]:
        with self.database.read() as connection:
            if query.instance is not None:
                query = query.model_copy(update={"instance": logical_id_of(connection, query.instance)})
            return results.page(connection, query, after, limit)

    def add(self, measurements: Iterable[Measurement], source: str = "") -> Stored:
        return self.add_checked((Result.of(measurement).plain() for measurement in measurements), source)

    def add_checked(self, measurements: Iterable[Measurement], source: str) -> Stored:
        with self._changing(long=True) as connection:
            stored = results.add(connection, measurements, storable(source))
        self._stored_results |= stored.added > 0
        return stored

    def add_builds(self, builds: Sequence[BuildRecord]) -> Stored:
        with self._changing() as connection:
            added = results.add_builds(connection, [Build(**dict(build)) for build in builds], "builds")
        return Stored(added=added, duplicates=len(builds) - added)

    def import_file(
        self, path: Path, options: ImportOptions | None = None, progress: Callable[[int], None] | None = None
    ) -> Imported:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            return self.import_stream(file, str(path), options or ImportOptions(), progress, uploaded=False)

    def import_stream(
        self,
        file: IO[bytes],
        name: str,
        options: ImportOptions,
        progress: Callable[[int], None] | None = None,
        *,
        uploaded: bool = True,
    ) -> Imported:
        if archive.recognise(file):
            # A backup of any size can be restored from a local file.
            imported = archive.read(self.database, file, name, options.with_tokens, MAX_BYTES if uploaded else inf)
            self._stored_results = True
            self._settle()
            return imported
        from ...formats.reading import read_results

        told = options.model_dump(include=set(ImportOptions.model_fields) - {"with_tokens"})
        reading = read_results(file, Options(**told, progress=progress), name=name)
        # Reading a file may take minutes, and other writers must not wait for that.
        with reading.staged() as measurements:
            stored = self.add_checked(measurements, Path(name).name)
        report = reading.report
        if self.settings.refit and 0 < stored.added <= refit.QUICK_ROWS:
            self.replica.catch_up(SETTLE_S)
            refit.store_limits(self.database, self.replica.live, report.devices, report.ops)
            self._settle()
        copied = {field: getattr(report, field) for field in Imported.model_fields if hasattr(report, field)}
        return Imported(**dict(stored), **copied, summary=report.lines())

    def prune(self, *, other_toolchains: bool = False, delete: bool = False) -> Pruned:
        self.replica.refresh()
        live = self.replica.live
        ids = sorted(superseded(live, other_toolchains=other_toolchains))
        count = len(ids)
        if delete and ids:
            with self._changing(long=True) as connection:
                count = pruning.prune(connection, live, ids)
            self._stored_results = True
        return Pruned(superseded=count, kept=live.count - len(ids))

    def export_database(self, out: IO[bytes]) -> None:
        archive.write(self.database, out)
