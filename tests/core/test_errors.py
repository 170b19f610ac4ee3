import pytest

from gyoji.core.errors import InvalidInputError
from gyoji_scenarios.zones.params import ZonesParams


def get_error_message(zones):
    with pytest.raises(InvalidInputError) as caught:
        ZonesParams.parse({"graph": {"zones": zones, "links": [["a", "b"]]}})
    return str(caught.value)


def test_unknown_nested_key_does_not_suggest_top_level_names():
    message = get_error_message([{"id": "a", "capasity": 1}, {"id": "b"}])
    assert "graph.zones.0.capasity" in message
    assert "storeys" not in message


def test_thousands_of_errors_give_a_short_message():
    message = get_error_message([{"id": str(n), "capacity": "many"} for n in range(5000)])
    assert message.endswith("and 4,990 more")


def test_an_oversized_unknown_name_gives_a_short_message():
    with pytest.raises(InvalidInputError, match="unknown term 'aaa") as caught:
        ZonesParams.parse({"reward": "a" * 1_000_000})
    assert len(str(caught.value)) < 400


def test_errors_beyond_the_listing_limit_are_only_counted():
    with pytest.raises(InvalidInputError, match="60,000 values are unknown"):
        ZonesParams.parse({f"key{index}": 0 for index in range(60_000)})
