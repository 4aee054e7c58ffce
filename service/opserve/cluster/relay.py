"""The process that is a front end's Ray driver. It maps the front end's buffers, as a local worker
does, and passes jobs on. Ray ends a driver whose cluster is gone; the front end must live on.
"""

import json
import mmap
import os
import pickle
import secrets
import socket
import sys
import threading
import time
from concurrent.futures import Future
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from opserve.cluster import messages
from opserve.cluster.connection import ACTOR_OPTIONS, KEEPER, UnreachableError, connect
from opserve.cluster.keeper import Keeper
from opserve.cluster.lane import Lane
from opserve.cluster.layout import count
from opserve.problems import StartError
from opserve.worker import link
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray

_HEAD = "node:__internal_head__"  # the keeper lives there, since nothing outlasts the head anyway


class Relay:
    def __init__(self, orders: socket.socket, descriptors: socket.socket) -> None:
        self._orders = orders
        self._descriptors = descriptors
        self._telling = threading.Lock()
        self._buffers: dict[int, HostArray] = {}
        self._lanes: dict[int, Lane] = {}
        self._keeper: Any = None

    def _tell(self, message: object) -> None:
        with self._telling:
            try:
                self._orders.sendall(link.frame(message))
            except OSError:  # the front end is gone
                os._exit(0)

    def join(self, address: str, version: str, plan: list[Any], last_cluster: str | None) -> None:
        try:
            connect(address)
            cluster = max(count(ray.nodes(), _HEAD).items(), key=lambda node: node[1])[0]
            if cluster == last_cluster:
                keeper = self._await_keeper()
            else:
                options = {**ACTOR_OPTIONS, "num_cpus": 0, "resources": {_HEAD: 0.001}}
                kind: Any = ray.remote(Keeper).options(name=KEEPER, **options)
                keeper = kind.remote(secrets.token_bytes(32), messages.Plan(*plan))
            if (theirs := ray.get(keeper.version.remote())) != version:
                raise StartError(
                    f"the pool at {address} runs opserve {theirs}, and this is {version}; "
                    "give every node one version, and run `opserve stop-pool`"
                )
            self._keeper = keeper
            self._tell(messages.Joined(cluster, *ray.get(keeper.join.remote())))
            return
        except StartError as error:
            self._tell(messages.NotJoined(str(error), not isinstance(error, UnreachableError)))
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2]
            self._tell(messages.NotJoined(f"the pool at {address} did not start: {cause}"))
        os._exit(1)

    def _await_keeper(self) -> Any:
        """A pool that was stopped on purpose stays stopped, until a new front end starts one."""
        while True:
            try:
                return ray.get_actor(KEEPER)
            except ValueError:
                self._tell(messages.NotJoined("the pool has been stopped"))
                time.sleep(1)

    def serve(self) -> None:
        stream = self._orders.makefile("rb")

        def read() -> Any:
            if not (header := stream.read(link.LENGTH.size)):
                raise ConnectionError
            return pickle.loads(stream.read(*link.LENGTH.unpack(header)))

        routes = []
        while True:
            match message := read():
                case messages.Route():
                    routes.append(message)
                case link.Order():
                    self._pass_on(routes.pop(), message)
                case link.Forget(buffer):
                    self._buffers.pop(buffer, None)
                case messages.Ask():
                    self._ask(message)
                case messages.Open(number):
                    self._lanes = {n: lane for n, lane in self._lanes.items() if not lane.is_closed}
                    self._lanes[number] = Lane(message, self._tell)
                case messages.Stop(number, job) if number in self._lanes:
                    self._lanes[number].stop(job)
                case messages.Close(number) if number in self._lanes:  # it waits for any copy
                    threading.Thread(target=self._lanes[number].close, daemon=True).start()

    def _pass_on(self, route: messages.Route, order: link.Order) -> None:
        for batch in order.new_buffers:
            _, descriptors, _, _ = socket.recv_fds(self._descriptors, 1, len(batch))
            for (number, size), descriptor in zip(batch, descriptors, strict=True):
                self._buffers[number] = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
                os.close(descriptor)
        if (lane := self._lanes.get(route.lane)) and not lane.is_closed:
            inputs = {name: self._view(*place) for name, place in order.inputs.items()}
            outputs = {name: self._view(*place) for name, place in order.outputs.items()}
            lane.submit(route, order.job, inputs, outputs)

    def _view(self, buffer: int, offset: int, size: int, dtype: str) -> HostArray:
        memory = self._buffers[buffer] if size else None
        return np.ndarray(size, NUMPY_DTYPES[dtype], memory, offset)

    def _ask(self, ask: messages.Ask) -> None:
        def pass_back(reply: Future[object]) -> None:
            has_failed = reply.exception() is not None
            self._tell(messages.Told(ask.number, has_failed or reply.result(), has_failed))

        try:
            reply = getattr(self._keeper, ask.method).remote(*ask.arguments)
        except RayError:
            self._tell(messages.Told(ask.number, None, has_failed=True))
        else:
            reply.future().add_done_callback(pass_back)


if __name__ == "__main__":
    orders, descriptors, config = map(json.loads, sys.argv[1:])
    relay = Relay(socket.socket(fileno=orders), socket.socket(fileno=descriptors))
    threading.Thread(target=relay.join, args=config, daemon=True).start()
    try:
        relay.serve()
    except ConnectionError:
        os._exit(0)
