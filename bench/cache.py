"""One query over a paged cache, beside the quickest plain read of the same bytes."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from bench.contender import median_seconds
from bench.kernels import THREADS
from bench.report import Ratio, Target, at_most, fastest, interleave, table
from opserve_kernels import run
from opserve_kernels.backends import open_backend
from opserve_kernels.dtypes import HostArray, spec_of
from opserve_kernels.execute import execute
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ops.registry import builtin_ops

PAGE_SIZE = 64
ROTATED_BYTES = 256 << 20  # as in a model, a cache has left the CPU's by the time it is read again
ROUNDS = 9


class Cache(NamedTuple):
    dtype: str
    heads: int
    shared_heads: int
    keys: int
    size: int


def _tensors(cache: Cache) -> tuple[dict[str, HostArray], HostArray]:
    """Each head's rows lie together. Every sequence's pages are scattered over all of them."""
    random = np.random.default_rng(0)
    each = 2 * cache.shared_heads * cache.keys * cache.size * np.dtype(cache.dtype).itemsize
    count = ROTATED_BYTES // each
    shape = cache.shared_heads, count * cache.keys, cache.size
    tensors = {n: random.standard_normal(shape, np.float32).astype(cache.dtype) for n in "kv"}
    tensors["query"] = random.standard_normal((1, cache.heads, cache.size), np.float32)
    tensors |= {"offsets": np.array([0, 1]), "key_offsets": np.array([0, cache.keys])}
    return tensors, random.permutation(shape[1] // PAGE_SIZE).reshape(count, -1)


def _attending(
    tensors: dict[str, HostArray], pages: HostArray, threads: int
) -> Callable[[], object]:
    """One call for each sequence. The last one's answer is checked."""
    ops, given = builtin_ops(), tensors | {"pages": pages[:1]}
    turn = ops["transpose"].parse_attrs([("perm", [1, 0, 2])])
    paged = ops["packed_attention"].parse_attrs([("page_size", PAGE_SIZE), ("is_causal", True)])
    ports = tuple((n, n) for n in ("query", "key", "value", "offsets", "key_offsets", "pages"))
    nodes = (
        Node("transpose", (("x", "k"),), (("out", "key"),), turn.structure()),
        Node("transpose", (("x", "v"),), (("out", "value"),), turn.structure()),
        Node("packed_attention", ports, (("out", "y"),), paged.structure()),
    )
    attrs, specs = [turn, turn, paged], {name: spec_of(x) for name, x in given.items()}
    program = lower(ops, Graph(nodes, ("y",)), attrs, specs)
    backend = open_backend("llvm", threads=threads)
    executable = backend.compile(program)
    flat, y = (
        {n: backend.upload(x.ravel()) for n, x in tensors.items()},
        np.empty_like(tensors["query"]),
    )

    def attend() -> None:
        for own in pages:
            execute(executable, attrs, flat | {"pages": own}, {"y": y.ravel()})

    attend()
    rows = (pages[-1, :, np.newaxis] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()
    key, value = (tensors[n][:, rows].repeat(y.shape[1] // len(tensors[n]), 0) for n in "kv")
    weights = np.exp(key.astype(float) @ tensors["query"][0, :, :, np.newaxis] / y.shape[2] ** 0.5)
    np.testing.assert_allclose(y[0], (weights * value).sum(1) / weights.sum(1), atol=1e-5)
    return attend


def _over_reading(tensors: dict[str, HostArray], pages: HostArray, threads: int) -> Ratio:
    words = [tensors[name].ravel().view(np.int32) for name in "kv"]
    parts = [part for each in words for part in np.array_split(each, threads)]
    with ThreadPoolExecutor(threads) as pool:
        runs: dict[str, Callable[[], object]] = {
            "attend": _attending(tensors, pages, threads),
            "NumPy's max": lambda: list(pool.map(np.max, parts)),
            "NumPy's or": lambda: list(pool.map(np.bitwise_or.reduce, parts)),
            "our max": lambda: [run("max", {"x": x}, threads=threads) for x in words],
        }
        turns = {name: functools.partial(median_seconds, each) for name, each in runs.items()}
        times = interleave(turns, ROUNDS)
    return Ratio.of(times["attend"], times[str(fastest(times, "attend"))])


def measure(keys: int, heads: int, size: int) -> tuple[Target, str]:
    shapes = (heads, heads), (9, 3)
    caches = [Cache(t, *shape, keys, size) for shape in shapes for t in ("float32", "float16")]
    ratios = {}
    for cache in caches:
        tensors, pages = _tensors(cache)
        ratios[cache] = [_over_reading(tensors, pages, threads) for threads in THREADS]
    what = f"one query over {keys:,} cached keys: time over that of reading them"
    headings = (f"{n} thread{'s' * (n > 1)}: time over reading the cache" for n in THREADS)
    rows = ([f"{c.dtype}, {c.heads} heads over {c.shared_heads}", *ratios[c]] for c in caches)
    return at_most(what, 2, max(ratios[caches[0]])), table(("one query", *headings), rows)
