import pytest

from tests.api.helpers import list_session_paths
from tests.support.server import start_server


@pytest.fixture
def http(server):
    """The client of `server`. The envs and batches that a test opens are closed after it."""
    existing_paths = list_session_paths(server.http)
    yield server.http
    for path in list_session_paths(server.http) - existing_paths:
        server.http.delete(path)


@pytest.fixture(scope="session")
def job_server(tmp_path_factory):
    """A server whose jobs run at normal priority, so that other tests cannot starve them."""
    with start_server(tmp_path_factory.mktemp("jobs"), job_nice=0, max_queued_jobs=2) as server:
        yield server
