"""The files in deploy/ray, as far as they can be checked with no container engine."""

import re
import shlex

import pytest
import yaml
from ray.scripts.scripts import start

from tests.support.server import ROOT

FOLDER = ROOT / "deploy/ray"
SERVICES = yaml.safe_load((FOLDER / "compose.yml").read_text())["services"]
OBJECTS = {one["kind"]: one for one in yaml.safe_load_all((FOLDER / "kuberay.yml").read_text())}
CLUSTER = OBJECTS["RayCluster"]["spec"]
GROUPS = [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]
PODS = [owner["template"] for owner in (*GROUPS, OBJECTS["Deployment"]["spec"])]


def test_compose_publishes_only_nginx_and_gives_every_node_the_token():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["nginx"]
    assert "ray" not in SERVICES["nginx"]["networks"]
    for name in SERVICES.keys() - {"nginx"}:
        environment = SERVICES[name]["environment"]
        assert environment["RAY_AUTH_MODE"] == "token"
        assert environment["RAY_AUTH_TOKEN"].startswith("${RAY_AUTH_TOKEN:?")
    upstreams = re.findall(r"server (\S+):8000;", (FOLDER / "nginx.conf").read_text())
    assert upstreams == [name for name in SERVICES if "opserve serve" in str(SERVICES[name])]


def test_compose_mounts_the_state_folder_at_one_path_on_every_node():
    folder = SERVICES["front-1"]["environment"]["OPSERVE_STATE_DIR"]
    for name in SERVICES.keys() - {"nginx"}:
        assert SERVICES[name]["volumes"] == [f"state:{folder}"]


def test_compose_tells_the_front_ends_where_nginx_is_published():
    (port,) = SERVICES["nginx"]["ports"]
    assert port.startswith(SERVICES["front-1"]["environment"]["OPSERVE_PUBLISHED_HOST"] + ":")


@pytest.mark.parametrize("pod", PODS, ids=["head", "cpu", "gpu", "front-end"])
def test_every_pod_has_the_token_and_the_network_policy_and_no_service_links(pod):
    (container,) = pod["spec"]["containers"]
    environment = {entry["name"]: entry for entry in container["env"]}
    assert environment["RAY_AUTH_MODE"]["value"] == "token"
    assert "secretKeyRef" in environment["RAY_AUTH_TOKEN"]["valueFrom"]
    assert pod["spec"]["enableServiceLinks"] is False
    guarded = OBJECTS["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    assert guarded.items() <= pod["metadata"]["labels"].items()


def test_ray_knows_every_flag():
    """They are parsed, and nothing is started."""
    files = [FOLDER / "compose.yml", FOLDER / "kuberay.yml", ROOT / "docs/scaling.md"]
    lines = re.findall(r"ray start (--[^`\n]*)", "".join(file.read_text() for file in files))
    commands = [shlex.split(line.replace("$$cores", "1"), comments=True) for line in lines]
    commands += [[f"--{k}={v}" for k, v in group["rayStartParams"].items()] for group in GROUPS]
    assert len(commands) > 8
    for flags in commands:
        start.make_context("start", flags)
