import uuid

import pytest

from gyoji.evaluation.compare import evaluate_policies
from gyoji.evaluation.schemas import EvaluateRequest
from gyoji.sumo.build import element, netconvert
from gyoji.sumo.importing.dry_run import DryRunResult, finalize_import
from gyoji.sumo.importing.staging import stage_scenario
from gyoji.workers.executor import LocalExecutor
from tests.support.uploads import build_scenario_files, write_files


@pytest.fixture
def run_evaluation(catalog, pool):
    """A function that evaluates a scenario: by default `uncontrolled`, on seed 0."""

    def run_evaluation(scenario_id, **options):
        defaults = {"policies": ["uncontrolled"], "episodes": 1, "detail": False}
        request = EvaluateRequest.parse({"scenario": scenario_id, **defaults, **options})
        return evaluate_policies(request, catalog, LocalExecutor(pool))

    return run_evaluation


@pytest.fixture(scope="session")
def build_network(tmp_path_factory):
    """A function that returns network XML for `{id: (x, y, type)}` and `{"a-b": attributes}`."""

    def build_network(nodes, edges, connections=(), **options):
        node_elements = [
            element("node", id=name, x=x, y=y, type=kind) for name, (x, y, kind) in nodes.items()
        ]
        edge_elements = [
            element("edge", id=name, from_=name.split("-")[0], to=name.split("-")[1], **attributes)
            for name, attributes in edges.items()
        ]
        directory = tmp_path_factory.mktemp("network")
        return netconvert(directory, node_elements, edge_elements, connections, options).read_text()

    return build_network


@pytest.fixture
def add_upload(catalog, tmp_path):
    """A function that stores a scenario and returns its id. The network defaults to `plain`.

    It skips the dry run, which would simulate each scenario a second time.
    """

    def add_upload(routes, network=None, additional=None, options="", end_s=600):
        files = build_scenario_files(routes, additional, options, end=f'<end value="{end_s}"/>')
        name = f"upload-{uuid.uuid4().hex}"
        source = write_files(tmp_path / name, files | ({"a.net.xml": network} if network else {}))

        def write_scenario(directory):
            staged = stage_scenario([source], None, directory)
            return finalize_import(staged, DryRunResult(vehicle_count=1), directory)

        catalog.uploads.add_scenario(name, write_scenario)
        return name

    return add_upload
