"""Train a stored text model on a data file, and store the result if it is no worse.

DATA is CSV, TSV, JSON Lines or Parquet. Its columns choose what is made:

  query, passage, and perhaps negative    an embedder
  text, label                             a classifier
  query, passage, label (from 0 to 1)     a reranker
  messages, or prompt and completion      a chat model

A tenth of the rows is held out, and scored before and after. If the run is broken off, the same
command resumes it.

examples:
  opserve tune minilm reviews.csv --as sentiment --column text=review
  opserve tune smol chats.jsonl --as helper --lora 16 --plot loss.png
"""

import argparse
import contextlib
import hashlib
import importlib.util
import math
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opserve.cli import remote
from opserve.cli.tuning.data import ROLES, Data, key_of, read_data, split
from opserve.cli.tuning.fitting import Fitting, Settings, batches_of, most_tokens
from opserve.cli.tuning.heads import with_new_head
from opserve.cli.tuning.tasks import TASKS, Task
from opserve.problems import CommandError
from opserve.store.records import check_op_name
from opserve_client import Client, InvalidRequestError, OpserveError, Workspace
from opserve_client._clients import DEFAULT_URL
from opserve_client._training.publishing import base_of_adapter

_LORA_RATE = 5e-4
_IDLE_SECONDS = 3600  # after which the workspace of a run that was killed is deleted
_SHOWN_LABELS = 12
_SAVED, _WORKSPACE = "run.safetensors", "workspace"


def _from(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"expected a number from {least:g}, got {text}")
        return value

    return number


def _column(text: str) -> tuple[str, str]:
    role, _, column = text.partition("=")
    if (role := role.strip().lower()) not in ROLES or not column.strip():
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(ROLES)}, = and a column")
    return role, column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, _from(1, int)
    add("base", metavar="BASE", help="a stored text model")
    add("data", metavar="DATA", type=Path, help="the file to learn from")
    add("--as", dest="name", metavar="NAME", required=True, help="the name to store the result by")
    add("--epochs", type=count, metavar="N", help="passes over the data (default: 3; 2 for chat)")
    add("--batch-size", type=count, metavar="N", help="rows in a step (default: 32; 8 for chat)")
    text = "at its peak (default: 5e-5; 1e-4 for a classifier; 5e-4 with LoRA)"
    add("--learning-rate", type=_from(0, float), metavar="RATE", help=text)
    text = "train LoRA of this rank, or with 0 every weight (default: 0; 8 for chat)"
    add("--lora", type=_from(0, int), metavar="RANK", help=text)
    add("--seed", type=_from(0, int), default=0, help="of the split, the order and the dropout")
    add("--truncate", action="store_true", default=None, help="cut texts that are too long")
    text = "take a column by another name, as in text=review"
    add("--column", type=_column, action="append", default=[], metavar="ROLE=NAME", help=text)
    text = "take a value such as NA as it is, and not for a missing one"
    add("--literal", action="append", default=[], metavar="VALUE", help=text)
    add("--plot", type=Path, metavar="FILE", help="draw the loss, as a PNG, SVG or PDF")
    add("--force", action="store_true", help="store the result even if it got worse")
    text = "the time between checkpoints (default: 30, or more if they are slow)"
    add("--save-seconds", type=_from(0, float), default=30, metavar="SECONDS", help=text)
    remote.add_url_flag(parser, DEFAULT_URL)


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib: pip install 'opserve[plot]'")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise CommandError(
            f"--plot: expected a .png, .svg or .pdf in a folder that exists, got {path}"
        )


def _plot(path: Path, losses: Sequence[float], title: str) -> None:
    from matplotlib.figure import Figure

    figure, window = Figure(figsize=(7, 4), layout="constrained"), max(1, len(losses) // 20)
    axes, steps = figure.subplots(), np.arange(1, len(losses) + 1)
    axes.plot(steps, losses, alpha=0.3, label="each step")
    means = [np.mean(losses[max(0, step - window) : step]) for step in steps.tolist()]
    axes.plot(steps, means, color="C0", label=f"mean of {window}")
    axes.set(xlabel="step", ylabel="training loss", title=title)
    axes.legend()
    figure.savefig(path, dpi=120)


def _new_labels(base: dict[str, Any], data: Data) -> list[str] | None:
    """Those of the head that the base needs, unless it has the right one."""
    name, text = base["name"], base.get("text")
    if text is None:
        raise CommandError(f"{name}: expected a text model, stored from a Hugging Face folder")
    beneath = base_of_adapter(base)
    if data.kind in ("embedder", "chat model"):
        if text["kind"] != (wanted := "embedder" if data.kind == "embedder" else "language model"):
            raise CommandError(
                f"{name}: these columns tune a stored {wanted}, got a {text['kind']}"
            )
        return None
    counts = Counter(str(example.label) for example in data.examples)
    labels = sorted(counts, key=_natural) if data.kind == "classifier" else ["LABEL_0"]
    if data.kind == "classifier":
        listed = ", ".join(f"{label!r} {n}" for label, n in counts.most_common(_SHOWN_LABELS))
        print(f"{len(labels)} labels: {listed}{', …' * (len(labels) > _SHOWN_LABELS)}")
    own = text["labels"]
    # A head that is served by sigmoids, or as a regression, cannot learn to choose one label.
    chooses_one = text["problem_type"] in (None, "single_label_classification")
    has_labels = chooses_one and sorted(map(key_of, own)) == sorted(map(key_of, labels))
    if has_labels or len(own) == len(labels) == 1:
        return None
    if beneath:
        raise CommandError(f"{name}: an adapter takes no new head; tune {beneath} instead")
    return labels


def _natural(label: str) -> list[str | int]:
    """Numbers sort by their values, so the label 10 is the class 10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]{1,18})", label))]


@contextlib.contextmanager
def _starting_model(
    ops: Client, base: dict[str, Any], labels: list[str] | None, seed: int, name: str
) -> Iterator[tuple[str, list[str]]]:
    """The version to train, and its new weights. One with a new head is stored as `name` for now. A
    trainer's workspace keeps it after that."""
    pinned = f"{base['name']}@{base['fingerprint']}"
    if labels is None:
        yield pinned, []
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder, head = with_new_head(ops.get(pinned, scratch), labels, seed)
        options = {"truncate": base["text"]["truncate"], "precision": base["precision"]}
        made = ops.put(name, folder, **options)
    try:
        yield f"{name}@{made['fingerprint']}", head
    finally:
        with contextlib.suppress(OpserveError):
            ops.delete(name)


def _settings(ops: Client, arguments: argparse.Namespace, task: Task, rows: list[int]) -> Settings:
    usual, is_adapter = task.defaults, bool(ops.describe(task.base)["uses"])
    if is_adapter and arguments.lora is not None:
        raise CommandError("--lora: expected none, since an adapter goes on with its own rank")
    lora = 0 if is_adapter else usual.lora if arguments.lora is None else arguments.lora
    rate = _LORA_RATE if lora or is_adapter else usual.learning_rate
    settings = Settings(
        arguments.epochs or usual.epochs,
        arguments.batch_size or usual.batch_size,
        rate if arguments.learning_rate is None else arguments.learning_rate,
        lora,
        arguments.seed,
    )
    most = most_tokens(ops, task.base)
    while not (task.can_accumulate or arguments.batch_size) and settings.batch_size > 2:
        if max(sum(map(task.tokens, batch)) for batch in batches_of(task, rows, settings)) <= most:
            break
        settings = settings._replace(batch_size=settings.batch_size * 3 // 4)
    return settings


def _run_folder(base: dict[str, Any], data: Data, arguments: argparse.Namespace) -> Path:
    """It is named after all that decides the result."""
    names = ("epochs", "batch_size", "learning_rate", "lora", "seed", "truncate")
    decisive = base["fingerprint"], base["precision"], [getattr(arguments, n) for n in names]
    digest = hashlib.sha256(repr((decisive, [each[1:] for each in data.examples])).encode())
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "opserve" / "tuning" / digest.hexdigest()[:16]


def _new_workspace(ops: Client, folder: Path) -> Workspace:
    """In place of any that a killed run left."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError, OpserveError):
        ops.delete_workspace((folder / _WORKSPACE).read_text())
    workspace = ops.workspace(ttl=_IDLE_SECONDS)
    (folder / _WORKSPACE).write_text(workspace.id)
    return workspace


def _tune(ops: Client, data: Data, arguments: argparse.Namespace) -> int:
    base, (rows, held_out) = ops.describe(arguments.base), split(data, arguments.seed)
    labels, folder = _new_labels(base, data), _run_folder(base, data, arguments)
    print(f"{data.kind}: {len(rows)} rows to train on, and {len(held_out)} held out", flush=True)
    with contextlib.ExitStack() as stack:
        with _starting_model(ops, base, labels, arguments.seed, f"tune-{folder.name}") as (
            op,
            head,
        ):
            task = TASKS[data.kind](ops, op, data.examples, arguments.truncate)
            settings = _settings(ops, arguments, task, rows)
            workspace = stack.enter_context(_new_workspace(ops, folder))
            fitting = Fitting(ops, workspace, task, settings, rows, head)
        if (folder / _SAVED).exists():
            fitting.resume(folder / _SAVED)
            print(f"resuming after step {len(fitting.losses)}")
        if fitting.before is None:
            fitting.before = task.score(held_out, fitting.outputs)
        print(f"held-out {task.figure} before: {fitting.before:.4f}", flush=True)
        try:
            fitting.train(folder / _SAVED, arguments.save_seconds)
        except OpserveError as error:
            if not isinstance(error, InvalidRequestError):
                error.detail += "; the same command resumes this run"
            raise
        after = task.score(held_out, fitting.outputs)
        print(f"held-out {task.figure} after: {after:.4f}", flush=True)
        if arguments.plot:  # last of all, so that a file that cannot be written loses no work
            stack.callback(_plot, arguments.plot, fitting.losses, f"{arguments.name}: {data.kind}")
        is_kept = after >= fitting.before if task.is_better_higher else after <= fitting.before
        if not (is_kept or arguments.force):
            fitting.save(folder / _SAVED)
            print("it got worse, so nothing was stored; add --force to store it all the same")
            return 1
        try:
            stored = fitting.trainer.publish(arguments.name)
        except OpserveError as error:  # such as a name that is taken, or no room
            with contextlib.suppress(OpserveError):
                fitting.save(folder / _SAVED)
                error.detail += "; the run is saved, and this command with any --as goes on from it"
            raise
        shutil.rmtree(folder)
        print(f"stored {stored['name']}@{stored['version']}")
    return 0


def run(arguments: argparse.Namespace) -> int:
    check_op_name(arguments.name)
    if arguments.plot:
        _check_plot(arguments.plot)
    data = read_data(arguments.data, dict(arguments.column), arguments.literal)
    with remote.connect(arguments.url) as ops:
        return _tune(ops, data, arguments)
