"""The front end's queues and pools, by themselves. Their work is counted, not timed."""

import asyncio
import threading
from collections import defaultdict

import pytest

from opserve.memory import SMALLEST_BUFFER, Lease, SharedMemory
from opserve.offload import run_work
from opserve.pool.handle import WINDOW, WorkerHandle
from opserve.pool.ticket import Placement, Ticket
from opserve.protocol.jobs import Answer, Tally
from opserve.settings import Settings
from opserve_client.wire import json_codec


@pytest.fixture
def shared(monkeypatch):
    memory = SharedMemory(Settings(max_inflight_bytes="1GiB"))
    yield memory
    monkeypatch.setattr("opserve.memory.IDLE_SECONDS", -1)
    memory.close_unused()
    assert memory.mapped == 0


class RecordingWorker(WorkerHandle):
    def transmit(self, ticket):
        self.transmitted.append(ticket)

    def stop(self, ticket):
        pass

    report = stop


def test_withdrawing_tickets_searches_no_queue_and_keeps_the_order(monkeypatch):
    async def main():
        worker, compared = RecordingWorker("cpu-0", "cpu", defaultdict(float)), []
        worker.transmitted = []
        tickets = [Ticket(Tally(""), Placement(), cost=1.0) for _ in range(WINDOW + 1000)]
        for ticket in tickets:
            worker.accept(ticket)
        assert worker.transmitted == tickets[:WINDOW]
        kept = tickets[:WINDOW] + tickets[WINDOW::10]
        with monkeypatch.context() as patch:
            patch.setattr(Ticket, "__eq__", lambda a, b: compared.append(1) or a is b)
            for ticket in 2 * list(set(tickets) - set(kept)):
                worker.withdraw(ticket)
        assert not compared
        assert worker.jobs == worker.load == WINDOW + 100
        while worker.sent:
            worker.receive(next(iter(worker.sent)), Answer())
        assert worker.transmitted == kept

    asyncio.run(main())


def test_a_calls_buffers_grow_slowly_with_its_tensors_and_each_is_found(shared):
    lease = Lease(shared)
    blocks = [lease.take(33 << 10) for _ in range(300)]
    arrays = [lease.empty("uint8", (33 << 10,)) for _ in range(100)]
    assert len(lease.buffers) < 20
    charged, places = lease.charged, {lease.share(array)[:2] for array in arrays}
    assert lease.charged == charged  # so none was copied
    assert len(places | {block[:2] for block in blocks}) == 400
    lease.release()


def test_a_burst_of_calls_leaves_few_idle_buffers(shared):
    leases = [Lease(shared) for _ in range(300)]
    for lease in leases:
        lease.take(1)
    for lease in leases:
        lease.release()
    assert shared.mapped == 256 * SMALLEST_BUFFER


def test_a_short_bodys_objects_count_against_the_budget(shared):
    lease = Lease(shared)
    json_codec.decode(memoryview(b'{"a": [%s0]}' % (b"[]," * 20_000)), "inputs", lease)
    assert shared.inflight > 20_000 * 56
    lease.release()


def test_one_keys_decoding_does_not_queue_behind_anothers(shared):
    busy, other, may_end = Lease(shared), Lease(shared), threading.Event()
    busy.owner, other.owner = "busy", "other"

    async def main():
        held = asyncio.gather(*(run_work(busy, may_end.wait, is_long=True) for _ in range(8)))
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(run_work(other, lambda: "done", is_long=True), 10)
        finally:
            may_end.set()
            await held

    assert asyncio.run(main()) == "done"
