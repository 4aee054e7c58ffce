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
from opserve.cluster.channel import Channel
from opserve.cluster.connection import ACTOR_OPTIONS, KEEPER, UnreachableError, connect
from opserve.cluster.keeper import Keeper
from opserve.cluster.placement import count
from opserve.problems import StartError
from opserve.protocol import link
from opserve.protocol.jobs import Run
from opserve.state.saved_workspaces import SavedWorkspaces
from opserve.worker.parent import Parent

_HEAD = "node:__internal_head__"  # the keeper lives there, since nothing outlasts the head anyway
_HUNG_SECONDS = 15


def _secret_for(settings: messages.PoolSettings) -> bytes:
    """The secret for a new pool, which must accept the ids of the saved workspaces."""
    return (
        SavedWorkspaces(settings.state_dir).secret()
        if settings.state_dir
        else secrets.token_bytes(32)
    )


class Relay:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._notify = parent.send
        self._channels: dict[int, Channel] = {}
        self._keeper: Any = None

    def join(
        self, address: str, version: str, settings: list[Any], last_cluster: str | None
    ) -> None:
        try:
            connect(address)
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            cluster = next(node for node, is_head in count(nodes, _HEAD).items() if is_head)
            if cluster == last_cluster or KEEPER in ray.util.list_named_actors():
                keeper = self._await_keeper()
            else:
                options = {**ACTOR_OPTIONS, "num_cpus": 0, "resources": {_HEAD: 0.001}}
                kind: Any = ray.remote(Keeper).options(name=KEEPER, **options)
                keeper = kind.remote(
                    _secret_for(messages.PoolSettings(*settings)), messages.PoolSettings(*settings)
                )
            if (theirs := ray.get(keeper.version.remote())) != version:
                raise StartError(
                    f"the pool at {address} runs opserve {theirs}, and this is {version}; "
                    "give every node one version, and run `opserve stop-pool`"
                )
            secret, agreed = ray.get(keeper.join.remote())
            if differing := set(agreed.plugins) ^ set(messages.PoolSettings(*settings).plugins):
                names = ", ".join(sorted({recipe.name for recipe in differing}))
                raise StartError(
                    f"the pool at {address} and this front end differ in the plug-in ops {names}; "
                    "give every front end the same plug-ins, or run `opserve stop-pool`"
                )
            self._keeper = keeper
            self._notify(messages.Joined(cluster, secret, agreed))
            return
        except StartError as error:
            self._notify(messages.NotJoined(str(error), not isinstance(error, UnreachableError)))
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2]
            self._notify(messages.NotJoined(f"the pool at {address} did not start: {cause}"))
        os._exit(1)

    def _await_keeper(self) -> Any:
        """A pool that was stopped on purpose stays stopped, until a new front end starts one."""
        while True:
            try:
                keeper = ray.get_actor(KEEPER)
                ray.get(keeper.version.remote(), timeout=_HUNG_SECONDS)
                return keeper
            except ValueError:
                self._notify(messages.NotJoined("the pool has been stopped"))
            except GetTimeoutError:  # nothing else watches the keeper
                ray.kill(keeper, no_restart=False)
                self._notify(messages.NotJoined("the pool's keeper hung, and is being restarted"))
            except RayActorError:
                self._notify(messages.NotJoined("the pool's keeper is restarting"))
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
                case messages.KeeperCall():
                    self._ask(message)
                case messages.Open(number):
                    self._channels = {
                        n: channel for n, channel in self._channels.items() if not channel.is_closed
                    }
                    self._channels[number] = Channel(message, self._notify)
                case messages.StopJob(number, job) if number in self._channels:
                    self._channels[number].stop(job)
                case messages.ReportRead(number, read) if number in self._channels:
                    self._channels[number].report(read)
                case messages.Close(number) if number in self._channels:  # it waits for any copy
                    threading.Thread(target=self._channels[number].close, daemon=True).start()

    def _pass_on(self, route: messages.Route, order: link.Order) -> None:
        parent = self._parent
        parent.map_new_buffers(order.new_buffers)
        if (channel := self._channels.get(route.channel)) and not channel.is_closed:
            job = Run._make(order.job) if type(order.job) is tuple else order.job
            channel.submit(
                order._replace(job=job), parent.views(order.inputs), parent.views(order.outputs)
            )

    def _ask(self, ask: messages.KeeperCall) -> None:
        def pass_back(reply: Future[object]) -> None:
            has_failed = reply.exception() is not None
            self._notify(messages.KeeperReply(ask.number, has_failed or reply.result(), has_failed))

        try:
            reply = getattr(self._keeper, ask.method).remote(*ask.arguments)
        except RayError:
            self._notify(messages.KeeperReply(ask.number, None, has_failed=True))
        else:
            reply.future().add_done_callback(pass_back)


if __name__ == "__main__":
    parent = Parent()
    relay = Relay(parent)
    threading.Thread(target=relay.join, args=parent.config, daemon=True).start()
    relay.serve()
