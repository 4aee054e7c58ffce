"""Render what a kernel does to one element as CUDA C."""

import textwrap
from collections.abc import Iterable

import numpy as np

from opserve_kernels.dtypes import DTYPES, FLOATS, HALVES, ITEM_BYTES
from opserve_kernels.ir.formula.expr import Instruction
from opserve_kernels.ir.formula.kernel import Body, Reducer, neutral, stored_dtype

# A longer formula is called and not inlined, so it is compiled once and not for each of a thread's
# elements. Beside so much arithmetic, a call costs little.
MAX_INLINED_INSTRUCTIONS = 160

TYPES = {name: dtype.cuda for name, dtype in DTYPES.items()}
_COMMON = {
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "select": "{0} ? {1} : {2}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "!{0}",
}
# The compiler never contracts the _rn intrinsics into an fma, whatever its flags.
PRIMITIVES = {
    "float32": {
        "add": "__fadd_rn({0}, {1})",
        "sub": "__fsub_rn({0}, {1})",
        "mul": "__fmul_rn({0}, {1})",
        "div": "__fdiv_rn({0}, {1})",
        "fma": "__fmaf_rn({0}, {1}, {2})",
        "sqrt": "__fsqrt_rn({0})",
        "abs": "fabsf({0})",
        "floor": "floorf({0})",
        "neg": "-{0}",
        "reinterpret": "__float_as_int({0})",
    },
    "float64": {
        "add": "__dadd_rn({0}, {1})",
        "sub": "__dsub_rn({0}, {1})",
        "mul": "__dmul_rn({0}, {1})",
        "div": "__ddiv_rn({0}, {1})",
        "fma": "__fma_rn({0}, {1}, {2})",
        "sqrt": "__dsqrt_rn({0})",
        "abs": "fabs({0})",
        "floor": "floor({0})",
        "neg": "-{0}",
        "reinterpret": "__double_as_longlong({0})",
    },
    **{
        dtype: {  # through the unsigned type, where overflow is defined
            "add": f"({signed})(({unsigned}){{0}} + ({unsigned}){{1}})",
            "sub": f"({signed})(({unsigned}){{0}} - ({unsigned}){{1}})",
            "mul": f"({signed})(({unsigned}){{0}} * ({unsigned}){{1}})",
            "shift_left": f"({signed})(({unsigned}){{0}} << {{1}})",
            "shift_right": "{0} >> {1}",
            "reinterpret": f"{as_float}({{0}})",
        }
        for dtype, signed, unsigned, as_float in (
            ("int32", "int", "u32", "__int_as_float"),
            ("int64", "i64", "u64", "__longlong_as_double"),
        )
    },
}


def indented(lines: Iterable[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def operand_type(body: Body, number: int) -> str:
    return TYPES[stored_dtype(body.operands[number].dtype)]


def _constant(dtype: str, bits: int) -> str:
    if bits == -(2**63) and dtype == "int64":  # C reads a sign, and then a number that is too large
        return f"{bits + 1}LL - 1"
    if dtype not in FLOATS:
        return f"{bits}{'LL' if dtype == 'int64' else ''}"
    value = np.array(bits, f"i{ITEM_BYTES[dtype]}").view(dtype)[()]
    if not np.isfinite(value):
        whole = f"int{8 * value.itemsize}"
        return PRIMITIVES[whole]["reinterpret"].format(_constant(whole, bits))
    return f"{value!s}{'f' if dtype == 'float32' else ''}"  # the shortest digits that round-trip


def _expression(instruction: Instruction, body: Body) -> str:
    primitive, dtype, arguments, number = instruction
    if primitive == "constant":
        return _constant(dtype, number)
    if primitive == "operand":
        return f"in.in{number}"
    names, source = [f"v{a}" for a in arguments], body.instructions[arguments[0]].dtype
    if primitive == "convert":
        if source in HALVES:
            return f"from_{source}({names[0]})"
        return f"to_{dtype}({names[0]})" if dtype in HALVES else f"({TYPES[dtype]}){names[0]}"
    return (_COMMON.get(primitive) or PRIMITIVES[source][primitive]).format(*names)


def render_formula(body: Body) -> str:
    """Defines `Outputs formula(Inputs)`.

    No value is `const`. The compiler would try to evaluate each such value, along every path
    through the formula, which takes exponential time.
    """
    inputs = (f"{operand_type(body, n)} in{n};" for n in range(len(body.operands)))
    outputs = {f"out{n}": result for n, result in enumerate(body.results)}
    outputs |= {f"term{n}": reduction.term for n, reduction in enumerate(body.reductions)}
    fields = (f"{TYPES[body.instructions[at].dtype]} {name};" for name, at in outputs.items())
    values = (
        f"{TYPES[instruction.dtype]} v{at} = {_expression(instruction, body)};"
        for at, instruction in enumerate(body.instructions)
    )
    linkage = "INLINE" if len(body.instructions) <= MAX_INLINED_INSTRUCTIONS else "OUTLINE"
    return f"""\
struct Inputs {{
{indented(inputs, 1)}
}};
struct Outputs {{
{indented(fields, 1)}
}};

{linkage} Outputs formula(Inputs in) {{
{indented(values, 1)}
    return {{{", ".join(f"v{at}" for at in outputs.values())}}};
}}
"""


def render_reducer(name: str, reducer: Reducer, dtype: str) -> str:
    """Defines a struct with the functions `neutral` and `combine`."""
    start = np.array(neutral(reducer, dtype), dtype)
    bits, element = int(start.view(f"i{start.itemsize}")), TYPES[dtype]
    combined = {
        "sum": PRIMITIVES[dtype]["add"].format("total", "term"),
        "max": "term > total || term != term ? term : total",
        "min": "term < total || term != term ? term : total",
    }[reducer]
    return f"""\
struct {name} {{
    INLINE static {element} neutral() {{ return {_constant(dtype, bits)}; }}
    INLINE static {element} combine({element} total, {element} term) {{ return {combined}; }}
}};
"""
