"""Run the code blocks of the README and docs/ against real SUMO and a real server.

A page's blocks run in order, in an empty working directory with an empty data directory. They run
as written, with these exceptions:

- The server's address is replaced.
- Training and evaluation get a minimal budget.
- `gyoji train` without `--name` is validated but not run, since no later command uses its result.
- The commands in `EXEMPT_COMMANDS` are only checked statically.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from itertools import groupby
from pathlib import Path
from unittest import mock

import pytest

from gyoji.cli.main import main
from gyoji.jobs.job import check_job
from gyoji.jobs.queue import JobQueue
from gyoji.store.catalog import Catalog
from gyoji.traffic.signal_task import SignalAgents
from gyoji.traffic.terms import get_registry
from gyoji.workers.pool import get_shared_pool
from tests.docs.input_files import FILE_WRITERS, SETUP_COMMANDS
from tests.docs.pages import PAGES, ROOT, read_code_blocks
from tests.support.server import start_server

EXEMPT_COMMANDS = {
    "make ": "creates a virtual environment, then serves or runs this test suite",
    "docker": "needs a container engine and a registry",
    "export GYOJI_RAY_ADDRESS=": "configures the containers' Ray cluster",
    "ray ": "starts a cluster; tests/workers covers Ray on loopback",
    "pip install ": "changes the environment",
    ".venv/bin/pip install ": "changes the environment",
    ".venv/bin/gyoji evaluate speed-limit": "needs the plug-in; tests/test_examples.py runs it",
}
"""Prefixes of the commands that cannot run in a test, each with the reason."""

SHORT_EPISODE_PARAMS = {
    "taxi-v4": {"max_steps": 10},
    "highway": {"horizon_s": 3},
    "zones": {"horizon_s": 10},
}
"""By scenario, the parameters that replace `horizon_s=10`. They also shorten `gyoji run`."""

MINIMAL_HYPER = {"validations": 1, "validation_episodes": 1, "scoring_episodes": 1}
MINIMAL_JOB_FIELDS = {
    "train": {"decisions": 1, "hyper": MINIMAL_HYPER, "params": {"horizon_s": 10}},
    "evaluate": {"episodes": 1, "params": {"horizon_s": 10}},
}
STRICT_SHELL_PRELUDE = """
set -o errexit -o nounset -o pipefail -o allexport
curl() { command curl --silent --show-error --fail-with-body "$@"; }
"""
DATA_PARSERS = {"json": json.loads, "toml": tomllib.loads, "text": str, "": str}


@pytest.fixture(scope="module")
def server_address(tmp_path_factory):
    """The host and port of a server that no other module's tests store anything on."""
    with start_server(tmp_path_factory.mktemp("docs"), job_nice=0) as server:
        yield server.url.removeprefix("http://")


def split_commands(script):
    """Return the lines of `script`, with continuation lines joined."""
    return script.replace("\\\n", " ").splitlines()


def is_exempt(command):
    return command.startswith(tuple(EXEMPT_COMMANDS))


def check_exempt_command(command):
    """Check the syntax of `command`, and that the make targets and paths in it exist."""
    subprocess.run(["bash", "-n", "-c", command], check=True)
    program, *arguments = words = shlex.split(command, comments=True)
    if program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    for word in words:
        if word.startswith(("docker/", "./")):
            assert (ROOT / word).exists(), command


def shorten_arguments(arguments):
    """Return the `gyoji` `arguments` with a minimal budget, unless the command is fast anyway."""
    command, scenario, *_ = *arguments, None
    params = SHORT_EPISODE_PARAMS.get(scenario, {"horizon_s": 10})
    options = [f"--set={name}={value}" for name, value in params.items()]
    if command == "train":
        options += [f"--hyper={name}={value}" for name, value in MINIMAL_HYPER.items()]
        return [*arguments, *options, "--decisions=1"]
    if command == "evaluate":
        return [*arguments, *options, "--episodes=1"]
    if command == "run" and scenario in SHORT_EPISODE_PARAMS:
        return [*arguments, *options]
    return arguments


def shorten_job_requests(script):
    """Return `script` with a minimal budget in the body of each job that it submits."""
    for kind, fields in MINIMAL_JOB_FIELDS.items():
        kind_field = f'"kind": "{kind}"'
        script = script.replace(kind_field, f"{kind_field}, {json.dumps(fields)[1:-1]}")
    return script


def run_gyoji(arguments):
    """Run the command line in this process, which saves its imports, and expect exit status 0."""
    with mock.patch.object(sys, "argv", ["gyoji", *arguments]), pytest.raises(SystemExit) as raised:
        main()
    assert not raised.value.code, f"gyoji {shlex.join(arguments)}"


def validate_training(arguments):
    """Stop `gyoji train` as it submits its job, then validate the job against the built task."""
    submit = mock.Mock(side_effect=InterruptedError)
    with (
        mock.patch.object(JobQueue, JobQueue.submit_and_lock.__name__, submit),
        pytest.raises(InterruptedError),
    ):
        run_gyoji(arguments)
    check_job(submit.call_args.args[0], Catalog(), get_shared_pool())


def run_gyoji_command(command):
    """Run or validate one `gyoji` command line, without a Ray cluster."""
    _, *arguments = shlex.split(re.sub(r" --ray \S+", "", command), comments=True)
    if arguments[0] == "train" and "--name" not in arguments:
        validate_training(arguments)
    else:
        run_gyoji(shorten_arguments(arguments))


def is_plain_gyoji_command(command):
    """Return whether `command` calls `gyoji` and uses no shell expansion or operator."""
    return command.startswith("gyoji ") and not re.search(r"[$`|&;<>*]", command.split(" #")[0])


def run_bash(script):
    """Run `script` with any failure fatal, and keep the variables that it sets."""
    script = f"{STRICT_SHELL_PRELUDE}\n{shorten_job_requests(script)}\nenv --null >.environment"
    subprocess.run(["bash", "-c", script], check=True)
    entries = Path(".environment").read_text().split("\0")[:-1]
    os.environ.update(entry.split("=", 1) for entry in entries)


def run_shell_block(script):
    commands = split_commands(script)
    for command in filter(is_exempt, commands):
        check_exempt_command(command)
    runnable = [command for command in commands if not is_exempt(command)]
    for is_gyoji, group in groupby(runnable, is_plain_gyoji_command):
        if is_gyoji:
            for command in group:
                run_gyoji_command(command)
        else:
            run_bash("\n".join(group))


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)])
@pytest.mark.usefixtures("home")
def test_code_blocks_run(page, server_address, tmp_path, monkeypatch):
    blocks = read_code_blocks(page)
    page_code = "".join(block.content for block in blocks)
    if "curl " in page_code and not all(map(shutil.which, ["curl", "jq"])):
        pytest.skip("needs curl and jq")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for text, write_files in FILE_WRITERS.items():
        if text in page_code:
            write_files()
    for text, arguments in SETUP_COMMANDS.items():
        if text in page_code:
            run_gyoji(arguments)

    namespace = {"__name__": "__main__"}
    signal_rewards = get_registry("reward", SignalAgents).maps[0]
    with mock.patch.dict(os.environ), mock.patch.dict(signal_rewards):
        for block in blocks:
            code = re.sub(r"(localhost|127\.0\.0\.1):8000", server_address, block.content)
            if block.info == "sh":
                run_shell_block(code)
            elif block.info == "python":
                line_padding = "\n" * (block.map[0] + 1)  # Tracebacks then show the page's lines.
                exec(compile(line_padding + code, ROOT / page, "exec"), namespace)
            else:
                assert block.info in DATA_PARSERS, f"unknown language {block.info!r}"
                DATA_PARSERS[block.info](code)


def test_every_exemption_is_used():
    commands = [
        command
        for page in PAGES
        for block in read_code_blocks(page)
        for command in split_commands(block.content)
    ]
    for prefix in EXEMPT_COMMANDS:
        assert any(command.startswith(prefix) for command in commands), prefix
