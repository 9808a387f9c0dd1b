"""Defines the JSON Schema of a spec, which both editors and the checks in `format` read.

Runs in a worker or the user's process.
"""

from typing import Any

FORMAT = 1
# What a spec without `opset` means. Stored specs rely on it, so it never changes.
DEFAULT_OPSETS = {"": 21, "ai.onnx.ml": 5}


def _object(title: str, required: list[str], properties: dict[str, Any]) -> dict[str, Any]:
    rules = {"properties": properties, "required": required, "additionalProperties": False}
    return {"title": title, "type": "object", **rules}


def _field(kind: str | list[str], description: str, **rules: Any) -> dict[str, Any]:
    return {"type": kind, "description": description, **rules}


def _one_of(*definitions: str) -> dict[str, Any]:
    return {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in definitions]}


_DATATYPE = _field(
    "string",
    "The type of the elements. NumPy's and ONNX's names also work, in any case.",
    examples=["FP32", "FP16", "BF16", "FP64", "INT64", "INT32", "UINT8", "BOOL", "BYTES"],
)
_SIZES = _field("array", "The size of each dimension.", items={"type": "integer", "minimum": 0})
_TYPE = {
    "datatype": _DATATYPE,
    "shape": _field(
        ["array", "null"],
        "A size or a name for each dimension, or -1 or null for any size. Without it, any rank.",
        items={"type": ["integer", "string", "null"], "minimum": -1},
    ),
    "kind": _field("string", "What holds the elements.", examples=["sequence", "map", "sequence_of_maps"]),
    "key_datatype": {**_DATATYPE, "description": "The type of a map's keys."},
    "optional": _field("boolean", "Whether the value may be absent."),
}
_PORT = {"name": _field("string", "The name of the value.", minLength=1), **_TYPE}
_NODE_NAME = _field("string", "What errors and timings call this node.")
_GRAPH = {
    "name": _field("string", "The name of the graph."),
    "inputs": _field("array", "What callers give.", items=_one_of("input")),
    "constants": _field("object", "Constants by name.", additionalProperties=_one_of("literal", "tensor")),
    "nodes": _field("array", "The steps, in any order.", items=_one_of("node", "model_node")),
    "outputs": _field("array", "What callers get.", items=_one_of("reference", "output"), minItems=1),
}

DEFINITIONS: dict[str, Any] = {
    "spec": _object(
        "A spec",
        ["outputs"],
        {
            "$schema": _field("string", "Where an editor finds this schema."),
            "format": _field("integer", "The version of this format.", const=FORMAT),
            "opset": _field(
                ["integer", "object"],
                "The version of the default domain (21), or a version for each domain.",
                minimum=1,
                additionalProperties={"type": "integer", "minimum": 1},
            ),
            "doc": _field("string", "A description of the model."),
            "metadata": _field(
                "object", "Strings to keep with the model.", additionalProperties={"type": "string"}
            ),
            "strict": _field(
                "boolean", "False leaves the checks of operators, types and shapes to the runtime."
            ),
            "kernels": _field("object", "OpenCL operators by name.", additionalProperties={"type": "object"}),
            **_GRAPH,
        },
    ),
    "subgraph": _object(
        "A subgraph",
        ["outputs"],
        {
            **_GRAPH,
            "inputs": _field("array", "What the node passes in.", items=_one_of("reference", "input")),
        },
    ),
    "input": _object(
        "An input",
        ["name"],
        {**_PORT, "default": {"description": "Used when it is left out.", **_one_of("literal", "tensor")}},
    ),
    "output": _object("An output", ["name"], _PORT),
    "type": _object("A type", [], _TYPE),
    "node": _object(
        "A node",
        ["op", "outputs"],
        {
            "op": _field("string", "The name of an operator, as `GET /ops` lists it."),
            "domain": _field("string", "The operator's domain, where its name alone would find another."),
            "name": _NODE_NAME,
            "doc": _field("string", "A note for whoever reads the spec."),
            "inputs": _field(
                "array",
                "References, literals, or null to skip an optional input.",
                items=_one_of("reference", "literal", "tensor", "skipped"),
            ),
            "outputs": _field(
                "array", "New names, or null to skip one.", items=_one_of("reference", "skipped")
            ),
            "attributes": _field(
                "object",
                "The operator's attributes by name.",
                additionalProperties={
                    "if": {"type": "object", "required": ["nodes"]},
                    "then": _one_of("subgraph"),
                },
            ),
        },
    ),
    "model_node": _object(
        "A model node",
        ["model", "outputs"],
        {
            "model": _field("string", "The name of a served model to copy in."),
            "version": _field(
                "integer", "Its version. Without it, the default one at build time.", minimum=1
            ),
            "name": _NODE_NAME,
            "doc": _field("string", "A note for whoever reads the spec."),
            "inputs": _field(
                "object",
                "What each of the model's inputs gets.",
                additionalProperties=_one_of("reference", "literal", "tensor"),
            ),
            "outputs": _field(
                "object",
                "New names for the model's outputs, or for tensors inside it.",
                additionalProperties=_one_of("reference"),
            ),
        },
    ),
    "tensor": _object(
        "A constant",
        [],
        {
            "datatype": _DATATYPE,
            "shape": _SIZES,
            "data": {"description": "A scalar, or a flat or nested list."},
            "base64": _field("string", "The little-endian bytes, in row-major order."),
        },
    ),
    "sparse_tensor": _object(
        "A sparse tensor",
        [],
        {"shape": _SIZES, "indices": _one_of("literal", "tensor"), "values": _one_of("literal", "tensor")},
    ),
    "reference": _field("string", "The name of an input, a constant or a node's output."),
    "literal": _field(["number", "boolean", "array"], "A value that takes the type the operator needs."),
    "skipped": {"type": "null"},
}


def spec_schema() -> dict[str, Any]:
    parts = {name: definition for name, definition in DEFINITIONS.items() if name != "spec"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **DEFINITIONS["spec"], "$defs": parts}
