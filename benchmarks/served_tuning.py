"""The whole loop on this machine's device: a service, a daemon with a bundle, and the GEMMs of Llama-3.1-8B.

    tilepick build --target sm90 --op gemm --out bundle
    python benchmarks/served_tuning.py bundle

Prints how many instances were verified and what the API serves, and launches one answer with the example program.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from rigs.processes import TILEPICK, Background, Server, wait_until  # noqa: E402
from tilepick.client.http import Client  # noqa: E402
from tilepick.dispatcher.records import MeasurementQuery  # noqa: E402
from tilepick.kernels.toolchain.manifest import Bundle  # noqa: E402

LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
LLAMA = [f"{m}x{n}x{k}" for n, k in LAYERS for m in (1, 16, 64, 256, 1024, 4096)]


def report(client, bundle, shapes):
    (device,) = (each.name for each in client.devices())
    results = list(client.measurements(MeasurementQuery(library="tilepick")))
    instances = {result.instance.id: result.instance for result in results}
    failures = [result for result in results if result.outcome not in ("ok", "unsupported")]
    verified = {result.instance.id for result in results if result.outcome == "ok"}
    verified -= {result.instance.id for result in failures}
    bundled = {instance.id for instance in Bundle(bundle).manifest.instances}
    atoms = Counter(instances[each].traits.get("atom", instances[each].traits["family"]) for each in verified & bundled)
    print(f"verified on {device}: {len(verified & bundled)} of the bundle's {len(bundled)} instances, {dict(atoms)}")
    print(f"results: {dict(Counter(f'{result.stage} {result.outcome}' for result in results))}")
    for failure in failures[:10]:
        print(f"  {failure.outcome}: {failure.instance.name} on {failure.problem}: {failure.detail[:200]}")
    sources = Counter()
    for shape in shapes:
        query = {"device": device, **dict(zip("mnk", shape.split("x"), strict=True)), "dtype": "bf16"}
        sources[httpx.get(f"{client.url}/v1/select/gemm", params=query, verify=False).json()["source"]] += 1
    print(f"served by GET: {dict(sources)}", flush=True)
    return not failures and bundled <= verified and set(sources) == {"measured"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--gemm", action="append", metavar="MxNxK", help="in place of the model's")
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument("--library", help="profile only this one's instances")
    parser.add_argument("--export", type=Path, help="write the database here at the end")
    arguments = parser.parse_args()
    shapes = arguments.gemm or LLAMA
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        db = f"sqlite:///{folder}/tilepick.db"
        # With an empty cache, whatever the bundle lacked would show as compiled.
        os.environ |= {"TILEPICK_CACHE": f"{folder}/cache", "TILEPICK_SPOOL": f"{folder}/spool"}
        with Server(folder / "service.log", db, port) as server:
            create = [*TILEPICK, "tokens", "create", "benchmark", "--scope", "admin", "--db", db]
            token = subprocess.run(create, check=True, capture_output=True, text=True).stdout.strip()
            os.environ |= {"TILEPICK_URL": server.url, "TILEPICK_TOKEN": token}
            wait_until(server.ready)
            options = ["--bundle", arguments.bundle, *(["--library", arguments.library] if arguments.library else [])]
            with Background(folder / "daemon.log", "daemon", *options) as daemon, Client(server.url, token) as client:
                started = time.monotonic()
                tune = [*TILEPICK, "tune", *(f"--gemm={shape}" for shape in shapes)]
                tuned = subprocess.run(tune + ["--exhaustive"] * arguments.exhaustive).returncode == 0
                print(f"\n{len(shapes)} shapes in {time.monotonic() - started:.1f} s, start-up included")
                print(f"compiled by the daemon: {sum(path.is_file() for path in folder.glob('cache/**/*'))} files")
                print(f"the daemon's exit status on SIGTERM: {daemon.stop()}")
                sound = report(client, arguments.bundle, shapes)
                if not tuned:
                    print(daemon.log.read_text())
                if arguments.export:
                    with arguments.export.open("wb") as out:
                        client.export_database(out)
            example = [sys.executable, ROOT / "examples/launch_served.py", arguments.bundle, *shapes[1].split("x")]
            launched = subprocess.run(example).returncode == 0
    sys.exit(not (tuned and sound and launched))


if __name__ == "__main__":
    main()
