import pytest

from opserve.cluster.messages import PoolSettings

placement = pytest.importorskip("opserve.cluster.placement", reason="needs Ray")


def test_every_node_that_declares_any_cpu_gets_a_worker():
    cpus = {"a" * 56: 0.5, "b" * 56: 0, "c" * 56: 16.0}
    nodes = [{"NodeID": n, "Alive": True, "Resources": {"CPU": c}} for n, c in cpus.items()]
    settings = PoolSettings("cpu", None, None, None, None, 1 << 30, None)
    wanted = placement.wanted_workers(settings, placement.count(nodes, "CPU"), 0)
    threads = {name: spec.config.threads for name, spec in wanted.items()}
    assert threads == {"cpu-aaaaaaaa-0": 1, "cpu-cccccccc-0": 8, "cpu-cccccccc-1": 8}
