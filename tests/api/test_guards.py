"""Access control, and the limits on request bodies."""

import contextlib
import json
import re
import socket

import httpx
import msgpack
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.api.helpers import assert_problem, assert_status, create_env, get_metric, open_connection
from tests.support.cli import run_gyoji
from tests.support.server import start_server
from tests.support.waiting import wait_until

QUERY = {"observation": [[0, 0, 0]]}
ACT_PATH = "/v1/policies/follower-stopper/act"
INFERENCE_TOKEN = "only-for-inference"


def build_auth_header(token):
    return {"Authorization": f"Bearer {token}"}


def get_websocket_status(server, **options):
    """Return the status code of a WebSocket handshake with `server`."""
    try:
        with connect(server.url.replace("http", "ws") + "/ws", **options):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


@pytest.fixture(scope="module")
def public_server(tmp_path_factory):
    """A server on all addresses, which therefore generates a token. Tests use loopback."""
    settings = {"inference_token": INFERENCE_TOKEN, "log_level": "debug", "max_body_mb": 1}
    with start_server(tmp_path_factory.mktemp("home"), "--host", "0.0.0.0", **settings) as server:
        yield server


@pytest.fixture(scope="module")
def token(public_server):
    return re.search(r"token is: (\S+)", public_server.log.read_text())[1]


@pytest.fixture
def authorized_http(public_server, token):
    with httpx.Client(
        base_url=public_server.url, headers=build_auth_header(token), timeout=120
    ) as http:
        yield http


def test_the_token_is_required_on_every_route_except_probes_and_static_files(public_server, token):
    document = assert_status(
        public_server.http.get("/openapi.json", headers=build_auth_header(token))
    )
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods]
    routes += [("get", "/docs"), ("get", "/openapi.json"), ("post", "/v2/models/random/infer")]
    for headers in (
        {},
        build_auth_header("wrong"),
        build_auth_header(token + "x"),
        {"Authorization": "Basic !"},
    ):
        public_paths = {
            path
            for method, path in routes
            if public_server.http.request(method, path, headers=headers).status_code != 401
        }
        assert public_paths == {"/healthz", "/readyz"}
    assert public_server.http.get("/web/plotly.min.js").is_success
    assert get_websocket_status(public_server) == 401
    assert get_websocket_status(public_server, additional_headers=build_auth_header(token)) == 101


def test_the_docs_accept_the_token_as_a_password_and_load_no_external_file(public_server, token):
    assert public_server.http.get("/docs").headers["WWW-Authenticate"].startswith("Basic")
    page = public_server.http.get("/docs", auth=("", token)).text
    files = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(files) == 3
    assert all(path.startswith("/docs/") for path in files)
    assert all(public_server.http.get(path, auth=("", token)).is_success for path in files)


def test_the_inference_token_allows_only_inference(public_server):
    with httpx.Client(
        base_url=public_server.url, headers=build_auth_header(INFERENCE_TOKEN)
    ) as http:
        assert_status(http.post(ACT_PATH, json=QUERY))
        assert_status(http.get("/v1/policies/follower-stopper"))
        assert_status(http.get("/v2/models/follower-stopper/ready"))
        for method, path in [
            ("POST", "/v1/envs"),
            ("POST", "/v1/policies"),
            ("DELETE", "/v1/policies/mine"),
            ("GET", "/v1/policies/mine/export"),
            ("GET", "/metrics"),
        ]:
            assert "only inference" in assert_problem(http.request(method, path), 403)
    assert (
        get_websocket_status(public_server, additional_headers=build_auth_header(INFERENCE_TOKEN))
        == 403
    )


def test_logs_are_json_and_never_contain_a_token(public_server, token):
    with httpx.Client(base_url=public_server.url, headers=build_auth_header(token)) as http:
        env = create_env(http)
        http.get("/v1/envs", params={"token": token})
    get_websocket_status(public_server, additional_headers=build_auth_header(token))
    token_line, _, *lines = public_server.log.read_text().splitlines()
    assert token in token_line
    assert not any(token in line or INFERENCE_TOKEN in line for line in lines)
    entries = [json.loads(line) for line in lines]
    assert any(entry.get("path") == f"{env}/reset" and entry["status"] == 200 for entry in entries)


def test_an_oversized_body_gets_413_with_or_without_content_length(public_server, token):
    headers = build_auth_header(token)
    chunks = [b" " * (1 << 19)] * 3
    for content in (b"".join(chunks), iter(chunks)):
        assert "1 MB" in assert_problem(
            public_server.http.post(ACT_PATH, content=content, headers=headers), 413
        )
    job = public_server.http.post("/v1/jobs", content=iter(chunks), headers=headers)
    assert "1 MB" in assert_problem(job, 413)


@pytest.mark.parametrize("entry", [b"[0,0,0]", b"0", b"[]", b"{}", b'"a"', b'{"a":0}'])
@pytest.mark.parametrize("path", [ACT_PATH, "/v1/jobs", "/v2/models/follower-stopper/infer"])
def test_a_body_with_too_many_values_gets_413_before_it_is_parsed(authorized_http, path, entry):
    body = b'{"observation": [' + (entry + b",") * (1_000_000 // (len(entry) + 1)) + b"0]}"
    headers = {"Content-Type": "application/json"}
    response = authorized_http.post(path, content=body, headers=headers)
    assert "too many values" in assert_problem(response, 413)


def test_websocket_messages_with_too_many_values_are_rejected(
    public_server, token, authorized_http
):
    url, env = public_server.url.replace("http", "ws"), create_env(authorized_http)
    with connect(f"{url}/ws", additional_headers=build_auth_header(token)) as connection:
        connection.send('{"type": "step", "data": {"action": [' + "[]," * 300_000 + "[]]}}")
        assert json.loads(connection.recv())["data"]["status"] == 413
    with connect(f"{url}{env}/stream", additional_headers=build_auth_header(token)) as connection:
        connection.send(msgpack.packb([1, "reset", [[], []]]))
        assert "a request must be" in msgpack.unpackb(connection.recv())[1]


def test_large_bodies_share_memory_without_waiting_for_slow_senders(
    public_server, token, authorized_http
):
    head = f"POST {ACT_PATH} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
    incomplete_request = f"{head}Content-Length: 1000000\r\n\r\n".encode() + bytes(999_999)
    body = b'{"observation": [0, 0, 0]' + b" " * 900_000 + b"}"

    def send_incomplete_requests(exit_stack, request_count):
        for _ in range(request_count):
            with contextlib.suppress(ConnectionError):
                exit_stack.enter_context(open_connection(public_server)).sendall(incomplete_request)

    with contextlib.ExitStack() as exit_stack:
        send_incomplete_requests(exit_stack, 8)
        for _ in range(30):  # More than the budget admits at once.
            assert_status(authorized_http.post(ACT_PATH, content=body))
        send_incomplete_requests(exit_stack, 40)
        wait_until(lambda: get_metric(authorized_http, "gyoji_requests_total", status="429"))
    wait_until(lambda: authorized_http.post(ACT_PATH, content=body).is_success)


@pytest.mark.parametrize("origin", ["http://other.example", "http://127.0.0.1:1", "null"])
def test_a_request_from_another_origin_gets_403(server, origin):
    response = server.http.post("/v1/envs", json={"scenario": "ring"}, headers={"Origin": origin})
    assert "Origin" in assert_problem(response, 403)
    assert get_websocket_status(server, origin=origin) == 403
    assert_status(server.http.get("/v1/envs", headers={"Origin": server.url}))


def test_a_rebound_host_name_gets_403(server):
    rebound = {"Host": "other.example", "Origin": "http://other.example"}
    assert "GYOJI_ALLOWED_HOSTS" in assert_problem(
        server.http.get("/v1/envs", headers=rebound), 403
    )
    for host in ("localhost:8000", "[::1]:8000"):
        assert_status(server.http.get("/v1/envs", headers={"Host": host}))


def test_static_files_have_a_security_policy_and_come_only_from_their_directory(server):
    script = server.http.get("/web/plotly.min.js")
    assert "default-src 'self'" in script.headers["Content-Security-Policy"]
    for path in ("/web/..%2Fapp.py", "/web/%00", "/web/missing.js"):
        assert_problem(server.http.get(path), 404)


def test_unknown_routes_and_methods_return_problem_details(server):
    assert "/docs" in assert_problem(server.http.get("/v1/nothing"), 404)
    assert "PATCH" in assert_problem(server.http.patch("/v1/envs"), 405)


def test_a_port_in_use_gives_an_error_that_names_the_flag():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            "--port"
            in run_gyoji("serve", "--port", listener.getsockname()[1], expect_success=False).stderr
        )
