"""The tilepick command as a process of its own."""

import os
import signal
import subprocess
import sys
import time

import httpx

TILEPICK = [sys.executable, "-m", "tilepick.cli.main"]


def wait_until(condition, limit_s=120, pause_s=0.05):
    """The condition's first true value."""
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {limit_s} s for {condition}")
        time.sleep(pause_s)
    return value


def answers(url):
    try:
        return httpx.get(url, verify=False).is_success
    except httpx.TransportError:
        return False


class Background:
    """Runs in a process group of its own, which is killed on leaving. Its output goes to `log`."""

    def __init__(self, log, *arguments, program=TILEPICK, **environment):
        self.log = log
        self._command = [*program, *map(str, arguments)]
        self._environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )

    def send(self, number):
        """To the whole group, as a terminal or a scheduler sends it."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def stop(self, number=signal.SIGTERM):
        self.send(number)
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.send(signal.SIGCONT)
        try:
            self.stop()
        except subprocess.TimeoutExpired:
            self.stop(signal.SIGKILL)


class Server(Background):
    def __init__(self, log, db, port, **environment):
        self.url = f"http://127.0.0.1:{port}"
        super().__init__(log, "serve", "--port", port, TILEPICK_DB=db, **environment)

    def ready(self):
        assert self.process.poll() is None, self.log.read_text()
        return answers(f"{self.url}/healthz")
