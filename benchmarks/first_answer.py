"""Seconds from starting `tilepick up`, with nothing compiled or stored, to a measured answer to its curl line.

It then asks for a shape that is not tuned, and waits for the daemon to tune it. Exits with 1 if the loop is broken.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time

TARGET_S = 30
LIMIT_S = 300


def ask(curl):
    return json.loads(subprocess.run([*curl, "--silent", "--fail"], check=True, capture_output=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default=shlex.join([sys.executable, "-m", "tilepick.cli.main"]))
    parser.add_argument("options", nargs="*", help="for tilepick up, after --")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TILEPICK_")}
        environment |= {f"XDG_{kind}_HOME": f"{home}/{kind}" for kind in ("CACHE", "DATA", "STATE")}
        command = [*shlex.split(arguments.command), "up", "--port", "0", *arguments.options]
        started = time.monotonic()
        up = subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE, text=True)
        limit = threading.Timer(LIMIT_S, up.terminate)
        limit.start()
        try:
            for line in up.stdout:
                print(line, end="")
                if line.lstrip().startswith("curl "):
                    break
            else:
                sys.exit("tilepick up printed no curl line")
            curl = shlex.split(line)
            answer = ask(curl)
            print(f"\nfirst answer: {answer['source']} after {time.monotonic() - started:.1f} s (target: {TARGET_S} s)")
            if answer["source"] != "measured":
                sys.exit(1)

            curl[1] = curl[1].replace("&m=", "&m=1")
            started = time.monotonic()
            source = ask(curl)["source"]
            while ask(curl)["source"] != "measured":
                time.sleep(0.25)
            print(f"another shape: {source} at once, measured after {time.monotonic() - started:.1f} s")
        finally:
            limit.cancel()
            up.terminate()
            up.wait()
    sys.exit(up.returncode)


if __name__ == "__main__":
    main()
