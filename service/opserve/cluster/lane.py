"""The relay's way to one life of one worker. Copies happen on its two threads, and overlap."""

import contextlib
import pickle
import secrets
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any

import numpy as np
import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError, RayTaskError

from opserve.cluster import messages
from opserve.cluster.actor import Order, Results
from opserve.worker.jobs import Answer, Job
from opserve_kernels.dtypes import DTYPE_NAMES, HostArray

Arrays = Mapping[str, HostArray]

_FULL = (ObjectStoreFullError, OutOfDiskError, MemoryError)


class Lane:
    def __init__(self, opening: messages.Open, tell: Callable[[object], None]) -> None:
        self.is_closed = False
        self._number, self._worker, self._incarnation = opening
        self._tell = tell
        self._actor: Any = None
        self._prefix = secrets.token_hex(8)  # other front ends number their jobs too
        self._unsent: SimpleQueue[tuple[messages.Route, Job, Arrays, Arrays] | None] = SimpleQueue()
        self._unanswered: SimpleQueue[tuple[Any, Arrays] | None] = SimpleQueue()
        # Held while the front end's memory is in use, which must be over before Closed is sent.
        self._reading, self._writing = threading.Lock(), threading.Lock()
        for work in (self._send_jobs, self._receive_answers):
            threading.Thread(target=self._until_broken, args=(work,), daemon=True).start()

    def submit(self, route: messages.Route, job: Job, inputs: Arrays, outputs: Arrays) -> None:
        self._unsent.put((route, job, inputs, outputs))

    def stop(self, job: int) -> None:
        with contextlib.suppress(RayError):
            self._actor.stop.remote(f"{self._prefix}-{job}")

    def close(self) -> None:
        with self._reading, self._writing:
            if not self.is_closed:
                self.is_closed = True
                self._tell(messages.Closed(self._number))
        self._unsent.put(None)
        self._unanswered.put(None)

    def _until_broken(self, work: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(RayError, ValueError):  # the latter: no actor has that name
                work()
        finally:
            self.close()

    def _send_jobs(self) -> None:
        self._actor = ray.get_actor(self._worker)
        if ray.get(self._actor.pulse.remote()).incarnation != self._incarnation:
            return
        self._tell(messages.Opened(self._number))
        while self._send(self._unsent.get()):
            pass

    def _send(self, unsent: tuple[messages.Route, Job, Arrays, Arrays] | None) -> bool:
        with self._reading:
            if unsent is None or self.is_closed:
                return False
            route, job, inputs, outputs = unsent
            dtypes = {key: DTYPE_NAMES[a.dtype] for key, a in inputs.items()}
            wanted = {key: (a.size, DTYPE_NAMES[a.dtype]) for key, a in outputs.items()}
            name = f"{self._prefix}-{route.job}"
            order = pickle.dumps(Order(self._incarnation, name, route.cost, job, dtypes, wanted))
            tensors = [[array.view(np.uint8) for array in inputs.values()]] if inputs else []
            try:
                reply = self._actor.run.remote(order, *tensors)
            except _FULL:
                reply = None
        self._unanswered.put((reply, outputs))
        return True

    def _receive_answers(self) -> None:
        while self._receive(self._unanswered.get()):
            pass

    def _receive(self, unanswered: tuple[Any, Arrays] | None) -> bool:
        results = unanswered and _await_results(unanswered[0])
        with self._writing:
            if unanswered is None or results is None or self.is_closed:
                return False
            answer, computed = results
            for key, data in computed.items():
                unanswered[1][key].view(np.uint8)[:] = data
            self._tell(messages.Answered(self._number, answer))
        return True


def _await_results(reply: Any) -> Results | None:
    """A call that fails by itself must not close the lane, or it would be taken for a death."""
    try:
        if reply is not None:
            results: Results | None = ray.get(reply)
            return results
    except _FULL:
        pass
    except RayTaskError as error:
        return Answer(("internal", str(error), {})), {}
    detail = "a node's memory or Ray object store has too little room for this call"
    return Answer(("out_of_memory", detail, {})), {}
