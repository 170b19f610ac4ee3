import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("the page's tests need Chromium on PATH")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A page that must raise no error, and send no request to another host."""
    page = browser.new_page(viewport={"width": 1280, "height": 860})
    page.set_default_timeout(120_000)
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "console",
        lambda message: "Content Security" in message.text and errors.append(message.text),
    )
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert errors == []
    assert all(url.startswith(("http://127.0.0.1:", "blob:", "data:")) for url in urls)


@pytest.fixture
def posts(page):
    """The POST requests of `page`, in order."""
    requests = []
    page.on("request", lambda request: request.method == "POST" and requests.append(request))
    return requests


@pytest.fixture
def stub_plotly(page):
    """Replace Plotly in tests that read no chart. It takes longer to parse than the whole page."""
    script = "window.Plotly = { react() {}, purge() {} };"
    page.route(
        "**/plotly.min.js", lambda route: route.fulfill(body=script, content_type="text/javascript")
    )
