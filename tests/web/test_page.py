import io
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.server import start_server
from tests.support.waiting import wait_until

PLAIN_CASE_DIRECTORY = Path(__file__).parents[1] / "cases" / "plain"
AV_BLUE = (0x2F, 0x6B, 0xFF)


def read_colors(canvas):
    image = Image.open(io.BytesIO(canvas.screenshot())).convert("RGB")
    return {color for _, color in image.getcolors(2**24)}


def test_the_default_view_compares_two_policies_and_has_keyboard_controls(page, server):
    page.goto(server.url)
    expect(page.locator(".side b")).to_have_text(["uncontrolled", "pretrained-ring"])
    expect(page.locator("#clock")).not_to_have_text("0:00")
    canvas = page.locator("canvas").last
    canvas.press("Space")
    expect(page.locator("#pause")).to_have_text("Play")
    assert AV_BLUE in read_colors(canvas)
    paused_at, before = page.inner_text("#clock"), canvas.screenshot()
    canvas.press("+")
    wait_until(lambda: canvas.screenshot() != before)
    assert page.inner_text("#clock") == paused_at

    page.locator("#watch summary").press("Enter")
    page.locator("#watch").get_by_label("horizon_s").fill("10")
    page.keyboard.press("Enter")
    expect(page.locator("#final-scores")).to_contain_text("mean_speed")
    expect(page.locator("#speed-chart .scatterlayer .trace")).to_have_count(2)


@pytest.mark.usefixtures("stub_plotly")
def test_an_upload_is_reported_as_text_and_can_be_watched(page, server):
    html_filename = "<img src=x onerror=alert(1)>.txt"
    files = [
        {"name": path.name, "mimeType": "text/xml", "buffer": path.read_bytes()}
        for path in PLAIN_CASE_DIRECTORY.iterdir()
    ]
    page.goto(f"{server.url}/#upload")
    form = page.locator("#upload-form")
    form.get_by_label("Files").set_input_files(
        [*files, {**files[0], "name": html_filename, "buffer": b"-"}]
    )
    form.get_by_label("Name").fill("<b>bold</b>")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("<b>bold</b>")
    form.get_by_label("Name").fill("from-the-page")
    page.keyboard.press("Enter")
    expect(page.locator("#upload-report")).to_contain_text(html_filename)
    expect(page.locator("#upload-report td").first).to_have_text("60")
    assert page.locator("main img").count() == 0
    page.get_by_role("link", name="Watch it").click()
    expect(page.locator("#watch-form [name=scenario]")).to_have_value("from-the-page")
    expect(page.locator(".side span").first).to_contain_text("vehicles")


def test_with_a_token_a_job_trains_and_its_policy_is_promoted(page, tmp_path):
    token = "a-token-that-is-long-enough"
    with start_server(tmp_path, token=token, job_nice=0) as server:
        page.goto(f"{server.url}/#jobs")
        page.get_by_label("Token", exact=True).fill(token)
        page.keyboard.press("Enter")
        form = page.locator("#job-form")
        form.locator("summary").click()
        form.get_by_label("horizon_s").fill("10")
        form.get_by_label("Name").fill("mine")
        form.get_by_label("Minutes").fill("0.02")
        page.keyboard.press("Enter")
        expect(page.locator("#job-curve .point").first).to_be_visible()
        page.get_by_role("link", name="See mine@1").click()
        expect(page.locator("#policy")).to_contain_text("not used in training")
        page.get_by_role("button", name="Assign to mine@1").click()
        expect(page.get_by_role("cell", name="production")).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download .onnx").click()
        stored_path = tmp_path / "policies" / "mine" / "1" / "policy.onnx"
        assert download.value.path().read_bytes() == stored_path.read_bytes()
