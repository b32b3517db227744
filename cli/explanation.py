"""Why an answer is what it is: its evidence, the ranking behind it, and what failed."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..client.backend import Backend
from ..dispatcher.predictor.cost_model import element_bytes
from ..dispatcher.ranking import MEANINGS
from ..dispatcher.records import MeasurementQuery
from ..dispatcher.roofs import roof_of
from ..kernels.device import parse_device
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem
from .answers import Answer, instance_label, source_label
from .terminal import print_table, printable

SHOWN_FAILURES = 10


def show_explanation(service: Backend, device: str, problem: Problem, answer: Answer) -> None:
    evidence = answer["evidence"]
    history = list(service.measurements(MeasurementQuery(device=evidence.get("device", device), problem=problem.key)))
    print(f"{problem} on {device}")
    facts = list(_facts(device, problem, answer))
    width = max(len(name) for name, _ in facts)
    for name, text in facts:
        print(f"{name:{width}}  {printable(text)}")
    print()
    _show_ranking(answer, history)
    print()
    if failures := [each for each in history if each.outcome != "ok"]:
        counts = Counter(each.outcome for each in failures)
        print("Failures: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        for each in sorted(failures, key=lambda each: each.outcome == "unsupported")[:SHOWN_FAILURES]:
            print(printable(f"  {each.outcome}  {each.instance.library}/{each.instance.name}  {each.detail}"))
        print()


def _facts(device: str, problem: Problem, answer: Answer) -> Iterator[tuple[str, str]]:
    evidence, time_us = dict(answer["evidence"]), answer["time_us"]
    yield "instance", instance_label(answer["instance"])
    yield "traits", " ".join(f"{name}={value}" for name, value in answer["instance"]["traits"].items())
    queued = "" if answer["source"] in ("measured", "range", "imported") else "; queued for tuning"
    yield "source", f"{source_label(answer)}: {MEANINGS[answer['source']]}{queued}"
    tflops, gigabytes = problem.flops / time_us / 1e6, problem.traffic_bytes / time_us / 1e3
    yield "time", f"{time_us:.2f} us, {tflops:.3g} TFLOP/s, {gigabytes:.4g} GB/s"
    (peak,), bandwidth, published = roof_of(parse_device(device), [element_bytes(problem)])
    basis = "the published peak" if published else "a rough estimate"
    yield "roof", f"{peak:,.4g} TFLOP/s and {1000 * bandwidth:.0f} GB/s, {basis}"
    if gain := evidence.pop("gain_over_vendor", None):
        yield "vendor default", f"{evidence.pop('vendor_time_us'):.2f} us, so a gain of {gain:.2f}x"
    for other in evidence.pop("other_protocols", []):
        winner = f"{instance_label(other['instance'])}, {other['time_us']:.2f} us ({other['source']})"
        yield "not comparable", f"under {other['protocol']}: {winner}"
    if uncertainty := evidence.pop("uncertainty", None):
        yield "uncertainty", f"{uncertainty:.1%}"
    yield from ((name.replace("_", " "), str(value)) for name, value in evidence.items() if value)


def _show_ranking(answer: Answer, history: Sequence[Measurement]) -> None:
    evidence = answer["evidence"]
    # Oldest first, finals last: what remains for an instance is its newest final, else its newest screening.
    timings = {
        each.instance.id: each
        for each in sorted(history, key=lambda each: each.stage == "final")
        if each.samples_us and each.protocol == evidence.get("protocol") and "stage" in evidence
    }
    rows = []
    for entry in [answer, *answer["alternatives"]]:
        time_us = entry["time_us"]
        row = [instance_label(entry["instance"]), f"{time_us:.2f}", f"{time_us / answer['time_us']:.2f}"]
        if timing := timings.get(entry["instance"]["id"]):
            row += [f"{min(timing.samples_us):.2f}-{max(timing.samples_us):.2f}", timing.stage]
        rows.append(row)
    numbers = ("us", "x winner", "samples' range")
    print_table(("instance", *numbers, "stage"), rows, numbers)
