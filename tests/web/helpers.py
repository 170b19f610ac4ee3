"""Browser actions that the page's tests share. `page` is always a Playwright page."""

import json
from urllib.parse import urlencode

from playwright.sync_api import expect


def format_watch_address(horizon_s=3, **query):
    """Return the URL fragment of the watch view with `query`, for an episode of `horizon_s`."""
    return "#watch?" + urlencode(query | {"params": json.dumps({"horizon_s": horizon_s})})


def navigate_to(page, address):
    """Set the URL fragment to `address`, without reloading the page."""
    page.evaluate("address => { location.hash = address; }", address)


def read_scores(page, heading):
    """Return the rows of the score table, once its heading is `heading`."""
    expect(page.locator("#final-scores h2")).to_have_text(heading)
    expect(page.locator("#final-scores")).to_be_visible()
    return page.locator("#final-scores tbody tr").all_inner_texts()


def hold_requests(page, url):
    """Return a list that collects the routes of requests to `url`. The test must continue them."""
    routes = []
    page.route(url, lambda route: routes.append(route))
    return routes


def wait_in_page(page, condition):
    """Poll `condition` until it is true. Playwright would deliver no event during `time.sleep`."""
    for _ in range(2400):
        if condition():
            return
        page.wait_for_timeout(50)
    raise AssertionError("the condition is still false after 120 s")
