"""Run an episode, an `act` request and a training job on a server: `smoke_client.py URL`."""

import contextlib
import json
import os
import sys
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

URL = sys.argv[1]


def send_request(path, body=None, token=os.environ["GYOJI_TOKEN"]):
    """POST `body` to `path` with `token`, or GET it without a body, and return the parsed JSON."""
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    content = None if body is None else json.dumps(body).encode()
    with urlopen(Request(URL + path, content, headers), timeout=300) as response:
        return json.load(response)


def wait_until(condition, timeout_s=600):
    """Poll `condition` until it is true, ignoring connection errors. Exit after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(0.5)
    sys.exit(f"timed out after {timeout_s} s")


wait_until(lambda: send_request("/readyz"))
with contextlib.suppress(HTTPError):
    send_request("/v1/scenarios", token="wrong")
    sys.exit("an invalid token was accepted")

env_path = "/v1/envs/" + send_request("/v1/envs", {"scenario": "ring"})["id"]
query = {"observation": send_request(f"{env_path}/reset", {"seed": 1})["observation"]}
result = send_request(f"{env_path}/step", {"policy": "pretrained-ring", "steps": 1000})
print("episode:", result["metrics"])
print("act:", send_request("/v1/policies/pretrained-ring/act", query))

request = {"kind": "train", "scenario": "ring", "algo": "ppo", "name": "smoke", "decisions": 3000}
job_path = "/v1/jobs/" + send_request("/v1/jobs", request)["id"]
wait_until(lambda: send_request(job_path)["status"] not in ("queued", "running"))
if (job := send_request(job_path))["status"] != "succeeded":
    sys.exit(f"the job failed: {job['error']}")
print("trained:", send_request("/v1/policies/smoke/act", query))
