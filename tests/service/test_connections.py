"""What happens below the application: silence, disconnects, pipelining and TLS."""

import contextlib
import json
import socket
import ssl
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import trustme

from opserve_client import Client, ConnectionFailedError
from tests.pool.faults import wait_for_jobs
from tests.support.server import Server, wait_until
from tests.support.wire import STREAM, head, ipc, raw_connection, raw_reply, whole_table

BODY = b'{"inputs": {"x": [2]}}'
CALL = head("/ops/scale", len(BODY)) + BODY
ARROW = f"content-type: {STREAM}"


@pytest.fixture(scope="module")
def impatient():
    with Server("--client-timeout", 1, "--cpu-workers", 1) as server:
        yield server


def large_call(value, size=6 << 20):
    body = ipc(whole_table({"x": np.full(size, value, "f4")}))
    return head("/ops/scale", len(body), ARROW) + body


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def test_silence_in_a_request_gets_a_408(impatient):
    chunked = b"POST /ops/gelu HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n"
    beginnings = [b"", CALL[:20], CALL[:-5], head("/ops/gelu", 1 << 20) + bytes(300_000), chunked]
    with contextlib.ExitStack() as stack:
        for connection in [stack.enter_context(raw_connection(impatient, b)) for b in beginnings]:
            status, _, body = raw_reply(connection)
            assert (status, json.loads(body)["code"]) == (408, "slow_client")
            assert is_closed(connection)
    wait_until(lambda: impatient.metric("opserve_inflight_bytes") == 0)


def test_headers_that_trickle_for_ever_are_cut_off(impatient):
    with raw_connection(impatient, b"POST /ops/gelu HTTP/1.1\r\n") as connection:
        connection.settimeout(0.1)
        for _ in range(200):
            with contextlib.suppress(TimeoutError):
                reply = connection.recv(20)
                break
            connection.sendall(b"a: b\r\n")
    assert reply.startswith(b"HTTP/1.1 408")


def test_a_large_body_that_trickles_is_cut_off(impatient):
    with raw_connection(impatient, head("/ops/gelu", 32 << 20)) as connection:
        connection.settimeout(0.1)
        for _ in range(100):
            with contextlib.suppress(TimeoutError):
                connection.recv(1, socket.MSG_PEEK)
                break
            connection.sendall(b" ")
        status, _, body = raw_reply(connection)
    assert (status, b"--transfer-timeout" in body) == (408, True)


@pytest.mark.slow
def test_a_slow_but_steady_client_is_served(impatient):
    def status_if_steady():
        times = [time.monotonic()]
        with raw_connection(impatient, CALL[:-8]) as connection:
            for byte in CALL[-8:]:
                time.sleep(0.25)
                connection.sendall(bytes([byte]))
                times.append(time.monotonic())
                if times[-1] - times[-2] > 0.6:  # a busy machine has kept this client silent
                    return None
            return raw_reply(connection)[0]

    assert wait_until(status_if_steady, 120) == 200


def test_a_client_that_stops_reading_is_cut_off(impatient):
    def cut_off():
        return impatient.metric("opserve_requests_total", op="scale", status=408)

    before = cut_off()
    with raw_connection(impatient, large_call(1)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: cut_off() == before + 1)
        wait_until(lambda: impatient.metric("opserve_inflight_bytes") == 0)


def test_a_reply_that_is_read_late_holds_no_other_calls_bytes(server, ops):
    with raw_connection(server, large_call(1)) as connection:
        connection.recv(1, socket.MSG_PEEK)
        for value in (2, 3):
            assert ops.scale(np.full(6 << 20, value, "f4"))[-1] == value
        _, _, body = raw_reply(connection)
    assert body.count(np.ones(1 << 10, "f4").tobytes()) == 6 << 10


def test_concurrent_calls_of_one_size_each_get_their_own_bytes(ops):
    def call(value):
        return np.unique(ops.scale(np.full(300_001, value, "f4"))).tolist()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(64))) == [[value] for value in range(64)]


def test_a_disconnect_at_any_point_frees_the_calls_memory(server):
    request = large_call(1, 1 << 20)
    for length in (10, 200, 100_000, len(request) - 1, len(request)):
        with raw_connection(server, request[:length]):
            pass
    wait_until(lambda: server.metric("opserve_inflight_bytes") == 0)
    assert "Traceback" not in server.log


def test_pipelined_requests_are_answered_in_order(server):
    last = head("/ops/nothing", 0, "connection: close")
    with raw_connection(server) as connection, ThreadPoolExecutor(1) as thread:
        thread.submit(connection.sendall, CALL + large_call(0, 200_000) + CALL + last)
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"200", b"200", b"404"]
    assert [b'"data":[2.0]' in reply for reply in replies] == [True, False, True, False]


def test_the_body_is_asked_for_when_the_client_waits(server):
    with raw_connection(
        server, head("/ops/scale", len(BODY), "expect: 100-continue")
    ) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert raw_reply(connection)[0] == 200
        connection.sendall(CALL)
        assert raw_reply(connection)[0] == 200


def test_an_offer_of_http2_is_declined_and_the_body_kept(server):
    offer = head("/ops/scale", len(BODY), "connection: Upgrade, HTTP2-Settings", "upgrade: h2c")
    with raw_connection(server, offer + BODY) as connection:
        assert json.loads(raw_reply(connection)[2])["outputs"]["out"]["data"] == [2]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 not http\r\n\r\n", 400),
        (head("/ops/gelu", -1), 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.1\r\nlong: " + b"a" * 70_000, 413),
    ],
    ids=["not http", "length", "tunnel", "long header"],
)
def test_what_is_not_a_request_gets_a_problem(server, sent, status):
    with raw_connection(server, sent) as connection:
        got, headers, _ = raw_reply(connection)
    assert (got, headers["content-type"]) == (status, "application/problem+json")


def test_stray_bytes_after_a_whole_request_leave_it_its_own_reply(server):
    with raw_connection(server, CALL + b"\0") as connection:
        assert raw_reply(connection)[0] == 200
        assert is_closed(connection)


def test_a_chunked_body_that_breaks_off_changes_nothing(server, ops):
    with ops.workspace() as workspace:
        start = f"POST /workspaces/{workspace.id}/tensors HTTP/1.1\r\ntransfer-encoding: chunked"
        with raw_connection(
            server, b"%s\r\n\r\n%x\r\n%s\r\nzz" % (start.encode(), len(BODY), BODY)
        ) as connection:
            assert raw_reply(connection)[0] == 400
        assert workspace.describe()["version"] == 0


@pytest.mark.slow
def test_an_idle_connection_outlasts_the_client_timeout(impatient):
    padded = head("/ops/scale", "0" * 5000 + str(len(BODY))) + BODY
    with raw_connection(impatient, padded) as connection:
        assert raw_reply(connection)[0] == 200
        time.sleep(1.6)
        connection.sendall(CALL)
        assert raw_reply(connection)[0] == 200


def test_a_caller_that_leaves_is_noticed_while_its_job_waits(server, space):
    def left():
        return server.metric("opserve_requests_total", op="scale", status=499)

    with space.busy():
        for count, padding in enumerate((0, 70_000, 2_000_000), int(left()) + 1):
            start = head(f"/ops/scale?workspace={space.id}", len(BODY) + padding)
            with raw_connection(server, start + BODY + b" " * padding):
                wait_for_jobs(server, 2)
            wait_until(lambda: left() == count)  # noqa: B023
            wait_for_jobs(server, 1)


@pytest.mark.slow
def test_tls(start_server, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    files = "--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"
    server = start_server(*files, "--max-connections", 16, "--client-timeout", 600)
    assert server.url.startswith("https://")
    with contextlib.ExitStack() as stack:  # those that never shake hands count too
        silent = [stack.enter_context(raw_connection(server)) for _ in range(17)]
        assert is_closed(silent[0])
        with Client(server.url, verify=trusting, retries=0) as ops:
            assert ops.scale(1, scale=2) == 2
            for _ in range(20):  # and those that fail to are forgotten
                with raw_connection(server, CALL) as plain:
                    plain.makefile("rb").read()
    x = np.arange(3 << 20, dtype="f4")
    with Client(server.url, verify=trusting) as ops:
        for factor in (2, 4):
            assert np.array_equal(ops.scale(x, scale=factor), factor * x)
    front = psutil.Process(server.process.pid)
    before = front.memory_info()
    with (
        raw_connection(server) as plain,
        trusting.wrap_socket(plain, server_hostname="127.0.0.1") as waiting,
    ):
        waiting.sendall(large_call(1, 16 << 20))
        assert waiting.recv(12) == b"HTTP/1.1 200"
        after = front.memory_info()  # which has no encrypted copy of the 64 MiB
        assert (after.rss - after.shared) - (before.rss - before.shared) < 32 << 20
    unread = urllib.request.Request(f"{server.url}/ops/nothing", x.tobytes())
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(unread, context=trusting)
    with Client(server.url, retries=0) as ops, pytest.raises(ConnectionFailedError, match="CERTIF"):
        ops.gelu(1)
    server.process.terminate()
    assert (server.process.wait(60), "Traceback" in server.log) == (0, False)
    assert '"error"' not in server.log  # as when the stop waits for a connection that has gone


def test_a_bad_path_with_a_long_body_is_refused_quietly(server):
    with raw_connection(server, head("/ops/gelü", 70_000).ljust(1 << 16)) as connection:
        assert raw_reply(connection)[0] == 400
    server.wait_for_log(server.http.get("/ops").headers["x-request-id"])
    assert "AttributeError" not in server.log
