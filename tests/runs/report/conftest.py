"""A test that opens a page also fails on a console message, and on a request for anything but the page's own file."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import pawl

HURRY = "{ const later = setTimeout; window.setTimeout = (f, ms) => later(f, ms > 1000 ? 200 : ms); }"
"""So that a page looks for its next edition at once."""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def visited(browser):
    @contextmanager
    def visited(path, **options):
        page, complaints, requests = browser.new_page(offline=True, **options), [], set()
        page.set_default_timeout(60_000)
        page.add_init_script(HURRY)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", lambda request: requests.add(request.url.partition("?")[0]))
        page.goto(path.as_uri())
        assert not complaints
        expect(page.locator("body")).to_have_attribute("aria-busy", "false")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.close()
        assert (complaints, requests) == ([], {path.as_uri()})

    return visited


@pytest.fixture
def opened(visited, tmp_path):
    return lambda *runs, **options: visited(pawl.report(*runs, output=tmp_path / "page.html").path, **options)


@pytest.fixture
def no_charts(monkeypatch):
    """Plotly takes most of the time that a page needs to open."""
    from pawl.runs.report import page

    scripts, hashes = page._scripts()
    monkeypatch.setattr(page, "_scripts", lambda: ([scripts[0], *scripts[2:]], hashes))
    monkeypatch.setattr(page, "charts", lambda _: [])


@pytest.fixture
def one_chart(monkeypatch):
    from pawl.runs.report import page

    charts = page.charts
    monkeypatch.setattr(page, "charts", lambda runs: charts(runs)[:1])
