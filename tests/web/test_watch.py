import re

import pytest
from playwright.sync_api import expect

from tests.support.models import build_constant_model
from tests.web.helpers import (
    format_watch_address,
    hold_requests,
    navigate_to,
    read_scores,
    wait_in_page,
)


@pytest.fixture(scope="module")
def stored_versions(server):
    """Store `watched@1`, with the alias `stable`, and `watched@3`. Version 2 is removed."""
    for action in 1.0, 0.0, -1.0:
        response = server.http.post(
            "/v1/policies",
            data={"name": "watched", "scenario": "ring"},
            files={"file": build_constant_model(3, action)},
        )
        assert response.status_code == 201, response.text
    server.http.put("/v1/policies/watched/aliases/stable", json={"version": 1})
    server.http.delete("/v1/policies/watched@2")
    yield
    server.http.delete("/v1/policies/watched")


def get_requested_policies(posts):
    return {request.post_data_json["policy"] for request in posts if request.url.endswith("/film")}


@pytest.mark.usefixtures("stored_versions", "stub_plotly")
def test_watch_plays_and_names_the_version_of_the_link(page, posts, server):
    page.goto(f"{server.url}/#policies?policy=watched@stable")
    page.get_by_role("link", name="Watch it").click()
    expect(page.locator(".side b")).to_have_text(["uncontrolled", "watched@1"])
    wait_in_page(page, lambda: len(get_requested_policies(posts)) == 2)
    assert get_requested_policies(posts) == {"uncontrolled", "watched@1"}

    navigate_to(page, format_watch_address(policy="watched@stable", left="watched"))
    expect(page.locator("#final-scores th")).to_have_text(["Metric", "watched@3", "watched@1"])
    navigate_to(page, "#watch?scenario=zones")
    expect(page.locator(".side span").first).to_contain_text("20.0 m/s")
    page.go_back()
    expect(page.locator(".side b")).to_have_text(["watched@3", "watched@1"])
    expect(page.locator("#watch-form [name=scenario]")).to_have_value("ring")


@pytest.mark.usefixtures("stored_versions", "stub_plotly")
def test_an_invalid_address_is_an_error_and_starts_nothing(page, posts, server):
    page.goto(f"{server.url}/#policies?policy=watched")
    expect(page.locator("#policy h2")).to_have_text("watched@3")
    for address, cause in {
        "#policies?policy=absent": "absent",
        "#policies?policy=watched/versions": "not a valid name",
        "#watch?scenario=<b>rign</b>": "<b>rign</b>",
        "#watch?scenario=": "Unknown scenario ''",
        "#watch?scenario=ring&policy=absent": "absent",
        "#watch?scenario=ring&policy=": "not a valid name",
        "#watch?scenario=ring&left=missing": "missing",
        "#watch?scenario=grid&policy=watched": "incompatible with 'grid'",
        "#watch?policy=watched@2": "'2'",
        "#watch?seed=abc": "seed: 'abc'",
        "#watch?seed=-1": "seed: '-1'",
        "#watch?seed=1.5": "seed: '1.5'",
        "#watch?seed=2147483648": "seed: '2147483648'",
        "#watch?params=[1]": "not a JSON object",
        '#watch?params={"lenght_m":1}': "lenght_m",
        "#watch?senario=grid": "senario",
        "#watch?seed=1&seed=2": "more than once",
        "#wach": "Unknown view 'wach'",
        "#upload?scenario=ring": "no import report",
        "#jobs?job=absent": "no job 'absent'",
        "#jobs?scenario=rign": "rign",
        "#jobs?scenario=ring&from=watched@2": "'2'",
    }.items():
        navigate_to(page, address)
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.locator("#policy")).to_be_hidden()
    page.get_by_role("button", name="Train").click()
    expect(page.get_by_role("alert")).to_contain_text("Start from")
    assert posts == []


def test_scores_always_match_the_form(page, server):
    page.goto(f"{server.url}/{format_watch_address(scenario='ring', seed=4)}")
    first_scores = read_scores(page, "Scores on ring, seed 4")
    page.get_by_label("Seed").fill("5")
    expect(page.locator("#final-scores")).to_be_hidden()
    expect(page.locator("#speed-chart .scatterlayer .trace")).to_have_count(0)
    expect(page.locator(".side span")).to_have_text(["", ""])
    page.keyboard.press("Tab")
    second_scores = read_scores(page, "Scores on ring, seed 5")
    assert second_scores != first_scores
    page.reload()
    assert read_scores(page, "Scores on ring, seed 5") == second_scores

    page.locator("#watch summary").click()
    page.locator("#watch").get_by_label("horizon_s").fill("-1")
    expect(page.locator("#final-scores")).to_be_hidden()
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("horizon_s")
    expect(page.locator(".side span")).to_have_text(["Stopped", "Stopped"])


@pytest.mark.usefixtures("stub_plotly")
def test_a_late_response_does_not_replace_a_later_selection(page, server):
    held_routes = hold_requests(page, "**/v1/policies/random")
    page.goto(f"{server.url}/#policies?policy=random")
    wait_in_page(page, lambda: held_routes)
    page.get_by_role("link", name="uncontrolled").click()
    expect(page.locator("#policy h2")).to_have_text("uncontrolled")
    held_routes[0].continue_()
    page.wait_for_timeout(500)
    assert page.inner_text("#policy h2") == "uncontrolled"


@pytest.mark.usefixtures("stub_plotly")
def test_an_episode_continues_exactly_after_a_lost_response_and_a_lost_env(page, server):
    page.goto(f"{server.url}/{format_watch_address(8, scenario='ring', policy='random')}")
    expected_scores = read_scores(page, "Scores on ring, seed 1")
    request_count = 0

    def inject_failures(route):
        nonlocal request_count
        request_count += 1
        if request_count == 3:
            route.fetch()
            route.abort()
            return
        if request_count == 8:
            server.http.delete(route.request.url.removesuffix("/film"))
        route.continue_()

    page.route("**/film", inject_failures)
    page.get_by_role("button", name="Restart").click()
    expect(page.get_by_role("alert")).to_contain_text("Retrying")
    assert read_scores(page, "Scores on ring, seed 1") == expected_scores
    expect(page.get_by_role("alert")).to_be_hidden()
    assert request_count > 8


@pytest.mark.parametrize("status", [413, 429])
@pytest.mark.usefixtures("stub_plotly")
def test_a_rejected_env_shows_the_cause(page, server, status):
    detail = "the env needs <b>9 GB</b>"
    page.route("**/v1/envs", lambda route: route.fulfill(status=status, json={"detail": detail}))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_have_text(detail)
    expect(page).to_have_url(re.compile(r"#watch\?scenario=ring$"))
