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
from collections.abc import Sequence

import uvloop

from opserve import logs, plugins
from opserve.memory import IDLE_SECONDS, SharedMemory
from opserve.pool.base import Pool
from opserve.problems import StartError
from opserve.settings import MOST_DESCRIPTORS, Settings, is_loopback
from opserve.state import privacy
from opserve.teams import Teams
from opserve.version import VERSION
from opserve_kernels.host import release_free_memory

logger = logging.getLogger(__name__)

# Python's thread switch interval. After each system call, the event loop may wait this long for
# each busy thread to release the GIL.
_THREAD_TURN_SECONDS = 0.001
_KEYS_OR_NOT = "set OPSERVE_API_KEYS or --keys-file, or give --allow-anonymous"


def serve(settings: Settings) -> None:
    logs.start(settings.log_level)
    _raise_descriptor_limit()
    sys.setswitchinterval(_THREAD_TURN_SECONDS)
    privacy.make_new_files_private()
    stop_signals = _stop_signals(settings)
    for number in stop_signals:
        signal.signal(number, signal.default_int_handler)  # until the event loop takes over
    with _bind(settings) as listener:
        _open_state_folder(settings)
        try:
            uvloop.run(_serve(settings, listener, stop_signals))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


def _stop_signals(settings: Settings) -> list[signal.Signals]:
    """SIGHUP is one, unless it reloads a keys file, or nohup has had it ignored."""
    hangs_up = not settings.keys_file and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def _cancel_start_on_signal(stop_signals: Sequence[signal.Signals]) -> None:
    """Until the server takes over, a signal cancels this task and no other.

    KeyboardInterrupt would cancel them all, and so end the workers before they had saved the
    workspaces that they have loaded.
    """
    task = asyncio.current_task()
    assert task is not None
    for number in stop_signals:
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
        address = settings.host if ":" in settings.host else socket.gethostbyname(settings.host)
        _check_reach(settings, address)
        return socket.create_server((address, settings.port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        place = f"{settings.host} port {settings.port}"
        raise StartError(f"cannot listen on {place}: {cause}; try --host or --port") from None


def _check_reach(settings: Settings, address: str) -> None:
    address = (settings.published_host or address).strip("[]")
    if settings.needs_keys or is_loopback(address):
        return
    danger = f"other machines can reach {address}, and there is no API key"
    if not settings.allow_anonymous:
        hint = "; a container whose port is published on loopback needs --published-host 127.0.0.1"
        remedy = f"{_KEYS_OR_NOT} to let anyone call{'' if settings.published_host else hint}"
        raise StartError(f"{danger}; {remedy}")
    logger.warning("%s, so anyone may call", danger)


def _open_state_folder(settings: Settings) -> None:
    if (folder := settings.state_dir) is None:
        return
    try:
        privacy.make_private(folder)
    except OSError as error:
        raise StartError(
            f"--state-dir: cannot use {folder}: {error.strerror}; give another, or '' for none"
        ) from None
    if not (settings.needs_keys or settings.allow_anonymous) and privacy.holds_teams_data(folder):
        raise StartError(
            f"{settings.state_folder} holds teams' data, and there is no API key; {_KEYS_OR_NOT} "
            "to let anyone read and delete their ops"
        )


def _make_pool(settings: Settings, memory: SharedMemory) -> Pool:
    if settings.ray_address is None:
        from opserve.pool.local import LocalPool

        return LocalPool(settings, memory)
    if importlib.util.find_spec("ray") is None:
        raise StartError("--ray-address needs Ray; install opserve's `ray` extra")
    from opserve.cluster.pool import RayPool

    return RayPool(settings, memory)


async def _keep_freeing(memory: SharedMemory) -> None:
    """Give back the shared buffers and the heap that a burst of calls has left behind."""
    while True:
        for _ in range(IDLE_SECONDS):
            await asyncio.sleep(1)
            if memory.close_unused():
                break
        gc.collect()  # an idle Python never looks for garbage
        await asyncio.to_thread(release_free_memory)


async def _serve(
    settings: Settings, listener: socket.socket, stop_signals: Sequence[signal.Signals]
) -> None:
    teams = Teams(settings)
    if settings.keys_file:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, teams.reload)
    ops = plugins.ops_with(settings.recipes)
    memory = SharedMemory(settings)
    pool = _make_pool(settings, memory)
    _cancel_start_on_signal(stop_signals)
    starting = asyncio.create_task(pool.start())
    background = [starting, asyncio.create_task(_keep_freeing(memory))]
    try:
        await asyncio.sleep(0.01)  # the workers then start up while this process loads FastAPI
        from opserve.http.endpoint import Service
        from opserve.http.server import Server
        from opserve.store.upkeep import bring_up_to_date
        from opserve.uploads.named import put_named

        service = Service(settings, memory, pool, teams, ops)
        server = Server(service, stop_signals)
        with contextlib.closing(service.store) as store:
            await store.start()
            await put_named(store, memory, service.onnx_readers, service.folder_readers)
            await service.texts.load_tokenizers(store.contents.versions.values())
            await starting
            await bring_up_to_date(store)  # only once the pool has accepted these plug-ins
            background.append(asyncio.create_task(service.holds.keep_sweeping()))
            await service.workspaces.sweeper.sweep()
            background.append(asyncio.create_task(service.workspaces.sweeper.keep_sweeping()))
            gc.freeze()  # the objects loaded so far are permanent, so collections can skip them
            await server.serve_on(listener, lambda: _announce(settings, listener, pool))
            await service.renderers.close()
    finally:
        for task in background:
            task.cancel()
        await pool.stop()


def _describe_state(settings: Settings) -> str:
    if settings.state_folder:
        return f"its state in {settings.state_folder}"
    if settings.ray_address:
        return "no state: to store ops, give --state-dir a folder that every node mounts"
    return "no state: stored ops and workspaces end with it"


def _announce(settings: Settings, listener: socket.socket, pool: Pool) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "https" if settings.tls_cert else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    key = ' -H "Authorization: Bearer $OPSERVE_API_KEY"' if settings.needs_keys else ""
    state = _describe_state(settings)
    lines = [f"opserve {VERSION} is serving on {url} (try it at {url}/docs), and keeps {state}"]
    lines += [
        f"  {worker.id}: {worker.device}, {worker.hello.backend}, {worker.hello.description}"
        for worker in pool.workers
        if worker.hello
    ]
    lines.append(f"""curl {url}/ops/gelu{key} -d '{{"inputs": {{"x": [-1, 0, 2]}}}}'""")
    print("\n".join(lines), flush=True)
