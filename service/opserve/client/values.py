"""Writes the client's inference requests and reads their replies into arrays, in the user's process."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve.codecs._compiled import read_binary_tensor, read_json_tensor, write_binary_tensor
from opserve.codecs.json_values import to_json
from opserve.codecs.signature import Port, Signature
from opserve.codecs.values import Array, Values
from opserve_ops.datatypes import BY_NUMPY, DATATYPES


def has_only_tensors(signature: Signature) -> bool:
    """The protocol's binary tensors cannot carry sequences or maps."""
    return all(port.kind == "tensor" for port in (*signature.inputs, *signature.outputs))


def write_binary_request(
    signature: Signature, inputs: Mapping[str, Any], wanted: Sequence[str]
) -> list[bytes]:
    """The JSON, and then each tensor's bytes."""
    ports = {port.name: port for port in signature.inputs}
    tensors, blobs = [], []
    for name, value in inputs.items():
        if value is not None:
            array = _as_array(ports.get(name), value)
            blobs.append(write_binary_tensor(array))
            layout = {"datatype": BY_NUMPY[array.dtype].name, "shape": array.shape}
            tensors.append({"name": name, **layout, "parameters": {"binary_data_size": len(blobs[-1])}})
    outputs = [{"name": name} for name in wanted]
    request = {"inputs": tensors, "outputs": outputs, "parameters": {"binary_data_output": True}}
    return [to_json(request, "The request"), *blobs]


def _as_array(port: Port | None, value: Any) -> Array:
    if port is None or port.datatype not in DATATYPES:
        return np.empty(0)  # a placeholder: the server will refuse this input, and say why
    datatype = DATATYPES[port.datatype]
    array = np.asarray(value) if hasattr(value, "__array__") else None
    if array is not None and (converted := without_loss(array, datatype.numpy)) is not None:
        return converted
    # This is the server's own reader, so the client refuses the same values with the same messages.
    read = read_json_tensor(port, to_json(value, f"Input {port.name!r}"))
    return read.reshape(array.shape) if array is not None and not array.size else read


def without_loss(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """The array as `dtype`, or None unless its numbers clearly fit. Floats may be rounded."""
    if array.dtype == dtype and not dtype.hasobject:
        return array
    if dtype.hasobject and array.dtype.hasobject and {*map(type, array.flat)} <= {str}:
        return array
    if array.dtype.kind not in "iuf" or dtype.kind in "Ob":
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        kept = converted == array if dtype.kind in "iu" else np.isfinite(converted) == np.isfinite(array)
    return converted if kept.all() else None


def read_binary_reply(content: bytes, json_length: int) -> tuple[int, Values]:
    """The version that answered, and its outputs."""
    reply, at, outputs = json.loads(content[:json_length]), json_length, {}
    for tensor in reply["outputs"]:
        name, size = tensor["name"], tensor["parameters"]["binary_data_size"]
        data = bytearray(memoryview(content)[at : at + size])  # a copy is aligned, and can be written to
        outputs[name] = read_binary_tensor(Port(name, tensor["datatype"], None), tensor["shape"], data)
        at += size
    return int(reply["model_version"]), outputs


def read_plain_outputs(signature: Signature, outputs: Mapping[str, Any]) -> Values:
    ports = {port.name: port for port in signature.outputs}
    return {
        name: None if value is None else _read_output(ports[name], value) for name, value in outputs.items()
    }


def read_inspected(tensor: Mapping[str, Any]) -> Array:
    """Types that NumPy lacks, such as FLOAT8E5M2, become FP32."""
    datatype = tensor["datatype"] if tensor["datatype"] in DATATYPES else "FP32"
    return _read_tensor(Port(tensor["name"], datatype, None), tensor["data"]).reshape(tensor["shape"])


def _read_output(port: Port, value: Any) -> Any:
    read = _read_map if "map" in port.kind else _read_tensor
    return [read(port, item) for item in value] if "sequence" in port.kind else read(port, value)


def _read_tensor(port: Port, nested: Any) -> Array:
    return read_json_tensor(port, json.dumps(nested).encode())


def _read_map(port: Port, entries: Any) -> dict[Any, Any]:
    keys = entries if port.key_datatype == "BYTES" else map(int, entries)
    return dict(zip(keys, _read_tensor(port, list(entries.values())).tolist(), strict=True))
