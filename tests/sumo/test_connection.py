"""The declared types of the connection agree with SUMO's two implementations."""

from typing import get_protocol_members, get_type_hints, is_protocol

import pytest

from gyoji.sumo.connection import SumoConnection
from gyoji.sumo.engine import get_connection


def list_missing_calls(gui):
    sumo, missing = get_connection(gui=gui), []
    for name, declared_type in get_type_hints(SumoConnection).items():
        members = get_protocol_members(declared_type) if is_protocol(declared_type) else ()
        domain = getattr(sumo, name)
        missing += [f"{name}.{member}" for member in members if not hasattr(domain, member)]
    return missing


@pytest.mark.parametrize("gui", [False, True], ids=["libsumo", "traci"])
def test_every_declared_call_exists(gui):
    assert list_missing_calls(gui) == []
