"""Run each image's install and start commands without a container engine, with its paths moved to a temporary folder.

Left out: the base images, apt-get and useradd. The service listens on loopback. Run it from a `make install`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DOCKER = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCKER.parent / "tests"))

from rigs.postgres import Postgres, free_port  # noqa: E402
from rigs.processes import TILEPICK, Background, answers, wait_until  # noqa: E402


def read_stages():
    """Each stage's instructions, as lists of arguments by keyword."""
    stages, stage = {}, {}
    for line in (DOCKER / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            stage = stages[rest.split()[-1]] = {}
        stage.setdefault(keyword, []).append(rest)
    return stages


def install(name, stage, folder):
    """The stage's start command."""
    places = {"/opt/tilepick": folder / name, "/wheels": folder / "wheels", "/src": folder / "src"}
    arguments = dict(argument.replace('"', "").split("=", 1) for argument in stage.get("ARG", []))
    for command in stage["RUN"]:
        if not command.startswith(("apt-get", "useradd")):
            print(f"{name}: {' '.join(command.split())}", flush=True)
            moved = re.sub("|".join(places), lambda match: str(places[match[0]]), command)
            subprocess.run(moved, shell=True, check=True, env={**os.environ, "PIP_QUIET": "1", **arguments})
    if "CMD" not in stage:
        return None
    assert int(stage["USER"][-1]) > 0, f"{name} runs as root"
    program, *words = json.loads(stage["ENTRYPOINT"][-1]) + json.loads(stage["CMD"][-1])
    return [folder / name / "bin" / program, *words]


def run(*command, **options):
    return subprocess.run(command, text=True, timeout=600, **{"check": True, "stdout": subprocess.PIPE, **options})


def rehearse(folder, db):
    ignored = (DOCKER / "Dockerfile.dockerignore").read_text().replace("**/", "").split()
    shutil.copytree(DOCKER.parent, folder / "src", ignore=shutil.ignore_patterns(*ignored))
    run(*TILEPICK, "build", "--target", "cpu", "--op", "gemm", "--out", folder / "bundle")
    starts = {name: install(name, stage, folder) for name, stage in read_stages().items()}

    port = free_port()
    url, admin = f"http://127.0.0.1:{port}", starts["service"][0]
    os.environ |= {f"XDG_{kind}_HOME": str(folder / kind) for kind in ("CACHE", "DATA", "STATE")}
    with Background(folder / "log", "--host", "127.0.0.1", "--port", port, program=starts["service"], TILEPICK_DB=db):
        wait_until(lambda: answers(f"{url}/healthz"))
        token = run(admin, "tokens", "create", "rehearsal", "--scope", "admin", "--db", db).stdout.strip()
        os.environ |= {"TILEPICK_URL": url, "TILEPICK_TOKEN": token}
        for m, name in enumerate(("cuda", "rocm"), 1):
            # With no GPU it has to say what is missing. Then it does a real job on the cpu, from the bundle.
            start = run(*starts[name], "--exit-when-empty", check=False, stderr=subprocess.STDOUT)
            assert start.returncode == 0 or start.stdout.startswith("error: no GPU found"), start.stdout
            problem = ["--gemm", f"{m}x64x64", "--device", "cpu"]
            run(admin, "tune", "--no-wait", *problem)
            run(*starts[name], "--device", "cpu", "--bundle", folder / "bundle", "--exit-when-empty")
            answer = json.loads(run(starts[name][0], "select", "--json", *problem).stdout)
            assert answer["source"] == "measured", answer
            print(f"{name}: {start.stdout.strip()}\n{name}: tuned a problem on the cpu, through the service")


if __name__ == "__main__":
    for variable in [name for name in os.environ if name.startswith("TILEPICK_")]:
        del os.environ[variable]
    with tempfile.TemporaryDirectory() as scratch, Postgres(durable=False) as cluster:
        rehearse(Path(scratch), cluster.new_database())
