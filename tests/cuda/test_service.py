"""A real service whose worker processes have simulated GPUs, and one with CuPy and no driver."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_client import Client, Graph, OpserveError
from tests.cuda.programs import assert_same_bits
from tests.support.server import OPSERVE, Server, clean_environment, wait_until
from tests.support.simulated_gpu.machine import Machine

X = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
DEVICE_BYTES = 32 << 20


@pytest.fixture(scope="module")
def shared_machine(tmp_path_factory):
    pytest.importorskip("cupy")
    return Machine(tmp_path_factory.mktemp("gpus"))


@pytest.fixture(scope="module")
def service(shared_machine):
    environment = shared_machine.environment(gpus=2, memory_bytes=DEVICE_BYTES)
    with Server("--device", "auto", "--cpu-workers", 1, env=environment) as started:
        yield started


@pytest.fixture
def client(service):
    wait_until(lambda: all(w["state"] == "ready" for w in service.workers()), 90)
    with Client(service.url, retries=0) as opened:
        yield opened


def worker(service, device):
    return next(each for each in service.workers() if each["device"] == device)


def failure(call):
    with pytest.raises(OpserveError) as caught:
        call()
    return caught.value.status, caught.value.code


def gelu_on(client, device, x=X):
    return client.call("gelu", {"x": x}, device=device)


@pytest.mark.slow
def test_each_gpu_has_its_own_process(service):
    workers = service.workers()
    devices = {(each["device"], each["backend"]) for each in workers}
    assert devices == {("cuda:0", "cuda"), ("cuda:1", "cuda"), ("cpu", "llvm")}
    assert len({each["pid"] for each in workers}) == 3
    assert "cuda:1, cuda, Simulated GPU" in service.banner


@pytest.mark.slow
def test_a_stored_ops_weights_are_uploaded_once_and_freed_with_it(service, client):
    def held():
        return service.metric("opserve_device_memory_bytes", device="cuda:0")

    w, graph = np.arange(1 << 20, dtype=np.float32), Graph()
    graph.output(y=graph.multiply(graph.input("x"), w))
    (name,) = client.put("scaled", graph)["weights"]
    for x in ([2], [[3]]):
        reply = client.call("scaled", {"x": x}, device="cuda:0")
        assert_same_bits(reply.outputs["y"], np.float32(x) * w)
    with client.workspace(device="cuda:0") as space:
        space["w"] = client.ref("scaled", name)
        assert_same_bits(space["w"], w)
    wait_until(lambda: w.nbytes <= held() < 2 * w.nbytes, what="one copy on the device")
    client.delete("scaled")
    wait_until(lambda: held() < w.nbytes, what="the weights' release")


@pytest.mark.slow
def test_writing_rows_over_a_copy_of_a_stored_weight_leaves_the_weight(client):
    w, graph, write = np.ones((512, 512), np.float32), Graph(), Graph()
    graph.output(y=graph.multiply(graph.input("x"), w))
    (name,) = client.put("table", graph)["weights"]
    write.keep("w", write.write_rows(write.stored("w"), write.input("at"), 0 * w[:1]))
    with client.workspace(device="cuda:0") as space, client.workspace(device="cuda:0") as other:
        space["w"] = other["w"] = client.ref("table", name)
        space.run(write, {"at": np.array([0])})
        assert_same_bits(client.call("table", {"x": [1]}, device="cuda:0").outputs["y"], w)
        client.delete("table")
        space.run(write, {"at": np.array([1])})
        assert_same_bits(space["w"], np.concatenate([0 * w[:2], w[2:]]))
        assert_same_bits(other["w"], w)


def test_auto_prefers_a_gpu_and_a_named_device_is_obeyed(client):
    assert gelu_on(client, "auto").device.startswith("cuda:")
    replies = {device: gelu_on(client, device) for device in ("cpu", "cuda:0", "cuda:1")}
    for device, reply in replies.items():
        assert reply.device == device
        assert_same_bits(reply.outputs["out"], replies["cpu"].outputs["out"])
    assert failure(lambda: gelu_on(client, "cuda:2")) == (422, "invalid_request")


def test_out_of_memory_is_a_507_and_the_worker_lives(client, service):
    before = worker(service, "cuda:0")["pid"]
    columns = np.ones((4096, 2), np.float32)
    too_large = {"x": columns, "y": columns.T}
    assert failure(lambda: client.call("mul", too_large, device="cuda:0")) == (507, "out_of_memory")
    assert gelu_on(client, "cuda:0").device == "cuda:0"
    assert worker(service, "cuda:0")["pid"] == before


def test_auto_runs_on_the_cpu_what_does_not_fit_the_gpu(client):
    columns = np.ones((4096, 2), np.float32)
    reply = client.call("mul", {"x": columns, "y": columns.T})
    assert reply.device == "cpu"
    assert (reply.outputs["out"] == 2).all()


@pytest.mark.slow
def test_auto_runs_on_the_cpu_what_is_past_the_limit_only_on_the_gpu(machine, start_server):
    """The CPU holds a block of the scores at a time."""
    flags = "--device", "auto", "--cpu-workers", 1, "--max-result-bytes", "2MiB"
    x, attrs = np.ones((1, 1024, 1, 4), np.float32), {"p": 0.5, "seed": 1}
    heads = dict.fromkeys(["query", "key", "value"], x)
    with Client(start_server(*flags, env=machine.environment()).url) as client:
        assert failure(lambda: client.call("attention", heads, attrs, device="cuda"))[0] == 413
        assert client.call("attention", heads, attrs).device == "cpu"
        assert failure(lambda: client.call("attention", heads, attrs, device="cuda"))[0] == 413
        assert failure(lambda: client.mul(X.reshape(-1, 1), X.reshape(1, -1)))[0] == 413


@pytest.mark.slow
def test_by_default_a_call_may_hold_half_of_a_gpu(machine, start_server):
    def dry_run(gibibytes, device):
        nodes = [
            {"op": "expand", "inputs": {"x": "x"}, "outputs": {"out": "y"}},
            {"op": "exp", "inputs": {"x": "y"}, "outputs": {"out": "z"}},
        ]
        nodes[0]["attrs"] = {"shape": [gibibytes, 1 << 28]}
        body = {"inputs": {"x": [[1.5]]}, "nodes": nodes, "outputs": ["z"], "dry_run": True}
        return service.http.post("/graph", json=body | {"device": device}).status_code

    environment = machine.environment(memory_bytes=80 << 30)
    service = start_server("--device", "auto", "--cpu-workers", 1, env=environment)
    assert [dry_run(size, "cpu") for size in (1, 3)] == [200, 413]
    assert [dry_run(size, "auto") for size in (3, 36, 41)] == [200, 200, 413]


@pytest.mark.slow
def test_an_idle_worker_gives_its_memory_back(client, service):
    def held():
        return service.metric("opserve_device_memory_bytes", device="cuda:0")

    columns = np.ones((1024, 2), np.float32)
    client.call("mul", {"x": columns, "y": columns.T}, device="cuda:0")
    wait_until(lambda: held() >= 4 << 20, what="a spare block")
    wait_until(lambda: held() < 1 << 20, what="its release")


@pytest.mark.slow
def test_a_batch_is_staged_in_pinned_memory(client, service, shared_machine):
    def call(number):
        body = {"inputs": {"x": [[number, 0.5]]}, "device": "cuda:0", "encoding": "list"}
        reply = service.http.post("/ops/doubled", json=body)
        assert reply.json()["outputs"]["y"]["data"] == [[2 * number, 1]]
        return "batch" in reply.headers["server-timing"]

    graph = Graph()
    graph.output(y=graph.scale(graph.input("x"), scale=2))
    client.put("doubled", graph)
    call(0)
    before = shared_machine.counts()["bytes_unpinned"]
    with ThreadPoolExecutor(16) as threads:
        wait_until(lambda: sum(threads.map(call, range(64))), 90, "a batch")
    assert shared_machine.counts()["bytes_unpinned"] == before


def test_a_call_larger_than_the_device_is_streamed_through_pinned_memory(client, shared_machine):
    x = np.resize(X, DEVICE_BYTES // 4 + 5)
    before = shared_machine.counts()
    out = client.call("scale", {"x": x}, {"scale": 2}, device="cuda:0").outputs["out"]
    assert_same_bits(out, 2 * x)
    after = shared_machine.counts()
    assert after["bytes_in"] - before["bytes_in"] == x.nbytes
    assert after["bytes_unpinned"] == before["bytes_unpinned"]


def test_buffers_are_pinned_once(client, shared_machine):
    before = shared_machine.counts(1).get("pin", 0)
    for _ in range(20):
        gelu_on(client, "cuda:1")
    assert 0 < shared_machine.counts(1)["pin"] <= before + 3


@pytest.mark.slow
def test_buffers_are_unpinned_when_the_front_end_closes_them(machine, start_server):
    flags = ("--device", "cuda", "--max-inflight-bytes", "4MiB")
    with Client(start_server(*flags, env=machine.environment()).url) as client:
        for size in range(100_000, 400_000, 50_000):  # each needs buffers of a new size
            client.scale(np.ones(size, np.float32))
    counts = machine.counts()
    assert 0 < counts["unpin"] == counts["pin"] - counts["pinned"]


def training_step():
    graph = Graph()
    weights, labels = graph.stored("w"), graph.one_hot(graph.input("labels"), num_classes=4)
    hidden, _ = graph.dropout(graph.gelu(graph.stored("x")), seed=7)
    _, losses = graph.cross_entropy_with_softmax(graph.mul(hidden, weights), labels)
    loss = graph.mean(losses)
    (slope,) = graph.gradients(loss, [weights])
    graph.keep("w", graph.sgd(weights, slope, learning_rate=0.5))
    graph.output(loss=loss)
    return graph


def test_a_workspace_trains_on_the_device_and_only_the_labels_and_loss_move(client, shared_machine):
    labels, step, results = np.arange(64) % 4, training_step(), {}
    for device in ("cpu", "cuda:0"):
        with client.workspace(device=device) as workspace:
            workspace.update(x=X, w=np.zeros((32, 4), np.float32))
            before = shared_machine.counts()
            losses = [workspace.run(step, {"labels": labels}).outputs["loss"] for _ in range(3)]
            after = shared_machine.counts()
            results[device] = np.concatenate([losses, workspace["w"].ravel()])
    assert after["bytes_in"] - before["bytes_in"] == 3 * labels.nbytes
    assert after["bytes_out"] - before["bytes_out"] <= 3 * (4 + 16)  # the loss, and a check
    assert losses[0] == pytest.approx(np.log(4))
    assert losses[2] < losses[0]
    np.testing.assert_allclose(results["cuda:0"], results["cpu"], 1e-5, 1e-7)


def test_a_sticky_error_replaces_the_process_and_the_call_runs_again(
    client, service, shared_machine
):
    workspace, before = client.workspace(device="cuda:1"), worker(service, "cuda:1")
    shared_machine.flag("fault", 1).touch()
    reply = gelu_on(client, "cuda:1")
    assert reply.device == "cuda:1"
    assert_same_bits(reply.outputs["out"], gelu_on(client, "cpu").outputs["out"])
    after = worker(service, "cuda:1")
    assert after["pid"] != before["pid"]
    assert after["restarts"] == before["restarts"] + 1
    assert "illegal memory access" in service.log
    assert failure(workspace.describe) == (410, "workspace_lost")


@pytest.mark.slow
def test_auto_uses_the_cpu_while_no_gpu_is_healthy(machine, start_server):
    service = start_server("--device", "auto", "--cpu-workers", 1, env=machine.environment())
    with Client(service.url, retries=0) as client:
        for name in ("unplugged", "fault"):
            machine.flag(name).touch()
        assert gelu_on(client, "auto").device == "cpu"
        assert not machine.flag("fault").exists()
        for device in ("cuda", "cuda:0"):
            assert failure(lambda: gelu_on(client, device)) == (503, "unavailable")  # noqa: B023
        assert service.http.get("/readyz").status_code == 200
        machine.flag("unplugged").unlink()
        wait_until(lambda: gelu_on(client, "auto").device == "cuda:0", 90)


@pytest.mark.slow
def test_one_dead_gpu_does_not_stop_the_others(machine, start_server):
    machine.flag("unplugged", 0).touch()
    service = start_server("--device", "cuda", env=machine.environment(gpus=2))
    with Client(service.url) as client:
        assert gelu_on(client, "cuda").device == "cuda:1"
    assert "fallen off the bus" in service.log


def refusal(**environment):
    command = [*OPSERVE, "serve", "--port", "0", "--device", "cuda"]
    ended = subprocess.run(
        command, env=clean_environment(**environment), capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stdout) == (2, "")
    (line,) = ended.stderr.splitlines()
    return line


@pytest.mark.slow
def test_a_gpu_that_gives_wrong_answers_never_becomes_ready(machine):
    line = refusal(**machine.environment(replace=("__fmul_rn", "__fadd_rn")))
    assert line == "opserve: no usable GPU: gelu gave a wrong answer on cuda:0"


@pytest.mark.slow
def test_with_no_driver_cuda_refuses_to_start(driverless_cupy):
    assert refusal().startswith("opserve: no usable GPU: no NVIDIA driver was found; ")


@pytest.mark.slow
def test_with_no_driver_auto_logs_one_line_and_uses_the_cpu(driverless_cupy, start_server):
    service = start_server("--device", "auto")
    wait_until(lambda: service.log)
    (line,) = service.log.splitlines()
    assert "using the CPU: no NVIDIA driver was found" in line
    assert {each["device"] for each in service.workers()} == {"cpu"}
