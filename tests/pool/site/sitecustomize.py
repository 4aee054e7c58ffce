"""Faults for real workers, which load this from PYTHONPATH. tests/pool/faults.py drives it."""

import contextlib
import os
import sys
import time
import types
from pathlib import Path

FOLDER = Path(os.environ["FAULTS_FOLDER"])


def _note(journal, text):
    with (FOLDER / journal).open("a") as file:
        file.write(f"{text} {os.getpid()}\n")


def _wait_while_held(tag):
    while (FOLDER / f"hold-{tag}-{os.getpid()}").exists():
        time.sleep(0.005)


def _with_faults(compute):
    def compute_with_faults(runner, fiber, compiled, inputs, *more):
        for name in inputs:
            if name.startswith("@"):
                _note("started", name[1:])
                if name == "@poison":
                    os._exit(9)
                _wait_while_held(name[1:])
        executable = type(compiled.binding.executable)
        if executable.run.__name__ == "run":  # its module was not loaded when this was installed
            executable.run = _pausing_after_commit(executable.run)
        steps = compute(runner, fiber, compiled, inputs, *more)
        return _with_long_partials(steps) if "@wordy" in inputs else steps

    return compute_with_faults


def _with_long_partials(steps):
    """So that a few hundred are more than a socket's buffers hold."""
    try:
        while True:
            if hasattr(step := next(steps), "value"):
                _note("partial", "called")
                step.value["padding"] = " " * (1 << 16)
            yield step
    except StopIteration as end:
        return end.value
    finally:
        steps.close()
        _note("ended", "called")


def _pausing_after_commit(run):
    """While "committed" is held, a job that may no longer be stopped only lets others run."""

    def pausing_run(executable, attrs, arrays, pause, *, commit=None, **options):
        def commit_and_pause():
            has_committed.append(commit())
            if has_committed[0]:
                _note("started", "committed")
                pause[0] = is_held()
            return has_committed[0]

        def is_held():
            return (FOLDER / f"hold-committed-{os.getpid()}").exists()

        has_committed = []
        steps = run(executable, attrs, arrays, pause, commit=commit and commit_and_pause, **options)
        with contextlib.closing(steps):
            for step in steps:
                yield step
                while has_committed and is_held():
                    yield False

    return pausing_run


def _with_aging(expire):
    """While "expiry" is held, each workspace ages by an hour, once, and none expires."""
    aged = set()

    def expire_or_age(runner, waiting):
        if not (FOLDER / f"hold-expiry-{os.getpid()}").exists():
            return expire(runner, waiting)
        for workspace_id, workspace in runner.workspaces.by_id.items():
            if workspace_id not in aged:
                aged.add(workspace_id)
                workspace.last_used -= 3600
                _note("aged", workspace_id)
            elif not workspace.is_overdue:
                _note("renewed", workspace_id)
        return None

    return expire_or_age


def _counted(function, journal):
    def counted(*arguments):
        _note(journal, "called")
        _wait_while_held(journal)
        return function(*arguments)

    return counted


def _count_calls(module, name, journal=None):
    function = getattr(sys.modules[module], name)
    setattr(sys.modules[module], name, _counted(function, journal or name))


def _simulated_gpu(index):
    from tests.support.simulated_gpu import SimulatedGpu

    return SimulatedGpu()


def _on_event(event, arguments):
    """A worker imports its back end as it opens its device, by when its runner is loaded."""
    if event != "import":
        return
    if arguments[0] == "opserve_kernels.backends.llvm.backend":
        if (FOLDER / "broken").exists():
            _note("crashed", time.monotonic())
            os._exit(9)
        _note("keys", os.environ.get("OPSERVE_API_KEYS") or "none")
        if runner := sys.modules.get("opserve.worker.runner"):
            runner.Runner.compute = _with_faults(runner.Runner.compute)
            runner.Runner.expire_workspaces = _with_aging(runner.Runner.expire_workspaces)
            _count_calls("opserve.worker.executables", "GraphLowering", "lower")
            _count_calls("opserve.worker.executables", "Binding", "compile")
            if seconds := os.environ.get("FAULTS_STUCK_SECONDS"):
                sys.modules["opserve.worker.scheduler"].STUCK_SECONDS = float(seconds)
    elif arguments[0] == "opserve.http.server":  # a front end has loaded its endpoints by then
        _count_calls("opserve.calls.call", "parse_nodes")
        _count_calls("opserve.calls.prepare", "pack_structure", "outline")
    elif arguments[0] == "opserve_kernels.backends.cuda.backend":
        gpu = sys.modules["opserve_kernels.backends.cuda.gpu"] = types.ModuleType("gpu")
        gpu.Gpu = _simulated_gpu


sys.addaudithook(_on_event)
if version := os.environ.get("FAULTS_VERSION"):
    import opserve.version

    opserve.version.VERSION = version
