"""A fleet on loopback that works through a queue while its workers, replicas and database are knocked down.

Some of its nodes are rogues: see storm_workers.py.
"""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import httpx

from tilepick.api.service import Service
from tilepick.client.http import Client
from tilepick.dispatcher.records import Filters, MeasurementQuery
from tilepick.dispatcher.refusals import Unavailable
from tilepick.profiler.daemon.spool import HEADER

from . import replay_workers, storm_workers
from .postgres import free_port
from .processes import Server, wait_until
from .replay_workers import DEVICE, LIBRARY, TOOLCHAIN, true_times_us
from .storm_workers import ROGUES, Ledgers

SELECT_TIMEOUT_S = 20
NEAR = 1.04  # the made-up timings have 1% of noise, and an incumbent stays within a margin


@dataclass(frozen=True)
class Plan:
    jobs: int
    workers: int
    worker_faults: int
    replica_faults: int
    restarts: int
    seed: int = 0
    replicas: int = 2
    lease_s: float = 6
    refit: bool = True
    limit_s: float = 900
    wipe_spools: bool = False  # at every start, as a broken daemon would. The audit must notice

    def faults(self):
        """Evenly through the work, in a seeded order. Each is a kind, a victim, and a share of the longest outage."""
        draw = random.Random(self.seed)
        on_workers = ["kill worker", "freeze worker", "kill worker", "freeze worker", "kill worker and spool"]
        kinds = [on_workers[index % 5] for index in range(self.worker_faults)]
        kinds += [("kill replica", "freeze replica")[index % 2] for index in range(self.replica_faults)]
        draw.shuffle(kinds)
        for index in range(self.restarts, 0, -1):
            kinds.insert(len(kinds) * index // (self.restarts + 1), "restart database")
        return [(kind, draw.randrange(1 << 30), draw.uniform(0.1, 1)) for kind in kinds]


class Workers:
    def __init__(self, folder, urls, token, plan):
        self._folder, self._wipe_spools = folder, plan.wipe_spools
        self._lock = threading.Lock()
        with (folder / "workers.log").open("w") as log:
            self._parent = subprocess.Popen(
                [sys.executable, "-m", storm_workers.__name__, folder, str(plan.lease_s / 2), *urls],
                cwd=Path(__file__).parent.parent,
                env={**os.environ, "TILEPICK_TOKEN": token, "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                process_group=0,
            )
        self.pids = {}

    def start(self, name):
        if self._wipe_spools:
            (self._folder / f"{name}.spool").unlink(missing_ok=True)
        with self._lock:
            print(name, file=self._parent.stdin, flush=True)
            self.pids[name] = int(self._parent.stdout.readline())

    def alive(self, name):
        return Path(f"/proc/{self.pids[name]}/stat").read_text().rpartition(")")[2].split()[0] != "Z"

    def close(self):
        os.killpg(self._parent.pid, signal.SIGKILL)
        self._parent.communicate()


class Storm:
    def __init__(self, plan, cluster, folder):
        self.plan, self.cluster, self.folder = plan, cluster, folder
        self.db = cluster.new_database()
        self.problems = replay_workers.problems(plan.jobs)
        self.counts = Counter()
        self.failed_selects = []
        self.stuck = []
        self._over = threading.Event()
        # Odd while the replica is knocked down. A select counts if the number is even and has not changed.
        self._epochs = [0] * plan.replicas
        self._struck = set()  # workers
        self._database_away = False
        self._unsent = set()  # results that were only in a spool when its worker was killed
        self._lost_spools = set()  # their leases

    def run(self):
        plan = self.plan
        with ExitStack() as stack:
            self.service = stack.enter_context(closing(Service.open(self.db)))
            token = self.service.create_token("workers", "worker").secret
            self.service.submit(DEVICE.name, Counter(self.problems))
            settings = {"TILEPICK_LEASE_S": plan.lease_s, "TILEPICK_REFIT": plan.refit, "TILEPICK_RANGE_AFTER": 0}
            self.replicas = [
                stack.enter_context(Server(self.folder / f"replica{index}.log", self.db, free_port(), **settings))
                for index in range(plan.replicas)
            ]
            urls = [replica.url for replica in self.replicas]
            self.workers = stack.enter_context(closing(Workers(self.folder, urls, token, plan)))
            wait_until(lambda: all(replica.ready() for replica in self.replicas), pause_s=0.2)
            started = time.monotonic()
            self._start_workers()
            with ThreadPoolExecutor(plan.workers + 2 * plan.replicas + 1) as self._threads:
                askers = [self._threads.submit(self._ask, index) for index in range(plan.replicas)]
                try:
                    self._strike_until_done(started + plan.limit_s)
                finally:
                    self._over.set()
                for asker in askers:
                    asker.result()
            seconds = time.monotonic() - started
            self._await_empty_spools()
            return {"seconds": seconds, **self._audit()}

    def _await_empty_spools(self):
        """A worker that was thawed or restarted last may still hold results for a job that another has finished."""
        spools = [self.folder / f"{name}.spool" for name in self.workers.pids]
        wait_until(lambda: all(path.exists() and path.read_bytes() == HEADER for path in spools), pause_s=0.2)

    def _start_workers(self):
        """The rogues come first, to get work; but the canaries last, which is when they might take a fleet over."""
        canaries = [name for name in ROGUES if "canary" in name]
        for name in [
            *(name for name in ROGUES if name not in canaries),
            *(f"node{i}" for i in range(self.plan.workers)),
        ]:
            self.workers.start(name)
        wait_until(lambda: len(self.service.workers()) == len(self.workers.pids), pause_s=0.2)
        for name in canaries:
            self.workers.start(name)

    def _strike_until_done(self, deadline):
        planned = self.plan.faults()
        # All are due by three quarters of the way, so that those which must wait their turn still meet work.
        due = {0.75 * self.plan.jobs * (index + 1) / len(planned): fault for index, fault in enumerate(planned)}
        outages = {"worker": [], "replica": [], "database": []}
        at_once = {"worker": self.plan.workers // 2, "replica": 1, "database": 1}
        while time.monotonic() < deadline:
            time.sleep(0.3)
            with suppress(Unavailable):
                (queue,) = self.service.queue()
                for after in [after for after in due if after <= queue.done]:
                    place = due[after][0].split()[1]
                    if sum(not outage.done() for outage in outages[place]) < at_once[place]:
                        outages[place].append(self._strike(*due.pop(after)))
                        self.counts["faults while jobs remained"] += queue.done < self.plan.jobs
                if not queue.queued + queue.running and not any(after <= queue.done for after in due):
                    break
        for outage in chain(*outages.values()):
            outage.result()

    def _strike(self, kind, victim, share):
        self.counts[kind] += 1
        if kind == "restart database":
            return self._threads.submit(self._restart_database, share)
        if kind.endswith("replica"):
            return self._threads.submit(self._strike_replica, kind, victim % self.plan.replicas, share)
        standing = [name for name in self.workers.pids if name not in self._struck and name not in ROGUES]
        name = standing[victim % len(standing)]
        self._struck.add(name)
        return self._threads.submit(self._strike_worker, kind, name, share)

    def _strike_worker(self, kind, name, share):
        pid = self.workers.pids[name]
        self.counts["workers that died by themselves"] += not self.workers.alive(name)
        if kind == "freeze worker":
            os.kill(pid, signal.SIGSTOP)
            time.sleep(2.5 * self.plan.lease_s * share)  # often long enough to come back as a zombie
            os.kill(pid, signal.SIGCONT)
        else:
            self._kill_with_results_unsent(name, pid)
            if kind == "kill worker and spool":
                self._lost_spools |= Ledgers(self.folder, name).leases
                (self.folder / f"{name}.spool").unlink(missing_ok=True)
            time.sleep(2 * share)
            self.workers.start(name)
        self._struck.remove(name)

    def _kill_with_results_unsent(self, name, pid):
        """If that comes about within a few seconds, since only then does the spool matter."""
        for _ in range(150):
            os.kill(pid, signal.SIGSTOP)
            if unsent := Ledgers(self.folder, name).unsent:
                self._unsent |= unsent
                break
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.03)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not self.workers.alive(name))

    def _strike_replica(self, kind, index, share):
        replica = self.replicas[index]
        self._epochs[index] += 1
        if kind == "freeze replica":
            replica.send(signal.SIGSTOP)
            time.sleep(1.25 * self.plan.lease_s * share)
            replica.send(signal.SIGCONT)
        else:
            replica.stop(signal.SIGKILL)
            replica.start()
        wait_until(replica.ready, pause_s=0.2)
        self._epochs[index] += 1

    def _restart_database(self, share):
        self.cluster.stop("immediate")
        self._database_away = True
        time.sleep(1 + 2 * share)
        self._database_away = False
        self.cluster.start()

    def _ask(self, index):
        draw = random.Random(index)
        with httpx.Client(base_url=self.replicas[index].url, timeout=SELECT_TIMEOUT_S, verify=False) as http:
            while not self._over.wait(0.05):
                epoch = self._epochs[index]
                if epoch % 2:
                    continue
                query = {"device": DEVICE.name, **draw.choice(self.problems).fields}
                try:
                    response = http.get("/v1/select/gemm", params=query)
                    failure = None if response.is_success and response.json()["instance"] else response.text
                except httpx.TransportError as error:
                    failure = repr(error)
                if epoch == self._epochs[index]:
                    self.counts["selects"] += 1
                    self.counts["selects with the database down"] += self._database_away
                    self.failed_selects += [failure] * (failure is not None)

    def _audit(self):
        ledgers = Ledgers(self.folder)
        acknowledged = ledgers.acknowledged
        owed = {tag for tag, lease in ledgers.spooled.items() if lease not in ledgers.refused | self._lost_spools}
        rows = list(self.service.measurements(MeasurementQuery()))
        stored = Counter(row.detail for row in rows)
        jobs = self.service.list_jobs(limit=self.plan.jobs)
        self.stuck = [f"{job.problem} is {job.state}: {job.reason}" for job in jobs if job.state != "done"]
        finished = {job.problem for job in jobs if job.state == "done"}
        finished &= {row.problem for row in rows if row.stage == "final"}

        filters = Filters(library=(LIBRARY,), count_miss=False)
        expected = self.service.select(DEVICE.name, self.problems, filters)
        differing = 0
        for replica in self.replicas:
            with Client(replica.url, timeout_s=120) as client:
                answers = client.select(DEVICE.name, self.problems, filters)
            differing += sum(a != b or a["source"] != "measured" for a, b in zip(answers, expected, strict=True))
        self.counts["workers that died by themselves"] += sum(not self.workers.alive(n) for n in self.workers.pids)
        return {
            **dict(sorted(self.counts.items())),
            "jobs done": len(finished),
            "results acknowledged": len(acknowledged),
            "results delivered by a restart": len(self._unsent & set(stored)),
            "reports sent again": ledgers.repeats,
            "jobs taken from zombies": (self.folder / "workers.log").read_text().count("passed to another worker"),
            "results lost": len(acknowledged - set(stored)),
            "spooled results lost": len(owed - set(stored)),
            "results doubled": len(rows) - len(stored),
            "jobs stuck": self.plan.jobs - len(finished),
            "failed selects": len(self.failed_selects),
            "answers that differ or are not measured": differing,
            **self._audit_rogues(rows, expected),
        }

    def _audit_rogues(self, rows, answers):
        wrong = 0
        for problem, answer in zip(self.problems, answers, strict=True):
            times_us = true_times_us(problem)
            true_us = times_us[answer["instance"]["id"]]
            wrong += not (
                true_us <= NEAR * min(times_us.values()) and true_us / NEAR <= answer["time_us"] <= true_us * NEAR
            )
        log, states = (self.folder / "workers.log").read_text(), {w.node: w.state for w in self.service.workers()}
        acted = [
            "full-disk: faulted: cannot compile" in log,
            "false-times: faulted" in log and any(row.node == "false-times" for row in rows),
            any(row.node == "damaged-cache" for row in rows),
            any(row.node == "bad-card" and row.reproduced for row in rows),
            *(states.get(name) == "idle" for name in ROGUES if "canary" in name),
        ]
        return {
            "rogues that never acted": acted.count(False),
            "answers that are not the true best": wrong,
            "jobs parked": len(self.service.list_jobs(state="parked")),
            "bars left standing": len(self.service.bars()),
            "failures blamed on a damaged cache": sum(r.node == "damaged-cache" and r.outcome != "ok" for r in rows),
            "results from canaries": sum("canary" in row.node for row in rows),
            "toolchain taken over": int(self.service.devices()[0].toolchain != TOOLCHAIN),
        }


MUST_BE_ZERO = (
    "results lost",
    "spooled results lost",
    "results doubled",
    "jobs stuck",
    "failed selects",
    "answers that differ or are not measured",
    "workers that died by themselves",
    "rogues that never acted",
    "answers that are not the true best",
    "jobs parked",
    "bars left standing",
    "failures blamed on a damaged cache",
    "results from canaries",
    "toolchain taken over",
)
