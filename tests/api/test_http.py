"""What only HTTP has: parsing, errors, tokens, limits, health and metrics."""

import http.client
import logging
import socket
import threading
from contextlib import closing
from urllib.parse import urlsplit

import httpx
import pytest
from sqlalchemy import event, select

from rigs.service import DEVICE, SETTINGS, eventually, gemm, instance, result, serving, tune
from tilepick.api import answers, chores, guard, refit, replica
from tilepick.api.service import Service
from tilepick.client.http import Client
from tilepick.dispatcher.predictor import fitting
from tilepick.dispatcher.records import MAX_BATCH, Filters
from tilepick.dispatcher.refusals import Conflict, Unauthorized
from tilepick.kernels.errors import FieldError
from tilepick.kernels.problem import operations
from tilepick.tuning_db import leases, schema

QUERY = {"device": DEVICE, **gemm().fields}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    service = Service.open(f"sqlite:///{tmp_path_factory.mktemp('http')}/tuning.db", settings=SETTINGS)
    tune(service, gemm(), {"a": 1.0, "bb": 2.0})
    service.secrets = {scope: service.create_token(scope, scope).secret for scope in ("read", "worker", "admin")}
    with serving(service) as service.url:
        yield service


@pytest.fixture(scope="module")
def web(running):
    with httpx.Client(base_url=running.url, timeout=60) as client:
        yield client


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def complaint(response):
    assert response.headers["Content-Type"] == "application/problem+json"
    return response.status_code, response.json().get("field")


@pytest.mark.parametrize("op", operations())
def test_each_operation_has_a_described_route_that_answers_at_once(web, op):
    kind = operations()[op]
    answer = web.get(f"/v1/select/{op}", params={"device": DEVICE, **kind.examples()[0].fields}).json()
    assert answer["source"] == "default"
    assert answer["launch"]["steps"]
    described = web.get("/openapi.json").json()["paths"][f"/v1/select/{op}"]["get"]["parameters"]
    assert sorted(parameter["name"] for parameter in described) == sorted(
        [*kind.model_fields, *Filters.model_fields, "device"]
    )


def test_every_spelling_meets_the_same_row(web):
    plain = web.get("/v1/select/gemm", params=QUERY).json()
    assert (plain["source"], plain["instance"]["name"]) == ("measured", "a")
    spelt = QUERY | {"device": DEVICE.upper(), "layout": "rcr", "lda": 256, "library": ["tilepick,ck", "triton"]}
    assert web.get("/v1/select/gemm", params=spelt).json() == plain
    problems = [{"op": "gemm", **gemm().fields, "batch": "1"}, gemm(dtype="complex64").key, gemm().key]
    posted = web.post("/v1/select", json={"device": DEVICE, "library": "ck", "problems": problems}).json()["selections"]
    assert [posted[0], posted[1]["source"], posted[2]] == [plain, "none", plain]
    assert web.post("/v1/select", json={"device": DEVICE, "problems": []}).json() == {"selections": []}


def test_one_callers_constraints_do_not_change_anothers_answer(web):
    assert complaint(web.get("/v1/select/gemm", params=QUERY | {"deterministic": "true"})) == (404, None)
    assert len(web.get("/v1/select/gemm", params=QUERY | {"top": 1}).json()["alternatives"]) == 0
    assert len(web.get("/v1/select/gemm", params=QUERY).json()["alternatives"]) == 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("m", value) for value in (0, -1, 1.5, "", "many", 10**30, 1 << 36)],
        *[("device", value) for value in ("h100", "gfx999-304", "gfx942-0", "\0")],
        ("dtype", "fp17"),
        ("lda", 1),
        ("epilogue", "bias+nothing"),
        ("top", 0),
        ("max_workspace", -1),
        ("snapshot", "../x"),
        ("dytpe", "bf16"),
    ],
)
def test_bad_input_names_its_field(web, field, value):
    assert complaint(web.get("/v1/select/gemm", params=QUERY | {field: value})) == (422, field)
    problem = {"op": "gemm", **gemm().fields}
    if field == "device" or field in Filters.model_fields:
        body = {"device": DEVICE, "problems": [problem], field: value}
    else:
        body, field = {"device": DEVICE, "problems": [problem, problem | {field: value}]}, f"problems.1.{field}"
    assert complaint(web.post("/v1/select", json=body)) == (422, field)


def test_a_jobs_results_are_served_before_it_counts_as_done(new_database, monkeypatch):
    def finish(*arguments, real=leases.finish):
        served.append(service.replica.live.count)
        real(*arguments)

    served = []
    monkeypatch.setattr(leases, "finish", finish)
    monkeypatch.setattr(replica, "POLL_S", 60)
    with closing(Service.open(new_database("sqlite"), settings=SETTINGS)) as service, serving(service) as url:
        with Client(url, service.create_token("tests", "admin").secret) as client:
            tune(client, gemm(), {"fast": 4.0})
        assert httpx.get(f"{url}/v1/select/gemm", params=QUERY).json()["source"] == "measured"
    assert served == [1]


def test_other_mistakes_are_explained_too(web):
    assert complaint(web.get("/v1/select/gemm", params=gemm().fields)) == (422, "device")
    assert complaint(web.get("/v1/select/gemm", params=QUERY | {"m": [1, 2]})) == (422, "m")
    assert complaint(web.get("/v1/select/gemm", params=QUERY | {"snapshot": "absent"})) == (404, "snapshot")
    assert complaint(web.get("/v1/select/fft")) == (422, "op")
    assert complaint(web.get("/v1/nothing")) == (404, None)
    for content in (b"{", b"[" * 100_000, b"\xff", b"[]"):
        for path in ("/v1/select", "/v1/misses"):
            assert complaint(web.post(path, content=content, headers={"Content-Type": "application/json"}))[0] in (
                400,
                422,
            )
    demands = [{"problem": {"op": "gemm", **gemm().fields, "k": [0]}}]
    assert complaint(web.post("/v1/misses", json={"device": DEVICE, "demands": demands})) == (
        422,
        "demands.0.problem.k",
    )


def test_limits_are_refused(web, running):
    too_many = {"device": DEVICE, "problems": [gemm().key] * (MAX_BATCH + 1)}
    assert complaint(web.post("/v1/select", json=too_many)) == (422, "problems")
    unannounced = (b" " * (1 << 20) for _ in range((guard.MAX_BODY_BYTES >> 20) + 1))
    assert complaint(web.post("/v1/misses", content=unannounced)) == (413, None)
    for path, limit in (("/v1/select", guard.MAX_BODY_BYTES), ("/v1/imports", guard.MAX_UPLOAD_BYTES)):
        # Answered from the headers, with no body sent.
        connection = http.client.HTTPConnection(urlsplit(running.url).netloc, timeout=60)
        connection.request("POST", path, headers={"Content-Length": limit + 1, **bearer(running.secrets["admin"])})
        assert connection.getresponse().status == 413
        connection.close()


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "x-forwarded-proto", "X-Real-IP", "Via"])
@pytest.mark.parametrize("path", ["/v1/devices", "/metrics", "/"])
def test_a_read_through_a_proxy_needs_a_token(web, running, header, path):
    assert web.get(path).status_code == 200
    assert web.get(path, headers={header: "127.0.0.1"}).status_code == 401
    assert web.get(path, headers={header: "127.0.0.1", **bearer(running.secrets["read"])}).status_code == 200


@pytest.mark.parametrize(("version", "status"), [("1.1", b"200"), ("1.0", b"401")])
def test_so_does_one_in_the_version_of_http_that_nginx_speaks(running, version, status):
    with socket.create_connection(("127.0.0.1", urlsplit(running.url).port), timeout=60) as connection:
        connection.sendall(f"GET /v1/devices HTTP/{version}\r\nHost: 127.0.0.1\r\n\r\n".encode())
        assert connection.recv(100).split()[1] == status


def test_every_route_asks_for_its_scope(web, running):
    order = ["read", "worker", "admin"]
    for path, methods in web.get("/openapi.json").json()["paths"].items():
        for method, route in methods.items():
            if path in ("/healthz", "/readyz"):
                continue
            scope, address = route["x-scope"], path.replace("{job}", "1")
            if method != "get" and path not in ("/v1/select", "/v1/misses", "/v1/jobs/find"):
                assert scope != "read", path
            # A loopback port that is reached under another name is not trusted.
            assert web.request(method, address, headers={"Host": "tilepick.test"}).status_code == 401, path
            assert (web.request(method, address).status_code == 401) == (scope != "read"), path
            for weaker in order[: order.index(scope)]:
                assert web.request(method, address, headers=bearer(running.secrets[weaker])).status_code == 403, path


def test_tokens_are_hashed_revocable_and_never_logged(url, caplog):
    caplog.set_level(logging.INFO)
    service = Service.open(url, settings=SETTINGS)
    with serving(service, open_reads=False) as address:
        admin = service.create_token("root", "admin").secret
        with Client(address, admin) as client:
            secret = client.create_token("reader", "read").secret
            with pytest.raises(Conflict):
                client.create_token("reader", "admin")
            with Client(address) as stranger, pytest.raises(Unauthorized):
                stranger.select(DEVICE, [gemm()])
            with Client(address, secret) as reader:
                assert reader.devices() == []
                client.revoke_token("reader")
                with pytest.raises(Unauthorized):
                    reader.devices()
        with service.database.read() as connection:
            kept = repr(connection.execute(select(schema.tokens)).all())
    logged = repr([vars(record) for record in caplog.records])
    assert "'token_name': 'root'" in logged
    assert not any(each in kept + logged for each in (admin, secret))


def test_selection_runs_no_sql(web, running):
    threads = set()

    def note(*arguments):
        threads.add(threading.current_thread().name)

    event.listen(running.database._engine, "before_cursor_execute", note)
    for m in (16, 17):
        web.get("/v1/select/gemm", params=QUERY | {"m": m})
        web.post("/v1/select", json={"device": DEVICE, "problems": [gemm(m).key]})
    eventually(lambda: "tilepick-chores" in threads)
    assert threads <= {"tilepick-follow", "tilepick-chores", "tilepick-health"}


def test_a_remembered_answer_gives_way_to_a_result_from_another_process(web, running):
    query = QUERY | {"m": 40}
    assert web.get("/v1/select/gemm", params=query).status_code == 404
    eventually(lambda: gemm(40) in [job.problem for job in running.list_jobs()])
    other = Service.open(running.database.name, settings=SETTINGS)
    other.add([result("a", 3.0, gemm(40))])
    other.close()
    eventually(lambda: web.get("/v1/select/gemm", params=query).json().get("source") == "measured")


def test_remembered_answers_are_bounded(web, running, monkeypatch):
    monkeypatch.setattr(answers, "CACHE_BYTES", 20_000)
    problems = [gemm(m).key for m in range(100, 200)]
    web.post("/v1/select", json={"device": DEVICE, "problems": problems, "count_miss": False})
    assert 0 < len(running.answers._known) < 20


def test_instances_are_listed_and_filtered(web):
    listed = web.get("/v1/instances", params={"library": "ck", "where": "block_m>32"}).json()
    assert [(each["id"], each["barred"]) for each in listed] == [(instance("bb").id, False)]
    ragged = gemm(dtype="bf16", k=3).key
    own = web.get("/v1/catalogue", params={"target": "gfx942", "problem": ragged, "where": "block_m=128"}).json()
    assert {each["traits"]["block_m"] for each in own} == {128}
    assert {(each["supported"], bool(each["reason"])) for each in own} == {(True, False), (False, True)}
    assert complaint(web.get("/v1/catalogue", params={"target": "gfx1"})) == (422, "target")


def test_metrics(web):
    web.get("/v1/select/gemm", params=QUERY)
    text = web.get("/metrics").text
    for line in (
        'tilepick_answers_total{op="gemm",source="measured"}',
        f'tilepick_queue_age_seconds{{device="{DEVICE}"}}',
        f'tilepick_worker_up{{device="{DEVICE}",state="idle",worker="w1"}}',
        "tilepick_database_up 1.0",
    ):
        assert line in text


def test_callers_share_an_answer_but_not_whether_it_counts_as_a_miss(web, running):
    for count_miss in (False, True, False):
        options = {"device": DEVICE, "count_miss": count_miss}
        web.post("/v1/select", json=options | {"problems": [gemm(5001).key]})
        for _ in range(2):
            web.get("/v1/select/gemm", params=options | gemm(5001).fields)
    running.flush_misses()
    assert [job.calls for job in running.list_jobs(limit=MAX_BATCH) if job.problem == gemm(5001)] == [3]


def test_after_a_large_import_a_new_shape_is_put_off_and_then_answered_before_the_fit_ends(new_database, monkeypatch):
    def ask(**fields):
        return httpx.get(f"{url}/v1/select/gemm", params=QUERY | {"m": 32} | fields)

    def trained(*arguments, real=fitting._trained):
        service.replica.catch_up()
        meanwhile.append(ask().json()["source"])
        return real(*arguments)

    meanwhile = []
    monkeypatch.setattr(refit, "QUICK_ROWS", 1)
    monkeypatch.setattr(chores.Chores, "_tend", lambda _: None)
    monkeypatch.setattr(fitting, "_trained", trained)
    service = Service.open(new_database("sqlite"), settings=SETTINGS.model_copy(update={"refit": True}))
    with serving(service) as url:
        service.add([result("a", 1.0, stage="import"), result("bb", 2.0, stage="import")])
        service.create_snapshot("unfitted")
        assert (ask().status_code, ask().headers["Retry-After"]) == (503, "1")
        assert ask(snapshot="unfitted").status_code == 404
        assert service.select(DEVICE, [gemm(32)])[0]["retry"]
        refit.perform(service.database)
        service.replica.catch_up()
        assert [*meanwhile, ask().json()["source"]] == ["default", "predicted"]
        assert ask(dtype="complex64").status_code == 404


def test_a_port_out_of_range_is_refused_before_anything_is_sent():
    with pytest.raises(FieldError, match="url: its port"):
        Client("http://127.0.0.1:99999")


def test_the_launch_block_can_be_left_out(web):
    problem = {"m": 16, "n": 512, "k": 256, "dtype": "bf16"}
    question = {"device": DEVICE, "count_miss": False}
    whole = web.get("/v1/select/gemm", params=question | problem).json()
    assert whole["launch"]["steps"]
    brief = web.get("/v1/select/gemm", params=question | problem | {"launch": False}).json()
    assert brief == whole | {"launch": None}
    for launch, expected in ((False, brief), (True, whole)):
        body = question | {"launch": launch, "problems": [{"op": "gemm", **problem}]}
        assert web.post("/v1/select", json=body).json()["selections"] == [expected]


def test_a_long_answer_arrives_whole_and_in_order(web):
    problems = [{"op": "gemm", **gemm(m).fields} for m in range(1, 700)]
    response = web.post("/v1/select", json={"device": DEVICE, "count_miss": False, "problems": problems})
    assert [answer["problem"] for answer in response.json()["selections"]] == problems
