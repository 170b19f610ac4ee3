"""Running the `gyoji` command, in a subprocess or in the test's own process."""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

from gyoji.cli.main import main

GYOJI = str(Path(sys.executable).with_name("gyoji"))


def run_gyoji(*arguments, expect_success=True):
    """Run the installed command, and assert that it succeeds, or fails without a traceback."""
    completed = subprocess.run([GYOJI, *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in completed.stderr, completed.stderr
    assert (completed.returncode == 0) == expect_success, completed.stderr
    return completed


def run_gyoji_json(*arguments):
    """Run the installed command with `--json`, and return its parsed output."""
    return json.loads(run_gyoji(*arguments, "--json").stdout)


def invoke_gyoji(*arguments, expect_success=True):
    """Do what `run_gyoji` does in this process, which saves the imports and a fork server."""
    argv, status = ["gyoji", *map(str, arguments)], 0
    with (
        mock.patch("sys.argv", argv),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            main()
        except SystemExit as error:
            status = error.code or 0
    if isinstance(status, str):  # The interpreter prints such a status, and exits with 1.
        print(status, file=stderr)
        status = 1
    assert (status == 0) == expect_success, stderr.getvalue()
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())


def invoke_gyoji_json(*arguments):
    """Do what `run_gyoji_json` does in this process."""
    return json.loads(invoke_gyoji(*arguments, "--json").stdout)
