"""A real Ray cluster of two nodes on loopback, for tests and benchmarks."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

import psutil

# Ray reads these as it is imported. Without the first it looks for an outside address; with it,
# `ray start` joins no second node, so Ray's class for test clusters starts them.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}

_ROOT = Path(__file__).parents[2]
_PYTHON_PATH = os.pathsep.join(str(_ROOT / name) for name in (".", "service", "scenarios"))
"""The nodes import this checkout, even if another one is installed."""


class Cluster:
    """Each node has one core, and a separate home and temporary directory under `directory`."""

    def __init__(self, directory):
        from ray import cluster_utils
        from ray._private import ray_constants

        assert not ray_constants.ENABLE_RAY_CLUSTER, "ray was imported before this module"
        self.directory = directory
        self.nodes = []
        self._ray = cluster_utils.Cluster(shutdown_at_exit=False)

    @property
    def address(self):
        return self._ray.address

    def start_node(self):
        home = self.directory / f"node{len(self.nodes)}"
        (home / "tmp").mkdir(parents=True)
        # Without this file the head asks the clouds' metadata services where it runs, even with
        # usage statistics and the dashboard off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {name: text for name, text in os.environ.items() if name[:6] != "GYOJI_"}
        variables |= {"HOME": str(home), "TMPDIR": str(home / "tmp"), "PYTHONPATH": _PYTHON_PATH}
        with mock.patch.dict(os.environ, variables, clear=True):
            node = self._ray.add_node(
                num_cpus=1,
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                include_log_monitor=False,
                no_monitor=True,
            )
        self.nodes.append(node)

    def list_processes(self, index):
        """Return the running processes of the node at `index`."""
        processes = []
        for infos in self.nodes[index].all_processes.values():
            for info in infos:
                if info.process.poll() is None:
                    parent = psutil.Process(info.process.pid)
                    processes += [parent, *parent.children(recursive=True)]
        return processes

    def kill_node(self, index):
        """Kill all processes of the node at `index`, as a power failure would."""
        for process in self.list_processes(index):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def close(self):
        for index in reversed(range(len(self.nodes))):
            self.kill_node(index)
        self._ray.shutdown()


@contextlib.contextmanager
def run_cluster():
    """Start a cluster of two nodes, and kill it when the context ends."""
    with (
        # Ray's sockets need a short path.
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory,
        mock.patch.dict(os.environ, RAY_TMPDIR=directory),
        contextlib.closing(Cluster(Path(directory))) as cluster,
    ):
        cluster.start_node()
        cluster.start_node()
        yield cluster
