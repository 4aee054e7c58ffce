import httpx
import psutil
import pytest

from opserve_client import AccessError, Client, WorkspaceGoneError
from tests.support.server import Server
from tests.support.wire import assert_problem

X = {"inputs": {"x": [1]}}
FRIEND = "https://notebook.example"


@pytest.fixture(scope="module")
def locked():
    keys = {"OPSERVE_API_KEYS": "first-secret, second-secret,"}
    with Server("--allow-origins", f"{FRIEND}/", env=keys) as server:
        yield server


@pytest.mark.parametrize(
    "value", [None, "Bearer", "Bearer first", "Basic first-secret", "first-secret"]
)
def test_a_call_needs_a_known_key(locked, value):
    headers = {"authorization": value} if value else {}
    response = httpx.post(f"{locked.url}/ops/gelu", json=X, headers=headers)
    assert_problem(response, 401, "unauthorized")
    assert response.headers["www-authenticate"] == "Bearer"


def test_only_health_and_descriptions_are_open(locked):
    with httpx.Client(base_url=locked.url) as stranger:
        for path in ("/healthz", "/readyz", "/v2/health/ready", "/docs", "/openapi.json", "/ops"):
            assert stranger.get(path).status_code == 200, path
        for path in ("/metrics", "/workers", "/workspaces/a", "/v2/models/gelu", "/nothing"):
            assert stranger.get(path).status_code == 401, path
        for path in ("/graph", "/workspaces", "/v2/models/gelu/infer"):
            assert stranger.post(path, json=X).status_code == 401, path


def test_a_workspace_exists_only_for_its_makers_key(locked):
    with (
        Client(locked.url, api_key="first-secret") as maker,
        Client(locked.url, api_key="second-secret") as other,
        maker.workspace() as workspace,
    ):
        workspace["w"] = [1]
        with pytest.raises(WorkspaceGoneError) as refusal:
            other.gelu(workspace.ref("w"))
        assert (refusal.value.status, refusal.value.code) == (404, "unknown_workspace")
        assert maker.scale(workspace.ref("w"), scale=2) == 2


def test_keys_reach_no_log_metric_or_worker(locked):
    with Client(locked.url, api_key="wrong-secret") as ops, pytest.raises(AccessError) as refusal:
        ops.gelu(1)
    locked.http.post("/ops/gelu", json=X, headers={"x-request-id": "the-last"})
    locked.wait_for_log("the-last")
    environment = psutil.Process(locked.workers()[0]["pid"]).environ()
    metrics = locked.http.get("/metrics").text
    for text in (locked.log, locked.banner, metrics, str(environment), refusal.value.detail):
        assert "-secret" not in text


@pytest.mark.parametrize(
    "origin", ["https://evil.example", "null", "http://127.0.0.1.example", "http://["]
)
def test_another_site_is_refused(server, origin):
    # A name that was pointed at this machine makes Host agree with Origin.
    headers = {"origin": origin, "host": origin.partition("://")[2] or "localhost"}
    for method, path in (("POST", "/ops/gelu"), ("OPTIONS", "/ops/gelu"), ("GET", "/workers")):
        response = server.http.request(method, path, headers=headers)
        assert_problem(response, 403, "forbidden_origin", "--allow-origins")


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:8"])
def test_a_loopback_site_may_call_and_gets_no_cors(server, origin):
    response = server.http.post("/ops/gelu", json=X, headers={"origin": origin})
    assert response.status_code == 200
    assert "access-control-allow-origin" not in response.headers


def test_a_listed_origin_gets_cors_on_preflights_results_and_errors(locked):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    responses = [
        httpx.options(f"{locked.url}/ops/gelu", headers={"origin": FRIEND, **asking}),
        locked.http.post("/ops/gelu", json=X, headers={"origin": FRIEND}),
        httpx.post(f"{locked.url}/ops/gelu", headers={"origin": FRIEND}),
    ]
    assert [response.status_code for response in responses] == [200, 200, 401]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {FRIEND}
    stranger = locked.http.options(
        "/ops/gelu", headers={"origin": "https://evil.example", **asking}
    )
    assert_problem(stranger, 403, "forbidden_origin")


def test_beyond_loopback_there_is_a_warning_and_the_own_site_is_the_host(start_server, server):
    # The name is not a loopback one, though it leads there, so nothing else can reach this server.
    exposed = start_server("--host", "127.1")
    exposed.wait_for_log("no API key")
    assert "no API key" not in server.log
    for origin, status in (("http://box.example", 200), ("http://localhost", 403)):
        headers = {"origin": origin, "host": "box.example"}
        response = httpx.post(f"http://127.0.0.1:{exposed.port}/ops/gelu", json=X, headers=headers)
        assert response.status_code == status
