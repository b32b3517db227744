"""The way out: results and problems, as the files that other tools read."""

import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..kernels.device import parse_device
from ..kernels.errors import FieldError, TilepickError
from ..kernels.libraries.engine_configs import SGLANG, VLLM
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem
from . import aiter, aiter_merge, aiter_moe, engine_configs, hipblaslt, timings, tunableop, values
from .aiter_tables import TABLES, Table, named_table
from .format import cells_of
from .installed import package_folder
from .table import write_rows

_AITER_MERGED = "aiter's own rows in {} are included. Start the engine once with AITER_REBUILD=1"
_AITER_MISSING = (
    "aiter is not installed here, and an engine that loaded a file without aiter's own rows would lose them. "
    "Export where aiter is installed, or give --aiter-configs. --unmerged writes the database's rows alone"
)
_SGLANG_CONFIGS = "srt/layers/moe/moe_runner/triton_utils/configs"
_SGLANG_MISSING = (
    "SGLang is not installed here, and given a folder without its own files it would run untuned on every other "
    "layer. Export where SGLang is installed. --unmerged writes the database's files alone"
)


@dataclass(slots=True)
class Export:
    """Files under the names that their tool gives them."""

    files: dict[str, io.StringIO] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    keeps_names: bool = False  # the tool finds its files by their names
    shipped: dict[str, Path] = field(default_factory=dict)  # the tool's own files, which the folder has to hold too

    def file(self, name: str, rows: int) -> io.StringIO:
        self.rows[name] = rows
        return self.files.setdefault(name, io.StringIO())


@dataclass(frozen=True, slots=True)
class Choices:
    aiter_table: str | None = None
    release: str | None = None  # part of the versions that the file is for; default: those of the newest results
    aiter_configs: Path | None = None  # default: those of the installed aiter
    revoked: frozenset[str] = frozenset()  # ids of instances
    signatures: tunableop.Signatures = field(default_factory=dict)  # from the workload's files
    imported: Sequence[Measurement] = ()  # the tool's own rows that a ranking does not show
    unmerged: bool = False  # aiter's own rows and SGLang's own files are left out


def _one_device(results: Sequence[Measurement]) -> None:
    devices = sorted({result.device for result in results})
    families = {parse_device(device).family.name for device in devices}
    if len(families) > 1 or len(set(devices) - families) > 1:
        raise FieldError("device", f"this format holds one device: choose from {', '.join(devices)}")


def _choose(releases: Sequence[str], choices: Choices, export: Export) -> str:
    """Solution indices mean nothing to another release, so a file holds one. `releases` has the newest first."""
    known = list(dict.fromkeys(releases))
    matching = [release for release in known if (choices.release or "") in release]
    if not matching:
        raise FieldError("release", f"matches none of: {'; '.join(known)}")
    if len(known) > 1:
        others = "; ".join(release for release in known if release != matching[0])
        export.notes.append(f"wrote the results for {matching[0]}; --release chooses from the others: {others}")
    return matching[0]


def _tables(choices: Choices, of_gemms: Iterable[Table]) -> list[Table]:
    if choices.aiter_table == aiter_moe.TABLE.name:
        return [aiter_moe.TABLE]
    return [named_table(choices.aiter_table)] if choices.aiter_table else [*of_gemms, aiter_moe.TABLE]


def _aiter(ranked: Sequence[Measurement], newest: Sequence[Measurement], choices: Choices) -> Export:
    export = Export()
    configs = None if choices.unmerged else choices.aiter_configs or package_folder("aiter", "configs")
    timed = aiter.latest_choices(ranked, newest)
    if replaced := sum(result.instance.library == aiter.LIBRARY for result in ranked) - len(timed):
        export.notes.append(f"left out {replaced} results whose problem and libtype a table imported later has too")
    pinned = [r for r in reversed(choices.imported) if aiter.is_pinned(r) and r.instance.id not in choices.revoked]
    results = [(cells_of(result).get("table"), result) for result in (*timed, *pinned)]
    for table in _tables(choices, TABLES.values()):
        tuned_row = aiter_moe.tuned_row if table is aiter_moe.TABLE else partial(aiter.tuned_row, table)
        held = [(tuned_row(result), result.instance.id) for name, result in results if name == table.name]
        ours = [(row, instance_id) for row, instance_id in held if row is not None]
        if unfit := len(held) - len(ours):
            export.notes.append(f"left out {unfit} results for which today's {table.name} table has no key")
        if ours:
            shipped = aiter_merge.shipped_rows(table, configs) if configs else []
            columns, rows = aiter_merge.merge(table, ours, shipped, choices.revoked)
            write_rows(columns, rows, export.file(table.file, len(rows)))
    if export.files and not choices.unmerged:
        if configs is None:
            raise TilepickError(_AITER_MISSING)
        export.notes.append(_AITER_MERGED.format(configs))
    return export


def _hipblaslt(ranked: Sequence[Measurement], newest: Sequence[Measurement], choices: Choices) -> Export:
    export = Export()
    if releases := [release for result in newest if (release := hipblaslt.release_of(result))]:
        release = _choose(releases, choices, export)
        results = [result for result in ranked if hipblaslt.release_of(result) == release]
        _one_device(results)
        rows: dict[Problem, dict[str, str]] = {}
        for result in results:
            rows.setdefault(result.problem, cells_of(result))
        hipblaslt.write_overrides(release, rows.values(), export.file("hipblaslt_overrides.txt", len(rows)))
    return export


def _tunableop(ranked: Sequence[Measurement], newest: Sequence[Measurement], choices: Choices) -> Export:
    export = Export()
    toolchains = [result.toolchain for result in newest if result.protocol == tunableop.PROTOCOL and result.toolchain]
    if not toolchains:
        return export
    toolchain = _choose(toolchains, choices, export)
    release = tunableop.hipblaslt_release(tunableop.validators_of(toolchain))
    own = [result for result in ranked if (result.protocol, result.toolchain) == (tunableop.PROTOCOL, toolchain)]
    searched = [r for r in ranked if r.stage != "import" and release and hipblaslt.release_of(r) == release]
    _one_device([*own, *searched])
    fitting = [result for result in searched if tunableop.has_workspace_for(result)]
    if unsafe := {result.problem for result in searched} - {result.problem for result in fitting}:
        export.notes.append(
            f"left out hipblaslt-bench's winners of {len(unsafe)} problems, which may need more workspace than PyTorch "
            "gives: tune them again with --retune, with a hipblaslt-bench that obeys --workspace"
        )
    rows = tunableop.winning_rows(own, fitting, choices.signatures)
    tunableop.write_results(toolchain, rows, export.file("tunableop_results0.csv", len(rows)))
    return export


def _timings(ranked: Sequence[Measurement], newest: Sequence[Measurement], choices: Choices) -> Export:
    export = Export()
    _one_device(ranked)
    # Whoever reads the table will compare a problem's rows, so they all come from its preferred protocol.
    preferred: dict[Problem, tuple[object, ...]] = {}
    rows: dict[tuple[Problem, str], Measurement] = {}
    for result in ranked:
        scope = result.protocol, result.stage == "import", result.device, result.toolchain.partition(" with ")[0]
        if preferred.setdefault(result.problem, scope) == scope:
            rows.setdefault((result.problem, result.instance.id), result)
    if rows:
        timings.write_timings(list(rows.values()), export.file("timings.csv", len(rows)))
    return export


def _engine(
    op: str, advice: str, ranked: Sequence[Measurement], newest: Sequence[Measurement], choices: Choices
) -> Export:
    export = Export(keeps_names=True)
    if releases := [r.toolchain.partition(" with ")[2] for r in newest if r.problem.op == op]:
        release = _choose(releases, choices, export)
        results = [result for result in ranked if result.toolchain.endswith(release)]
        for name, entries in engine_configs.files(results, op, export.notes).items():
            export.file(name, len(entries)).write(json.dumps(entries, indent=4) + "\n")
    export.notes += [advice] if export.files else []
    return export


def _sglang(ranked: Sequence[Measurement], newest: Sequence[Measurement], choices: Choices) -> Export:
    """SGLang reads the folder that its variable names instead of its own, so the export carries its files."""
    advice = "SGLang's own files are left out" if choices.unmerged else "set SGLANG_MOE_CONFIG_DIR to the folder"
    export = _engine("moe", advice, ranked, newest, choices)
    if choices.unmerged or not export.files:
        return export
    if (configs := package_folder("sglang", _SGLANG_CONFIGS)) is None:
        raise TilepickError(_SGLANG_MISSING)
    # One configuration was timed on both products. Without this, a shipped file would take over the second.
    for name, text in list(export.files.items()):
        export.file(name.removesuffix(".json") + "_down.json", export.rows[name]).write(text.getvalue())
    export.shipped = {path.relative_to(configs.parent).as_posix(): path for path in configs.glob("triton_*/*.json")}
    return export


def _aiter_untuned(problems: Sequence[Problem], arch: str, choices: Choices) -> Export:
    # The batched tables could hold a batch of one too, but aiter would not look for it there.
    current = sorted((table for table in TABLES.values() if table.device), key=lambda table: "batched" in table.name)
    export, left = Export(), list(problems)
    for table in _tables(choices, current):
        key_cells = partial(table.cells, native=partial(values.native, arch=arch))
        rows = {
            p: cells for p in left if (cells := (aiter_moe.key_cells if table is aiter_moe.TABLE else key_cells)(p))
        }
        left = [problem for problem in left if problem not in rows]
        if rows:
            name = table.file.replace("tuned", "untuned")
            distinct = {tuple(cells.values()): cells for cells in rows.values()}  # layers may differ only in router
            write_rows(table.key.split(","), distinct.values(), export.file(name, len(distinct)))
    if left:
        export.notes.append(f"left out {len(left)} problems that no such table of aiter's holds, such as {left[0]}")
    return export


def _tunableop_untuned(problems: Sequence[Problem], arch: str, choices: Choices) -> Export:
    export = Export()
    signatures = tunableop.signatures_of(problems, choices.signatures)
    tuned = set(map(tunableop.signature_of_result, choices.imported))
    if rows := dict.fromkeys(key for keys in signatures.values() for key in keys if key not in tuned):
        export.file("tunableop_untuned0.csv", len(rows)).writelines(",".join(row) + "\n" for row in rows)
    if left := [problem for problem, keys in signatures.items() if not keys]:
        export.notes.append(f"left out {len(left)} problems that TunableOp cannot describe, such as {left[0]}")
    return export


def _itself(problem: Problem) -> Problem:
    return problem


@dataclass(frozen=True, slots=True)
class ResultsWriter:
    """`write` gets the results that may be served, twice: each problem's best first, and the newest first."""

    write: Callable[[Sequence[Measurement], Sequence[Measurement], Choices], Export]
    libraries: tuple[str, ...]  # those whose results it can use; none stands for all
    missing: str
    unranked: bool = False  # it also takes those that their tool did not time
    stored_as: Callable[[Problem], Problem] = _itself  # the problem of the row that the tool would use


@dataclass(frozen=True, slots=True)
class ListWriter:
    """`write` gets problems, most urgent first, and the architecture."""

    write: Callable[[Sequence[Problem], str, Choices], Export]
    protocol: str  # a problem with a result under this one is tuned already
    by_signature: bool = False  # unless it was recorded under a signature that has none
    stored_as: Callable[[Problem], Problem] = _itself


RESULTS_WRITERS = {
    "aiter": ResultsWriter(
        _aiter, (aiter.LIBRARY,), "import a tuned CSV of aiter's first", unranked=True, stored_as=aiter_moe.as_in_table
    ),
    "tunableop": ResultsWriter(
        _tunableop,
        (hipblaslt.LIBRARY, "rocblas", "torch"),
        "import a TunableOp file first, since PyTorch loads a file only if it has the Validator lines of its own build",
    ),
    "hipblaslt": ResultsWriter(
        _hipblaslt, (hipblaslt.LIBRARY,), "import a tuning file, or tune where hipblaslt-bench is installed"
    ),
    "vllm-moe": ResultsWriter(
        partial(_engine, "moe", "set VLLM_TUNED_CONFIG_FOLDER to the folder"), (VLLM,), f"tune with --library {VLLM}"
    ),
    "vllm-fp8": ResultsWriter(
        partial(_engine, "gemm", "vLLM reads these only from its model_executor/layers/quantization/utils/configs"),
        (VLLM,),
        f"tune with --library {VLLM}",
    ),
    "sglang-moe": ResultsWriter(_sglang, (SGLANG,), f"tune with --library {SGLANG}"),
    "timings": ResultsWriter(_timings, (), "tune or import something first"),
}
LIST_WRITERS = {
    "aiter-untuned": ListWriter(_aiter_untuned, aiter.LIBRARY, stored_as=aiter_moe.as_in_table),
    "tunableop-untuned": ListWriter(_tunableop_untuned, tunableop.PROTOCOL, by_signature=True),
}
