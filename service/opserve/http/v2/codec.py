"""The bodies of the Open Inference Protocol (KServe V2), with Triton's binary tensor extension."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
import orjson
from pydantic import BaseModel, Field, StrictBool, StrictInt, StrictStr, ValidationError

from opserve.dtypes import V2_NAMES
from opserve.http.query import given_fields
from opserve.memory import Lease
from opserve.problems import invalid
from opserve.schema.envelopes import is_v2_parameter
from opserve_client.wire import lists
from opserve_client.wire.json_codec import normalised, reshaped
from opserve_client.wire.json_text import parse_object
from opserve_client.wire.message import (
    DTYPE_NAMES,
    DTYPES,
    Array,
    Body,
    Shape,
    bytes_of,
    check_shape,
    check_tensor_count,
    label,
)
from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import quote

_DTYPES = {datatype: dtype for dtype, datatype in V2_NAMES.items()}
_MOST_MICROSECONDS = 600_000_000


class _InputParameters(BaseModel):
    binary_data_size: StrictInt | None = None
    shared_memory_region: Any = None


class _Input(BaseModel):
    name: StrictStr
    shape: list[Any]
    datatype: StrictStr
    data: Any = None
    parameters: _InputParameters | None = None


class _OutputParameters(BaseModel):
    binary_data: StrictBool | None = None
    classification: Any = None
    shared_memory_region: Any = None


class _Output(BaseModel):
    name: StrictStr
    parameters: _OutputParameters | None = None


class _Envelope(BaseModel):
    # One error is reported, and a long list of wrong entries would make one for each.
    inputs: list[_Input] = Field(fail_fast=True)
    outputs: Annotated[list[_Output], Field(fail_fast=True)] | None = None
    id: StrictStr | None = None
    parameters: dict[str, Any] | None = None


class Inference(NamedTuple):
    id: str | None
    tensors: dict[str, Array]
    fields: list[tuple[str, Any]]  # as POST /ops/{name} names them
    attrs: list[tuple[str, Any]]
    binary_by_default: bool
    binary: dict[str, bool]

    def is_binary(self, output: str) -> bool:
        return self.binary.get(output, self.binary_by_default)


def decode(
    body: memoryview, header_length: int, lease: Lease, attr_names: Collection[str]
) -> Inference:
    document = parse_object(body[:header_length], lease)
    envelope = _envelope(document)
    _refuse_misplaced(document, attr_names)
    parameters, outputs = envelope.parameters or {}, envelope.outputs or []
    fields = {
        "device": parameters.get("device"),
        "timeout": _seconds(parameters.get("timeout")),
        "outputs": [output.name for output in outputs] or None,
    }
    return Inference(
        id=envelope.id and envelope.id.encode(errors="replace").decode(),
        tensors=_tensors(envelope.inputs, body[header_length:], lease),
        fields=given_fields(fields),
        attrs=[(name, value) for name, value in parameters.items() if not is_v2_parameter(name)],
        binary_by_default=parameters.get("binary_data_output") is True,
        binary=_binary_choices(outputs),
    )


def _envelope(document: dict[str, Any]) -> _Envelope:
    for name in ("inputs", "outputs"):  # before each entry is validated
        if isinstance(entries := document.get(name), list):
            check_tensor_count(name, len(entries))
    try:
        return _Envelope.model_validate(document)
    except ValidationError as failure:
        error = failure.errors()[0]
    expected = {"missing": "this field is required", "model_type": "expected an object"}
    message = expected.get(error["type"], error["msg"].replace("Input should be", "expected"))
    raise invalid(f"{'.'.join(map(str, error['loc']))}: {message}")


def _refuse_misplaced(document: dict[str, Any], attr_names: Collection[str]) -> None:
    """Refuse an attribute in the wrong place, where it would be ignored like an unknown field."""
    suspects = (*attr_names, "attrs", "params", "parameter")
    for place in (document, *(given.get("parameters") or {} for given in document["inputs"])):
        if name := next((name for name in suspects if place.get(name) is not None), None):
            raise invalid(f"{name}: expected attributes in the request's own parameters")


def _seconds(microseconds: Any) -> float | None:
    """As in Triton, 0 means no timeout of the request's own."""
    if microseconds is None:
        return None
    if type(microseconds) not in (int, float) or microseconds < 0:
        raise invalid(f"timeout: expected a number of microseconds, got {quote(microseconds)}")
    return min(microseconds, _MOST_MICROSECONDS) / 1e6 or None


def _binary_choices(outputs: list[_Output]) -> dict[str, bool]:
    choices = {}
    for output in outputs:
        asked = output.parameters or _OutputParameters()
        if asked.classification or asked.shared_memory_region:
            raise invalid(f"{label(output.name)}: classification and shared memory are not offered")
        if asked.binary_data is not None:
            choices[output.name] = asked.binary_data
    return choices


def _tensors(inputs: list[_Input], rest: memoryview, lease: Lease) -> dict[str, Array]:
    tensors, items = {}, 0
    for given in inputs:
        name = label(given.name)
        if given.name in tensors:
            raise invalid(f"{name}: expected one input of this name, got two")
        if given.datatype not in _DTYPES:
            expected = ", ".join(_DTYPES)
            raise invalid(f"{name}: expected a datatype of {expected}, got {quote(given.datatype)}")
        dtype, shape = _DTYPES[given.datatype], check_shape(name, given.shape)
        parameters = given.parameters or _InputParameters()
        if parameters.shared_memory_region:
            raise invalid(f"{name}: shared memory is not offered; send it as a binary tensor")
        size = parameters.binary_data_size
        if (size is None) == (given.data is None):
            raise invalid(f"{name}: expected either data or binary_data_size, got both or neither")
        if size is None:
            numbers = lists.flatten(name, given.data)
            items += lists.list_items(numbers.shape)
            lease.check_list_items(name, items)
            tensors[given.name] = lists.to_array(name, reshaped(name, numbers, shape), dtype, lease)
            continue
        if not size == (nbytes := Spec(dtype, shape).nbytes) <= len(rest):
            raise invalid(
                f"{name}: expected {nbytes} bytes for {given.datatype} {list(shape)}, got a "
                f"binary_data_size of {quote(size)} with {len(rest)} bytes left in the body"
            )
        tensors[given.name], rest = _from_bytes(rest[:size], dtype, shape, lease), rest[size:]
    if len(rest):
        raise invalid(f"body: expected it to end with the last tensor, got {len(rest)} more bytes")
    return tensors


def _from_bytes(data: memoryview, dtype: str, shape: Shape, lease: Lease) -> Array:
    array = np.frombuffer(data, DTYPES[dtype]).reshape(shape)
    if not array.flags.aligned:
        array = lease.empty(dtype, shape)
        bytes_of(array)[:] = data
    return normalised(array)


def encode(
    model: str,
    version: int,
    request: Inference,
    outputs: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> tuple[Body, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    described: list[bytes] = []
    binary = []
    for name, array in outputs.items():
        entry: dict[str, Any] = {
            "name": name,
            "datatype": V2_NAMES[DTYPE_NAMES[array.dtype]],
            "shape": array.shape,
        }
        described += [b","] if described else []
        if request.is_binary(name):
            entry["parameters"] = {"binary_data_size": array.nbytes}
            described.append(orjson.dumps(entry))
            binary.append(bytes_of(array))
        else:
            data = lists.to_json(array.reshape(-1))
            described += [orjson.dumps(entry)[:-1], b',"data":', *data, b"}"]
    parameters = {
        name: (",".join(map(str, value)) or "[]") if isinstance(value, tuple) else value
        for name, value in attrs.items()
        if value is not None
    }
    identity = {} if request.id is None else {"id": request.id}
    about = {"model_name": model, "model_version": str(version)}
    document = {**about, **identity, "parameters": parameters}
    header = [orjson.dumps(document)[:-1], b',"outputs":[', *described, b"]}"]
    header_length = sum(map(len, header))
    body = Body(header_length + sum(map(len, binary)), [*header, *binary])
    return body, header_length if binary else None
