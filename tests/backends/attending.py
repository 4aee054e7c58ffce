"""Random cases of the `Attend` step, and its values and gradients from the textbook's formulas."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import spec_of, working_dtype
from opserve_kernels.ir.attend import attend
from opserve_kernels.ir.attending import ANY_DISTANCE, Attention, Dropout, Sequences
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.formula.philox import Draws
from opserve_kernels.ir.gradients import derive
from tests.graphs.support import run_program
from tests.ops.philox import uniforms

SCALE, P, DRAWS = 0.3, 0.25, Draws(seed=7, offset=1, stream=2)
LEARNED = ("query", "key", "value", "bias")


def assert_right(case, results):
    for name, wanted in case.expected().items():
        digits = {"float64": 1e-12, "float32": 2e-5}.get(results[name].dtype.name, 1e-2)
        slack = digits * max(1, np.abs(wanted).max())
        np.testing.assert_allclose(results[name].astype(float), wanted, 0, slack, err_msg=name)


def starts_of(lengths, first=0):
    return np.cumsum([first, *lengths], dtype=np.int64)


@dataclass
class Case:
    """`arrays` has the step's tensors by name. With an `upstream`, it has gradients too."""

    arrays: dict
    longest: int
    before: int = ANY_DISTANCE
    after: int = ANY_DISTANCE
    page_rows: int = 0
    drops: bool = False
    orders: dict = field(default_factory=dict)  # the order in which an array's axes are stored

    @property
    def stored(self):
        return {
            n: x.transpose(self.orders.get(n)).copy() if n in self.orders else x
            for n, x in self.arrays.items()
        }

    def program(self):
        builder = Builder()
        inputs = {name: builder.tensor(*spec_of(x)) for name, x in self.stored.items()}
        given = {
            name: builder.transpose(x, np.argsort(self.orders.get(name, [0])).tolist())
            for name, x in inputs.items()
        }
        results = self.record(builder, given)
        whole = {name: t if t.is_whole else builder.copy(t) for name, t in results.items()}
        return Program(inputs, whole, builder.steps)

    def record(self, builder, given):
        first, working = len(builder.steps), given["query"].dtype
        kept = builder.number(math.ceil(P * 2**24), "int32"), builder.number(1 / (1 - P), working)
        starts = given["query_starts"], given["key_starts"]
        attention = Attention(
            *(given[name] for name in ("query", "key", "value")),
            Sequences(*starts, self.longest, given.get("pages"), self.page_rows),
            builder.number(SCALE, working),
            *(self.before, self.after, given.get("bias"), given.get("mask")),
            Dropout(builder.draws(lambda _: DRAWS), *kept) if self.drops else None,
        )
        results = {"out": attend(builder, attention)}
        if "upstream" in given:
            learned = {name: given[name] for name in LEARNED if name in given}
            upstream = [(results["out"], given["upstream"])]
            results |= derive(builder, builder.steps[first:], upstream, learned)
        return results

    def run(self, backend):
        return run_program(backend, self.program(), [], self.stored)

    def expected(self):
        """In float64, a query at a time."""
        given = {n: x.astype(float) if x.dtype.kind != "i" else x for n, x in self.arrays.items()}
        query, key, value = (given[name] for name in ("query", "key", "value"))
        batch, rows, heads, _ = query.shape
        found = {name: np.zeros_like(given[name]) for name in LEARNED if name in given}
        out = np.zeros((batch, rows, heads, value.shape[3]))
        spans = zip(
            *(itertools.pairwise(given[n]) for n in ("query_starts", "key_starts")), strict=True
        )
        for number, ((first, end), (key_start, key_end)) in enumerate(spans):
            every = np.arange(key_end - key_start)
            for matrix, row, head in itertools.product(
                range(batch), range(first, end), range(heads)
            ):
                distance = every - (len(every) - (end - row))
                offset = np.where((-self.before <= distance) & (distance <= self.after), 0, -np.inf)
                if "mask" in given:
                    offset = offset + given["mask"][matrix, head, row, every]
                seen = every[offset > -np.inf]
                if not seen.size:
                    continue
                logits, places = offset[seen], key_start + seen
                if "pages" in given:
                    page, within = np.divmod(seen, self.page_rows)
                    places = given["pages"][number, page] * self.page_rows + within
                if "bias" in given:
                    reach = given["bias"].shape[1] // 2
                    slots = distance[seen].clip(-reach, reach) + reach
                    logits = logits + given["bias"][head, slots]
                own, theirs = (matrix, row, head), (matrix, places, head * key.shape[2] // heads)
                logits = logits + SCALE * key[theirs] @ query[own]
                weights = np.exp(logits - logits.max())
                weights, kept = weights / weights.sum(), 1
                if self.drops:
                    start = ((matrix * rows + row) * heads + head) << 32
                    kept = (np.array(uniforms(len(every), *DRAWS, start))[seen] >= P) / (1 - P)
                out[own] = (weights * kept) @ value[theirs]
                if "upstream" in given:
                    pulls = value[theirs] @ given["upstream"][own] * kept
                    slope = weights * (pulls - weights @ pulls)
                    found["query"][own] = SCALE * slope @ key[theirs]
                    found["key"][theirs] += SCALE * np.outer(slope, query[own])
                    found["value"][theirs] += np.outer(weights * kept, given["upstream"][own])
                    if "bias" in given:
                        np.add.at(found["bias"][head], slots, slope)
        return {"out": out} | (found if "upstream" in given else {})


def random_case(seed, lengths=(0, 1, 2, 7, 31, 33, 70, 100, 270), dtypes=None, sizes=None):
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    dtype = choose(*dtypes or ("float32", "float32", "float64", "float16", "bfloat16"))
    working, batch, shared = working_dtype(dtype), choose(1, 1, 2), choose(1, 2)
    heads = shared * choose(1, 1, 2, 3)
    size, value_size = (choose(*sizes or (1, 5, 16, 24, 64, 64, 80)) for _ in range(2))
    keys = rng.choice(lengths, rng.integers(1, 4))
    queries = choose(keys, keys, np.ones_like(keys), rng.choice(lengths[:5], len(keys)))
    arrays = {"query_starts": starts_of(queries, choose(0, 0, 3)), "key_starts": starts_of(keys)}
    rows, key_rows = (arrays[name][-1] + choose(1, 5) for name in ("query_starts", "key_starts"))
    case = Case(arrays, int(max(1, *keys)), drops=choose(False, False, True))
    case.before, case.after = (
        choose(ANY_DISTANCE, ANY_DISTANCE, 0, 40),
        choose(ANY_DISTANCE, 0, 0, 9),
    )
    if rng.random() < 0.4:
        case.page_rows = choose(1, 5, 16, 64)
        each = -(-case.longest // case.page_rows)
        arrays["pages"] = rng.permutation(len(keys) * each).reshape(len(keys), each)
        key_rows = arrays["pages"].size * case.page_rows
    elif rng.random() < 0.7:
        arrays["upstream"] = rng.normal(size=(batch, rows, heads, value_size)).astype(working)
    arrays["query"] = rng.normal(size=(batch, rows, heads, size)).astype(working)
    arrays["key"] = rng.normal(size=(batch, key_rows, shared, size)).astype(dtype)
    arrays["value"] = rng.normal(size=(batch, key_rows, shared, value_size)).astype(dtype)
    if rng.random() < 0.3:
        arrays["bias"] = rng.normal(size=(heads, choose(1, 7, 81))).astype(working)
    if rng.random() < 0.2:
        noise = rng.normal(size=(batch, heads, rows, case.longest))
        arrays["mask"] = np.where(noise > 0.5, -np.inf, noise).astype(working)
    case.orders = {n: rng.permutation(x.ndim) for n, x in arrays.items() if rng.random() < 0.3}
    return case
