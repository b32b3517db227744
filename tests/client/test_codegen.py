"""The generated C++ against the Python that it was traced from."""

import json
import random
import shutil
import struct
import subprocess
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example as also
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.cli import tilepick
from rigs.codegen import EXAMPLE, TOOLCHAIN, NoCode, made_up_range, made_up_results, snapshot_of
from tilepick.api.service import Service
from tilepick.client.codegen import header
from tilepick.client.codegen.choices import Chooser
from tilepick.client.codegen.folder import write_folder
from tilepick.client.codegen.recipes import Variant, sizes_of
from tilepick.client.codegen.structs import struct_names
from tilepick.client.codegen.tracing import Trace
from tilepick.dispatcher.records import Filters
from tilepick.dispatcher.selection import Constraints, select
from tilepick.dispatcher.storage import dump_snapshot
from tilepick.kernels.arithmetic import gcd, maximum, minimum
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import parse_device
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.launch import Pointer, TensorMap
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import operations, parse_key
from tilepick.kernels.ranges import parse_tunable

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

# Reads a struct's number, a workspace limit and the struct's members from each line, and prints the plan.
PRINTER = r"""
#define TILEPICK_NO_LAUNCHER
#include "tilepick.hpp"
#include <cstdio>
using namespace tilepick;
void print(const std::vector<i64>& values) { for (i64 value : values) printf(",%ld", value); }
i64 next() { i64 value; if (scanf("%ld", &value) != 1) exit(0); return value; }
template <class Problem> void answer() {
  i64 limit = next(), members[Table<Problem>::sizes];
  for (i64& member : members) member = next();
  Problem problem;
  memcpy((void*)&problem, members, sizeof problem);
  auto plan = select(problem, limit);
  if (!plan) return void(puts("null"));
  if (getenv("GAIN")) return void(printf("%g\n", plan->gain_over_vendor));
  printf("[\"%s\",%d,%d,%ld", plan->instance->id, plan->tuned, plan->verified, plan->workspace_bytes);
  for (const Step& s : plan->steps) {
    printf(",\"%s\"", plan->instance->entries[s.entry].symbol);
    print({s.grid[0], s.grid[1], s.grid[2], s.threads, s.cluster, s.shared_bytes}), print(s.arguments);
    for (const Address& a : s.pointers) print({a.at, a.tensor, a.offset_bytes});
    for (const TensorMap& m : s.maps) {
      print({m.address.at, m.address.tensor, m.address.offset_bytes, m.element_bytes, m.swizzle_bytes});
      for (auto& axes : {m.shape, m.strides_bytes, m.box, m.lower_corner, m.upper_corner, m.element_strides})
        print(axes);
    }
  }
  puts("]");
}
"""

PARTS = Path(header.__file__).parent
# Rows of two devices by chance, many with the same sizes, and every instance refuses.
SCAN = r"""
struct P { i64 m, n, k; };
template <> struct Table<P> {
  static constexpr int sizes = 3, instance_count = 70;
  static constexpr double weights[] = {1, 1, 1e-3};
  static inline Row<P> rows[600];
};
const std::vector<Device>& devices() { static std::vector<Device> all(2); return all; }
const std::vector<Instance>& instances() { static std::vector<Instance> all(70); return all; }
int main() {
  auto& rows = Table<P>::rows;
  auto some = [] { return P{1 << rand() % 12, 1 + rand() % 20, 1 + rand() % 2}; };
  for (auto& each : instances()) const_cast<Instance&>(each).device = &devices()[rand() % 2];
  for (auto& row : rows) row = {some(), rand() % 70, rand() % 4 > 0, false, rand() % 4 > 0, 0};
  const RowTree<P> tree(devices()[1]);
  for (int round = 0; round < 100; ++round) {
    const P p = some();
    auto apart = [](i64 a, i64 b, double weight = 1) { return std::abs(weight * log1p(a) - weight * log1p(b)); };
    std::vector<std::tuple<bool, bool, double, const Row<P>*>> ranks;
    for (auto& row : rows) {
      double far = apart(p.m, row.problem.m) + apart(p.n, row.problem.n) + apart(p.k, row.problem.k, 1e-3);
      ranks.push_back({far && !row.verified, far && !row.tuned, far, &row});
    }
    std::sort(ranks.begin(), ranks.end());
    std::vector<const Row<P>*> expected, offered;
    int seen[70] = {};
    for (auto [unverified, untuned, far, row] : ranks)
      if (instances()[row->instance].device == &devices()[1] && !seen[row->instance]++) expected.push_back(row);
    if (tree.offer(p, [&](auto& row) { return offered.push_back(&row), false; }) || offered != expected) return 1;
  }
}
"""


class Generated:
    def __init__(self, folder, device, problems, results, ranges=(), only=()):
        self.device, self.problems = device, problems
        self.snapshot = snapshot_of(results, ranges)
        tables = Chooser(self.snapshot, device, NoCode()).tables(only)
        self.text = write_folder(tables, NoCode(), folder, "tilepick").read_text()
        self.names = struct_names(tables)
        cases = "".join(f"if (which == {at}) answer<{name}>();" for at, name in enumerate(self.names.values()))
        (folder / "main.cpp").write_text(f"{PRINTER}int main() {{ for (;;) {{ i64 which = next(); {cases} }} }}")
        subprocess.run(["c++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "main.cpp"], cwd=folder, check=True)
        self.program = folder / "a.out"

    def members(self, variant, marker):
        body = self.text.split(f"struct {self.names[variant]} {{")[1].split("template")[0]
        return [line.split(" = ")[0].split()[-1] for line in body.splitlines() if marker in line]

    def select(self, problem, limit=1 << 62, **changes):
        variant = Variant.of(problem)
        given_sizes = {name: -1 for name in problem.implied if name not in problem.fields}
        sizes = sizes_of(problem) | given_sizes | changes
        line = [list(self.names).index(variant), limit, *(sizes[name] for name in self.members(variant, "i64"))]
        return json.loads(subprocess.check_output(self.program, input=" ".join(map(str, line)), text=True))

    def assert_launchable(self, problem, limit=1 << 62):
        """The plan is of an instance that supports the problem, and is just what Python would launch."""
        plan = self.select(problem, limit)
        assert plan is not None, problem
        (kernel,) = (kernel for kernel in problem.kernels(self.device.target) if kernel.id == plan[0])
        assert kernel.supports(problem) and plan[3] == kernel.workspace(problem) <= limit
        assert plan[4:] == list(self.flat_steps(kernel, problem))
        return plan

    def flat_steps(self, kernel, problem):
        tensors = self.members(Variant.of(problem), "void*")
        for step in kernel.steps(problem, self.device):
            yield from (step.symbol, *step.grid, step.threads, step.cluster, step.dynamic_shared_bytes(kernel.target))
            values = {slot.offset: step.arguments[slot.name] for slot in step.slots()}
            pointers = {at: value for at, value in values.items() if isinstance(value, Pointer)}
            packed = bytearray(step.pack(dict.fromkeys(tensors, 1 << 40), lambda *_: bytes(128)))
            for at in pointers:
                packed[at : at + 8] = bytes(8)
            yield from struct.unpack(f"<{len(packed) // 8}q", packed)
            for at, pointer in pointers.items():
                yield from (at, tensors.index(pointer.tensor), pointer.offset_bytes)
            for at, each in values.items():
                if isinstance(each, TensorMap):
                    yield from (at, tensors.index(each.pointer.tensor), each.pointer.offset_bytes, each.element_bytes)
                    yield from (each.swizzle_bytes, *each.shape, *each.strides_bytes, *each.box)
                    yield from (*each.lower_corner, *each.upper_corner, *each.element_strides)


TUNED = [
    *(Gemm(m=m, n=n, k=4096, dtype="bf16") for m in (1, 16, 256, 4096) for n in (4096, 28672)),
    Gemm(m=16, n=4096, k=4096, dtype="bf16", lda=8192),
    Gemm(m=16, n=4096, k=4096, dtype="bf16", batch=3),
    Gemm(m=64, n=512, k=512, dtype="int8", layout="rrr", scale_a="row", scale_b="row", epilogue="bias+swiglu"),
]


@pytest.fixture(scope="module", params=["gfx942-304-mi300x", pytest.param("sm90-132-h100", marks=pytest.mark.slow)])
def gemms(request, tmp_path_factory):
    folder, device = tmp_path_factory.mktemp("generated"), parse_device(request.param)
    results = list(made_up_results(device, TUNED))
    generated = Generated(folder, device, TUNED, results)
    generated.service = Service.open(f"sqlite:///{folder}/t.db")
    generated.service.add(results)
    yield generated
    generated.service.close()


def test_tuned_problems_get_what_the_service_serves(gemms):
    answers = gemms.service.select(gemms.device.name, TUNED, Filters(library=("tilepick",)))
    assert {answer["source"] for answer in answers} == {"measured"}
    assert [gemms.assert_launchable(problem)[:3] for problem in TUNED] == [[a["instance"]["id"], 1, 1] for a in answers]


SIZES = st.one_of(st.integers(1, 300), st.integers(1, 1 << 15), st.integers(1, 2048).map(lambda size: 16 * size))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    SIZES, SIZES, SIZES, st.sampled_from([1, 1, 2, 7]), st.sampled_from([0, 0, 1, 64]), st.sampled_from([16, 16, 8, 2]),
    st.sampled_from([TUNED[0], TUNED[-1]]), st.sampled_from([0, 1 << 20, 1 << 62]),
)  # fmt: skip
def test_other_problems_get_something_launchable(gemms, m, n, k, batch, padding, align, example, limit):
    problem = example.replace(m=m, n=n + n % 2 * example.fused.gated, k=k, batch=batch, lda=k + padding, align=align)
    assert gemms.assert_launchable(problem, limit)[2]


def test_an_untuned_problem_gets_the_winner_of_its_neighbour(gemms):
    near, tuned = gemms.select(TUNED[6].replace(m=4352)), gemms.select(TUNED[6])
    assert near[:2] == [tuned[0], 0]


def test_the_tree_offers_each_instance_once_in_the_order_of_a_scan(tmp_path):
    parts = [(PARTS / f"{name}.hpp").read_text() for name in ("plan", "row_tree")]
    (tmp_path / "main.cpp").write_text("".join([*parts, SCAN]))
    subprocess.run(["c++", "-std=c++17", "main.cpp"], cwd=tmp_path, check=True)
    subprocess.run(tmp_path / "a.out", check=True)


@pytest.mark.parametrize("changes", [{"m": 0}, {"k": -1}, {"lda": 0}, {"n": 1 << 62}, {"m": 1 << 36, "n": 1 << 36}])
def test_bad_sizes_get_no_plan(gemms, changes):
    assert gemms.select(TUNED[0], **changes) is None


STRIDES = st.sampled_from([-1, 0, 8, 64, 72, 256, 264, 768, 4096, 4224, 1 << 35])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from([1, 3]), st.dictionaries(st.sampled_from(list(TUNED[0].implied)), STRIDES, max_size=3))
@also(1, {"ldc": 8})
@also(3, {"stride_c": 256})
@also(3, {"stride_c": 256, "ldc": 768})
def test_strides_get_a_plan_exactly_where_python_takes_them(gemms, batch, strides):
    packed = Gemm(m=16, n=256, k=64, dtype="bf16", batch=batch)
    try:
        problem = packed.replace(**{name: value for name, value in strides.items() if value != -1})
    except ValueError:
        problem = None
    assert (gemms.select(packed, **strides) is None) == (problem is None)


def test_an_odd_width_under_a_gate_gets_no_plan(gemms):
    assert gemms.select(TUNED[-1], n=511) is None


@pytest.mark.slow
@pytest.mark.parametrize("device", ["gfx942-304-mi300x", "sm90-132-h100"])
@pytest.mark.parametrize("op", [op for op in operations() if op != "gemm"])
def test_every_operation(op, device, tmp_path):
    device = parse_device(device)
    problems = [each for each in operations()[op].examples() if each.kernels(device.target)]
    generated = Generated(tmp_path, device, problems, made_up_results(device, problems))
    for problem in problems:
        assert generated.assert_launchable(problem)[1]
        doubled = {name: 2 * size for name, size in sizes_of(problem).items() if name in problem.fields}
        assert not generated.assert_launchable(problem.replace(**doubled))[1]


@pytest.mark.slow
def test_merged_groups_serve_other_batches_too(tmp_path):
    device = parse_device("gfx942-304-mi300x")
    problem = parse_key("conv:n=8,c=128,h=14,w=14,k=128,groups=32,filter=3,pad=1,dtype=bf16")
    merged = next(kernel for kernel in problem.kernels(device.target) if "merged" in kernel.traits)
    winner = Measurement(device.name, problem, merged.instance, "ok", "final", "made-up", 1.0, toolchain=TOOLCHAIN)
    generated = Generated(tmp_path, device, [problem], [*made_up_results(device, [problem]), winner])
    assert generated.assert_launchable(problem.replace(n=11, h=17))[0] == merged.id


LAYER = "gemm:m=1..16..64..200..1024..4096,n=512,k=512,dtype=bf16"
HEADS = "heads=8,kv_heads=2,head_dim=128,dtype=bf16"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("device", "key", "other_layer"),
    [
        ("gfx90a-104", LAYER, {"lda": 1024}),
        pytest.param("sm90-132-h100", LAYER, {"n": 520}, marks=slow),
        pytest.param("gfx942-304", f"{LAYER},layout=crr,batch=2", {"stride_c": 1 << 22}, marks=slow),
        pytest.param(
            "sm90-132", f"attention:seq_q=2..64..2048,seq_kv=seq_q,{HEADS},causal=true", {"seq_kv": 2048}, marks=slow
        ),
        pytest.param(
            "gfx942-304", f"attention:batch=1..8..64,seq_q=1,seq_kv=16..512..4096,{HEADS}", {"heads": 4}, marks=slow
        ),
    ],
)
def test_a_size_in_a_tuned_range_gets_what_the_service_serves(tmp_path, monkeypatch, device, key, other_layer):
    device, tuned, chance = parse_device(device), parse_tunable(key), random.Random(0)
    generated = Generated(tmp_path, device, [], made_up_range(device, tuned), [tuned])
    drawn = [
        [round(sizes[0] * (sizes[-1] / sizes[0]) ** chance.random()) for sizes in tuned.axes.values()]
        for _ in range(150)
    ]
    own = Constraints(frozenset(["tilepick"]), TOOLCHAIN)
    answers = [select(generated.snapshot, device, tuned.at(sizes), own) for sizes in [*tuned.points(), *drawn]]
    answers = [answer for answer in answers if answer.source in ("measured", "range")]
    inside = [answer for answer in answers if answer.source == "range"]
    assert len(inside) > 20 and len({answer.instance for answer in inside}) > 1
    for answer in answers:
        assert generated.assert_launchable(answer.problem)[:3] == [answer.instance.id, 1, 1], answer.problem
    assert not generated.assert_launchable(inside[0].problem.replace(**other_layer))[1]
    assert not generated.assert_launchable(tuned.at([sizes[-1] + 8 for sizes in tuned.axes.values()]))[1]
    monkeypatch.setenv("GAIN", "1")
    for answer in inside[:10]:
        assert generated.select(answer.problem) == pytest.approx(answer.evidence["gain_over_vendor"], abs=1e-4)


def test_each_of_several_layers_gets_its_own_winners(tmp_path):
    device = parse_device("gfx90a-104")
    layers = [parse_tunable(f"gemm:m=1..16..300,n={n},k={k},dtype=bf16") for n, k in ((512, 64), (64, 512), (64, 64))]
    generated = Generated(tmp_path, device, [], [r for each in layers for r in made_up_range(device, each)], layers)
    own = Constraints(frozenset(["tilepick"]), TOOLCHAIN)
    for problem in (layer.at((m,)) for layer in layers for m in (1, 8, 16, 256, 300)):
        answer = select(generated.snapshot, device, problem, own)
        assert generated.assert_launchable(problem)[:2] == [answer.instance.id, 1], problem
    assert not generated.assert_launchable(layers[0].at((8,)).replace(k=512))[1]


def test_a_range_that_is_named_takes_its_own_layer_alone():
    device, layers = parse_device("gfx90a-104"), [parse_tunable(LAYER), parse_tunable(LAYER.replace("k=512", "k=64"))]
    snapshot = snapshot_of([result for tuned in layers for result in made_up_range(device, tuned)], layers)
    named = [parse_tunable("gemm:m=1..512,n=512,k=64,dtype=bf16"), parse_tunable("gemm:m=1..4,n=8,k=8,dtype=bf16")]
    (rows,) = Chooser(snapshot, device, NoCode()).tables(named).values()
    assert {row.span.range for row in rows if row.span} == {layers[1]}
    assert {row.problem.k for row in rows if row.tuned} == {64}
    assert {row.problem.m for row in rows if row.problem.k == 8} >= {1, 2, 4}


def test_the_command_makes_a_launcher_that_runs_on_the_cpu(tmp_path):
    db, out, device = ["--db", f"sqlite:///{tmp_path}/t.db"], tmp_path / "out", parse_device("cpu")
    assert "see tilepick tune" in tilepick("codegen", "--device", "cpu", "--out", out, *db, check=False).err
    problem = parse_key("gemm:m=8,n=64,k=64,dtype=bf16")
    service = Service.open(db[1])
    service.add(made_up_results(device, [problem], CodeCache().toolchain(device.target)))
    (answer,) = service.select(device.name, [problem])
    service.close()
    assert "gemm_bf16: 1 tuned" in tilepick("codegen", "--device", "cpu", "--out", out, *db).out

    subprocess.run(["c++", "-std=c++17", f"-I{out}", EXAMPLE, "-ldl", "-o", tmp_path / "gemm"], check=True)
    sizes = map(str, (8, 64, 64, 67, 131, 203))
    lines = subprocess.check_output([tmp_path / "gemm", out, *sizes], text=True).splitlines()
    assert lines[0] == f"8x64x64 {answer['instance']['name']} tuned right" and lines[1].endswith(" untuned right")

    first, second, *_ = sorted(out.glob("*.so"))
    content = first.read_bytes()
    for wrong in (second.read_bytes(), content[:-1], content + b"0", content[:-1] + bytes([content[-1] ^ 1])):
        first.write_bytes(wrong)
        done = subprocess.run([tmp_path / "gemm", out, "8", "64", "64"], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (1, "") and "is not the code" in done.stderr

    (out / "mine.hpp").write_text("// my own")
    for namespace, complaint in (("mine", "was not generated by tilepick"), ("a{}", "not a C++ identifier")):
        command = ["codegen", "--device", "cpu", "--out", out, "--namespace", namespace, *db]
        assert complaint in tilepick(*command, check=False).err
    assert (out / "mine.hpp").read_text() == "// my own"


def test_results_from_another_toolchain_are_not_called_verified(tmp_path):
    device = parse_device("gfx90a-104")
    generated = Generated(tmp_path, device, TUNED[:1], made_up_results(device, TUNED[:1], "another"))
    assert generated.assert_launchable(TUNED[0])[1:3] == [1, 0]


def test_a_stale_range_keeps_its_winners_between_the_timed_sizes(tmp_path):
    device, tuned = parse_device("gfx90a-104"), parse_tunable(LAYER)
    results = [replace(result, toolchain="another") for result in made_up_range(device, tuned)]
    generated = Generated(tmp_path, device, [], results, [tuned])
    own = Constraints(frozenset(["tilepick"]), TOOLCHAIN)
    for inside, timed in ((9, 16), (65, 200), (200, 200), (2048, 4096)):
        answer = select(generated.snapshot, device, tuned.at([timed]), own)
        assert answer.source == "stale"
        assert generated.assert_launchable(tuned.at([inside]))[:3] == [answer.instance.id, 1, 0]


@pytest.mark.parametrize("change", ["", "toolchain", "instances"])
def test_the_command_names_what_is_stale(tmp_path, monkeypatch, change):
    monkeypatch.setattr("tilepick.cli.codegen.CodeCache", NoCode)
    device, tuned = parse_device("gfx90a-104"), parse_tunable("gemm:m=1..4..16,n=64,k=64,dtype=bf16")
    results = [*made_up_range(device, tuned), *made_up_results(device, TUNED[:1])]
    if change == "toolchain":
        results = [replace(result, toolchain="another") for result in results]
    if change == "instances":  # this release has none of those that were timed
        results = [replace(result, instance=foreign_instance("tilepick", "gemm", "gone")) for result in results]
    (tmp_path / "saved").write_bytes(dump_snapshot(snapshot_of(results, [tuned]).subset(device)))
    done = tilepick("codegen", "--out", tmp_path, tmp_path / "saved")
    assert ("4 tuned problems, 1 ranges" in done.out) == (change != "instances")
    assert (f"To renew them, run: tilepick tune {tuned.bounds} {TUNED[0]}\n" in done.err) == bool(change)


def test_a_plan_says_where_the_vendors_library_is_faster(tmp_path, monkeypatch):
    device, problem = parse_device("gfx90a-104"), TUNED[0]
    results = list(made_up_results(device, [problem]))
    best = min((result for result in results if result.time_us), key=lambda result: result.time_us)
    results.append(replace(best, instance=foreign_instance("vendor", "gemm", "torch"), time_us=best.time_us / 2))
    generated = Generated(tmp_path, device, [problem], results)
    monkeypatch.setenv("GAIN", "1")
    assert [generated.select(problem), generated.select(problem.replace(m=2))] == [0.5, 0]


@pytest.mark.parametrize("same", [True, False])
def test_only_the_code_that_was_checked_is_written_out(tmp_path, same):
    device, cache = parse_device("cpu"), CodeCache()
    problem = parse_key("gemm:m=8,n=64,k=64,dtype=bf16")
    kernel = next(kernel for kernel in problem.kernels(device.target) if kernel.supports(problem))
    build = {"code_hash": cache.get(kernel.program).key if same else "other", "source_hash": kernel.source_hash}
    build["toolchain"] = cache.toolchain(device.target)
    result = Measurement(device.name, problem, kernel.instance, "ok", "final", "made-up", 1.0, **build)
    tables = Chooser(snapshot_of([result]), device, cache).tables()
    with nullcontext() if same else pytest.raises(TilepickError, match="verified as the code object other"):
        write_folder(tables, cache, tmp_path, "tilepick")
    assert (tmp_path / "tilepick.hpp").exists() == same


@pytest.mark.parametrize("same", [True, False])
def test_a_result_of_another_release_is_verified_if_the_code_turns_out_the_same(same):
    device, cache = parse_device("cpu"), CodeCache()
    problem = parse_key("gemm:m=8,n=64,k=64,dtype=bf16")
    kernel = next(kernel for kernel in problem.kernels(device.target) if kernel.supports(problem))
    build = {"code_hash": cache.get(kernel.program).key if same else "other", "source_hash": "earlier"}
    build |= {"toolchain": cache.toolchain(device.target), "launch_hash": kernel.launch_hash(problem, device)}
    result = Measurement(device.name, problem, kernel.instance, "ok", "final", "made-up", 1.0, **build)
    ((row, *_),) = Chooser(snapshot_of([result]), device, cache).tables().values()
    assert (row.kernel, row.verified) == (kernel, same)


@pytest.mark.parametrize(("helper", "name", "value"), [(minimum, "min", 8), (maximum, "max", 20), (gcd, "gcd", 4)])
def test_the_helpers_for_sizes_are_traced_without_a_branch(helper, name, value):
    trace = Trace()
    result = helper(8, trace.define("p.m", 12), 20)
    assert result.value == helper(8, 12, 20) == value
    body = " ".join(trace.body([result.name]))
    assert f"std::{name}<i64>" in body and "if" not in body
