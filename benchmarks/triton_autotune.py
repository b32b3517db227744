"""tilepick's autotune beside triton.autotune, with empty caches: wall time, the winners' speed, and a call's host cost.

    python benchmarks/triton_autotune.py gemm|attention [--sample N]

triton.autotune takes many minutes. With --sample it is run on N random configurations and two keys, and its wall time
is scaled up; its choice is then made from every configuration under its own do_bench, shortened to 1 ms.
"""

import argparse
import os
import tempfile
import time
import warnings
from functools import partial
from random import Random
from statistics import geometric_mean, median

import torch
import triton
from autotuned_kernels import KERNELS
from triton.testing import do_bench

from tilepick.kernels.libraries.triton_jit import compile_ahead

KEYS = 10


def wall_s(kernel, calls):
    times_s = []
    for grid, arguments in calls:
        start_s = time.perf_counter()
        kernel[grid](*arguments)
        torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
    return times_s


def time_ms(kernel, call, config, rep):
    try:
        launch = partial(kernel[call[0]], *call[1], **config.all_kwargs())
        return do_bench(launch, warmup=rep / 4, rep=rep, return_mode="median")
    except triton.TritonError:
        return float("inf")


def brief_choice(kernel, call, configs):
    times_ms = {config: time_ms(kernel, call, config, 1) for config in configs}
    return min(sorted(configs, key=times_ms.get)[:4], key=lambda config: time_ms(kernel, call, config, 20))


def host_us(kernels, grid, arguments):
    samples = [[] for _ in kernels]
    for _ in range(15):
        for kernel, taken in zip(kernels, samples, strict=True):
            torch.cuda.synchronize()
            start_s = time.perf_counter()
            for _ in range(100):
                kernel[grid](*arguments)
            taken.append(1e4 * (time.perf_counter() - start_s))
    return [round(median(taken), 1) for taken in samples]


def main(name, sample, seed):
    function, configs, key, draw = KERNELS[name]
    random = Random(seed)
    drawn = {call[1][-len(key) :]: call for call in (draw(random) for _ in range(2 * KEYS))}
    calls = list(drawn.values())[:KEYS]
    caches = tempfile.TemporaryDirectory()
    os.environ |= {"TILEPICK_DB": f"sqlite:///{caches.name}/db", "TRITON_CACHE_DIR": f"{caches.name}/start"}
    # What either pays once in a process, or once for a signature: hashing Triton itself, and building its launcher.
    triton.jit(function)[calls[0][0]](*calls[0][1], **configs[0].all_kwargs())

    os.environ["TRITON_CACHE_DIR"] = f"{caches.name}/ours"
    start_s, plain = time.perf_counter(), triton.jit(function)
    from tilepick.client.triton import autotune

    ours, winners = autotune(configs, key)(plain), []
    for call in calls:
        print(f"{call[1][-len(key) :]}: {wall_s(ours, [call])[0]:.2f} s, {len(ours.configs_timings)} timed", flush=True)
        winners.append(ours.best_config)
    ours_s = time.perf_counter() - start_s
    print(f"{name}: {len(configs)} configurations, {KEYS} keys, seed {seed}: tilepick took {ours_s:.1f} s", flush=True)

    os.environ["TRITON_CACHE_DIR"] = f"{caches.name}/theirs"
    theirs = triton.autotune(random.sample(configs, sample) if sample else configs, key)(triton.jit(function))
    times_s = wall_s(theirs, calls[:2] if sample else calls)
    theirs_s = (times_s[0] + (KEYS - 1) * times_s[1]) * len(configs) / sample if sample else sum(times_s)
    print(f"triton.autotune: {theirs_s:.0f} s{' by scaling' * bool(sample)} from {times_s}: {theirs_s / ours_s:.1f}x")
    print("host us a call, tilepick and Triton:", host_us([ours, theirs], *calls[0]), flush=True)

    os.environ["TRITON_CACHE_DIR"] = f"{caches.name}/ours"
    speeds = []
    for call, winner in zip(calls, winners, strict=True):
        if sample:
            launches = [partial(plain.run, *call[1], grid=call[0], warmup=True, **c.all_kwargs()) for c in configs]
            usable = [config for config, error in zip(configs, compile_ahead(launches), strict=True) if not error]
            rival = brief_choice(plain, call, usable)
        else:
            wall_s(theirs, [call])
            rival = theirs.best_config
        rounds = [[time_ms(plain, call, each, 10) for each in (rival, winner)] for _ in range(3 * (rival != winner))]
        speeds.append(median(a / b for a, b in rounds) if rounds else 1.0)
        print(
            f"{call[1][-len(key) :]}: {speeds[-1]:.3f} of Triton's speed; of {len(usable) if sample else 'all'}",
            flush=True,
        )
    print(f"speed: {geometric_mean(speeds):.4f} as a geometric mean, {min(speeds):.3f} at worst", flush=True)

    if name == "gemm":
        planted = triton.Config(winners[0].kwargs | {"SKIP": 4}, winners[0].num_warps, winners[0].num_stages)
        for decorator in (autotune, triton.autotune):
            kernel = decorator([planted, *dict.fromkeys(winners[:3] + configs[:2])], key)(plain)
            with warnings.catch_warnings(action="ignore"):
                wall_s(kernel, calls[:1])
            print(decorator.__module__, "picks the planted configuration:", kernel.best_config == planted)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=KERNELS)
    parser.add_argument("--sample", type=int, default=0)
    parser.add_argument("--seed", type=int, default=int(time.time()))
    main(**vars(parser.parse_args()))
