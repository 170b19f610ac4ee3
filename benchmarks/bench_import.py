"""Time and memory of an import and a reset, for ingolstadt21 and for ten copies of it.

Each copy has its own ids and traffic, so the two networks differ only in size. Memory is the peak
of the largest worker, minus that of an idle worker.
"""

import argparse
import contextlib
import copy
import statistics
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import psutil
from lxml import etree

from benchmarks.measurement import print_result, time_call
from gyoji.core.settings import Settings
from gyoji.store.catalog import Catalog
from gyoji.workers.env import Env
from gyoji.workers.pool import Pool
from gyoji.workers.scenario_import import import_scenario
from tests.support.uploads import SUMO_RL_NETS, build_configuration

SOURCE_DIRECTORY = SUMO_RL_NETS / "RESCO/ingolstadt21"
ID_ATTRIBUTES = {"id", "from", "to", "via", "tl", "incLanes", "intLanes", "nodes", "edges", "bidi"}
SHARED_TAGS = {"location", "type", "vType", "vTypeDistribution"}
"""Elements that all copies share."""


def copy_with_prefixed_ids(element: etree._Element, copy_index: int) -> etree._Element:
    """Return a copy of `element` with `copy_index` as the prefix of every id in it."""
    element = copy.deepcopy(element)
    for descendant in element.iter(etree.Element):
        for key in ID_ATTRIBUTES.intersection(descendant.keys()):
            prefixed_ids = [
                f":{copy_index}~{name[1:]}" if name[0] == ":" else f"{copy_index}~{name}"
                for name in descendant.get(key).split()
            ]
            descendant.set(key, " ".join(prefixed_ids))
    return element


def write_replicated_scenario(directory: Path, copy_count: int) -> None:
    """Create `directory` with a scenario that consists of `copy_count` copies of ingolstadt21."""
    directory.mkdir()
    for kind in ("net", "rou"):
        tree = etree.parse(SOURCE_DIRECTORY / f"ingolstadt21.{kind}.xml")
        for element in list(tree.getroot().iterchildren(etree.Element)):
            for copy_index in range(1, 1 if element.tag in SHARED_TAGS else copy_count):
                element.addnext(copy_with_prefixed_ids(element, copy_index))
        tree.write(directory / f"a.{kind}.xml")
    times = '<begin value="57600"/><end value="61200"/>'
    (directory / "a.sumocfg").write_text(build_configuration(end=times))


def read_max_worker_memory() -> float:
    """Return the resident memory of the largest worker in MB, excluding shared library pages."""
    sizes = [0]
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            memory = worker.memory_info()
            sizes.append(memory.rss - memory.shared)
    return max(sizes) / 1e6


def measure_time_and_memory(function: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds that `function` takes, and the peak worker memory during it in MB."""
    finished, samples_mb = threading.Event(), []

    def sample_memory() -> None:
        while not finished.wait(0.05):
            samples_mb.append(read_max_worker_memory())

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        return time_call(function), max([*samples_mb, read_max_worker_memory()])
    finally:
        finished.set()
        sampler.join()


def measure_costs(scratch_directory: Path, copy_count: int) -> dict[tuple[str, str], float]:
    """Return the costs for `copy_count` copies by label and unit, using `scratch_directory`."""
    name = f"times{copy_count}"
    directory = scratch_directory / name
    write_replicated_scenario(directory, copy_count)
    settings = Settings(home=scratch_directory / "home")
    catalog = Catalog(settings)
    with Pool(settings) as pool:
        pool.spawn_worker().close()
        idle_mb = read_max_worker_memory()
        import_s, import_mb = measure_time_and_memory(
            lambda: import_scenario(pool, catalog, name, [directory])
        )
        scenario = catalog.get_scenario(name)
        env = Env(pool.get_task_process(scenario, scenario.params.parse()))
        resets = [measure_time_and_memory(lambda: env.reset(0)) for _ in range(3)]
        assert len(env.layout.agents) == 21 * copy_count
    reset_s, reset_mb = map(statistics.median, zip(*resets, strict=True))
    return {
        ("import time", "s"): import_s,
        ("import memory", "MB"): import_mb - idle_mb,
        ("reset time", "s"): reset_s,
        ("reset memory", "MB"): reset_mb - idle_mb,
    }


def main() -> None:
    """Print each cost of the large network relative to the small one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=10)
    copy_count = parser.parse_args().copies
    with tempfile.TemporaryDirectory() as scratch:
        small_costs, large_costs = (measure_costs(Path(scratch), n) for n in (1, copy_count))
    for (name, unit), small_cost in small_costs.items():
        large_cost = large_costs[name, unit]
        label = f"{name}: {copy_count} copies of ingolstadt21 relative to one"
        detail = f"{large_cost:.3g} against {small_cost:.3g} {unit}"
        print_result(label, large_cost / small_cost, "×", detail=detail)


if __name__ == "__main__":
    main()
