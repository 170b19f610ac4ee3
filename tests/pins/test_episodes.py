"""A seed gives the same episode for as long as `Scenario.version` stays the same."""

import pytest

from tests.pins import episodes

PINS = episodes.read_pins()
DIGEST_CASES, SCORE_CASES = episodes.list_digest_cases(), episodes.list_score_cases()
HINT = "if this is intended, raise Scenario.version and run `python -m tests.pins.episodes`"


@pytest.mark.parametrize("key", DIGEST_CASES)
def test_episode_matches_its_digest(key):
    actual = episodes.compute_digest(*DIGEST_CASES[key])
    assert actual == pytest.approx(PINS["digests"].get(key), rel=1e-6), HINT


@pytest.mark.parametrize("key", SCORE_CASES)
def test_shipped_policy_keeps_its_score(key):
    actual = episodes.compute_score(*SCORE_CASES[key])
    assert actual == pytest.approx(PINS["scores"].get(key), rel=1e-4), HINT
