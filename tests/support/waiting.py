"""Polling for a condition that another process fulfills."""

import time

import psutil


def wait_until(condition, timeout_s=120):
    """Poll `condition` and return its first true value; fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.05)
    return result


def has_exited(process):
    """Return whether the psutil `process` has exited, whether or not it was reaped."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
