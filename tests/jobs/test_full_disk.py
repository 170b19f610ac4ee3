"""Runs `full_disk_cases` in a mount namespace, where it may mount file systems of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--map-root-user", "--mount"]


def test_full_disk_cases_pass_on_a_tmpfs(tmp_path):
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace")
    cases = Path(__file__).with_name("full_disk_cases.py")
    # Importing the other installed plugins would take longer than the cases do.
    options = ["--disable-plugin-autoload", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    options += ["-q", f"--basetemp={tmp_path / 'cases'}"]
    command = [*UNSHARE, sys.executable, "-m", "pytest", *options, cases]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
