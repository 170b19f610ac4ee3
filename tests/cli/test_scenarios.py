"""`gyoji scenarios`."""

import json

from tests.support.cli import invoke_gyoji
from tests.support.uploads import CASES


def invoke_scenarios(*arguments):
    return invoke_gyoji("scenarios", *arguments).stdout


def test_upload_is_added_listed_shown_and_removed(home, pool):
    added = invoke_scenarios("add", CASES / "rail_crossing/scenario.sumocfg", "--name", "rail")
    assert "62 vehicles" in added
    assert "1 of 3" in added
    assert "X: it is a level crossing" in added
    assert {"ring", "rail"} <= {row["id"] for row in json.loads(invoke_scenarios("list", "--json"))}
    assert json.loads(invoke_scenarios("show", "rail", "--json"))["report"]["vehicles"] == 62
    assert "max_red_s" in invoke_scenarios("show", "rail")
    assert json.loads(invoke_scenarios("remove", "rail", "--json")) == {"removed": "rail"}
    assert "rail" not in invoke_scenarios("list").split()


def test_add_accepts_a_network_and_routes_without_a_configuration(home, pool):
    files = CASES.glob("plain/*.xml")
    assert (
        json.loads(invoke_scenarios("add", *files, "--name", "a", "--json"))["report"]["vehicles"]
        == 60
    )


def test_add_names_a_missing_path(home, tmp_path):
    completed = invoke_gyoji(
        "scenarios", "add", tmp_path / "nothing.zip", "--name", "a", expect_success=False
    )
    assert "nothing.zip: there is no such file" in completed.stderr
