"""Render a kernel as vector LLVM IR, free of target intrinsics."""

import itertools
from collections.abc import Mapping

from opserve_kernels.backends.llvm import bfloat16
from opserve_kernels.backends.llvm.draws import render_draws
from opserve_kernels.backends.llvm.loops import Loops
from opserve_kernels.backends.llvm.totals import Total, render_totals
from opserve_kernels.backends.llvm.vectors import (
    CACHE_LINE,
    TYPES,
    constant,
    splat,
    vector_of,
    vector_type,
)
from opserve_kernels.dtypes import FLOATS, ITEM_BYTES
from opserve_kernels.ir.formula.expr import Instruction
from opserve_kernels.ir.formula.kernel import LANES, Body, live_positions

# Vectors. The hardware's own prefetching lags behind a loop with much arithmetic in it.
PREFETCH_AHEAD = 32

# {t} is the first argument's vector type, {m} its name inside an intrinsic, and {r} the result's.
_FLOAT_PRIMITIVES = {
    "add": "fadd {t} {0}, {1}",
    "sub": "fsub {t} {0}, {1}",
    "mul": "fmul {t} {0}, {1}",
    "div": "fdiv {t} {0}, {1}",
    "fma": "call {t} @llvm.fma.{m}({t} {0}, {t} {1}, {t} {2})",
    "neg": "fneg {t} {0}",
    "abs": "call {t} @llvm.fabs.{m}({t} {0})",
    "sqrt": "call {t} @llvm.sqrt.{m}({t} {0})",
    "floor": "call {t} @llvm.floor.{m}({t} {0})",
    "less": "fcmp olt {t} {0}, {1}",
    "less_equal": "fcmp ole {t} {0}, {1}",
    "equal": "fcmp oeq {t} {0}, {1}",
    "reinterpret": "bitcast {t} {0} to {r}",
}
_INTEGER_PRIMITIVES = {
    "add": "add {t} {0}, {1}",
    "sub": "sub {t} {0}, {1}",
    "mul": "mul {t} {0}, {1}",
    "or": "or {t} {0}, {1}",
    "and": "and {t} {0}, {1}",
    "xor": "xor {t} {0}, {1}",
    "not": "xor {t} {0}, splat (i1 true)",
    "shift_left": "shl {t} {0}, {1}",
    "shift_right": "ashr {t} {0}, {1}",
    "less": "icmp slt {t} {0}, {1}",
    "less_equal": "icmp sle {t} {0}, {1}",
    "equal": "icmp eq {t} {0}, {1}",
    "select": "select {t} {0}, {r} {1}, {r} {2}",
    "reinterpret": "bitcast {t} {0} to {r}",
}


def _conversion(name: str, value: str, source: str, target: str) -> list[str]:
    widens = ITEM_BYTES[target] > ITEM_BYTES[source]
    if source in FLOATS:
        opcode = "fptosi" if target not in FLOATS else "fpext" if widens else "fptrunc"
    elif target in FLOATS:
        opcode = "uitofp" if source == "uint8" else "sitofp"
    else:
        opcode = "trunc" if not widens else "zext" if source == "uint8" else "sext"
    return [f"{name} = {opcode} {vector_type(source)} {value} to {vector_type(target)}"]


def is_light(body: Body) -> bool:
    """Whether memory limits it. A heavier kernel gains nothing from bypassing the cache, and two
    results at once lose much."""
    has_draws = any(operand.kind == "draws" for operand in body.operands)
    is_plain = len(body.results) == 1 and not (body.reductions or body.per_row or has_draws)
    return is_plain and len(body.instructions) <= 16


def _is_seldom(instruction: Instruction) -> bool:
    return instruction.primitive == "select" and instruction.immediate == 1


def _always_needed(body: Body) -> list[int]:
    """The instructions, less those that only the rare choice of a `seldom` select needs."""
    usual = [
        each._replace(arguments=each.arguments[::2]) if _is_seldom(each) else each
        for each in body.instructions
    ]
    leaves = (at for at, each in enumerate(usual) if not each.arguments)
    terms = (reduction.term for reduction in body.reductions)
    return live_positions(usual, [*body.results, *terms, *leaves])


class _Function:
    """Its tensor operands, results and totals take the streams in order."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.conversions = bfloat16.conversions(body)
        self.loops = Loops()
        self.values: dict[int, str] = {}

    def count_before(self, number: int, *kinds: str) -> int:
        return sum(kinds.count(operand.kind) for operand in self.body.operands[:number])

    def prefetch(self, address: str, ahead: str, dtype: str) -> None:
        self.loops.turn.append(f"{address}.ahead = getelementptr i8, ptr {address}, i64 {ahead}")
        for line in range(0, LANES * ITEM_BYTES[dtype], CACHE_LINE):
            self.loops.turn += [
                f"{address}.{line} = getelementptr i8, ptr {address}.ahead, i64 {line}",
                f"call void @llvm.prefetch.p0(ptr {address}.{line}, i32 0, i32 3, i32 1)",
            ]

    def operand(self, name: str, number: int, dtype: str) -> None:
        kind, element = self.body.operands[number].kind, TYPES[dtype]
        slot = self.count_before(number, "scalar", "draws", "draws")  # draws take two slots
        if kind == "scalar":
            value = self.loops.scalar(slot, "double" if dtype == "float32" else element)
            if dtype == "float32":
                self.loops.setup.append(f"{name}.narrow = fptrunc double {value} to float")
                value = f"{name}.narrow"
            self.loops.setup += splat(name, element, value, LANES)
        elif kind == "draws":
            seed, place = self.loops.scalar(slot, "i64"), self.loops.scalar(slot + 1, "i64")
            setup, loop = render_draws(name, seed, place)
            self.loops.setup += setup
            self.loops.turn += loop
        elif kind == "position":
            steps = vector_of("i64", list(range(LANES)))
            self.loops.turn += splat(f"{name}.starts", "i64", "%position", LANES)
            self.loops.turn.append(f"{name} = add {vector_type(dtype)} {name}.starts, {steps}")
        elif number in self.body.per_row:
            at = self.loops.stream(self.count_before(number, "tensor"))
            self.loops.row_start.append(f"{name}.alone = load {element}, ptr {at}.start, align 1")
            self.loops.row_start += splat(name, element, f"{name}.alone", LANES)
        else:
            at = self.loops.walk(self.count_before(number, "tensor"))
            self.loops.setup.append(f"{at}.ahead = mul i64 {at}.step, {PREFETCH_AHEAD}")
            self.prefetch(f"{at}.at", f"{at}.ahead", dtype)
            self.loops.turn.append(f"{name} = load {vector_type(dtype)}, ptr {at}.at, align 1")

    def rare_choice(self, at: int) -> str:
        """Compute a `seldom` select's first choice, unless no lane of this turn takes it."""
        _, dtype, (test, rare, usual), _ = self.body.instructions[at]
        loops, values, name = self.loops, dict(self.values), f"rare{at}"
        loops.turn += [
            f"%{name}.lanes = bitcast {vector_type('bool')} {values[test]} to i{LANES}",
            f"%{name}.any = icmp ne i{LANES} %{name}.lanes, 0",
            f"br i1 %{name}.any, label %{name}, label %{name}.end",
            f"{name}:",
        ]
        # The search stops at what is already computed, so an earlier rare choice is not repeated.
        missing = [
            each._replace(arguments=()) if place in values else each
            for place, each in enumerate(self.body.instructions[:at])
        ]
        for place in live_positions(missing, [rare]):
            if place not in values:
                values[place] = self.instruction(f"%{name}.v{place}", place, values)
        chosen = self.instruction(f"%{name}.chosen", at, values)
        loops.turn += [
            f"br label %{name}.end",
            f"{name}.end:",
            f"%v{at} = phi {vector_type(dtype)} [{chosen}, %{name}], "
            f"[{values[usual]}, %{loops.block}]",
        ]
        loops.block = f"{name}.end"
        return f"%v{at}"

    def instruction(self, name: str, at: int, values: Mapping[int, str]) -> str:
        """Returns the text that stands for its value."""
        primitive, dtype, sources, number = instruction = self.body.instructions[at]
        arguments = [values[i] for i in sources]
        source = self.body.instructions[sources[0]].dtype if sources else dtype
        if primitive == "constant":
            name = constant(instruction)
        elif primitive == "operand":
            self.operand(name, number, dtype)
        elif primitive == "convert" and (source, dtype) in self.conversions:
            self.loops.turn += (
                self.conversions[source, dtype].format(arguments[0], v=name).splitlines()
            )
        elif primitive == "convert":
            self.loops.turn += _conversion(name, arguments[0], source, dtype)
        else:
            template = (_FLOAT_PRIMITIVES if source in FLOATS else _INTEGER_PRIMITIVES)[primitive]
            mangled = f"v{LANES}f{8 * ITEM_BYTES[source]}"
            text = template.format(
                *arguments, t=vector_type(source), r=vector_type(dtype), m=mangled
            )
            self.loops.turn.append(f"{name} = {text}")
        return name

    def result(self, number: int, result: int) -> None:
        dtype = self.body.instructions[result].dtype
        at = self.loops.element(number, dtype)
        store = f"store {vector_type(dtype)} {self.values[result]}, ptr {at}"
        if is_light(self.body):
            self.loops.turn += [
                "br i1 %bypasses, label %bypass, label %plain",
                "bypass:",
                f"{store}, align 16, !nontemporal !{{i32 1}}",
                "br label %turn.end",
                "plain:",
            ]
        self.prefetch(at, str(PREFETCH_AHEAD * LANES * ITEM_BYTES[dtype]), dtype)
        self.loops.turn.append(f"{store}, align 1")

    def text(self) -> str:
        body = self.body
        for at in _always_needed(body):
            if _is_seldom(body.instructions[at]):
                self.values[at] = self.rare_choice(at)
            else:
                self.values[at] = self.instruction(f"%v{at}", at, self.values)
        streams = itertools.count(self.count_before(len(body.operands), "tensor"))
        for result in body.results:
            self.result(next(streams), result)
        totals = [
            Total(
                next(streams), reducer, along_rows, body.instructions[term].dtype, self.values[term]
            )
            for reducer, along_rows, term in body.reductions
        ]
        render_totals(self.loops, totals)
        return self.loops.text()


def render(body: Body) -> str:
    return _Function(body).text()
