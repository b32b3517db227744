"""The dashboard in headless Chromium. Screenshots are left in each test's temporary folder."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from rigs.dashboard import MARKUP, fill, fill_with_markup
from rigs.service import DEVICE, SETTINGS, gemm, serving
from tilepick.api.service import Service

pytestmark = pytest.mark.slow

PATIENCE_MS = 60_000
CUT_OFF = """[...document.querySelectorAll("td, .stat, input, button")]
    .filter(each => each.getBoundingClientRect().right > innerWidth).map(each => each.textContent)"""
SMALLEST_LABEL_PX = """Math.min(99, ...[...document.querySelectorAll(".chart")]
    .map(chart => 11 * chart.clientWidth / chart.viewBox.baseVal.width).filter(size => size > 0))"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def fleet(new_database):
    service = Service.open(new_database("sqlite"), settings=SETTINGS)
    fill(service)
    return service


@contextmanager
def tab(browser, url, **options):
    """It fails on a request to any other host, and on any error, which includes a breach of the page's policy."""
    faults = []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    with browser.new_context(base_url=url, **options) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.route(lambda address: not address.startswith(f"{url}/"), refuse)
        page = context.new_page()
        page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert faults == []


@pytest.mark.parametrize(("width", "theme"), [(1320, "light"), (390, "dark")])
def test_a_visit_from_the_fleet_to_one_problem_and_a_comparison(browser, fleet, tmp_path, width, theme):
    options = {"viewport": {"width": width, "height": 900}, "color_scheme": theme}
    with serving(fleet) as url, tab(browser, url, **options) as page:

        def arrived(name, selector, text):
            expect(page.locator(selector).first).to_contain_text(text)
            page.wait_for_load_state()
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            if width < 500:
                assert page.evaluate(CUT_OFF) == [] and page.evaluate(SMALLEST_LABEL_PX) >= 9
            page.screenshot(path=tmp_path / f"{name}.png", full_page=True)

        page.goto("/")
        arrived("devices", "#daemons", "w2")
        page.get_by_role("link", name=DEVICE).first.click()
        arrived("device", "#coverage", "measured")
        page.get_by_role("searchbox").fill("m=16")
        page.keyboard.press("Enter")
        expect(page.locator("#problems tbody tr")).to_have_count(1)
        page.locator("#problems tbody a").click()
        arrived("problem", ".ranking .served", "small")
        colours = page.locator("#across .dot").evaluate_all("dots => dots.map(dot => getComputedStyle(dot).fill)")
        assert len(set(colours) - {"none"}) == 2
        page.locator("#across a .dot:visible").last.click()
        expect(page.locator("h1")).to_contain_text("m=1024")
        page.get_by_role("link", name="Which wins where").click()
        arrived("across", "#slowdowns", "64 to 1024")
        page.get_by_role("link", name="Queue", exact=True).click()
        arrived("queue", "#jobs", "50,000")
        page.get_by_role("link", name="Compare", exact=True).click()
        page.get_by_role("button", name="Compare").click()
        arrived("compare", "#changes tbody tr", "0.80")
        page.get_by_role("link", name="Models", exact=True).click()
        page.locator("textarea").fill("\n".join(f"{gemm(m).key} 3" for m in (1, 64)))
        page.get_by_role("button", name="Show").click()
        arrived("workload", "#layers", "1.50")


def test_the_keyboard_reaches_the_search_at_once_and_stops_at_no_dot(browser, fleet):
    with serving(fleet) as url, tab(browser, url) as page:
        page.goto(f"/device?device={DEVICE}")
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.get_by_role("searchbox")).to_be_focused()
        page.keyboard.type("16x512x256\n")
        expect(page.locator("#problems tbody tr")).to_have_count(1)
        assert page.locator(".chart a").count() > 0
        for _ in range(40):
            page.keyboard.press("Tab")
            assert not page.evaluate("document.activeElement.closest('svg')")


def test_the_api_reference_asks_a_question_with_no_internet(browser, fleet):
    with serving(fleet) as url, tab(browser, url) as page:
        page.goto("/docs")
        page.locator('[data-path="/v1/select/gemm"]').click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("gemm_bf16_")
        # The dashboard's dark ink for code must not reach Swagger's dark panel.
        colour = page.locator(".live-responses-table code").first.evaluate("code => getComputedStyle(code).color")
        assert colour == "rgb(255, 255, 255)"


def test_the_token_is_the_password(browser, fleet):
    credentials = {"username": "", "password": fleet.create_token("viewer", "read").secret}
    with serving(fleet, open_reads=False) as url, tab(browser, url, http_credentials=credentials) as page:
        page.goto("/")
        page.get_by_role("link", name=DEVICE).first.click()
        expect(page.locator("#problems")).to_contain_text("large")


def test_names_stay_text_even_without_the_policy(browser, fleet, tmp_path):
    paths = fill_with_markup(fleet, tmp_path)
    with serving(fleet) as url, tab(browser, url, bypass_csp=True) as page:
        for path in paths:
            page.goto(path)
            expect(page.locator("main")).to_contain_text(MARKUP[:40])
            assert page.title().endswith("tilepick")
            assert page.locator("script, main img").count() == 0
