"""Running a policy on a user's arrays, which are validated and may have any leading axes.

`np.count_nonzero` is used instead of `any`, since it is several times faster on small arrays.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from gyoji.core import plugins
from gyoji.core.arrays import Array, Structure, find_first_index, format_entry, to_numeric_array
from gyoji.core.card import Card
from gyoji.core.episode import resolve_seed
from gyoji.core.errors import GyojiError, InvalidInputError, TooLargeError
from gyoji.core.layout import Layout
from gyoji.core.policy import Decision, Policy, Query, RawQuery
from gyoji.core.scenario import Scenario
from gyoji.core.spaces import ActionSpace, Box

MAX_ROWS = 100_000


@dataclass(slots=True)
class ShapedQuery:
    """A query whose shapes are validated. Its arrays still have the user's dtypes and values."""

    query: Query
    layout: Layout | None
    leading_shape: tuple[int, ...]
    """The observation's shape without the feature axis."""
    call_row_count: int
    """The row count of one policy call: one env's rows if it reads `structure`, otherwise all."""
    has_user_structure: bool


def select_actions(policy: Policy, raw: RawQuery) -> Decision:
    """Validate the query `raw`, and return the decision of `policy` for it.

    For an observation of shape (*leading, features), the action has shape (*leading, ...).

    Raises:
        InvalidInputError: An array has the wrong shape or an invalid value.
    """
    return run_query(policy, build_query(policy, raw))


def build_query(policy: Policy, raw: RawQuery) -> ShapedQuery:
    """Validate the array shapes in `raw` for `policy`, and return the query with flattened rows.

    It allocates no more memory than the arrays of `raw` occupy.

    Raises:
        InvalidInputError: A shape is wrong, or the policy does not support the request.
        TooLargeError: The observation has more than `MAX_ROWS` rows.
    """
    card, layout = policy.card, raw.layout
    if card.env_only:
        policy.act(Query(observation=np.empty((0, 0))))  # This raises the policy's own error.
    if raw.sample and not card.stochastic:
        raise InvalidInputError(f"sample: policy {card.ref!r} is not stochastic")
    observation = _parse_observation(card, layout, raw.observation)
    leading_shape = observation.shape[:-1]
    space = get_action_space(card, layout)
    query = Query(
        observation=_flatten_rows(observation),
        action_space=space,
        sample=raw.sample,
        seed=None if raw.seed is None else resolve_seed(raw.seed),
        budget=raw.budget,
    )
    if raw.action_mask is not None:
        query.action_mask = _parse_mask(raw.action_mask, leading_shape, space)
    if raw.state is not None:
        query.state = _parse_rows("state", raw.state, leading_shape)
    if not card.structure:
        return ShapedQuery(query, layout, leading_shape, len(query.observation), False)
    query.structure = _parse_structure(card, layout, raw.structure)
    agent_count = _count_agents(layout, leading_shape)
    return ShapedQuery(query, layout, leading_shape, agent_count, bool(raw.structure))


def run_query(policy: Policy, shaped: ShapedQuery) -> Decision:
    """Validate and convert the values of `shaped`, and return the decision of `policy`.

    The action has shape (*`shaped.leading_shape`, ...).

    Raises:
        InvalidInputError: A value is invalid, or the policy fails on the arrays.
    """
    card, query, leading_shape = policy.card, shaped.query, shaped.leading_shape
    query.observation = query.observation.astype(np.float32, copy=False)
    _check_observation(query.observation, card, shaped.layout, leading_shape)
    if query.action_mask is not None:
        query.action_mask = _to_boolean_mask(query.action_mask, leading_shape)
    if query.state is not None:
        query.state = query.state.astype(np.float32)
    if shaped.has_user_structure:
        _check_structure(query.structure, card, shaped.call_row_count)
    decision = _call_per_env(policy, query, shaped.call_row_count)
    action, next_state = decision.action, decision.state
    if query.action_mask is not None:
        action = _enforce_mask(action, query.action_mask)
    if len(leading_shape) == 1:
        return Decision(action, next_state)
    return Decision(
        action.reshape(leading_shape + action.shape[1:]),
        None if next_state is None else next_state.reshape(leading_shape + next_state.shape[1:]),
    )


def select_rows(query: Query, rows: slice) -> Query:
    """Return the part of `query` for the slice `rows`, with a seed derived from its start."""
    return replace(
        query,
        observation=query.observation[rows],
        action_mask=None if query.action_mask is None else query.action_mask[rows],
        state=None if query.state is None else query.state[rows],
        seed=(query.seed, rows.start) if isinstance(query.seed, int) else None,
    )


def get_action_space(card: Card, layout: Layout | None) -> ActionSpace | None:
    """Return the action space of `layout`, or else that of `card`; None if neither has one."""
    return layout.action_space if layout else card.action_space


def _parse_observation(card: Card, layout: Layout | None, value: object) -> Array:
    array = to_numeric_array("observation", value)
    if not 1 <= array.ndim <= 3 or not array.size:
        raise InvalidInputError(
            "observation: the shape must be [features], [rows, features] or "
            f"[envs, agents, features], and not empty; it is {list(array.shape)}"
        )
    feature_count = array.shape[-1]
    space = layout.observation_space if layout else card.observation_space
    if space is not None and feature_count != space.shape[0]:
        raise InvalidInputError(
            f"observation: policy {card.ref!r} takes {space.shape[0]} features per row, "
            f"not {feature_count}"
        )
    if array.size > MAX_ROWS * feature_count:
        raise TooLargeError(f"observation: at most {MAX_ROWS:,} rows a call")
    return array


def _flatten_rows(array: Array) -> Array:
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def _parse_rows(field: str, value: object, leading_shape: tuple[int, ...]) -> Array:
    array = to_numeric_array(field, value)
    if array.shape[:-1] != leading_shape or not array.ndim or not array.size:
        raise InvalidInputError(
            f"{field}: must have one row for each row of observation, so the shape "
            f"[{', '.join([*map(str, leading_shape), 'n'])}], not {list(array.shape)}"
        )
    return _flatten_rows(array)


def _parse_mask(value: object, leading_shape: tuple[int, ...], space: ActionSpace | None) -> Array:
    choice_count = space.choice_count if space else None
    if choice_count == 0:
        raise InvalidInputError(
            "action_mask: must be null, since the actions have no discrete part"
        )
    mask = _parse_rows("action_mask", value, leading_shape)
    if choice_count and mask.shape[1] != choice_count:
        raise InvalidInputError(
            f"action_mask: a row must have {choice_count} entries, not {mask.shape[1]}"
        )
    return mask


def _parse_structure(
    card: Card, layout: Layout | None, provided: Mapping[str, object] | None
) -> Structure:
    available = provided or (layout.structure if layout else {})
    if missing := [name for name in card.structure if name not in available]:
        raise InvalidInputError(
            f"structure: policy {card.ref!r} requires {', '.join(missing)}; "
            "pass the env's `structure`, or its `scenario` and `params`"
        )
    if layout and not provided:
        return layout.structure
    arrays = {key: to_numeric_array(f"structure.{key}", available[key]) for key in card.structure}
    return {
        name: array.astype(np.float32) if array.dtype.kind == "f" else array
        for name, array in arrays.items()
    }


def _count_agents(layout: Layout | None, leading_shape: tuple[int, ...]) -> int:
    """Return the number of agents in one env, which is the row count that `structure` describes.

    It comes from `layout`, or else from the last axis of `leading_shape`.
    """
    row_count = leading_shape[-1] if leading_shape else 1
    agent_count = len(layout.agents) if layout else row_count
    if not agent_count or row_count % agent_count:
        raise InvalidInputError(
            f"observation: must have a row for each of the scenario's {agent_count} agents, "
            f"not {row_count}"
        )
    return agent_count


def _check_observation(
    observation: Array, card: Card, layout: Layout | None, leading_shape: tuple[int, ...]
) -> None:
    """Raise `InvalidInputError` for a feature of `observation` outside `tolerated_bounds`.

    `observation` has shape (rows, features). The bounds come from `layout`, `card` or the card's
    family, and `leading_shape` locates the row in the message.
    """
    space = layout.observation_space if layout else card.observation_space
    if space is None or space.tolerated_bounds is None:
        space = _get_family_space(card.family)
    if space is None or space.tolerated_bounds is None:
        return
    low, high = space.tolerated_bounds
    invalid = (observation < low) | (observation > high)
    # Padding and idle slots are zeros, whatever the bounds.
    if not np.count_nonzero(invalid) or not (invalid := invalid & (observation != 0)).any():
        return
    row, feature = find_first_index(invalid)
    low, high = (np.broadcast_to(bound, observation.shape[1])[feature] for bound in space.bounds)
    name = f" ({layout.observation_names[feature]})" if layout else ""
    raise InvalidInputError(
        f"observation: {_format_row(row, leading_shape)}, feature {feature}{name} is "
        f"{observation[row, feature]:g}, outside the observation space; "
        f"it must lie from {low:g} to {high:g}"
    )


def _to_boolean_mask(mask: Array, leading_shape: tuple[int, ...]) -> Array:
    """Convert `mask`, of shape (rows, choices), to a boolean array of the same shape.

    Raises:
        InvalidInputError: A value is neither 0 nor 1, or a row allows no choice. The message
            locates the row within `leading_shape`.
    """
    is_allowed = mask.astype(bool, copy=False)
    if is_allowed is not mask and np.count_nonzero(invalid := is_allowed != mask):
        row, choice = find_first_index(invalid)
        raise InvalidInputError(
            f"action_mask: {_format_row(row, leading_shape)}, choice {choice} is "
            f"{mask[row, choice]:g}; it must be true, false, 1 or 0"
        )
    has_choice = np.logical_or.reduce(is_allowed, 1)
    if np.count_nonzero(has_choice) < len(has_choice):
        raise InvalidInputError(
            f"action_mask: {_format_row(int(has_choice.argmin()), leading_shape)} allows no "
            f"choice; at least one of its {mask.shape[1]} entries must be true"
        )
    return is_allowed


def _check_structure(structure: Structure, card: Card, agent_count: int) -> None:
    """Raise `InvalidInputError` for an array of `structure` outside its `structure_ranges`."""
    scenario = _find_family_scenario(card.family)
    for name, limits in scenario.structure_ranges.items() if scenario else ():
        if (array := structure.get(name)) is None:
            continue
        if array.shape[:1] != (agent_count,):
            raise InvalidInputError(
                f"structure.{name}: the shape must have a row for each of the observation's "
                f"{agent_count} agents, but is {list(array.shape)}"
            )
        high = agent_count - 1 if limits.is_agent_index else limits.high
        invalid = (array < limits.low) | (array > high)
        if limits.is_integer and array.dtype.kind == "f":
            invalid |= array % 1 != 0
        if np.count_nonzero(invalid):
            index = find_first_index(invalid)
            raise InvalidInputError(
                f"{format_entry(f'structure.{name}', index)} is {array[index]:g}; it must be "
                f"{'an integer' if limits.is_integer else 'a number'} "
                f"from {limits.low:g} to {high:g}"
            )


@cache
def _find_family_scenario(family: str | None) -> Scenario | None:
    scenarios = plugins.load_all_scenarios() if family else ()
    return next((scenario for scenario in scenarios if scenario.family == family), None)


@cache
def _get_family_space(family: str | None) -> Box | None:
    """Return a one-feature `Box` with the bounds common to all features in `family`, or None."""
    scenario = _find_family_scenario(family)
    if scenario is None or scenario.observation_range is None:
        return None
    low, high = scenario.observation_range
    return Box(shape=(1,), low=low, high=high)


def _format_row(row: int, leading_shape: tuple[int, ...]) -> str:
    if len(leading_shape) < 2:
        return f"row {row}"
    return f"env {row // leading_shape[1]}, row {row % leading_shape[1]}"


def _enforce_mask(action: Array, mask: Array) -> Array:
    """Return `action`, with each choice that `mask` forbids replaced by the first allowed one.

    `action` and the result have shape (rows,) or (rows, 1 + values), and `mask` has shape
    (rows, choices).
    """
    choices = action if action.ndim == 1 else action[:, 0]
    is_allowed = mask & (choices[:, None] == np.arange(mask.shape[1]))
    if np.count_nonzero(is_allowed) == len(mask):
        return action
    is_forbidden = ~is_allowed.any(axis=1)
    corrected = action.copy()
    corrected.reshape(len(mask), -1)[is_forbidden, 0] = mask[is_forbidden].argmax(axis=1)
    return corrected


def _call_per_env(policy: Policy, query: Query, agent_count: int) -> Decision:
    """Call `policy` on each block of `agent_count` rows of `query`, and join the decisions."""
    if len(query.observation) == agent_count:
        return _call_policy(policy, query)
    decisions = [
        _call_policy(policy, select_rows(query, slice(start, start + agent_count)))
        for start in range(0, len(query.observation), agent_count)
    ]
    states = [decision.state for decision in decisions if decision.state is not None]
    return Decision(
        np.concatenate([decision.action for decision in decisions]),
        np.concatenate(states) if states else None,
    )


def _call_policy(policy: Policy, query: Query) -> Decision:
    """Call `policy` on `query`, and validate the shapes and finiteness of its decision."""
    try:
        decision = policy.act(query)
    except GyojiError:
        raise
    except Exception as error:
        # A card cannot state how the arrays' shapes depend on each other; only the policy can tell.
        raise _build_shape_error(policy.card, query, " ".join(str(error).split())) from error
    if len(decision.action) != len(query.observation):
        raise _build_shape_error(policy.card, query, f"it returned {len(decision.action)} actions")
    if not math.isfinite(decision.action.sum()):
        raise InvalidInputError(
            f"observation: policy {policy.card.ref!r} has no finite action for these values"
        )
    if (state := decision.state) is not None:
        if query.state is not None and query.state.shape != state.shape:
            raise InvalidInputError(
                f"state: policy {policy.card.ref!r} takes {state.shape[-1]} values per row, "
                f"not {query.state.shape[-1]}"
            )
        if np.count_nonzero(np.isfinite(state)) < state.size:
            raise InvalidInputError(
                f"state: policy {policy.card.ref!r} has no finite next state for these values"
            )
    return decision


def _build_shape_error(card: Card, query: Query, cause: str) -> InvalidInputError:
    arrays = {
        "observation": query.observation,
        "action_mask": query.action_mask,
        "state": query.state,
        **{f"structure.{name}": query.structure[name] for name in card.structure},
    }
    shapes = ", ".join(
        f"{name} {'null' if array is None else list(array.shape)}" for name, array in arrays.items()
    )
    return InvalidInputError(
        f"these arrays are incompatible with policy {card.ref!r}: {shapes}. Pass the arrays of "
        f"one step result, with the same env's structure ({cause})"
    )
