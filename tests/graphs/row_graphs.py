"""Random graphs that take any number of rows. Many keep the rows apart, and the rest nearly do."""

import math
import random

import numpy as np

from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import OpError
from opserve_kernels.ir.builder import Builder
from tests.graphs.support import OPS, node

ROWS = 101  # stands for the number of rows while a graph is built. It divides no other size.
SIZES = [1, 2, 2, 3, 4, 4, 5, 8, 33, 70]  # the small ones are often the number of rows too
MOST_ELEMENTS = 6000 * ROWS


class RowGraph:
    """`form` seeds the choice of ops, and `seed` the sizes, so a form's cases share kernels."""

    def __init__(self, form, seed):
        self._form, self._sizes = random.Random(form), random.Random(seed)
        self._dtype = self._form.choice(["float32"] * 4 + ["float64", "float16", "bfloat16"])
        self.nodes, self.inputs, self._limits, self._specs = [], {}, {}, {}
        self.touches_rows = False  # whether any op works along the rows
        value = self._input([ROWS, *(self._size() for _ in range(self._form.randint(0, 3)))])
        first = value
        for _ in range(self._form.randint(1, 5)):
            value = self._extend(value)
        self.outputs, self.backward = [self._rows_first(value)], None
        if self._form.random() < 0.2:
            self.outputs, self.backward = [f"{first}@GRAD"], self._add("sin", self.outputs[0])
        self.stacked = [name for name, spec in self.inputs.items() if spec.shape[:1] == (ROWS,)]

    def draw(self, rng, names, rows):
        """Values for some inputs. An index into the rows is one that every call may give."""
        arrays = {}
        for name in names:
            dtype, shape = self.inputs[name]
            shape = [rows if size == ROWS else size for size in shape]
            if limit := self._limits.get(name):
                limit = limit // ROWS if limit % ROWS == 0 else limit
                arrays[name] = np.asarray(rng.integers(-limit, limit, shape), dtype)
            else:
                arrays[name] = np.asarray(rng.normal(size=shape)).astype(dtype)
        return arrays

    def _size(self):
        return self._sizes.choice(SIZES)

    def _input(self, shape, limit=None):
        name = f"input{len(self.inputs)}"
        self.inputs[name] = self._specs[name] = Spec("int64" if limit else self._dtype, (*shape,))
        self._limits[name] = limit
        return name

    def _add(self, op, reads, **attrs):
        added = node(op, reads, f"value{len(self._specs)}", **attrs)
        builder, ((port, name),) = Builder(), added["outputs"].items()
        given = {p: builder.tensor(*self._specs[v]) for p, v in added["inputs"].items()}
        result = OPS[op].lower(builder, OPS[op].parse_attrs(attrs.items()), given)[port]
        self.nodes.append(added)
        self._specs[name] = result.spec
        return name

    def _row_axes(self, x):
        return [axis for axis, size in enumerate(self._specs[x].shape) if size % ROWS == 0]

    def _extend(self, x):
        """One more op, or none if its result would be too large or lose count of the rows."""
        shape, count, touched = self._specs[x].shape, len(self.nodes), self.touches_rows
        others = [axis for axis in range(len(shape)) if axis not in self._row_axes(x)]
        along_rows = not others or self._form.random() < 0.25
        axis = self._form.choice(self._row_axes(x) if along_rows else others)
        kinds = [self._map, self._view, self._view, self._product, self._along, self._along]
        try:
            result = self._form.choice(kinds)(x, shape, axis)
            if len(self._row_axes(result)) == 1 and self._specs[result].size <= MOST_ELEMENTS:
                return result
        except OpError:
            pass
        del self.nodes[count:]
        self.touches_rows = touched
        return x

    def _partner(self, shape):
        """An input that broadcasts to `shape`, with rows of its own if those come first."""
        has_rows = shape[0] == ROWS and self._form.random() < 0.5
        sizes = [self._form.choice([1, n]) if n % ROWS else 1 for n in shape]
        return self._input([ROWS, *sizes[1:]] if has_rows else sizes)

    def _map(self, x, shape, _axis):
        add, choose = self._add, self._form.choice
        if self._form.random() < 0.1:
            self.touches_rows = True
            return add("dropout", x, p=0.5, seed=1)
        return choose([
            lambda: add(choose(["gelu", "tanh"]), x),
            lambda: add(choose(["add", "multiply", "maximum"]), f"{x} {self._partner(shape)}"),
            lambda: add("add", f"{x} {add('full_like', x, fill_value=2)}"),
        ])()  # fmt: skip

    def _view(self, x, shape, _axis):
        add, (at,), rank = self._add, self._row_axes(x), len(shape)
        free = [-1 if size % ROWS == 0 else size for size in shape]
        start = self._form.randrange(rank)
        stop = min(rank, start + 2)
        merged = -1 if start <= at < stop else math.prod(shape[start:stop])
        split = [-1, shape[at] // ROWS]
        if self._form.random() < 0.3:
            split.reverse()
        if self._form.randrange(4) == 0:
            # Splitting an axis where it was not merged leaves parts of several rows together.
            self.touches_rows |= shape[at] != ROWS
            return add("reshape", x, shape=[*free[:at], *split, *free[at + 1 :]])
        self.touches_rows |= start < at < stop
        return self._form.choice([
            lambda: add("transpose", x, perm=self._form.sample(range(rank), rank)),
            lambda: add("reshape", x, shape=[*free[:start], merged, *free[stop:]]),
            lambda: add("expand", x, shape=[2, *(-1 for _ in shape)]),
        ])()  # fmt: skip

    def _product(self, x, shape, _axis):
        add, choose, at = self._add, self._form.choice, self._row_axes(x)[0] - len(shape)
        kind = self._form.randrange(5)
        if kind == 0 and len(shape) == 4:
            self.touches_rows |= at != -4
            if choose([False, True]):
                return add("attention", f"{x} {x} {x}", is_causal=choose([False, True]))
            if at == -3:
                return x
            if choose([False, True]):
                return add("pool2d", x, pooling_type="max", kernel_size=2, paddings=1)
            return add("conv2d", f"{x} {self._input([3, shape[1], 2, 2])}", paddings=1)
        if kind == 1 and len(shape) > 1:
            self.touches_rows |= at >= -2
            return add("matmul", f"{add('matmul', f'{x} {x}', transpose_y=True)} {x}")
        if at != -1:
            is_turned, sides = choose([False, True]), [shape[-1], self._size()]
            weight = self._input(sides[::-1] if is_turned else sides)
            return add("matmul", f"{x} {weight}", transpose_y=is_turned)
        if len(shape) > 1:
            return add("matmul", f"{self._input([self._size(), shape[-2]])} {x}")
        return x

    def _along(self, x, shape, axis):
        add, choose, size = self._add, self._form.choice, shape[axis]
        self.touches_rows |= size % ROWS == 0
        reducer, step = choose(["sum", "mean", "max"]), choose([1, 2, -1])
        span = {"starts": [choose([0, 1]) if step > 0 else -1], "ends": [step * 10**6]}

        def rolled():
            ends = ((1, 10**6), (0, 1))
            parts = (add("slice", x, axes=[axis], starts=[a], ends=[b]) for a, b in ends)
            return add("concat", " ".join(parts), axis=axis)

        def picked():
            has_rows = shape[0] == ROWS and choose([False, True])
            sizes = [ROWS if has_rows else 1, *[1] * (len(shape) - 1)]
            sizes[axis] = sizes[axis] if axis == 0 and has_rows else 3
            return add("take_along_axis", f"{x} {self._input(sizes, size)}", axis=axis)

        def looked_up():
            index = self._input([ROWS] if size % ROWS == 0 else [2], size)
            return add("gather", f"{x} {index}", axis=axis)

        def embedded():
            if shape[0] != ROWS:
                return x
            ids, table = self._input(shape[:-1] or shape, 6), self._input([6, *shape[1:][-1:]])
            return add("add", f"{x} {add('gather', f'{table} {ids}')}")

        return choose([
            lambda: add("subtract", f"{x} {add(reducer, x, axis=axis, keepdim=True)}"),
            lambda: add(reducer, x, axis=axis),
            lambda: add(choose(["softmax", "log_softmax"]), x, axis=axis),
            lambda: add("layer_norm", self._last(x, axis)),
            lambda: add("slice", x, axes=[axis], strides=[step], **span),
            lambda: add("concat", f"{x} {add('cos', x)}", axis=axis),
            lambda: add("topk", x, k=1, axis=axis),
            rolled, picked, looked_up, embedded,
        ])()  # fmt: skip

    def _last(self, x, axis):
        rank = len(self._specs[x].shape)
        return self._add("transpose", x, perm=[*(a for a in range(rank) if a != axis), axis])

    def _rows_first(self, x):
        (axis,), shape = self._row_axes(x), self._specs[x].shape
        x = self._add("transpose", x, perm=[axis, *(a for a in range(len(shape)) if a != axis)])
        return self._add("reshape", x, shape=[-1, math.prod(shape) // ROWS])
