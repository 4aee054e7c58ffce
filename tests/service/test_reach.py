"""A service with no keys refuses to be open to other machines, or to open teams' data."""

import shutil
import subprocess

import pytest

from bench.private_cluster import isolated, why_not_isolable
from opserve.state.privacy import holds_teams_data
from opserve_client import Client
from tests.stored.support import as_team, dense_graph, keys_file, store
from tests.support.server import OPSERVE, ROOT, Server, clean_environment

KEYS = {"OPSERVE_API_KEYS": "first"}
SERVE = (*OPSERVE, "serve", "--port", "0", "--device", "cpu")


def refusal(command, **variables):
    environment = clean_environment(**variables)
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (2, "")
    (line,) = ended.stderr.splitlines()
    assert all(remedy in line for remedy in ("OPSERVE_API_KEYS", "--allow-anonymous"))
    return line


@pytest.fixture
def private_network():
    """A command's prefix that leaves it only loopback, so that no other machine can reach it."""
    if reason := why_not_isolable():
        pytest.skip(reason)
    return isolated([])


@pytest.mark.parametrize(
    "host", ["0.0.0.0", *(pytest.param(host, marks=pytest.mark.slow) for host in ("::", "", "0"))]
)
def test_with_no_keys_an_address_that_others_can_reach_is_refused(private_network, host):
    line = refusal([*private_network, *SERVE, "--host", host], OPSERVE_API_KEYS=" , ")
    assert "other machines can reach" in line


def test_with_no_keys_a_port_that_is_published_to_others_is_refused():
    assert "can reach 192.0.2.1" in refusal(SERVE, OPSERVE_PUBLISHED_HOST="192.0.2.1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "variables"),
    [(["--allow-anonymous"], {}), ([], KEYS), (["--published-host", "[::1]"], {})],
)
def test_keys_consent_or_a_loopback_port_let_it_listen_on_every_address(
    private_network, flags, variables
):
    server = Server("--host", "0.0.0.0", *flags, env=variables, prefix=private_network)
    try:
        if "--allow-anonymous" in flags:
            server.wait_for_log("anyone may call")
        else:
            assert "anyone may call" not in server.log
    finally:
        server.process.kill()  # and with it the whole namespace
        server.stop()


@pytest.mark.parametrize("sample", ["format_1", "format_1_workspaces"])
@pytest.mark.slow
def test_with_no_keys_teams_data_from_an_earlier_release_is_refused(tmp_path, sample):
    state = shutil.copytree(ROOT / "tests/stored" / sample, tmp_path / "state")
    assert f"{state} holds teams' data" in refusal([*SERVE, "--state-dir", state])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["op", "shared op", "workspace"])
def test_a_keyed_service_restarts_with_no_keys_only_by_consent(tmp_path, kind):
    with Server("--state-dir", tmp_path, env=KEYS) as server:
        if kind == "workspace":
            with Client(server.url, api_key="first") as ops:
                ops.workspace()["w"] = [1]
        else:
            store(server, "m", dense_graph(), params={"share": kind == "shared op"})
    assert "teams' data" in refusal([*SERVE, "--state-dir", tmp_path])
    with Server("--state-dir", tmp_path, "--allow-anonymous") as server:
        assert server.http.get("/ops/m").status_code == (404 if kind == "workspace" else 200)


@pytest.mark.slow
def test_an_admins_private_version_of_nobodys_op_is_a_teams_data_too(tmp_path):
    state, keys = tmp_path / "state", keys_file(tmp_path, "admin")
    with Server("--state-dir", state) as server:
        store(server, "m", dense_graph())
    with Server("--state-dir", state, "--keys-file", keys) as server:
        store(server, "m", dense_graph(), **as_team("admin"))
        assert not holds_teams_data(state)
        for share in (False, True):  # the private one is then an earlier version
            store(server, "m", dense_graph(), params={"share": share}, **as_team("admin"))
            assert holds_teams_data(state)
