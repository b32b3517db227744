"""How each feature of selection, through Python and HTTP, grows from a usual database to one ten times its size.

python benchmarks/lookup_scaling.py [--problems 500] [--cpu]

The problems are drawn at random for each operation. The instances are our own for an H100, and their times are the
analytical cost with noise. Both databases get the smaller one's predictors. Needs Linux.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import exp
from pathlib import Path
from urllib.parse import urlencode

from service_speed import DEVICE, ask, cpu_s, peak_mb, serve, store, wait_until_idle

from tilepick.client import Dispatcher
from tilepick.client.http import Client
from tilepick.dispatcher.records import MAX_BATCH, MeasurementQuery, Worker
from tilepick.kernels.device import parse_device
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.problem import make_problem

PER_PROBLEM = 8  # timed instances
ASKED = 200  # problems of each kind
TOOLCHAIN = "made-up"


def gemm(size):
    return {"m": size(1, 8192), "n": size(64, 32768, 64), "k": size(64, 32768, 64)}


def grouped_gemm(size):
    return {"groups": size(2, 256), "m": size(16, 65536), "n": size(64, 8192, 64), "k": size(64, 8192, 64)}


def conv(size):
    channels = {"c": size(32, 1024, 32), "k": size(32, 1024, 32)}
    return {"n": size(1, 128), "h": size(7, 112), "w": size(7, 112), **channels, "filter": 3, "pad": 1}


def attention(size):
    heads = {"heads": 32, "kv_heads": 8, "head_dim": 128}
    return {"batch": size(1, 64), "seq_q": size(1, 4096, 16), "seq_kv": size(4096, 65536, 16), **heads, "causal": True}


SHAPES = (gemm, grouped_gemm, conv, attention)


def drawn(shape, seed, *, ragged=False):
    """Endless fields, with sizes spread evenly by ratio. Ragged ones are odd where the others are aligned."""
    chance = random.Random(seed)

    def size(least, most, multiple=1):
        value = round(least * (most / least) ** chance.random())
        return value | 1 if ragged and multiple > 1 else -(-value // multiple) * multiple

    while True:
        yield {**shape(size), "dtype": "bf16"}


def known(shape, count):
    return list(islice(drawn(shape, "known"), count))


def questions(shape, seed):
    """By kind. Each interface has a seed, and so new shapes, of its own."""
    return {
        "known": known(shape, ASKED),
        "new, aligned": list(islice(drawn(shape, seed), ASKED)),
        "new, ragged": list(islice(drawn(shape, seed, ragged=True), ASKED)),
    }


def made_up(shape, count):
    """Every instance passes its probe, and some of the best-looking ones are timed on each problem."""
    from tilepick.dispatcher.predictor.scoring import Scorer

    device, chance = parse_device(DEVICE), random.Random(0)
    problems = [make_problem(shape.__name__, fields) for fields in known(shape, count)]
    kernels, probes = problems[0].kernels(device.target), problems[0].probes()
    result = partial(Measurement, DEVICE, outcome="ok", protocol="made-up", toolchain=TOOLCHAIN)
    for kernel in kernels:
        yield result(next(filter(kernel.supports, probes)), kernel.instance, stage="probe")
    scorer = Scorer([kernel.instance for kernel in kernels], problems[0].specialisation, device)
    for problem in problems:
        log_times = scorer(problem)
        able = (index for index in log_times.argsort().tolist() if kernels[index].supports(problem))
        for index in islice(able, PER_PROBLEM):
            time_us = exp(log_times[index] + chance.gauss(0, 0.03))
            yield result(problem, kernels[index].instance, stage="final", time_us=time_us)


def prepare(url, count, models):
    """Fill the database, and fit `models` to it if there are none yet. Returns a token."""
    from tilepick.api.service import Service
    from tilepick.dispatcher.predictor.fitting import refit
    from tilepick.tuning_db.feed import store_model

    store(url, (measurement for shape in SHAPES for measurement in made_up(shape, count)))
    with closing(Service.open(url)) as service:
        service.replica.refresh()
        for op in (shape.__name__ for shape in SHAPES):
            if op not in models:
                models[op] = refit(service.replica.live, DEVICE, op)
            with service.database.write() as connection:
                store_model(connection, DEVICE, op, models[op])
        return service.create_token("benchmark", "admin").secret


@dataclass
class Watch:
    """Collects figures by name."""

    cpu: bool
    pid: int  # of the service
    figures: dict

    def now_s(self):
        return time.process_time() + cpu_s(self) if self.cpu else time.perf_counter()

    def once(self, name, call, *arguments):
        began = self.now_s()
        value = call(*arguments)
        self.figures[name] = 1e3 * (self.now_s() - began), "ms"
        return value

    def each(self, name, call, items):
        began = self.now_s()
        for item in items:
            call(item)
        self.figures[name] = 1e6 * (self.now_s() - began) / len(items), "us"


def through_dispatcher(watch, url, folder):
    """In a new process, so that first questions are first, and the memory is the dispatcher's."""
    with watch.once("Dispatcher.connect", partial(Dispatcher.connect, url, DEVICE, cache=folder)) as connected:
        watch.once("  refresh, nothing new", connected.refresh)
        watch.once("  save", connected.save, path := Path(folder, "saved"))
    del connected
    dispatcher = watch.once("  load", Dispatcher.load, path)
    for shape in SHAPES:
        op, answer = shape.__name__, getattr(dispatcher, shape.__name__)
        watch.once(f"  {op}, first question", partial(answer, **known(shape, 1)[0]))
        watch.once(f"  {op}, first new shape", partial(answer, **next(drawn(shape, "first"))))
        for kind, asked in questions(shape, "in process").items():
            watch.each(f"  {op}, {kind}", lambda fields, answer=answer: answer(**fields), asked)
        watch.each(f"  {op}, asked before", lambda fields, answer=answer: answer(**fields), 50 * asked)
    watch.figures["  peak memory"] = peak_mb(multiprocessing.current_process()), "MB"
    return watch.figures


def selecting(watch, server, client, count):
    get = partial(ask, server.port)
    options = {"device": DEVICE, "count_miss": False}  # or the queue's work would be timed with later requests

    def body(op, asked, **more):
        return json.dumps({**options, **more, "problems": [{"op": op, **fields} for fields in asked]})

    for shape in SHAPES:
        op = shape.__name__
        get(f"/v1/select/{op}?{urlencode(options | next(drawn(shape, 'first')))}")
        for kind, asked in questions(shape, "get").items():
            watch.each(f"GET {op}, {kind}", get, [f"/v1/select/{op}?{urlencode(options | each)}" for each in asked])
        for kind, asked in {**questions(shape, "post"), "known": known(shape, count)}.items():
            name = f"POST {op}, all known, top=4" if kind == "known" else f"POST {op}, {ASKED} {kind}, top=4"
            watch.once(name, get, "/v1/select", body(op, asked, top=4))
    problems = [make_problem("gemm", fields) for fields in known(gemm, count)]
    watch.once("POST gemm, all known, default options", get, "/v1/select", body("gemm", known(gemm, count)))
    watch.once("Client.select, the same again", client.select, DEVICE, problems)


def reading(watch, server, client):
    watch.once("Client.measurements, all of GEMM", list, client.measurements(MeasurementQuery(op="gemm")))
    key = make_problem("gemm", known(gemm, 1)[0]).key
    device, problem = f"device={DEVICE}", f"device={DEVICE}&key={key}"
    paths = {
        "GET measurements, of a problem": f"/v1/measurements?{device}&problem={key}",
        "GET measurements, failures": "/v1/measurements?outcome=wrong",
        "GET snapshot, of a problem": f"/v1/snapshot?{device}&problem={key}",
        "GET devices": "/v1/devices",
        "GET instances": "/v1/instances",
        "GET jobs": "/v1/jobs",
        "GET queue": "/v1/queue",
        "GET metrics": "/metrics",
        "page: devices": "/",
        "page: queue": "/queue",
        "page: a device, with coverage": f"/device?{device}",
        "page: a problem": f"/problem?{problem}",
    }
    for name, path in paths.items():
        watch.once(name, ask, server.port, path)


def changing(watch, client, count, folder):
    missed = {make_problem("gemm", fields): 1 for fields in islice(drawn(gemm, "missed"), count)}
    jobs = watch.once("submit as many GEMMs as are known", client.submit, DEVICE, missed)
    watch.once("find those jobs", client.jobs, [job.id for job in jobs])
    watch.once("create a snapshot", client.create_snapshot, "before")
    worker = Worker(name="worker", node="node", device=DEVICE, toolchain=TOOLCHAIN)
    timed = [each for each in made_up(gemm, 1) if each.stage == "final"]

    def job(_):
        lease = client.claim(worker)
        client.report(lease, 0, [replace(each, problem=lease.job.problem) for each in timed])
        client.finish(lease)

    watch.each("claim, report and finish a job", job, range(20))
    with Dispatcher.connect(client.url, DEVICE, refresh_s=3600, cache=folder) as dispatcher:
        for fields in known(gemm, count):
            dispatcher.gemm(**fields)
        job(None)
        watch.once("refresh a dispatcher that has all GEMMs", dispatcher.refresh)
    watch.once("report as many misses", client.report_misses, DEVICE, missed)
    again = [replace(each, protocol="again") for each in made_up(gemm, count // 10)]
    watch.once("add results for a tenth of the GEMMs", client.add, again)
    watch.once("compare with the snapshot", client.compare_snapshots, "before", "live")
    watch.once("promote it", client.promote, "before")
    client.roll_back()


def measure(count, models, cpu):
    with tempfile.TemporaryDirectory() as folder:
        token = prepare(db := f"sqlite:///{folder}/tuning.db", count, models)
        with serve(db) as server, Client(url := f"http://127.0.0.1:{server.port}", token) as client:
            wait_until_idle(server)
            watch = Watch(cpu, server.pid, {})
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                watch.figures = child.submit(through_dispatcher, watch, url, folder).result()
            watch.figures["the service is ready"] = 1e3 * (server.ready_cpu_s if cpu else server.ready_s), "ms"
            selecting(watch, server, client, count)
            changing(watch, client, count, folder)
            wait_until_idle(server)
            reading(watch, server, client)
            watch.figures["the service's peak memory"] = peak_mb(server), "MB"
    return watch.figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=500, help=f"of each operation; {ASKED} to {MAX_BATCH // 10}")
    parser.add_argument("--cpu", action="store_true", help="both sides' CPU time, for a machine that has other work")
    options = parser.parse_args()
    models, counts = {}, (options.problems, 10 * options.problems)
    usual, large = (measure(count, models, options.cpu) for count in counts)
    print(f"{'measurements':46}" + "".join(f"{count * len(SHAPES) * PER_PROBLEM:>13,}" for count in counts))
    for name, (before, unit) in usual.items():
        after = large[name][0]
        print(f"{name:46}{before:10,.1f} {unit}{after:10,.1f} {unit}{after / before:8.1f}x")


if __name__ == "__main__":
    main()
