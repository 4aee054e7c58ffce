"""The relay's connection to one incarnation of a worker. Its two threads copy tensors both ways."""

import contextlib
import pickle
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError, RayTaskError

from opserve.cluster import messages
from opserve.cluster.actor import ActorCall, JobName, Results
from opserve.protocol.jobs import Answer
from opserve.protocol.link import Order, PartsRead
from opserve_kernels.dtypes import DTYPE_NAMES, HostArray

Arrays = Mapping[str, HostArray]

_FULL = (ObjectStoreFullError, OutOfDiskError, MemoryError)


class _Unsent(NamedTuple):
    order: Order
    inputs: Arrays
    outputs: Arrays


class _Finished(NamedTuple):
    number: int
    reply: Future[Results | None]
    outputs: Arrays


class Channel:
    def __init__(self, opening: messages.Open, notify: Callable[[object], None]) -> None:
        self.is_closed = False
        self._number, self._worker, self._incarnation, self._sender = opening
        self._notify = notify
        self._actor: Any = None
        self._unsent: SimpleQueue[_Unsent | None] = SimpleQueue()
        self._finished: SimpleQueue[_Finished | None] = SimpleQueue()
        # Held while the front end's memory is in use, which must be over before Closed is sent.
        self._reading, self._writing = threading.Lock(), threading.Lock()
        for work in (self._send_jobs, self._receive_answers):
            threading.Thread(target=self._until_broken, args=(work,), daemon=True).start()

    def submit(self, order: Order, inputs: Arrays, outputs: Arrays) -> None:
        self._unsent.put(_Unsent(order, inputs, outputs))

    def _name(self, job: int) -> JobName:
        return self._sender, self._number, job

    def stop(self, job: int) -> None:
        with contextlib.suppress(RayError):
            self._actor.stop.remote(self._name(job))

    def report(self, read: PartsRead) -> None:
        with contextlib.suppress(RayError):
            self._actor.mark_read.remote(self._name(read.number), read.total)

    def close(self) -> None:
        with self._reading, self._writing:
            if not self.is_closed:
                self.is_closed = True
                self._notify(messages.Closed(self._number))
        self._unsent.put(None)
        self._finished.put(None)

    def _until_broken(self, work: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(RayError, ValueError):  # the latter: no actor has that name
                work()
        finally:
            self.close()

    def _send_jobs(self) -> None:
        self._actor = ray.get_actor(self._worker)
        if ray.get(self._actor.heartbeat.remote()).incarnation != self._incarnation:
            return
        self._notify(messages.Opened(self._number))
        while self._send(self._unsent.get()):
            pass

    def _send(self, unsent: _Unsent | None) -> bool:
        with self._reading:
            if unsent is None or self.is_closed:
                return False
            (number, team, cost, job, *_), inputs, outputs = unsent
            dtypes = {key: DTYPE_NAMES[a.dtype] for key, a in inputs.items()}
            wanted = {key: (a.size, DTYPE_NAMES[a.dtype]) for key, a in outputs.items()}
            order = pickle.dumps(
                ActorCall(self._incarnation, self._name(number), team, cost, job, dtypes, wanted)
            )
            tensors = [[array.view(np.uint8) for array in inputs.values()]] if inputs else []
            try:
                reply = self._actor.run.remote(order, *tensors).future()
            except _FULL as error:
                (reply := Future()).set_exception(error)
        self._expect(number, reply, outputs)
        return True

    def _expect(self, number: int, reply: Future[Results | None], outputs: Arrays) -> None:
        reply.add_done_callback(lambda done: self._finished.put(_Finished(number, done, outputs)))

    def _receive_answers(self) -> None:
        while self._receive(self._finished.get()):
            pass

    def _receive(self, finished: _Finished | None) -> bool:
        results = finished and _results_of(finished.reply)
        with self._writing:
            if finished is None or results is None or self.is_closed:
                return False
            (number, _, outputs), (parts, answer, computed) = finished, results
            for part in parts:
                self._notify(messages.SentPart(self._number, part))
            if answer is None:
                self._expect(
                    number, self._actor.resume.remote(self._name(number)).future(), outputs
                )
                return True
            for key, data in computed.items():
                outputs[key].view(np.uint8)[:] = data
            self._notify(messages.Answered(self._number, number, answer))
        return True


def _results_of(reply: Future[Results | None]) -> Results | None:
    """Turn a failure of this one call into an answer. Raising would close the channel, which the
    front end takes to mean that the worker has died."""
    try:
        return reply.result()
    except _FULL:
        pass
    except RayTaskError as error:
        return [], Answer(("internal", str(error), {})), {}
    detail = "a node's memory or Ray object store has too little room for this call"
    return [], Answer(("out_of_memory", detail, {})), {}
