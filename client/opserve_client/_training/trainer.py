"""Fine-tune stored ops, and tensors of a workspace, with one request for each step."""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from opserve_client import _saving
from opserve_client._arrays import check_by_name
from opserve_client._checkpoints import Checkpoint
from opserve_client._clients import Client
from opserve_client._errors import ConnectionFailedError, VersionConflictError, invalid
from opserve_client._graph import Graph
from opserve_client._graph_requests import check_names
from opserve_client._training import state
from opserve_client._training.graphs import InferenceGraph, LossGraph
from opserve_client._training.patterns import Names
from opserve_client._training.schedules import Schedule
from opserve_client._training.state import SETUP, STEPS, UNFINISHED_LOAD
from opserve_client._training.update import EXPECTED_STEPS, LOSS, NORM, RATE, Optimizer, add_update
from opserve_client._training.weights import Lora, Weights, stored_name
from opserve_client._types import Reply, TensorLike
from opserve_client._values import Value
from opserve_client._workspaces import Workspace
from opserve_client.wire.message import Array, quote

Model = Callable[[Graph], Value | Mapping[str, Value]]


@dataclass(frozen=True)
class Step:
    applied: bool  # false if the loss or a gradient was not finite, and so nothing changed
    loss: float
    gradient_norm: float  # before clipping
    learning_rate: float
    # It has the loss function's own outputs. None if the step was applied and its reply was lost.
    reply: Reply | None = field(repr=False, compare=False)


class Trainer:
    """AdamW on the mean of `loss(graph)`. All its state is in the workspace, so a trainer that is
    made on a workspace which has been trained in goes on from there.

    `train`, `freeze`, `no_decay` and `lora` take names, or patterns such as "*.bias". They choose
    among the weights of the stored ops that the loss calls, and the tensors that it reads with
    `stored`. `train` is all of those by default, or none if `lora` is given. `new_weights` has the
    first values of tensors that are always trained, such as a new head. `learning_rate` may be a
    function of `steps`. `seed` fixes the dropout masks, and LoRA's first values.
    """

    def __init__(
        self,
        ops: Client,
        workspace: Workspace,
        loss: Callable[[Graph], Value],
        *,
        learning_rate: float | Schedule,
        train: Names | None = None,
        freeze: Names = (),
        new_weights: Mapping[str, TensorLike] | None = None,
        weight_decay: float = 0.01,
        no_decay: Names = (),
        max_norm: float | None = 1.0,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lora: Names | None = None,
        lora_rank: int = 8,
        lora_alpha: float = 16,
        seed: int = 0,
    ) -> None:
        _expect("ops", ops, isinstance(ops, Client), "a Client")
        _expect("workspace", workspace, isinstance(workspace, Workspace), "a Workspace")
        _expect("loss", loss, callable(loss), "a function that takes a Graph")
        _expect("seed", seed, isinstance(seed, numbers.Integral), "an integer")
        is_rank = isinstance(lora_rank, numbers.Integral) and lora_rank > 0
        _expect("lora_rank", lora_rank, is_rank, "an integer above 0")
        check_by_name("new_weights", new_weights := {} if new_weights is None else new_weights)
        options = Optimizer(
            _number("beta1", beta1, below=1),
            _number("beta2", beta2, below=1),
            _number("epsilon", epsilon, may_be_zero=False),
            _number("weight_decay", weight_decay),
            None if max_norm is None else _number("max_norm", max_norm, may_be_zero=False),
        )
        scale = _number("lora_alpha", lora_alpha, may_be_zero=False) / int(lora_rank)
        self._workspace, self._learning_rate = workspace, learning_rate
        self._rate(0)
        if train is None:
            train = "*" if lora is None else ()
        adapters = Lora(() if lora is None else lora, int(lora_rank), scale)
        self._weights = weights = Weights(ops, train, freeze, no_decay, adapters, seed)

        self._graph = graph = LossGraph(weights, seed)
        value, held = loss(graph), workspace.describe()["tensors"]
        _expect("loss", value, isinstance(value, Value), "the function to return a graph's value")
        # A tensor that the loss updates itself, such as a running mean, is not a weight.
        weights.consider_stored([n for n in graph.read if n not in graph.kept], held, new_weights)
        weights.check_choice()
        self._also_saved, names = list(graph.kept), state.state_names(weights)
        if taken := graph.kept.keys() & names:
            raise invalid(f"keep: the trainer updates {quote(taken.pop())}, so the loss cannot")
        self._batch_names = graph._inputs.copy()
        add_update(graph, value, weights.trained, options)

        if not self._resumes(held):
            workspace.run(state.first_state(weights))
        self._read_steps()

    def _resumes(self, held: Mapping[str, Any]) -> bool:
        """Whether to resume. A run with no steps starts afresh, so its settings can change."""
        if STEPS not in held or not (saved := self._workspace.fetch([STEPS, SETUP]))[STEPS]:
            return False
        state.check_can_resume("the workspace", saved[SETUP], self._weights)
        return True

    def _read_steps(self) -> None:
        self._steps = int(self._workspace[STEPS])
        self._steps_as_of: int | None = self._workspace.version

    def _rate(self, steps: int) -> float:
        rate = self._learning_rate
        return _number("learning_rate", rate(steps) if callable(rate) else rate)

    @property
    def steps(self) -> int:
        """How many steps have been applied. This asks the service only if a step has failed, or if
        the workspace was changed or restored since the last one."""
        if self._steps_as_of != self._workspace.version:
            self._read_steps()
        _check_is_whole(self._steps)
        return self._steps

    @property
    def step_graph(self) -> Graph:
        """What a step runs. Print it to see the node that an error names."""
        return self._graph

    def step(
        self,
        inputs: Mapping[str, TensorLike] | None = None,
        attrs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        check_nan: bool = False,
        profile: bool = False,
    ) -> Step:
        """Train on one batch. If the workspace is not at the step that this trainer last reported,
        nothing changes and VersionConflictError is raised; read `steps`, and go on from there."""
        check_by_name("inputs", inputs := {} if inputs is None else inputs)
        check_names("inputs", self._batch_names, inputs)
        _check_is_whole(self._steps)
        workspace, steps, rate = self._workspace, self._steps, self._rate(self._steps)
        inputs = {**inputs, RATE: np.array(rate), EXPECTED_STEPS: np.array(steps, np.int64)}
        self._steps_as_of = None
        try:
            reply = workspace.run(
                self._graph,
                inputs,
                attrs,
                offset=steps,
                timeout=timeout,
                check_nan=check_nan,
                profile=profile,
            )
        except ConnectionFailedError as error:
            if error.code != "reply_lost":
                raise
            self._steps, results = steps + 1, workspace.fetch([LOSS, NORM])
            return Step(True, float(results[LOSS]), float(results[NORM]), rate, None)
        outputs = dict(reply.outputs)
        found, loss, norm = int(outputs.pop(STEPS)), outputs.pop(LOSS), outputs.pop(NORM)
        _check_is_whole(found)
        if found != steps:
            raise _conflict(steps, found, reply)
        self._steps, self._steps_as_of = steps + bool(reply.kept), workspace.version
        if not reply.kept:
            message = f"a batch was skipped: its loss is {loss} and its gradient's norm {norm}"
            warnings.warn(f"{message}; step(..., check_nan=True) finds a NaN's node", stacklevel=2)
        return Step(
            bool(reply.kept), float(loss), float(norm), rate, replace(reply, outputs=outputs)
        )

    def graph(self, model: Model) -> Graph:
        """A graph to run in the workspace, with the trained weights and no dropout. `model`
        returns its outputs by name, or one value, which is named "out"."""
        return _built(model, InferenceGraph(self._weights))

    def publish(self, name: str, model: Model, *, batch: bool = False) -> dict[str, Any]:
        """Store `graph(model)` as an op, which holds the trained weights and shares the frozen
        ones. LoRA is merged into the matrices that it adapts. Returns the op's description."""
        _check_is_whole(int(self._workspace[STEPS]))
        graph = _built(model, InferenceGraph(self._weights, is_merged=True))
        merging, adapted = Graph(), self._weights.adapted()
        for op, weight in adapted:
            merging.keep(stored_name(op, weight), self._weights.value(merging, op, weight))
        if adapted:
            self._workspace.run(merging)
        try:
            return self._workspace.put(name, graph, batch=batch)
        finally:
            for op, weight in adapted:
                self._workspace.remove(stored_name(op, weight))

    def weights(self) -> dict[str, Array]:
        """The trained weights, with LoRA merged. A stored op's are named "op/weight"."""
        _check_is_whole(int(self._workspace[STEPS]))
        g, weights = Graph(), self._weights
        values = {f"{op}/{name}": weights.value(g, op, name) for op, name in sorted(weights.tuned)}
        g.output(**values, **{name: g.stored(name) for name in weights.of_workspace})
        return self._workspace.run(g).outputs

    def save(self, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None) -> None:
        """Write what is trained, its moments and the step count to a safetensors file."""
        held = self._workspace.describe()["tensors"]
        _check_is_whole(int(self._workspace[STEPS]))
        names = [*state.state_names(self._weights), *(n for n in self._also_saved if n in held)]
        self._workspace.save(path, metadata, names=names)

    def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Go on from a file that `save` wrote, and return its metadata. A file of other weights,
        or of another version of a stored op, is refused before anything changes."""
        with _saving.blaming(path):
            saved = Checkpoint(Path(path))
            if SETUP not in saved.names:
                raise ValueError("expected a file that a trainer's save() wrote")
            state.check_can_resume(os.fspath(path), saved.read(SETUP), self._weights)
            if missing := set(state.state_names(self._weights)).difference(saved.names):
                raise ValueError(f"expected it to hold {quote(missing.pop())}")
        workspace, mark = self._workspace, {STEPS: np.array(UNFINISHED_LOAD, np.int64)}
        self._steps_as_of = None
        metadata = workspace._run(_saving.load(workspace._flows, path, mark))
        self._read_steps()
        return metadata


def _built(model: Model, graph: Graph) -> Graph:
    _expect("model", model, callable(model), "a function that takes a Graph")
    result = model(graph)
    is_valid = isinstance(result, Value | Mapping)
    _expect("model", result, is_valid, "the function to return a value, or a dict of them")
    graph.output(**(result if isinstance(result, Mapping) else {"out": result}))
    return graph


def _check_is_whole(steps: int) -> None:
    if steps == UNFINISHED_LOAD:
        raise invalid("the workspace holds part of a saved run, since load() failed; load it again")


def _conflict(expected: int, found: int, reply: Reply) -> VersionConflictError:
    detail = (
        f"the workspace has had {found} steps and this trainer expected {expected}, so nothing was "
        "changed; read the trainer's `steps`, and go on from there"
    )
    error = VersionConflictError(detail, "version_conflict", 409, reply.request_id)
    error.version, error.last_request_id = reply.version or 0, None
    return error


def _expect(argument: str, value: object, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise invalid(f"{argument}: expected {expected}, got {quote(value)}")


def _number(argument: str, value: Any, below: float = math.inf, may_be_zero: bool = True) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_valid = is_number and 0 <= value < below and (may_be_zero or value > 0)
    least = "from 0" if may_be_zero else "above 0"
    expected = f"a finite number {least}" if below == math.inf else f"a number in [0, {below})"
    _expect(argument, value, is_valid, expected)
    return float(value)
