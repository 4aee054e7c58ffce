"""The table of operators.

An operator is `function(context, *inputs, **attributes)`, and returns a tensor or a list of them.
Counts, dtypes and attributes' types have been checked against ONNX's schema, which also gives the
defaults. Attributes' names are in lower case, and a `Literal` lists the values that one may have.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from opserve_kernels.onnx.model import Operator

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = tuple[int, ...]

OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, known: tuple[str, ...] = (), reads_values: bool = True
) -> Callable[[Function], Function]:
    """Register an operator. Its `known` inputs are passed as attributes, each a flat tuple.

    Most of them were attributes in older opsets, so one function serves both forms.
    """

    def enter(function: Function) -> Function:
        OPERATORS.update({name: Operator(name, function, known, reads_values) for name in names})
        return function

    return enter
