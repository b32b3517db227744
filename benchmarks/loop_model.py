"""A model of one CDNA compute unit that replays a kernel's main loop, read from the compiler's assembly.

Waves issue in order, one instruction in four cycles. They contend for their SIMD's vector port and matrix core, and for
the unit's LDS and memory pipes. It knows nothing of caches, bank conflicts or power, nor of prologue and epilogue.
The constants are fixed, so that figures stay comparable.
"""

import re
from collections import deque
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import NamedTuple

SIMDS, LANES = 4, 64
ISSUE_CYCLES, LDS_LATENCY, SCALAR_LATENCY = 4, 64, 40
LDS_WRITE_RATE, MEMORY_RATE = 128, 64  # bytes a cycle
LDS_QUEUE, MEMORY_QUEUE = 128, 256  # cycles of work that a pipe accepts ahead
BLOCK_SKEW = 97  # cycles between the starts of a unit's blocks


class Machine(NamedTuple):
    peak: int  # FLOPs a cycle and SIMD on 16-bit operands; 8-bit ones double it
    matrix_port: int  # cycles for which a matrix instruction holds the vector port
    transcendental: int  # likewise
    lds_bytes: int
    lds_read_rate: int


MACHINES = {"gfx942": Machine(512, 4, 16, 64 << 10, 128), "gfx950": Machine(1024, 8, 8, 160 << 10, 256)}


class Instruction(NamedTuple):
    name: str
    operands: str
    port: int = 0  # cycles of each resource
    matrix: int = 0
    lds: int = 0
    memory: int = 0
    flops: int = 0
    peak_cycles: float = 0  # that its FLOPs take at the peak
    loaded_bytes: int = 0


def _decode(name: str, operands: str, machine: Machine) -> Instruction:
    plain = Instruction(name, operands)
    if shape := re.match(r"v_mfma.*?_(\d+)x(\d+)x(\d+)_?(.*)", name):
        side, flops = int(shape[1]), 2 * int(shape[1]) * int(shape[2]) * int(shape[3])
        peak = 64 if shape[4].startswith("f32") else machine.peak * (2 if "8" in shape[4] else 1)
        peak *= 2 if re.search("cbsz:[234]", operands) and re.search("blgp:[234]", operands) else 1
        cycles = max(flops // peak, side)  # gfx950 runs the shallower forms at half its peak
        port = machine.matrix_port if cycles * peak == flops else ISSUE_CYCLES
        return plain._replace(port=port, matrix=cycles, flops=flops, peak_cycles=flops / peak)
    if re.match(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_", name):
        return plain._replace(port=machine.transcendental)
    if name.startswith("v_"):
        # Packed fp32 arithmetic does not run beside a matrix instruction.
        return plain._replace(port=ISSUE_CYCLES, matrix=ISSUE_CYCLES if re.match(r"v_pk_\w+_f32", name) else 0)
    if name.startswith("ds_"):
        bits = re.search(r"_[bui](\d+)", name)
        size = LANES * (int(bits[1]) // 8 if bits else 4) * (2 if re.match("ds_(read|write)2", name) else 1)
        return plain._replace(lds=max(2, size // (LDS_WRITE_RATE if "write" in name else machine.lds_read_rate)))
    if re.match("(buffer|global|flat|scratch)_(load|store|atomic)", name):
        words = re.search(r"dwordx(\d)", name)
        size = LANES * (4 * int(words[1]) if words else 2 if "short" in name else 1 if "byte" in name else 4)
        to_lds = "_lds_" in name or re.search(r"\blds\b", operands)
        return plain._replace(
            memory=max(4, size // MEMORY_RATE),
            lds=size // LDS_WRITE_RATE if to_lds else 0,
            loaded_bytes=size if "_load" in name else 0,
        )
    return plain


class Function(NamedTuple):
    """One kernel of an assembly file."""

    loop: list[Instruction]
    registers: int
    lds_bytes: int
    scratch_bytes: int


def read_function(assembly: str, symbol: str, machine: Machine) -> Function:
    body, _, rest = assembly.partition(f"\n{symbol}:")[2].partition(".Lfunc_end")
    code, labels = [], {}
    for label, name, operands in re.findall(r"^(?:(\.LBB\w+):|\s+([a-z]\w+) *([^;\n]*))", body, re.MULTILINE):
        if label:
            labels[label] = len(code)
        else:
            code.append(_decode(name, operands.strip(), machine))
    facts = (re.search(rf"; {fact}: (\d+)", rest) for fact in ("TotalNumVgprs", "LDSByteSize", "ScratchSize"))
    return Function(_main_loop(code, labels), *(int(fact[1]) for fact in facts))


def _main_loop(code: list[Instruction], labels: dict[str, int]) -> list[Instruction]:
    """Of the innermost loops that multiply, the way round with the most FLOPs, then the most traffic, then the fewest
    instructions. So a fetch under a condition counts, and a mask or a rescale that can be skipped does not."""

    def successors(at: int) -> list[int]:
        falls = code[at].name not in ("s_branch", "s_endpgm", "s_setpc_b64") and at + 1 < len(code)
        return [at + 1] * falls + ([labels[code[at].operands]] if code[at].operands in labels else [])

    before, back_edges, trail, open_nodes = {0: []}, [], [(0, successors(0))], {0}
    while trail:
        at, pending = trail[-1]
        if not pending:
            open_nodes.remove(trail.pop()[0])
        elif (following := pending.pop(0)) in open_nodes:
            back_edges.append((at, following))
        else:
            if following not in before:
                trail.append((following, successors(following)))
                open_nodes.add(following)
            before.setdefault(following, []).append(at)

    order, rounds = list(TopologicalSorter(before).static_order()), []
    for tail, head in back_edges:
        best = {}  # by instruction, the score of the best way to it from the head, and the instruction before
        for at in order[order.index(head) : order.index(tail) + 1]:
            ways = [((0, 0, 0), None)] if at == head else [(best[each][0], each) for each in before[at] if each in best]
            if ways:
                (flops, traffic, length), previous = max(ways)
                best[at] = (flops + code[at].flops, traffic + code[at].memory + code[at].lds, length - 1), previous
        path = [tail]
        while path[-1] != head:
            path.append(best[path[-1]][1])
        if best[tail][0][0]:
            rounds.append((best[tail][0], path[::-1]))
    inner = [each for each in rounds if not any(way[0] in each[1][1:] and each[1][0] not in way for _, way in rounds)]
    return [code[at] for at in max(inner)[1]] if inner else []


def resident_blocks(function: Function, waves: int, machine: Machine) -> int:
    by_registers = min(8, 512 // (-(-function.registers // 8) * 8)) * SIMDS // waves
    return max(1, min(by_registers, machine.lds_bytes // max(function.lds_bytes, 1)))


@dataclass
class _Wave:
    block: int
    simd: int
    ready: int
    barriers: int  # that it has reached
    issued: int = 0
    priority: int = 0
    at_barrier: bool = False
    pending: dict[str, deque] = field(default_factory=lambda: {"vmcnt": deque(), "lgkmcnt": deque()})


class _Unit:
    def __init__(self, waves: int, blocks: int, latency: int, lag: int) -> None:
        self.latency, self.now, self.lds, self.memory = latency, 0, 0, 0
        self.port, self.matrix = [0] * SIMDS, [0] * SIMDS
        self.taken = set()  # the pipes that each SIMD has used in this cycle
        self.waves = [
            _Wave(at // waves, at % SIMDS, at // waves * BLOCK_SKEW, lag * (at % waves >= waves // 2))
            for at in range(waves * blocks)
        ]

    def issue(self, wave: _Wave, instruction: Instruction) -> int | None:
        """The cycles until the wave's next instruction, or None if this one has to wait."""
        now, simd, name = self.now, wave.simd, instruction.name
        if instruction.port:
            if self.port[simd] > now or (instruction.matrix and self.matrix[simd] > now):
                return None
            self.port[simd] = now + instruction.port
            self.matrix[simd] = max(self.matrix[simd], now + instruction.matrix)
            return instruction.port
        if instruction.memory or instruction.lds:
            return self._access(wave, instruction)
        if name == "s_waitcnt":
            counts = re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", instruction.operands)
            for queue in wave.pending.values():
                while queue and queue[0] <= now:
                    queue.popleft()
            return 0 if all(len(wave.pending[counter]) <= int(most) for counter, most in counts) else None
        if name == "s_barrier":
            wave.barriers += not wave.at_barrier
            wave.at_barrier = any(each.barriers < wave.barriers for each in self.waves if each.block == wave.block)
            return None if wave.at_barrier else ISSUE_CYCLES
        if name == "s_setprio":
            wave.priority = int(instruction.operands, 0)
        elif re.match("s_(buffer_)?load", name):
            wave.pending["lgkmcnt"].append(now + SCALAR_LATENCY)
        return ISSUE_CYCLES * (1 + int(instruction.operands, 0) if name == "s_nop" else 1)

    def _access(self, wave: _Wave, instruction: Instruction) -> int | None:
        pipe = wave.simd, bool(instruction.memory)
        full = self.memory > self.now + MEMORY_QUEUE if instruction.memory else self.lds > self.now + LDS_QUEUE
        if full or pipe in self.taken:
            return None
        self.taken.add(pipe)
        if instruction.lds:
            self.lds = max(self.lds, self.now) + instruction.lds
        if instruction.memory:
            self.memory = max(self.memory, self.now) + instruction.memory
            wave.pending["vmcnt"].append(self.memory + self.latency)
        else:
            wave.pending["lgkmcnt"].append(self.lds + LDS_LATENCY)
        return ISSUE_CYCLES


def cycles_per_round(loop: list[Instruction], waves: int, blocks: int, latency: int, lag: int = 0) -> float:
    """For every resident block to go round once. `latency` is that of a load; `lag` is the number of barriers by which
    half the waves trail the others."""
    unit, issued, ends = _Unit(waves, blocks, latency, lag), 0, []
    while len(ends) < 8:
        unit.taken.clear()
        for wave in sorted(unit.waves, key=lambda each: (-each.priority, each.issued // len(loop), each.ready)):
            while wave.ready <= unit.now and (cycles := unit.issue(wave, loop[wave.issued % len(loop)])) is not None:
                wave.ready, wave.issued, issued = unit.now + cycles, wave.issued + 1, issued + 1
                if issued % (len(loop) * len(unit.waves)) == 0:
                    ends.append(unit.now)
        unit.now += ISSUE_CYCLES
    return (ends[7] - ends[1]) / 6  # the first two rounds fill the pipes
