"""Signal programs for the junction `C` of `NETWORK`, and checks on sequences of states."""

import re
from dataclasses import dataclass, field
from itertools import combinations, groupby, pairwise
from pathlib import Path
from xml.etree.ElementTree import tostring

import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.sumo.build import element
from tests.support.signals import create_recorded_task

NETWORK = Path(__file__).parents[1] / "cases" / "ped_only_phase" / "scenario.net.xml"
VEHICLE_LINKS, CROSSINGS = range(12), range(12, 16)
LINKS = range(16)
LEFT_TURNS = element(
    "routes",
    *(
        element("flow", id=a + b, from_=f"{a}_in", to=f"{b}_out", end=1200, period=20)
        for a, b in ["NE", "NS", "ES", "EW", "SW", "SN", "WN", "WE"]
    ),
)
NORTH_SOUTH, EAST_WEST = "GGgrrrGGgrrrrrrr", "rrrGGgrrrGGgrrrr"


@dataclass
class SampledProgram:
    """A program, with the times that it was built from."""

    phases: list
    stages: int
    yellow_s: int
    all_red_s: int
    pedestrian_clearance_s: int
    stage_states: list = field(default_factory=list)


def sample_program(rng):
    count = rng.randint(2, 5)
    idle_states = [rng.choice("rrrs") if link in VEHICLE_LINKS else "r" for link in LINKS]
    stages = [
        [rng.choice("GGg") if rng.random() < 0.2 else r for r in idle_states] for _ in range(count)
    ]
    for index, stage in enumerate(stages):
        for other in stages:  # Each stage has a link of its own.
            other[index] = "G" if other is stage else "r"
        stage[11] = rng.choice("Or")
    sampled = SampledProgram([], count, rng.randint(2, 6), rng.randint(0, 4), rng.randint(1, 12))
    sampled.stage_states = ["".join(stage) for stage in stages]
    yellow, red_amber_s = rng.choice("yY"), rng.choice([0, 0, 1, 2])
    for old, new in pairwise([*stages, stages[0]]):
        ends = [link for link in LINKS if get_priority(old[link]) > get_priority(new[link])]
        clearance = ["r" if i in ends and i in CROSSINGS else old[i] for i in LINKS]
        yellows = [yellow if i in ends and i in VEHICLE_LINKS else clearance[i] for i in LINKS]
        reds = ["r" if i in ends else old[i] for i in LINKS]
        ambers = [
            "u" if i in VEHICLE_LINKS and reds[i] == "r" and get_priority(new[i]) else reds[i]
            for i in LINKS
        ]
        sampled.phases += [
            (old, rng.randint(10, 25)),
            (clearance, sampled.pedestrian_clearance_s if clearance != old else 0),
            (yellows, sampled.yellow_s),
            (reds, sampled.all_red_s),
            (ambers, red_amber_s),
        ]
    sampled.phases = [("".join(state), seconds) for state, seconds in sampled.phases if seconds]
    rotation = rng.randrange(len(sampled.phases))  # A program need not begin with a green.
    sampled.phases = sampled.phases[rotation:] + sampled.phases[:rotation]
    return sampled


def get_priority(link_state):
    return 2 * (link_state in "GO") + (link_state in "go")


def sample_actions(rng, count):
    """Return runs of random, constant or two-stage requests, which test different rules."""
    actions = []
    while len(actions) < count:
        candidates = rng.sample(range(5), rng.choice([1, 2, 5]))
        actions += rng.choices(candidates, k=rng.randint(5, 60))
    return actions[:count]


def find_spans(states, link, pattern):
    return [match.span() for match in re.finditer(pattern, "".join(s[link] for s in states))]


def find_green_pairs(states):
    greens = ([link for link in LINKS if get_priority(state[link])] for state in set(states))
    return {pair for links in greens for pair in combinations(links, 2)}


def check_clearances(states, sampled, step_s):
    allowed = find_green_pairs(state for state, _ in sampled.phases)
    assert find_green_pairs(states) <= allowed
    for link in VEHICLE_LINKS:
        assert not find_spans(states, link, "[GgO][rsu]|[GO]g"), "a green ended without yellow"
        for start, end in find_spans(states, link, "(?<=[GgO])[yY]+(?=[^yY])"):
            assert (end - start) * step_s >= sampled.yellow_s
    for link in LINKS:
        ending, wait_s = "[yY]+", sampled.all_red_s
        if link in CROSSINGS:
            ending, wait_s = (
                "[Gg]+",
                sampled.pedestrian_clearance_s + sampled.yellow_s + sampled.all_red_s,
            )
        foes = [o for o in LINKS if o != link and tuple(sorted((o, link))) not in allowed]
        for start, end in find_spans(states, link, ending):
            for state in set(states[start : end + round(wait_s / step_s)]):
                assert not any(get_priority(state[foe]) for foe in foes), (
                    "a clearance was cut short"
                )


def to_yellow(state):
    return re.sub("[Gg]", "y", state)


def build_logic(phases, link_min_s=None, **attributes):
    """Return a `tlLogic`. Each of `phases` is a state, a duration and optionally a minDur."""
    nodes = [
        element("phase", **dict(zip(("state", "duration", "minDur"), phase, strict=False)))
        for phase in phases
    ]
    links = (link_min_s or {}).items()
    nodes += [element("param", key=f"linkMinDur:{link}", value=min_s) for link, min_s in links]
    attributes = {"programID": "own", "type": "static", "offset": 0} | attributes
    return element("tlLogic", *nodes, id="C", **attributes)


def build_plan(phases):
    return tostring(element("additional", build_logic([phase[:2] for phase in phases])))


def get_runs(states):
    """Return each state with its step count, without the truncated first and last one."""
    return [(state, len(list(steps))) for state, steps in groupby(states)][1:-1]


def get_longest_red(states, links):
    return max(end - start for link in links for start, end in find_spans(states, link, "[^GgO]+"))


def find_min_max_red_s(setup, params, message):
    """Return the limit that the error for `max_red_s=1` proposes. It must match `message`."""
    with pytest.raises(InvalidInputError, match=message) as error:
        create_recorded_task(setup, params | {"max_red_s": 1}, ".")  # Starts no simulation.
    return int(re.search(r"\d+", str(error.value))[0])
