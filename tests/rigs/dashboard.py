"""A small made-up fleet with something for every part of the dashboard, and a reader of its pages."""

from contextlib import contextmanager
from dataclasses import replace
from html.parser import HTMLParser

import httpx

from rigs.service import DEVICE, gemm, result, serving, tune, worker
from tilepick.dispatcher.records import ImportOptions
from tilepick.kernels.instance import foreign_instance

MARKUP = """</title></svg><img src=x onerror="document.title='ran'"><script>document.title='ran'</script>&lt;{{7*7}}"""
VENDOR = foreign_instance("vendor", "gemm", "pytorch_gemm", multiples={})
SIZES = (1, 16, 64, 256, 1024)


def fill(service):
    """`small` wins up to M = 16, and `large` from there. The toolchain `new` makes M = 1 slower and M = 16 faster."""
    old, new = worker("w1"), worker("w2", toolchain="new")
    for m in SIZES[:3]:
        tune(service, gemm(m), {"small": {1: 8.0, 16: 20.0, 64: 30.0}[m]}, old)
    service.create_snapshot("before")
    service.announce(worker("w1", state="stopped"))
    service.announce(new)
    service.announce(old)
    for m in SIZES:
        (job,) = service.submit(DEVICE, {gemm(m): 10}, retune=True)
        lease = service.claim(new, [job.id])
        small_us, large_us = max(10.0, m / 2), max(30.0, m / 8)
        timed = [result("small", small_us, gemm(m)), result("large", large_us, gemm(m))]
        timed.append(replace(result("", 1.5 * min(small_us, large_us), gemm(m)), instance=VENDOR))
        results = [replace(each, samples_us=(each.time_us - 0.25, each.time_us, each.time_us + 0.5)) for each in timed]
        results += [
            result("broken", None, gemm(m), outcome="crashed", detail="an illegal address"),
            result("small", None, gemm(67), stage="probe"),
        ]
        service.report(lease, 0, [replace(each, toolchain="new") for each in results])
        service.finish(lease)
    service.report_misses(DEVICE, {gemm(3): 1000, gemm(5): 50_000})
    service.flush_misses()


def fill_with_markup(service, folder):
    """Markup in every text that a file or a daemon can set, on a device of its own. Returns the pages that show it."""
    device, quoted = "gfx1100-48", '"{}"'.format(MARKUP.replace('"', '""'))
    service.create_snapshot("clean")
    rows = [f"{m},512,256,fp64,{quoted},{m},{quoted}" for m in (16, 32)]
    (path := folder / "timings.csv").write_text("\n".join(["m,n,k,dtype,instance,time_us,note", *rows]))
    service.import_file(path, ImportOptions(device=device))
    daemon = worker(MARKUP, node=MARKUP, device=device, toolchain=MARKUP, detail=MARKUP)
    service.announce(daemon)
    service.submit(device, {gemm(16): 1})
    lease = service.claim(daemon)
    texts = {"device": device, "toolchain": MARKUP, "protocol": MARKUP, "detail": MARKUP}
    service.report(lease, 0, [result(MARKUP, None, outcome="crashed", **texts)])
    service.finish(lease, "failed", MARKUP)
    problem = f"device={device}&key={gemm(16).key}"
    return [
        "/",
        f"/queue?device={device}",
        f"/device?device={device}",
        f"/problem?{problem}",
        f"/across?{problem}",
        f"/workload?device={device}",
        "/compare?kind=toolchains",
        "/compare?before=clean&after=live",
    ]


@contextmanager
def visiting(service, open_reads=True):
    with serving(service, open_reads) as url, httpx.Client(base_url=url, timeout=60, verify=False) as web:
        web.service = service
        yield web


def read(web, path, status=200, form=None, **query):
    response = web.request("POST" if form else "GET", path, params=query or None, data=form)
    assert (response.status_code, response.headers["Content-Type"]) == (status, "text/html; charset=utf-8")
    return Page(response.text)


class Page(HTMLParser):
    """Its text, its elements, and the rows of its tables under the last id or class of a card."""

    def __init__(self, html):
        super().__init__()
        self.text, self.elements, self.tables = "", [], {}
        self._name = self._row = None
        self.feed(html)
        self.words = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.elements.append((tag, attributes))
        if tag == "section" or (tag == "table" and "id" in attributes):
            self._name = attributes.get("id") or attributes["class"].split()[-1]
        elif tag == "tr":
            self._row = []
            self.tables.setdefault(self._name, []).append(self._row)
        elif tag == "td":
            self._row.append("")
        self.text += " " * (tag in ("td", "dd", "dt", "small"))

    def handle_endtag(self, tag):
        if tag == "table":
            self._row = None

    def handle_data(self, data):
        self.text += data
        if self._row:
            self._row[-1] += data

    def rows(self, name):
        return [[" ".join(cell.split()) for cell in row] for row in self.tables[name] if row]

    def addresses(self):
        names = ("href", "xlink:href", "src", "action")
        return {attributes[name] for _, attributes in self.elements for name in names if name in attributes}
