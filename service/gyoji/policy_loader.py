"""`gyoji.load_policy`: a policy that runs in this process or on a server."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gyoji.core.errors import InvalidInputError
from gyoji.core.policy import Decision, RawQuery
from gyoji.core.scenario import check_compatibility, resolve_params
from gyoji.core.spaces import Mixed
from gyoji.envs.client import Client, LoadedPolicy, RemotePolicy
from gyoji.policies.inference import get_action_space, select_actions


class _LocalPolicy(LoadedPolicy):
    def __init__(self, ref: str, scenario_id: str | None, overrides: Mapping[str, Any]) -> None:
        # A client on Windows cannot import the store or the workers.
        from gyoji.store.catalog import Catalog
        from gyoji.workers.pool import get_shared_pool

        catalog = Catalog()
        self._policy = catalog.get_policy(ref)
        self.card = self._policy.card
        self._layout = None
        if scenario_id is not None:
            scenario = catalog.get_scenario(scenario_id)
            params = resolve_params(self.card, scenario, overrides)
            self._layout = get_shared_pool().get_task_process(scenario, params).layout
            check_compatibility(self.card, scenario, params, self._layout)

    def _run_query(self, query: RawQuery) -> tuple[Decision, bool]:
        decision = select_actions(self._policy, replace(query, layout=self._layout))
        return decision, isinstance(get_action_space(self.card, self._layout), Mixed)


def load_policy(
    ref: str,
    *,
    scenario: str | None = None,
    url: str | None = None,
    token: str | None = None,
    **params: Any,
) -> LoadedPolicy:
    """Load one version of a policy.

    Args:
        ref: `name`, `name@3` or `name@alias`. It is resolved once, by this call.
        scenario: The id of a scenario that provides the spaces and the `structure` for `act`.
        url: The server that runs the policy, or None to run it in this process.
        token: The server's token; by default `GYOJI_TOKEN`.
        **params: Parameters of `scenario`, which override those on the policy's card.

    Raises:
        NotFoundError: `ref` is unknown.
        InvalidInputError: The policy is incompatible with `scenario`, or `params` is invalid.
    """
    if params and scenario is None:
        raise InvalidInputError(f"{', '.join(params)}: scenario parameters require `scenario`")
    if url:
        return RemotePolicy(Client(url, token), ref, scenario, params)
    return _LocalPolicy(ref, scenario, params)
