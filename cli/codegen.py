"""tilepick codegen"""

from pathlib import Path
from typing import Annotated

import typer

from ..client.backend import Backend
from ..client.codegen.choices import Chooser
from ..client.codegen.header import check_namespace, write_folder
from ..client.codegen.structs import struct_names
from ..kernels.cache import CodeCache
from ..kernels.device import parse_device
from ..kernels.errors import TilepickError
from .answers import choose_device
from .connection import takes_service
from .fetching import fetch_snapshot
from .options import Bundles, DeviceName
from .terminal import tell
from .workload import Workload, takes_workload


@takes_workload
@takes_service
def codegen(
    workload: Workload,
    service: Backend,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the header and the code objects.")],
    device: DeviceName = None,
    namespace: Annotated[str, typer.Option(help="The C++ namespace, and the header's name.")] = "tilepick",
    snapshot: Annotated[str | None, typer.Option(help="A named snapshot, or live.")] = None,
    bundles: Bundles = None,
) -> None:
    """Write a C++ header that selects and launches a device's winners, and their code objects.

    It holds every problem tuned on the device, or only those that are named.
    """
    check_namespace(namespace)
    chosen = parse_device(choose_device(device))
    cache = CodeCache(bundles or ())
    tables = Chooser(fetch_snapshot(service, chosen.name, snapshot), chosen, cache).tables(workload)
    if not tables:
        raise TilepickError(f"none of our instances has been tuned on {chosen.name}: see tilepick tune")
    header = write_folder(tables, chosen, cache, out, namespace)
    print(f"{header}: for {chosen.name}, by {cache.toolchain(chosen.target)}")
    for variant, name in struct_names(tables).items():
        rows = tables[variant]
        instances = len({row.kernel for row in rows})
        print(f"  {namespace}::{name}: {sum(row.tuned for row in rows)} tuned problems, {instances} instances")
    held = {row.problem for rows in tables.values() for row in rows}
    for problem in workload:
        if problem not in held:
            tell(f"left out {problem}: no instance of ours runs it")
    if slower := sum(row.tuned and 0 < row.gain_over_vendor < 1 for rows in tables.values() for row in rows):
        tell(f"the vendor's library is faster on {slower} problems: call it where plan->gain_over_vendor is under 1")
    if unverified := {row.kernel: row.problem for rows in tables.values() for row in rows if not row.verified}:
        tell(
            f"{len(unverified)} instances are not verified on {chosen.name} under this toolchain, so Launcher refuses "
            f"them. Pass the --bundle that was tuned, or run: tilepick tune {' '.join(map(str, unverified.values()))}"
        )
