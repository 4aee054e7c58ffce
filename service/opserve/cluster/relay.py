"""The process that is a front end's Ray driver. It maps the front end's buffers, as a local worker
does, and passes jobs on. Ray ends a driver whose cluster is gone; the front end must live on.
"""

import os
import secrets
import threading
import time
from concurrent.futures import Future
from itertools import chain
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from opserve.cluster import messages
from opserve.cluster.connection import ACTOR_OPTIONS, KEEPER, UnreachableError, connect
from opserve.cluster.keeper import Keeper
from opserve.cluster.lane import Lane
from opserve.cluster.layout import count
from opserve.problems import StartError
from opserve.worker import link
from opserve.worker.jobs import Run
from opserve.worker.parent import Parent
from opserve.workspaces.saved import SavedWorkspaces

_HEAD = "node:__internal_head__"  # the keeper lives there, since nothing outlasts the head anyway
_HUNG_SECONDS = 15


def _secret_for(plan: messages.Plan) -> bytes:
    """A new pool must accept the ids of the workspaces that the last one saved."""
    return SavedWorkspaces(plan.state_dir).secret() if plan.state_dir else secrets.token_bytes(32)


class Relay:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._tell = parent.send
        self._lanes: dict[int, Lane] = {}
        self._keeper: Any = None

    def join(self, address: str, version: str, plan: list[Any], last_cluster: str | None) -> None:
        try:
            connect(address)
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            cluster = next(node for node, is_head in count(nodes, _HEAD).items() if is_head)
            if cluster == last_cluster or KEEPER in ray.util.list_named_actors():
                keeper = self._await_keeper()
            else:
                options = {**ACTOR_OPTIONS, "num_cpus": 0, "resources": {_HEAD: 0.001}}
                kind: Any = ray.remote(Keeper).options(name=KEEPER, **options)
                keeper = kind.remote(_secret_for(messages.Plan(*plan)), messages.Plan(*plan))
            if (theirs := ray.get(keeper.version.remote())) != version:
                raise StartError(
                    f"the pool at {address} runs opserve {theirs}, and this is {version}; "
                    "give every node one version, and run `opserve stop-pool`"
                )
            secret, agreed = ray.get(keeper.join.remote())
            if differing := set(agreed.plugins) ^ set(messages.Plan(*plan).plugins):
                names = ", ".join(sorted({recipe.name for recipe in differing}))
                raise StartError(
                    f"the pool at {address} and this front end differ in the plug-in ops {names}; "
                    "give every front end the same plug-ins, or run `opserve stop-pool`"
                )
            self._keeper = keeper
            self._tell(messages.Joined(cluster, secret, agreed))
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
                keeper = ray.get_actor(KEEPER)
                ray.get(keeper.version.remote(), timeout=_HUNG_SECONDS)
                return keeper
            except ValueError:
                self._tell(messages.NotJoined("the pool has been stopped"))
            except GetTimeoutError:  # nothing else watches the keeper
                ray.kill(keeper, no_restart=False)
                self._tell(messages.NotJoined("the pool's keeper hung, and is being restarted"))
            except RayActorError:
                self._tell(messages.NotJoined("the pool's keeper is restarting"))
            time.sleep(1)

    def serve(self) -> None:
        routes = []
        for message in chain.from_iterable(iter(self._parent.receive, None)):
            match message:
                case messages.Route():
                    routes.append(message)
                case tuple() if type(message) is tuple:
                    self._pass_on(routes.pop(), link.Order._make(message))
                case link.Forget(buffer):
                    self._parent.buffers.pop(buffer, None)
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
        parent = self._parent
        parent.map_new_buffers(order.new_buffers)
        if (lane := self._lanes.get(route.lane)) and not lane.is_closed:
            job = Run._make(order.job) if type(order.job) is tuple else order.job
            lane.submit(
                order._replace(job=job), parent.views(order.inputs), parent.views(order.outputs)
            )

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
    parent = Parent()
    relay = Relay(parent)
    threading.Thread(target=relay.join, args=parent.config, daemon=True).start()
    relay.serve()
