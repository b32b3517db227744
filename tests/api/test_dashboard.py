"""The dashboard's pages as text. test_browser.py has them in Chromium."""

import threading
from dataclasses import replace
from urllib.parse import urldefrag, urljoin

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.dashboard import MARKUP, Page, fill, fill_with_markup, read, visiting
from rigs.service import DEVICE, SETTINGS, eventually, gemm, result, worker
from tilepick.api.dashboard import charts, comparisons, pages, searching, sweeps
from tilepick.api.service import Service
from tilepick.dispatcher.records import Revocation
from tilepick.dispatcher.results import Results
from tilepick.dispatcher.roofs import roof_of
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.device import parse_device
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.problem import operations

X = "\N{MULTIPLICATION SIGN}"
NAME = "gemm m={} n=512 k=256 dtype=fp64".format


@pytest.fixture
def blank(new_database):
    with visiting(Service.open(new_database("sqlite"), settings=SETTINGS)) as web:
        yield web


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(comparisons, "PATIENCE_S", 60)


def test_the_first_page_has_devices_daemons_and_misses_by_stake(service):
    fill(service)
    with visiting(service) as web:
        page = read(web, "/")
    assert page.rows("devices") == [[DEVICE, "new", "gemm", "5", "28", "2", "2", ""]]
    assert [(row[0], row[3]) for row in page.rows("misses")] == [(NAME(5), "50,000"), (NAME(3), "1,000")]
    assert [row[:4] for row in page.rows("daemons")] == [["w1", "idle", DEVICE, "old"], ["w2", "idle", DEVICE, "new"]]


def test_the_queue_is_listed_by_state_a_page_at_a_time(web, monkeypatch):
    monkeypatch.setattr(pages, "ROWS", 3)
    assert [row[0] for row in read(web, "/queue").rows("jobs")] == [NAME(5), NAME(3)]
    done = [row[0] for page in (1, 2) for row in read(web, "/queue", state="done", page=page).rows("jobs")]
    assert sorted(done) == sorted(map(NAME, (1, 16, 64, 256, 1024)))


def test_a_device_has_its_coverage_and_winners_without_the_probes(web):
    page = read(web, "/device", device=DEVICE)
    assert page.rows("coverage")[0][:4] == ["measured", "5", "50", "2.10 ms"]
    assert [row[0] for row in page.rows("misses")] == [NAME(5), NAME(3)]
    assert [(row[0], row[1], row[3]) for row in page.rows("problems")] == [
        (NAME(1), "ck/small", "10.00"),
        (NAME(16), "ck/small", "10.00"),
        (NAME(64), "ck/large", "30.00"),
        (NAME(256), "ck/large", "32.00"),
        (NAME(1024), "ck/large", "128.0"),
    ]
    assert f"1.50{X} over the vendor default (geometric mean of 5)" in page.words


@pytest.mark.parametrize(
    ("search", "sizes"),
    [
        ("m=1", [1]),
        ("M=16 FP64", [16]),
        ("m=", [1, 16, 160]),
        ("m=1(", []),
        (gemm(16).key, [16]),
        ("16x512x256", [16]),
        ("gemm m= 16\nn= 512", [16]),
        ("rcr batch=1 m=160", [160]),
        ("rrr", []),
    ],
)
def test_a_search_matches_whole_values(search, sizes):
    assert searching.matching([gemm(m).key for m in (1, 16, 160)], search) == [gemm(m).key for m in sizes]


def test_a_search_matches_the_defaults_that_a_key_leaves_out():
    plain = "conv:n=2,c=8,h=8,w=8,k=8,dtype=fp16"
    keys = [plain, f"{plain},groups=2", f"{plain},layout=nchw", f"{plain},direction=backward_data", gemm().key]
    assert searching.matching(keys, "forward nhwc groups=1") == [plain]


@pytest.mark.parametrize("search", ["24x512x256", "m=24 n=512 k=256 bf16", "gemm m=24 n=512 k=256 dtype=bf16 rcr"])
def test_a_search_offers_the_prediction_of_a_problem_with_no_results(web, search):
    page = read(web, "/device", device=DEVICE, search=search)
    assert f"problem?device={DEVICE}&key=gemm:m=24,n=512,k=256,dtype=bf16" in page.addresses()


def test_a_model_of_gpu_lists_its_familys_problems(blank):
    blank.service.add([result("a", 1.0, device="gfx942-304", stage="import")])
    assert [row[2] for row in read(blank, "/device", device=DEVICE).rows("problems")] == ["imported"]


def test_a_page_past_the_end_says_so(web):
    page = read(web, "/queue", state="done", page=5)
    assert "Page 5 is past the end of these 5" in page.words and "No job" not in page.words
    assert "?state=done&page=1" in page.addresses()


def test_a_parked_jobs_problem_says_so(blank):
    service = blank.service
    service.announce(worker())
    (job,) = service.submit(DEVICE, {gemm(): 1})
    service.finish(service.claim(worker(), [job.id]), "declined", "no instance runs fp64")
    assert "Its job is parked: no instance runs fp64" in read(blank, "/problem", device=DEVICE, key=gemm().key).words


def test_a_mistyped_path_gives_a_browser_a_page_and_a_program_json(web):
    page = Page(web.get("/devices/h100", headers={"Accept": "text/html"}).text)
    assert "no page at /devices/h100" in page.words and "../static/dashboard.css" in page.addresses()
    assert web.get("/devices").json()["status"] == 404
    assert web.get("/v1/nothing", headers={"Accept": "text/html"}).json()["status"] == 404


def test_instances_of_one_name_are_told_apart_and_counted_as_another_winner(blank):
    def split(count, m, time_us):
        instance = foreign_instance("aiter", "gemm", "kernel", {"libtype": "ck", "split_k": count})
        return replace(result("", time_us, gemm(m), stage="import"), instance=instance)

    blank.service.add([split(1, 1, 9.0), split(1, 2, 9.0), split(1, 3, 9.0)])
    blank.service.create_snapshot("before")
    blank.service.add([split(4, 2, 3.0), split(1, 3, 12.0)])
    rows = read(blank, "/across", device=DEVICE, key=gemm(1).key).rows("slowdowns")
    assert [row[:2] for row in rows[:2]] == [["aiter/kernel split_k=1", "1, 3"], ["aiter/kernel split_k=4", "2"]]

    def changes(order):
        page = read(blank, "/compare", before="before", after="live", order=order)
        assert "Another winner 1" in page.words
        return [(row[0], row[4]) for row in page.rows("changes")]

    assert changes("best") == changes("worst")[::-1] == [(NAME(2), "kernel split_k=4"), (NAME(3), "kernel")]
    assert changes("switched") == changes("best")[:1]


def test_a_run_of_wins_ends_at_a_size_that_was_left_out():
    stored = [result("b" if m == 3 else "a", 1.0, gemm(m)) for m in range(1, 6)]
    snapshot, device = Snapshot().with_results(Results.of(enumerate(stored))), parse_device(DEVICE)
    (reign,) = sweeps.sweep(snapshot, device, gemm(), "m", range(1, 6), 3).reigns
    assert [[point.size for point in run] for run in reign.runs] == [[1, 2], [5]]


def test_the_references_examples_work_as_they_stand_and_queue_nothing(blank):
    paths = blank.get("/openapi.json").json()["paths"]
    for op in operations():
        parameters = paths[f"/v1/select/{op}"]["get"]["parameters"]
        filled = {each["name"]: each.get("example", each["schema"].get("default")) for each in parameters}
        query = {name: value for name, value in filled.items() if value not in (None, "", [])}
        assert (parameters[0]["name"], blank.get(f"/v1/select/{op}", params=query).status_code) == ("device", 200)
    example = paths["/v1/select"]["post"]["requestBody"]["content"]["application/json"]["example"]
    assert blank.post("/v1/select", json=example).json()["selections"][0]["instance"]
    blank.service.flush_misses()
    assert blank.service.list_jobs() == []


def test_a_problem_has_its_ranking_spread_gain_and_failures(web):
    page = read(web, "/problem", device=DEVICE, key=gemm(16).key)
    assert [[*row[1:4], row[5]] for row in page.rows("ranking")] == [
        ["ck/small served", "10.00", f"1.00{X}", "9.750 to 10.50 (3)"],
        ["vendor/pytorch_gemm", "15.00", f"1.50{X}", "14.75 to 15.50 (3)"],
        ["ck/large", "30.00", f"3.00{X}", "29.75 to 30.50 (3)"],
        # The older toolchain's is a ranking of its own, and does not borrow the newer run's samples.
        ["ck/small", "20.00", f"1.00{X}", ""],
    ]
    assert f"Over the vendor default 1.50{X}" in page.words
    assert f"{2 * 16 * 512 * 256 / 10e6:.3f} TFLOP/s" in page.words
    assert page.rows("failures") == [["crashed", "ck/broken", "an illegal address", "new", "node-w2"]]
    titles = [attributes.get("aria-label") for tag, attributes in page.elements if tag == "svg"]
    assert titles[:4:2] == ["Roofline", "The winner across M"]


def test_the_winners_across_m_and_what_each_costs_elsewhere(web):
    assert read(web, "/across", device=DEVICE, key=gemm(16).key).rows("slowdowns") == [
        ["ck/small", "1 to 16", "1.00", "1.00", "1.07", "4.00", "4.00"],
        ["ck/large", "64 to 1024", "3.00", "3.00", "1.00", "1.00", "1.00"],
        ["vendor default", *["1.50"] * 5],
        ["the winner's µs", "10.0", "10.0", "30.0", "32.0", "128"],
    ]


def test_a_roof_is_called_published_only_for_a_known_model_and_width():
    assert roof_of(parse_device("sm90-132-h100"), {1, 2}) == ([989, 1978], 3.35, True)
    assert not roof_of(parse_device("sm90-132-h100"), {2, 4}).published
    assert not roof_of(parse_device("sm90-132"), {2}).published


def test_a_sweep_finds_defaults_and_keeps_to_one_protocol():
    stored = [result("a", 1.0, problem) for problem in (gemm(), gemm(batch=2), gemm(batch=4), gemm(32), gemm(8, n=8))]
    stored.append(result("a", 1.0, gemm(batch=8), protocol="other"))
    snapshot, device = Snapshot().with_results(Results.of(enumerate(stored))), parse_device(DEVICE)
    assert sweeps.sizes_beside(snapshot, device, gemm()) == {"m": [16, 32], "batch": [1, 2, 4, 8]}
    assert sweeps.sizes_beside(snapshot, device, gemm(batch=3)) == {"batch": [1, 2, 4, 8]}
    found = sweeps.sweep(snapshot, device, gemm(), "batch", [1, 2, 4, 8], 10)
    assert [point.size for point in found.points] == [1, 2, 4]


@pytest.mark.parametrize("op", operations())
def test_an_estimate_is_called_one_and_looking_queues_nothing(web, op):
    page = read(web, "/problem", device="sm80-108", key=operations()[op].examples()[0].key)
    assert "None of these times was measured" in page.words
    assert "TFLOP/s" not in page.words
    web.service.flush_misses()
    assert web.service.list_jobs("sm80-108") == []


@pytest.mark.parametrize("question", ["before=before&after=live&device=", "kind=toolchains&before=old&after=new"])
def test_a_comparison_puts_the_worst_first(web, question):
    page = read(web, f"/compare?{question}")
    assert [(row[0], row[-1]) for row in page.rows("changes")[:3]] == [
        (NAME(1), f"0.80{X}"),
        (NAME(64), f"1.00{X}"),
        (NAME(16), f"2.00{X}"),
    ]
    assert f"Speedup {(0.8 * 2) ** (1 / 3):.2f}{X}" in page.words


def test_a_long_comparison_does_not_hold_the_page_and_is_redone_for_new_results(blank, monkeypatch):
    service, go = blank.service, threading.Event()
    service.create_snapshot("empty")
    compare = service.compare_snapshots
    monkeypatch.setattr(comparisons, "PATIENCE_S", 0.01)
    monkeypatch.setattr(service, "compare_snapshots", lambda *question: go.wait(60) and compare(*question))

    def page():
        return read(blank, "/compare", before="empty", after="live")

    assert ("meta", {"http-equiv": "refresh", "content": "1"}) in page().elements
    go.set()
    eventually(lambda: "No problem's best result differs" in page().words)
    service.add([result("a", 1.0)])
    eventually(lambda: "1 only after" in page().words)


def test_pages_show_what_is_served_unless_asked_for_another_snapshot(blank):
    service, query = blank.service, {"device": DEVICE, "key": gemm().key}
    service.add([result("a", 2.0, stage="import"), result("b", 3.0, stage="import")])
    service.create_snapshot("kept")
    service.promote("kept")
    service.add([result("c", 1.0, stage="import")])
    assert read(blank, "/problem", **query).rows("ranking")[0][1] == "ck/a served"
    live = read(blank, "/problem", **query, snapshot="live")
    assert live.rows("ranking")[0][1].startswith("ck/c")
    assert f"device?snapshot=live&device={DEVICE}" in live.addresses()
    service.revoke(Revocation(kind="instance", name=result("a", 1).instance.id))
    assert [row[1] for row in read(blank, "/problem", **query).rows("ranking")] == ["ck/b served"]


def test_every_link_leads_to_a_page_of_this_service(web):
    start = str(web.base_url) + "/"
    seen, waiting = set(), {start}
    while waiting:
        seen.add(address := waiting.pop())
        assert address.startswith(start)
        response = web.get(address)
        assert response.status_code == 200, address
        if response.headers["Content-Type"].startswith("text/html") and "snapshot=" not in address:
            links = {link for link in Page(response.text).addresses() if not link.endswith("#problems")}
            assert not any(link.startswith("/") for link in links), "a proxy may add a prefix"
            waiting |= {urldefrag(urljoin(address, link)).url for link in links} - seen
    assert {start + "swagger/swagger-ui-bundle.js", start + "compare?before=before&after=live"} < seen


def test_an_empty_database_says_what_to_do(blank):
    assert "tilepick import" in read(blank, "/").words
    assert "No job here is queued" in read(blank, "/queue").words
    assert "tilepick snapshots create" in read(blank, "/compare").words
    assert "No problem has results" in read(blank, "/device", device=DEVICE).words
    assert "No known instance can run" in read(blank, "/problem", device=DEVICE, key=gemm().key).words


@pytest.mark.parametrize(
    ("path", "status", "named"),
    [
        ("/device?device=h100", 422, "ARCH-UNITS"),
        (f"/problem?device={DEVICE}&key=gemm:m=0,n=1,k=1,dtype=bf16", 422, "m: "),
        ("/queue?page=0", 422, "page: "),
        ("/?snapshot=gone", 404, "'gone'"),
        ("/compare?before=gone&after=live", 404, "'gone'"),
        (f"/across?device={DEVICE}&key={gemm().key}&field=k", 404, "differ only in k"),
    ],
)
def test_a_bad_address_gets_a_page_that_names_the_fault(web, path, status, named):
    assert named in read(web, path, status).words


def test_unknown_parameters_do_no_harm(web):
    assert read(web, "/?snapshot=before&path=x&self=y").rows("devices")


def test_names_stay_text(blank, tmp_path):
    fill(blank.service)
    for path in [*fill_with_markup(blank.service, tmp_path), httpx.URL("/device", params={"device": MARKUP[:60]})]:
        page = Page(blank.get(path).text)
        assert MARKUP[:25] in page.text, path
        assert not [tag for tag, attributes in page.elements if tag == "script" or "onerror" in attributes], path
    assert "default-src 'none'" in blank.get("/").headers["Content-Security-Policy"]


def test_pages_need_a_token_like_any_read(new_database):
    service = Service.open(new_database("sqlite"), settings=SETTINGS)
    service.add([result("private", 1.0, gemm(m)) for m in (16, 32)])
    secret = service.create_token("viewer", "read").secret
    query = {"device": DEVICE, "key": gemm().key}
    with visiting(service, open_reads=False) as web:
        for path in (route.path for route in pages.router.routes):
            for wrong in ({}, {"auth": ("me", "guess")}, {"headers": {"Authorization": "Basic ?"}}):
                refusal = web.get(path, params=query, **wrong)
                assert (refusal.status_code, refusal.headers["WWW-Authenticate"][:5]) == (401, "Basic")
                assert DEVICE not in refusal.text
            for right in ({"auth": ("me", secret)}, {"headers": {"Authorization": f"Bearer {secret}"}}):
                assert web.get(path, params=query, **right).status_code == 200
        # A browser sends these by itself, even for another site's form, so the API must not take them.
        assert web.get("/v1/devices", auth=("me", secret)).status_code == 401
        service.revoke_token("viewer")
        assert web.get("/", auth=("me", secret)).status_code == 401


def test_open_reads_are_for_loopback_names_only(web):
    assert web.get("/", headers={"Host": "tuning.example"}).status_code == 401


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(1, 1 << 36), min_size=1).map(sorted), st.integers(2, 8))
def test_thinning_keeps_the_order_the_ends_and_all_that_it_may(sizes, most):
    kept = sweeps.thinned(sizes, most)
    assert kept == [size for size in sizes if size in kept]
    assert (kept[0], kept[-1], len(kept)) == (sizes[0], sizes[-1], min(most, len(sizes)))


def test_thinning_spares_the_small_sizes():
    assert sweeps.thinned(range(1, 4097), 13) == [1 << power for power in range(13)]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 1 << 36), st.floats(1e-6, 1e15)), min_size=1, max_size=5), st.text())
def test_any_dots_lie_inside_a_chart_with_their_tips_as_text(points, tip):
    dots = [charts.Dot(x, y, f"<b>{tip}") for x, y in points]
    page = Page(charts.scatter("t", charts.Axis("x", 2), charts.Axis("y"), [charts.Series("winner", dots)]))
    circles = [attributes for tag, attributes in page.elements if tag == "circle"]
    assert len(circles) == 2 * len(points)  # the chart is drawn for a phone too
    assert all(0 < float(each["cx"]) < charts.WIDTH and 0 < float(each["cy"]) < charts.HEIGHT for each in circles)
    assert "b" not in {tag for tag, _ in page.elements}
