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


FOREIGN_HOSTS = [
    "other-site.invalid",
    "other-site.invalid:8000",
    "other-site.invalid.",
    "invalid.",
    "127.0.0.1.invalid",
    "localhost.invalid",
    "notlocalhost.",
    "[other-site.invalid]",
]


@pytest.mark.parametrize("host", FOREIGN_HOSTS)
def test_with_no_keys_a_name_that_was_pointed_here_reads_nothing(server, space, host):
    for path in (f"{space.path}/tensors", "/workspaces", "/ops", "/metrics", "/healthz"):
        response = server.http.get(path, headers={"host": host})
        assert_problem(response, 403, "forbidden", "--allow-hosts")
    assert server.http.get("/v2", headers={"host": host}).status_code == 403


@pytest.mark.parametrize(
    "host",
    ["192.0.2.1:80", "[::1]", "[::ffff:192.0.2.1]:80", "opserve:8000", "A.LocalHost", "localhost."],
)
def test_a_host_that_no_web_site_can_own_is_served(server, host):
    assert server.http.get("/workers", headers={"host": host}).status_code == 200


def test_with_keys_any_host_is_served(locked):
    assert locked.http.get("/workers", headers={"host": FOREIGN_HOSTS[0]}).status_code == 200


@pytest.mark.slow
def test_beyond_loopback_the_own_site_is_the_host_which_must_be_listed(start_server):
    # The name is not a loopback one, though it leads there, so nothing else can reach this server.
    exposed = start_server("--host", "127.1", "--allow-hosts", "Box.example:80, *.lab.example")
    assert exposed.http.get("/workers").status_code == 200
    for origin, host, status in (
        ("http://box.example", "box.example", 200),
        ("http://a.lab.example:81", "a.lab.example:81", 200),
        ("http://localhost", "box.example", 403),
        ("http://lab.example", "lab.example", 403),
    ):
        headers = {"origin": origin, "host": host}
        assert exposed.http.post("/ops/gelu", json=X, headers=headers).status_code == status
