"""The step time of every interface on small and large inputs, relative to a step in the worker."""

import contextlib
from collections.abc import Iterator
from statistics import median

import numpy as np
import orjson
from websockets.sync.client import connect

import gyoji
from benchmarks.measurement import print_result, time_call, use_temporary_home
from benchmarks.rest_client import Connection
from benchmarks.rest_peers import time_in_worker_steps
from gyoji.core import plugins
from gyoji.workers.pool import get_shared_pool
from tests.support import cli
from tests.support.server import start_server

CASES = {
    "1×1 grid": ("grid", {"rows": 1, "cols": 1}),
    "20×20 grid": ("grid", {"rows": 20, "cols": 20}),
    "town at ten times its demand": ("town", {"town": 1003, "demand_scale": 10}),
}
COMMANDS = ("--help", "train --help", "scenarios list", "policies list", "jobs list", "run ring")
DECISION_COUNT = 60
POLICY = "pretrained-signals"

type ParamValues = dict[str, int]
type Actions = list[np.ndarray]


def time_python_steps(
    url: str | None, scenario_id: str, params: ParamValues, actions: Actions
) -> list[float]:
    """Return the seconds of each of `actions` through `gyoji.make`, locally if `url` is None."""
    with gyoji.make(scenario_id, url=url, **params) as env:
        env.reset(seed=0)
        return [time_call(env.step, action.reshape(env.action_space.shape)) for action in actions]


@contextlib.contextmanager
def open_rest_env(
    url: str, scenario_id: str, params: ParamValues
) -> Iterator[tuple[Connection, str]]:
    """Create and reset an env on the server at `url`, and yield the connection and its path."""
    with contextlib.closing(Connection(url)) as connection:
        env_id = connection.post("/v1/envs", {"scenario": scenario_id, "params": params})["id"]
        connection.post(f"/v1/envs/{env_id}/reset", {"seed": 0})
        yield connection, f"/v1/envs/{env_id}"


def time_rest_steps(
    url: str, scenario_id: str, params: ParamValues, actions: Actions
) -> list[float]:
    """Return the seconds of each of `actions` through the REST API at `url`."""
    with open_rest_env(url, scenario_id, params) as (connection, env_path):
        return [
            time_call(connection.post, f"{env_path}/step", {"action": action}) for action in actions
        ]


def time_openenv_steps(
    url: str, scenario_id: str, params: ParamValues, actions: Actions
) -> list[float]:
    """Return the seconds of each of `actions` through the OpenEnv WebSocket at `url`."""
    with connect(url.replace("http", "ws") + "/ws", max_size=None) as websocket:

        def send_message(message_type: str, data: object) -> None:
            websocket.send(orjson.dumps({"type": message_type, "data": data}), text=True)
            assert orjson.loads(websocket.recv())["type"] == "observation"

        send_message("reset", {"scenario": scenario_id, "params": params, "seed": 0})
        return [time_call(send_message, "step", {"action": action.tolist()}) for action in actions]


def measure_interfaces(url: str, case_name: str) -> None:
    """Time the entry `case_name` of `CASES` through each interface, using the server at `url`."""
    scenario_id, params = CASES[case_name]
    pool, scenario = get_shared_pool(), plugins.load_scenario(scenario_id)
    parsed_params, rng = scenario.params.parse(params), np.random.default_rng(0)
    print_result(
        f"{case_name}: build", time_call(pool.get_task_process, scenario, parsed_params), " s"
    )
    layout = pool.get_task_process(scenario, parsed_params).layout
    actions = [layout.action_space.sample(rng, len(layout.agents)) for _ in range(DECISION_COUNT)]
    with pool.create_temporary_directory() as directory:
        in_worker_s = pool.run_function(
            time_in_worker_steps, scenario, parsed_params, directory, 0, actions
        )
    print_result("  one step inside the worker", 1000 * median(in_worker_s), " ms")
    for interface, time_steps, env_url in (
        ("Python", time_python_steps, None),
        ("Python with url=", time_python_steps, url),
        ("REST", time_rest_steps, url),
        ("OpenEnv", time_openenv_steps, url),
    ):
        times_s = time_steps(env_url, scenario_id, params, actions)
        ratio, detail = median(np.divide(times_s, in_worker_s)), f"{1000 * median(times_s):.3g} ms"
        print_result(f"  through {interface}", ratio, "×", detail=detail)


def measure_film_and_act(url: str, case_name: str) -> None:
    """Time the `film` and `act` routes at `url` for the entry `case_name` of `CASES`."""
    scenario_id, params = CASES[case_name]
    with open_rest_env(url, scenario_id, params) as (connection, env_path):
        step = connection.post(f"{env_path}/step", {"policy": POLICY, "steps": DECISION_COUNT})
        film_s = median(
            time_call(connection.post, f"{env_path}/film", {"policy": POLICY}) for _ in range(5)
        )
        print_result("  the web page's frames for 5 s of traffic", 1000 * film_s, " ms")
        query = {name: step[name] for name in ("observation", "action_mask")}
        query |= {"scenario": scenario_id, "params": params}
        act_s = median(
            time_call(connection.post, f"/v1/policies/{POLICY}/act", query) for _ in range(9)
        )
        print_result(f"  act with {POLICY}", 1000 * act_s, " ms")


def measure_batches(url: str) -> None:
    """Time a step and a reset per env in small and large batches, locally and at `url`."""
    for location, env_url in ("local", None), ("remote", url):
        for size in (1, 256):
            with contextlib.closing(gyoji.make_vec("ring", size, url=env_url)) as envs:
                reset_ms = 1000 * time_call(envs.reset) / size
                step_s = median(time_call(envs.step, np.zeros((size, 1))) for _ in range(20))
            label = f"{location} batch of {size} rings: step time per env"
            print_result(label, 1000 * step_s / size, " ms", detail=f"reset {reset_ms:.3g} ms")


def main() -> None:
    """Time the commands, then the interfaces, then the batches."""
    with use_temporary_home() as home:
        for command in COMMANDS:
            command_s = median(time_call(cli.run_gyoji, *command.split()) for _ in range(3))
            print_result(f"gyoji {command}", command_s, " s")
        with start_server(home) as server:
            for case_name in CASES:
                measure_interfaces(server.url, case_name)
                measure_film_and_act(server.url, case_name)
            measure_batches(server.url)


if __name__ == "__main__":
    main()
