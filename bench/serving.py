"""Stored models through the SDK and HTTP, beside other runtimes in process."""

import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from bench import models, peak
from bench.cases import Array
from bench.contender import median_seconds
from bench.kernels import THREADS
from bench.processes import PEERS_BIN, ROOT, Contender, contender, opserve
from bench.report import (
    Ratio,
    Report,
    Samples,
    Target,
    at_least,
    fastest,
    figure,
    interleave,
    milliseconds,
    table,
    worst_at_least,
)
from opserve_client import Client

PEERS = ("ONNX Runtime", "OpenVINO", "PyTorch")
TOKENS = ((1, 16), (1, 128), (8, 64), (32, 128), (1, 512))
MINILM_LEADS = {"ONNX Runtime": 1.15, "OpenVINO": 1.0, "PyTorch": 1.6}
MINILM_WEIGHTS = "sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"
RESIDENT_PRODUCTS = ((16, 4096, 4096), (64, 4096, 4096), (128, 4096, 4096))
EXPORTED = ROOT / "bench/results/models"
ROUNDS, TURN_SECONDS = 9, 0.25
TOLERANCE = 1e-4  # of the largest output

Times = dict[str, Samples]


class _Race:
    def __init__(self, ops: Client, peers: Mapping[str, Contender], folder: Path) -> None:
        self.ops, self._peers, self.folder = ops, peers, folder

    def time(
        self,
        op: str,
        files: Mapping[str, object],
        inputs: Mapping[str, Array],
        also: Mapping[str, Callable[[], float]] | None = None,
    ) -> Times:
        """`files` has each peer's copy of the model. Their answers must agree with ours."""
        print(op, *next(iter(inputs.values())).shape, file=sys.stderr)
        call = functools.partial(self.ops.call, op, inputs)
        (ours,) = call().outputs.values()
        given, answer = self.folder / "inputs.npz", self.folder / "answer.npy"
        np.savez(given, allow_pickle=False, **inputs)
        turns: dict[str, Callable[[], float]] = {
            "opserve": functools.partial(median_seconds, call, TURN_SECONDS)
        }
        for name, file in files.items():
            self._peers[name].ask("prepare_model", str(file), str(given), str(answer))
            np.testing.assert_allclose(ours, np.load(answer), 0, TOLERANCE * np.abs(ours).max())
            turns[name] = functools.partial(self._peers[name].ask, "time", TURN_SECONDS)
        return interleave({**turns, **(also or {})}, ROUNDS)


def _lead(times: Times, peer: str) -> Ratio:
    return Ratio.of(times[peer], times["opserve"])


def _minilm_flops(batch: int, length: int) -> int:
    """Of its matrix products: six layers, each with its weights and two products in attention."""
    width, hidden = 384, 1536
    return 6 * 2 * batch * length * width * (4 * width + 2 * hidden + 2 * length)


def _minilm(race: _Race) -> tuple[list[Target], dict[str, Times]]:
    file = hf_hub_download(*models.MINILM_ONNX)
    files = dict.fromkeys(PEERS, file) | {"PyTorch": hf_hub_download(*MINILM_WEIGHTS)}
    race.ops.put("minilm", file)
    results, flop = {}, functools.partial(peak.seconds_per_flop, THREADS[-1])
    for shape in TOKENS:
        also = {"flop": flop} if shape == (32, 128) else {}
        results[shape] = race.time("minilm", files, models.sentences(*shape), also)
    targets = [
        at_least(
            f"MiniLM: speed over {peer}, geometric mean",
            bound,
            Ratio.geometric_mean(_lead(times, peer) for times in results.values()),
        )
        for peer, bound in MINILM_LEADS.items()
    ]
    per_flop = results[32, 128].pop("flop")
    at_peak = [seconds * _minilm_flops(32, 128) for seconds in per_flop]
    share = Ratio.of(at_peak, results[32, 128]["opserve"])
    note = f"of {figure(1e-9 / statistics.median(per_flop))} GFLOP/s"
    targets.append(at_least("MiniLM on 32×128 tokens: share of the CPU's peak", 0.75, share, note))
    return targets, {f"MiniLM, {batch}×{length}": t for (batch, length), t in results.items()}


def _exported(name: str) -> Path:
    if not (file := EXPORTED / f"{name}.onnx").exists():
        command = [PEERS_BIN / "python", ROOT / "scripts/export_models.py", EXPORTED, name]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return file


def _other_models(race: _Race) -> tuple[list[Target], dict[str, Times]]:
    text = {"input_ids": models.tokens(1, 128), "attention_mask": np.ones((1, 128), np.int64)}
    cases = {"distilgpt2, 1×128": ("distilgpt2", text), "ViT-Base, one image": ("vit", _image())}
    return _against_onnx_runtime(race, cases, 1)


def _resnets(race: _Race) -> tuple[list[Target], dict[str, Times]]:
    cases = {"ResNet-18": ("resnet", _image()), "ResNet-50": ("resnet50", _image())}
    return _against_onnx_runtime(race, cases, 0.95)


def _image() -> dict[str, Array]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), "f4")}


def _against_onnx_runtime(
    race: _Race, cases: Mapping[str, tuple[str, Mapping[str, Array]]], bound: float
) -> tuple[list[Target], dict[str, Times]]:
    targets, results = [], {}
    for title, (name, inputs) in cases.items():
        race.ops.put(name, file := _exported(name))
        results[title] = race.time(name, dict.fromkeys(PEERS[:2], file), inputs)
        lead = _lead(results[title], PEERS[0])
        targets.append(at_least(f"{title}: speed over {PEERS[0]}", bound, lead))
        race.ops.delete(name)
    return [target._replace(is_in_a_table=True) for target in targets], results


def _one_product(file: Path, terms: int, columns: int) -> None:
    weight = np.random.default_rng(0).standard_normal((terms, columns), np.float32)
    x, out = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", size])
        for name, size in (("x", terms), ("out", columns))
    )
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["out"])
    weights = [onnx.numpy_helper.from_array(weight, "w")]
    graph = onnx.helper.make_graph([node], "product", [x], [out], weights)
    opsets = [onnx.helper.make_opsetid("", 20)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), file)


def _resident_products(race: _Race) -> tuple[list[Target], dict[str, Times]]:
    results, leads, file = {}, [], race.folder / "product.onnx"
    for rows, terms, columns in RESIDENT_PRODUCTS:
        _one_product(file, terms, columns)
        race.ops.put("product", file)
        x = np.random.default_rng(1).standard_normal((rows, terms), np.float32)
        title = f"a stored product, {rows}×{terms}×{columns}"
        results[title] = times = race.time("product", dict.fromkeys(PEERS[:2], file), {"x": x})
        leads.append((_lead(times, fastest(times, "opserve") or ""), f"{rows} rows"))
    target = worst_at_least("stored products: speed over the best peer", 1.1, leads)
    return [target._replace(is_in_a_table=True)], results


def measure() -> Report:
    return _report(PEERS, _minilm, _other_models, _resident_products)


def measure_resnets() -> Report:
    return _report(PEERS[:2], _resnets)


def _report(
    names: Sequence[str], *parts: Callable[[_Race], tuple[list[Target], dict[str, Times]]]
) -> Report:
    targets: list[Target] = []
    results: dict[str, Times] = {}
    with contextlib.ExitStack() as stack:
        served = stack.enter_context(opserve("--cpu-workers", 1))
        peers = {name: stack.enter_context(contender(name, THREADS[-1])) for name in names}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        race = _Race(stack.enter_context(Client(served.url)), peers, folder)
        for part in parts:
            its_targets, its_results = part(race)
            targets += its_targets
            results |= its_results
    rows = [
        [
            title,
            milliseconds(times["opserve"]),
            *(_lead(times, p) if p in times else "" for p in names),
        ]
        for title, times in results.items()
    ]
    headings = ("float32", "opserve, ms", *(f"speed over {peer}" for peer in names))
    return Report(targets, [table(headings, rows)])
