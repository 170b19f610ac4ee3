"""Write `released_data.tar.xz`, the data directory that `test_released_data.py` opens.

Run it with a checkout of the release, in an environment that has the release's dependencies:

    git worktree add ../release a7fc532
    python tests/pins/released_data_writer.py ../release

Only the release's own CLI and server write the directory. The archive holds it as `home/`, and
holds the release's responses about it as `expected.json`. Do not rewrite the archive to make a
test pass: it stands for data that users already have.
"""

import contextlib
import getpass
import hashlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import httpx
import onnx.parser

ARCHIVE = Path(__file__).with_name("released_data.tar.xz")
COMMAND = [sys.executable, "-P", "-c", "from gyoji.cli.main import main; main()"]
SEED = 3
STEP_COUNT = 12

RING = {"scenario": "ring", "params": {"horizon_s": 10}}
CITY = {"scenario": "city", "params": {"horizon_s": 120}}
ZONES = {"scenario": "zones", "params": {"size": 3, "agents": 3, "horizon_s": 20}}
ONE_VALIDATION = {"validations": 1, "validation_episodes": 1, "scoring_episodes": 2}
CMAES = {"population": 4, "episodes": 1}
PPO = {"hidden": [8], "episodes": 1, "n_epochs": 1}
LOOKAHEAD = {"episodes": 1, "imitation_rounds": 1, "epochs": 1, "lookahead_s": 5}

UPLOADED_MODEL = """
<ir_version: 9, opset_import: ["": 18]>
policy (float[n, 3] observation) => (float[n, 1] action) {
    weights = Constant <value = float[3, 1] {-0.5, 0.25, 0.75}> ()
    product = MatMul(observation, weights)
    action = Tanh(product)
}
"""


def build_training(name, task, algo, decisions, hyper, **options):
    request = {"name": name, "algo": algo, "decisions": decisions, "workers": 1}
    return {"kind": "train", **task, **request, "hyper": ONE_VALIDATION | hyper, **options}


TRAININGS = [
    build_training("ring-cmaes", RING, "cmaes", 80, CMAES),
    build_training("ring-cmaes", RING, "cmaes", 80, CMAES, seed=1),
    build_training("ring-ppo", RING, "ppo", 40, PPO),
    build_training("ring-lstm", RING, "recurrent-ppo", 40, PPO | {"lstm_hidden_size": 4}),
    build_training("city-phases", CITY, "graph-lookahead", 24, LOOKAHEAD | {"width": 4}),
    build_training("city-plan", CITY, "timing-plan", 200, {"pairs": 1}),
    build_training("zones-dcrl", ZONES, "dcrl", 40, {"hidden": 4, "episodes": 2, "minibatch": 16}),
]
UNFINISHED_TRAININGS = {
    "cancelled": build_training("cancelled", RING, "ppo", 16, PPO | {"validations": 4}),
    "interrupted": build_training("interrupted", RING, "cmaes", 160, CMAES | {"validations": 4}),
    "queued": build_training(
        "queued", RING, "cmaes", 40, CMAES, **{"from": "ring-cmaes@production"}
    ),
}
TASKS = {
    "ring-cmaes@production": RING,
    "ring-cmaes": RING,
    "ring-ppo": RING,
    "ring-lstm": RING,
    "ring-upload": RING,
    "city-phases": CITY,
    "city-plan": CITY,
    "zones-dcrl": ZONES,
}


def run_command(*arguments):
    command = [*COMMAND, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def wait_until(condition):
    deadline = time.monotonic() + 900
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition was not met in 900 s"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def run_server(**variables):
    """Yield a client of a new server. The server is killed, so SQLite's log stays unmerged."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([*COMMAND, "serve", "--port", str(port)], env=os.environ | variables)

    def check_status(response):
        assert response.is_success, response.read()

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz").is_success

    url = f"http://127.0.0.1:{port}"
    try:
        wait_until(is_ready)
        with httpx.Client(
            base_url=url, timeout=300, event_hooks={"response": [check_status]}
        ) as http:
            yield http
    finally:
        process.kill()
        process.wait()


def wait_for_job(http, job_id):
    http.get(f"/v1/jobs/{job_id}/events", timeout=900)
    job = http.get(f"/v1/jobs/{job_id}").json()
    assert job["status"] == "succeeded", job["error"]
    return job


def submit_job(http, request):
    return http.post("/v1/jobs", json=request).json()["id"]


def interrupt_training(home, request, signal_number):
    """Run `gyoji train`, send it `signal_number` after its first checkpoint, and return the id."""
    options = [f"--{name}={request[name]}" for name in ("name", "algo", "decisions", "workers")]
    options += [f"--set={name}={value}" for name, value in request["params"].items()]
    options += [f"--hyper={name}={value}" for name, value in request["hyper"].items()]
    pattern = "jobs/*/checkpoint/checkpoint.safetensors"
    earlier_paths = set(home.glob(pattern))
    with subprocess.Popen([*COMMAND, "train", request["scenario"], *options]) as process:
        [path] = wait_until(lambda: set(home.glob(pattern)) - earlier_paths)
        process.send_signal(signal_number)
    return path.parents[1].name


def record_policy(http, ref, task):
    """Return the queries and responses of `act` along an episode, and that episode's metrics."""
    env = "/v1/envs/" + http.post("/v1/envs", json=task).json()["id"]
    result = http.post(f"{env}/reset", json={"seed": SEED}).json()
    calls, state = [], None
    is_env_only = http.get(f"/v1/policies/{ref}").json()["env_only"]
    while result["metrics"] is None:
        if not is_env_only and len(calls) < STEP_COUNT:
            query = {name: result[name] for name in ("observation", "action_mask")}
            query |= task | {"state": state}
            response = http.post(f"/v1/policies/{ref}/act", json=query).json()
            calls.append({"query": query, "response": response})
            state = response["state"]
        result = http.post(f"{env}/step", json={"policy": ref}).json()
    http.delete(env)
    return {"task": task, "seed": SEED, "calls": calls, "metrics": result["metrics"]}


def record_responses(http):
    """Return the JSON of each route that describes stored data, and the digest of each download."""
    names = sorted({ref.partition("@")[0] for ref in TASKS})
    paths = ["/v1/jobs"]
    paths += [
        f"/v1/policies/{name}{part}" for name in names for part in ("", "/versions", "/aliases")
    ]
    downloads = [
        f"/v1/policies/{ref}/export?format={file_format}"
        for ref in TASKS
        for file_format in http.get(f"/v1/policies/{ref}").json()["formats"]
    ]
    for job in http.get("/v1/jobs").json():
        paths.append(path := f"/v1/jobs/{job['id']}")
        if (job["kind"], job["status"]) == ("evaluate", "succeeded"):
            downloads.append(f"{path}/report")
    return {
        "responses": {path: http.get(path).json() for path in paths},
        "downloads": {
            path: hashlib.sha256(http.get(path).content).hexdigest() for path in downloads
        },
    }


def write_data_directory(release, home):
    """Fill `home` through the release, and return what the release reports about it."""
    (model_path := home.with_name("model.onnx")).write_bytes(
        onnx.parser.parse_model(UPLOADED_MODEL).SerializeToString()
    )
    for name in ("city", "removed"):
        run_command("scenarios", "add", release / "tests/cases/plain", "--name", name)
    for _ in range(2):
        run_command("policies", "import", model_path, "--name=ring-upload", "--scenario=ring")
    run_command("policies", "remove", "ring-upload@2")

    with run_server(GYOJI_JOB_NICE="0", GYOJI_JOB_SLOTS="1") as http:
        for job_id in [submit_job(http, request) for request in TRAININGS]:
            wait_for_job(http, job_id)
        http.put("/v1/policies/ring-cmaes/aliases/production", json={"version": 1})
        evaluation = {"kind": "evaluate", **CITY, "policies": ["uncontrolled", "city-plan"]}
        wait_for_job(http, submit_job(http, evaluation | {"episodes": 2, "approaches": True}))

    job_ids = {
        name: interrupt_training(home, UNFINISHED_TRAININGS[name], signal_number)
        for name, signal_number in [("cancelled", signal.SIGINT), ("interrupted", signal.SIGKILL)]
    }
    with run_server(GYOJI_JOB_SLOTS="0") as http:
        job_ids["queued"] = submit_job(http, UNFINISHED_TRAININGS["queued"])
        failed_id = submit_job(http, {"kind": "evaluate", "scenario": "removed"})
        http.delete("/v1/scenarios/removed")
        # A job that raises no warning has an empty log, so have Python write its import times.
        variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        subprocess.run([*COMMAND, "jobs", "resume", failed_id], env=variables, capture_output=True)
        return record_responses(http) | {
            "scenario": run_command("scenarios", "show", "city"),
            "cards": run_command("policies", "list"),
            "policies": {ref: record_policy(http, ref, task) for ref, task in TASKS.items()},
            "unfinished_job_ids": job_ids,
            "log": {
                "job_id": failed_id,
                "last_line": (home / "jobs" / failed_id / "log").read_text().splitlines()[-1],
            },
        }


def record_resumed_jobs(home, job_ids):
    """Finish the jobs `job_ids` in a copy of `home`, and return them as the release ends them."""
    copy = shutil.copytree(home, home.with_name("copy"))
    with run_server(GYOJI_HOME=str(copy), GYOJI_JOB_NICE="0") as http:
        http.post(f"/v1/jobs/{job_ids['cancelled']}/resume")
        return {
            name: {
                "job": wait_for_job(http, job_id),
                "policy": record_policy(http, name, RING),
            }
            for name, job_id in job_ids.items()
        }


def check_anonymous(directory, release):
    """Fail if a file under `directory` contains a path, the user or the name of this machine."""
    paths = [directory, release, Path(sys.prefix), Path.home()]
    # A short name occurs in any binary data, so names count only between delimiters.
    names = "|".join(map(re.escape, [socket.gethostname(), getpass.getuser()]))
    patterns = [*(re.escape(str(path)) for path in paths), rf"""[ "'@]({names})[ "'@:]"""]
    for path in directory.rglob("*"):
        if path.is_file():
            match = re.search("|".join(patterns).encode(), path.read_bytes())
            assert not match, f"{path} contains {match[0]}"


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def main(release):
    for name in [name for name in os.environ if name.startswith("GYOJI_")]:
        del os.environ[name]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        home = directory / "home"
        os.environ["GYOJI_HOME"] = str(home)
        os.environ["PYTHONPATH"] = f"{release / 'service'}{os.pathsep}{release / 'scenarios'}"
        expected = write_data_directory(release, home)
        expected["resumed"] = record_resumed_jobs(home, expected["unfinished_job_ids"])
        (directory / "expected.json").write_text(json.dumps(expected, indent=1))
        shutil.rmtree(directory / "copy")
        check_anonymous(directory, release)
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            for name in ("expected.json", "home"):
                archive.add(directory / name, name, filter=clear_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
