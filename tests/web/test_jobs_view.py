import pytest
from playwright.sync_api import expect

from tests.support.server import start_server
from tests.support.uploads import build_scenario_files, build_zip
from tests.web.helpers import hold_requests, navigate_to, wait_in_page

pytestmark = pytest.mark.usefixtures("stub_plotly")

JOB = {
    "id": "a1",
    "kind": "train",
    "scenario": "ring",
    "status": "running",
    "fraction": 0.5,
    "created": "2027-01-01T00:00:00Z",
    "result": None,
}


def mock_jobs(page, job):
    """Mock `/v1/jobs` with `job` as the only job. Return a list that collects non-GET requests."""
    write_requests = []

    def fulfill_route(route):
        method, url = route.request.method, route.request.url
        if method != "GET":
            write_requests.append(route.request)
            job["status"] = "cancelled" if method == "DELETE" else "running"
        route.fulfill(json=[job] if method == "GET" and url.endswith("/jobs") else job)

    page.route("**/v1/jobs**", fulfill_route)
    return write_requests


def test_a_repeated_click_or_enter_sends_one_request(page, server):
    write_requests = mock_jobs(page, dict(JOB))
    page.goto(f"{server.url}/#jobs")
    expect(page.locator("#job")).to_be_visible()
    train = page.get_by_role("button", name="Train")
    train.dblclick(delay=100)
    expect(train).to_be_enabled()
    assert len(write_requests) == 1

    name = page.locator("#job-form").get_by_label("Name")
    name.fill("second")
    for _ in range(2):
        name.press("Enter", delay=50)
    expect(train).to_be_enabled()
    assert [request.post_data_json.get("name") for request in write_requests] == [None, "second"]

    page.get_by_role("button", name="Cancel").hover()
    page.mouse.down()
    page.mouse.up()
    resume = page.get_by_role("button", name="Resume")
    resume.hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.wait_for_timeout(200)
    assert [request.method for request in write_requests[2:]] == ["DELETE"]


def test_an_upload_and_its_removal_are_sent_once(page, posts, server):
    page.goto(f"{server.url}/#upload")
    form = page.locator("#upload-form")
    archive = {
        "name": "a.zip",
        "mimeType": "application/zip",
        "buffer": build_zip(build_scenario_files()),
    }
    form.get_by_label("Files").set_input_files(archive)
    form.get_by_label("Name").fill("sent-once")
    for _ in range(2):
        page.keyboard.press("Enter")
    expect(page.locator("#upload-report h2")).to_have_text("sent-once")
    assert len(posts) == 1

    held_routes = hold_requests(page, "**/v1/scenarios/sent-once")
    page.on("dialog", lambda dialog: dialog.accept())
    row = page.get_by_role("row", name="sent-once")
    row.get_by_role("button", name="Remove").focus()
    for _ in range(2):
        page.keyboard.press("Enter")
    page.wait_for_timeout(200)
    (removal,) = held_routes
    removal.continue_()
    expect(page.locator("#upload-report")).to_be_hidden()
    assert server.http.get("/v1/scenarios/sent-once").status_code == 404


def test_updates_continue_after_failed_requests(page, server):
    job = dict(JOB)
    mock_jobs(page, job)
    page.route("**/v1/scenarios", lambda route: route.abort(), times=1)
    page.route("**/plotly.min.js", lambda route: route.abort(), times=1)
    page.goto(f"{server.url}/#jobs")
    expect(page.locator("#job h2")).to_contain_text("running")
    expect(page.get_by_role("alert")).to_be_hidden()
    wait_in_page(page, lambda: page.evaluate("'Plotly' in window"))

    page.route("**/v1/jobs", lambda route: route.fulfill(status=502, body="<html>"), times=1)
    expect(page.get_by_role("alert")).to_contain_text("502")
    rejection = {"status": 422, "json": {"detail": "the name is invalid"}}
    expect(page.get_by_role("alert")).to_be_hidden()
    page.route(
        "**/v1/jobs",
        lambda route: (
            route.fulfill(**rejection) if route.request.method == "POST" else route.fallback()
        ),
    )
    page.get_by_role("button", name="Train").click()
    expect(page.get_by_role("alert")).to_have_text("the name is invalid")
    job["status"] = "failed"
    expect(page.locator("#job h2")).to_contain_text("failed")
    expect(page.get_by_role("alert")).to_have_text("the name is invalid")


def test_after_a_restart_a_search_without_improvement_shows_a_notice(page, posts, tmp_path):
    with start_server(tmp_path) as server:
        page.goto(f"{server.url}/#jobs")
        expect(page.locator("#job-form [name=scenario]")).to_have_value("ring")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    port = server.url.rpartition(":")[2]
    with start_server(tmp_path, port=int(port), job_nice=0) as server:
        expect(page.get_by_role("alert")).to_be_hidden()
        request = {
            "kind": "train",
            "scenario": "grid",
            "algo": "timing-plan",
            "name": "tie",
            "params": {"rows": 1, "cols": 1, "horizon_s": 1},
            "decisions": 1,
            "workers": 1,
        }
        server.http.post("/v1/jobs", json=request)
        expect(page.locator("#job .notice")).to_contain_text("No plan beat")
        server.http.post("/v1/jobs", json=request)
        page.get_by_role("link", name="See tie@2").click()
        expect(page.locator("#policy .notice")).to_contain_text("No plan beat")

        page.locator("#policy").get_by_role("link", name="tie@1").click()
        expect(page.locator("#policy h2")).to_have_text("tie@1")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download .xml").click()
        assert download.value.suggested_filename == "tie@1.xml"
        page.get_by_role("link", name="Start from it").click()
        expect(page.get_by_label("Start from")).to_have_value("tie@1")
        page.get_by_role("button", name="Train").click()
        wait_in_page(page, lambda: posts)
        assert posts[0].post_data_json["from"] == "tie@1"


def test_an_evaluation_shows_failures_and_notes_as_text(page, server):
    results = {
        "first": {"policy": "first", "intervals": {"delay_s": {"mean": 7}}},
        "mine": {"policy": "mine@3", "intervals": {"gridlocks": {"mean": 0}}},
    }
    result = {"results": results, "failed": {"bad": "<b>crash</b>"}, "notes": ["<i>gridlock</i>"]}
    job = JOB | {"kind": "evaluate", "status": "succeeded", "result": result}
    mock_jobs(page, job)
    page.goto(f"{server.url}/#jobs")
    expect(page.locator("#job p")).to_have_text(["bad failed: <b>crash</b>", "<i>gridlock</i>"])
    expect(page.locator("#job th")).to_have_text(["Metric", "first", "mine@3"])
    expect(page.locator("#job td")).to_have_text(["delay_s", "7", "", "gridlocks", "", "0"])

    job |= {"id": "b2", "result": result | {"results": {}, "notes": []}}
    navigate_to(page, "#jobs?job=b2")
    expect(page.locator("#job p")).to_have_text(["bad failed: <b>crash</b>"])
