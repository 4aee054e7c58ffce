"""By default, what is stored outlasts a stop or a closed terminal, and only its owner reads it."""

import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from bench.private_cluster import free_port
from opserve.settings import Settings
from opserve.state.privacy import make_private
from opserve_client import Client, UnavailableError
from tests.service.test_shutdown import has_ended
from tests.stored.support import X, call, dense, dense_graph, outputs_of, store
from tests.support.programs import require
from tests.support.server import OPSERVE, ROOT, Server, clean_environment, wait_until


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.mark.slow
def test_by_default_ops_and_workspaces_outlast_a_hangup_in_a_private_folder(tmp_path):
    port, home = free_port(), {"HOME": str(tmp_path), "XDG_STATE_HOME": ""}
    state = tmp_path / f".local/state/opserve/{port}"
    with Server("--port", port, env=home) as server, Client(server.url) as ops:
        assert f"keeps its state in {state}\n" in server.banner
        store(server, "m", dense_graph())
        outputs_of(call(server, "m", x=np.ones((64, 2))))
        workspace = ops.workspace()
        workspace["w"] = [1, 2]
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(60) == 0
    assert list(state.glob("workspaces/*/*.safetensors"))  # which a worker wrote
    assert open_to_others(state) == []

    for path in (state, *state.rglob("*")):  # as 0.3.0 left them
        path.chmod(0o755 if path.is_dir() else 0o644)
    with Server("--port", port, env=home) as server, Client(server.url) as ops:
        assert open_to_others(state) == []
        assert outputs_of(call(server, "m", x=X)) == {"y": dense().tolist()}
        assert ops.scale(workspace.ref("w"), scale=2).tolist() == [2, 4]

        mounted = state.rename(tmp_path / "elsewhere")
        state.mkdir()  # as a node that lacks the shared storage sees it
        with Client(server.url, retries=0) as once, pytest.raises(UnavailableError, match="mount"):
            once.open_workspace(workspace.id).checkpoint()
        mounted.rename(state)


def test_the_banner_says_when_no_state_is_kept(server):
    assert "keeps no state" in server.banner


@pytest.mark.parametrize(
    ("given", "variables", "folder"),
    [
        ({}, {}, "/home/me/.local/state/opserve/8000"),
        ({"port": 9000}, {"XDG_STATE_HOME": "/xdg"}, "/xdg/opserve/9000"),
        ({}, {"XDG_STATE_HOME": "relative"}, "/home/me/.local/state/opserve/8000"),
        ({}, {"OPSERVE_STATE_DIR": "/given"}, "/given"),
        ({"port": 0, "state_dir": "/given"}, {"OPSERVE_STATE_DIR": ""}, "/given"),
        ({"state_dir": ""}, {"OPSERVE_STATE_DIR": "/given"}, None),
        ({}, {"OPSERVE_STATE_DIR": ""}, None),
        ({"port": 0}, {}, None),
        ({"ray_address": "auto"}, {}, None),
    ],
)
def test_which_folder_is_chosen(monkeypatch, given, variables, folder):
    for name in ("XDG_STATE_HOME", "OPSERVE_STATE_DIR", "OPSERVE_PORT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": "/home/me", **variables}.items():
        monkeypatch.setenv(name, value)
    assert Settings(**given).state_dir == (folder and Path(folder))


def test_a_home_that_cannot_be_written_stops_the_start_and_names_the_ways_out(tmp_path):
    (tmp_path / "file").touch()
    environment = clean_environment(HOME=str(tmp_path / "file"), XDG_STATE_HOME="")
    command = [*OPSERVE, "serve", "--port", str(free_port())]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 2
    (line,) = ended.stderr.splitlines()
    assert all(part in line for part in ("--state-dir", str(tmp_path), "'' for none"))


def test_only_our_own_files_are_closed_in_a_folder_that_holds_others(tmp_path):
    state = shutil.copytree(ROOT / "tests/stored/format_1", tmp_path / "state")
    for path in (state, state / "notes", state / ".gitattributes"):
        path.touch()
        path.chmod(0o755)
    (state / "ops/link").symlink_to(state / "notes")
    make_private(state)
    names = {path.name for path in open_to_others(state)}
    assert names == {"state", "notes", "link", ".gitattributes"}


@pytest.mark.slow
def test_under_nohup_a_hangup_stops_nothing(start_server):
    server = start_server(prefix=["nohup"])
    server.process.send_signal(signal.SIGHUP)
    for _ in range(2):  # the signal has been seen by the time that the first is answered
        assert server.http.get("/readyz").status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize("how", ["directly", "through a pipe", "make run"])
def test_closing_the_terminal_saves_the_workspaces(tmp_path, how):
    for program in ("bash", "make", "setsid"):
        require(program)
    port, state = free_port(), tmp_path / ".state"
    serve = f"{shlex.join(OPSERVE)} serve --state-dir .state --device cpu --port {port}"
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".venv-run").symlink_to(sys.prefix)
    line = {
        "directly": serve,
        "through a pipe": f"{serve} 2>&1 | cat",
        "make run": f"make --old-file=.venv-run/.installed run ARGS='--device cpu --port {port}'",
    }[how]
    terminal, its_end = pty.openpty()
    command = ["setsid", "--ctty", "bash", "--norc", "-i"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    shell = psutil.Popen(command, cwd=tmp_path, env=clean_environment(HISTFILE=""), **streams)
    os.close(its_end)
    with open(terminal, "r+b", buffering=0) as screen:
        screen.write(f"{line}\n".encode())
        shown = b""
        while b"curl" not in shown:
            shown += screen.read(4096)
        with Client(f"http://127.0.0.1:{port}") as ops:
            workspace = ops.workspace()
            workspace["w"] = [1, 2]
        started = shell.children(recursive=True)
    shell.wait(60)
    wait_until(lambda: all(map(has_ended, started)), 60)
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://127.0.0.1:{port}/healthz")
    with Server("--state-dir", state) as server, Client(server.url) as ops:
        assert ops.scale(workspace.ref("w"), scale=2).tolist() == [2, 4]
