"""What a stored op shows of its inside, so that it can be trained."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from opserve_kernels.dtypes import Spec

if TYPE_CHECKING:
    from opserve_kernels.ops.record import Op

UPDATED = "@UPDATED"  # after a running statistic's name, the output that has its next value

# What a file says of a tensor by how it names or holds it. PyTorch names its own layers' parameters
# "weight" and "bias", so there a tensor of another name is "doubtful", and may be a buffer. A
# "shared" vector may be one parameter, or several equal ones that the exporter merged. A
# "folded" tensor was worked out by the exporter, and has lost its name.
Hint = Literal["parameter", "doubtful", "folded", "shared", "constant"] | None

# All that matters about a node, in telling a layer's parameters from other tensors.
Kind = Literal[
    "view",  # moves or converts the elements of its first input
    "join",
    "product",  # x, a kernel, and perhaps a bias
    "convolution",  # the same
    "gather",  # a table, and indices
    "embedding",  # a gather that is known to be a layer
    "norm",  # x, and perhaps a scale, a shift, a mean and a variance
    "low rank",  # a fixed matrix, and the two factors of a change to it
    "add",
    "multiply",
    "divide",
    "root",  # a square root, or its reciprocal
    "reciprocal",
    "angle",  # takes angles
    "rotation",  # x, and tables of cosines and sines
    "shape",  # reads no element
    "opaque",  # passes no gradient back
    "other",
]


class Slot(NamedTuple):
    """A float that an op holds, and that a call may give in its place."""

    spec: Spec
    name: str  # in the op that holds it
    stored: str | None  # its name among that op's weights. A copy has its original's.
    value: float | None = None  # of a single number that is no weight
    hint: Hint = None
    follows: str | None = None  # the input whose value a copy has, unless it is given its own
    owner: str | None = None  # the name of the op that holds it, if that is nested in this one
    home: str = ""  # where that op is stored


class Part(NamedTuple):
    kind: Kind
    inputs: Sequence[str]  # "" where one is left out
    outputs: Sequence[str]


class Nested(NamedTuple):
    """A node that calls a stored op."""

    op: "Op"
    inputs: Mapping[str, str]  # by the op's names for them
    outputs: Mapping[str, str]


class Outline(NamedTuple):
    parts: Sequence[Part | Nested]
    outputs: Mapping[str, str]
    has_float16: bool


class Interior(NamedTuple):
    slots: Mapping[str, Slot]  # by their names as inputs. A description lists only the weights.
    running: Sequence[str]  # the slots that have an UPDATED output, if they are given
    outline: Callable[[], Outline] | None


NO_INTERIOR = Interior({}, (), None)


def nested_name(op: str, port: str) -> str:
    """The input of a stored graph that reaches a slot of an op that its nodes call."""
    return f"{op}::{port}"
