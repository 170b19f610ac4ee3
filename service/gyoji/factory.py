"""`gyoji.make`, `make_vec` and `make_parallel`: the same adapters over local workers or a server.

Each backend is imported on use, because a client on Windows cannot import the workers.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gymnasium.envs.registration import EnvSpec

from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.envs.adapters import EnvBackend, GymEnv, GymVectorEnv

if TYPE_CHECKING:
    from gyoji.envs.parallel import PettingZooEnv
    from gyoji.workers.pool import TaskProcess

MAX_ENVS = 4096


def make(
    scenario: str,
    *,
    url: str | None = None,
    token: str | None = None,
    render_mode: str | None = None,
    **params: Any,
) -> GymEnv:
    """Create a Gymnasium env.

    Args:
        scenario: The scenario's id, such as "ring".
        url: The server that simulates, or None to simulate locally.
        token: The server's token; by default `GYOJI_TOKEN`.
        render_mode: "rgb_array" or None.
        **params: The scenario's parameters.

    Raises:
        NotFoundError: `scenario` is unknown.
        InvalidInputError: A parameter is invalid.
    """
    env = GymEnv(_open_backend(scenario, params, url, token), render_mode)
    env.spec = EnvSpec(
        f"gyoji/{scenario}",
        "gyoji:make",
        order_enforce=False,
        disable_env_checker=True,
        kwargs={"scenario": scenario, "url": url, "render_mode": render_mode, **params},
    )
    return env


def make_vec(
    scenario: str,
    num_envs: int = 1,
    *,
    workers: int | None = None,
    url: str | None = None,
    token: str | None = None,
    **params: Any,
) -> GymVectorEnv:
    """Create a Gymnasium vector env.

    Args:
        scenario: The scenario's id, such as "ring".
        num_envs: The number of envs, from 1 to `MAX_ENVS`.
        workers: The number of local envs that simulate at once; by default one for each core.
        url: The server that simulates, or None to simulate locally.
        token: The server's token; by default `GYOJI_TOKEN`.
        **params: The scenario's parameters.

    Raises:
        NotFoundError: `scenario` is unknown.
        InvalidInputError: A parameter is invalid.
        TooLargeError: The envs would not fit into memory.
    """
    for name, count in (("num_envs", num_envs), ("workers", 1 if workers is None else workers)):
        if not isinstance(count, int) or not 1 <= count <= MAX_ENVS:
            raise InvalidInputError(f"{name}: must be an integer from 1 to {MAX_ENVS}")
    if url:
        from gyoji.envs.client import Client, RemoteBatch

        return GymVectorEnv(RemoteBatch(Client(url, token), scenario, params, num_envs), num_envs)
    from gyoji.workers.env import Batch

    process = _get_task_process(scenario, params)
    _check_memory(process, num_envs)
    return GymVectorEnv(Batch([process] * num_envs, workers), num_envs)


def make_parallel(
    scenario: str,
    *,
    url: str | None = None,
    token: str | None = None,
    render_mode: str | None = None,
    **params: Any,
) -> PettingZooEnv:
    """Create a PettingZoo parallel env.

    `scenario`, `url`, `token`, `render_mode`, `params` and the exceptions are those of `make`.
    """
    from gyoji.envs.parallel import PettingZooEnv

    return PettingZooEnv(_open_backend(scenario, params, url, token), render_mode)


def _open_backend(
    scenario_id: str, params: Mapping[str, Any], url: str | None, token: str | None
) -> EnvBackend:
    if url:
        from gyoji.envs.client import Client, RemoteEnv

        return RemoteEnv(Client(url, token), scenario_id, params)
    from gyoji.workers.env import Env

    return Env(_get_task_process(scenario_id, params))


def _check_memory(process: TaskProcess, num_envs: int) -> None:
    from gyoji.core.settings import get_usable_memory_mb

    usable_mb = get_usable_memory_mb()
    if num_envs * process.settings.worker_memory_mb <= usable_mb:
        return  # They fit even at the workers' memory limit, so no test episode is needed.
    env_mb = process.estimate_episode_bytes() / 2**20
    if num_envs * env_mb > usable_mb:
        raise TooLargeError(
            f"num_envs: {num_envs} × {process.scenario.id!r} with these parameters requires "
            f"{num_envs * env_mb:,.0f} MB of memory; the available {usable_mb:,} MB "
            f"allow at most {int(usable_mb / env_mb)} envs"
        )


def _get_task_process(scenario_id: str, params: Mapping[str, Any]) -> TaskProcess:
    from gyoji.store.catalog import Catalog
    from gyoji.workers.pool import get_shared_pool

    scenario = Catalog().get_scenario(scenario_id)
    return get_shared_pool().get_task_process(scenario, scenario.params.parse(params))
