"""Start the pool and the front end, announce them, and stop them in turn."""

import asyncio
import contextlib
import gc
import importlib.util
import logging
import resource
import signal
import socket
import sys

import uvloop

from opserve import logs, plugins
from opserve.memory import SharedMemory
from opserve.pool.base import Pool
from opserve.problems import StartError
from opserve.settings import MOST_DESCRIPTORS, Settings, is_loopback
from opserve.teams import Teams
from opserve.tidying import keep_tidy
from opserve.version import VERSION

logger = logging.getLogger(__name__)

# Python's thread switch interval. After each system call, the event loop may wait this long for
# each busy thread to release the GIL.
_THREAD_TURN_SECONDS = 0.001


def serve(settings: Settings) -> None:
    logs.start(settings.log_level)
    _raise_descriptor_limit()
    sys.setswitchinterval(_THREAD_TURN_SECONDS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the event loop takes over
    with _bind(settings) as listener:
        try:
            uvloop.run(_serve(settings, listener))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


def _cancel_start_on_signal() -> None:
    """Until the server takes over, a signal cancels this task and no other.

    KeyboardInterrupt would cancel them all, and so end the workers before they had saved the
    workspaces that they have loaded.
    """
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())


def _raise_descriptor_limit() -> None:
    """Each connection and each shared buffer takes descriptors, and the usual 1,024 is too few."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MOST_DESCRIPTORS)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _bind(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        place = f"{settings.host} port {settings.port}"
        raise StartError(f"cannot listen on {place}: {cause}; try --host or --port") from None


def _make_pool(settings: Settings, memory: SharedMemory) -> Pool:
    if settings.ray_address is None:
        from opserve.pool.local import LocalPool

        return LocalPool(settings, memory)
    if importlib.util.find_spec("ray") is None:
        raise StartError("--ray-address needs Ray; install opserve's `ray` extra")
    from opserve.cluster.pool import RayPool

    return RayPool(settings, memory)


async def _serve(settings: Settings, listener: socket.socket) -> None:
    teams = Teams(settings)
    if settings.keys_file:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, teams.reload)
    ops = plugins.ops_with(settings.recipes)
    memory = SharedMemory(settings)
    pool = _make_pool(settings, memory)
    _cancel_start_on_signal()
    starting = asyncio.create_task(pool.start())
    background = [starting, asyncio.create_task(keep_tidy(memory))]
    try:
        await asyncio.sleep(0.01)  # the workers then start up while this process loads FastAPI
        from opserve.http.endpoint import Service
        from opserve.http.server import Server

        service = Service(settings, memory, pool, teams, ops)
        server = Server(service)
        with contextlib.closing(service.store) as store:
            await store.start()
            await service.onnx_readers.put_named_files(store, memory)
            await starting
            await service.workspaces.homes.sweep()
            background.append(asyncio.create_task(service.workspaces.homes.keep_sweeping()))
            gc.freeze()  # the objects loaded so far are permanent, so collections can skip them
            await server.serve_on(listener, lambda: _announce(settings, listener, pool))
    finally:
        for task in background:
            task.cancel()
        await pool.stop()


def _announce(settings: Settings, listener: socket.socket, pool: Pool) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "https" if settings.tls_cert else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    if not is_loopback(settings.host) and not settings.needs_keys:
        logger.warning(
            "listening on %s with no API key, so anyone who can reach it may use it; "
            "set OPSERVE_API_KEYS or --keys-file",
            settings.host,
        )
    key = ' -H "Authorization: Bearer $OPSERVE_API_KEY"' if settings.needs_keys else ""
    lines = [f"opserve {VERSION} is serving on {url} (try it at {url}/docs)"]
    lines += [
        f"  {worker.id}: {worker.device}, {worker.hello.backend}, {worker.hello.description}"
        for worker in pool.workers
        if worker.hello
    ]
    lines.append(f"""curl {url}/ops/gelu{key} -d '{{"inputs": {{"x": [-1, 0, 2]}}}}'""")
    print("\n".join(lines), flush=True)
