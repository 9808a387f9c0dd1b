"""Adds to the server's OpenAPI document what FastAPI does not know: inference, errors and tokens."""

from typing import Any

_STRING, _OBJECT = {"type": "string"}, {"type": "object"}
_RECORDS = {"type": "array", "items": _OBJECT}
_NAMES = {"type": "array", "items": _STRING}


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": properties}


def _json(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _parameter(place: str, name: str, schema: dict[str, Any], description: str) -> dict[str, Any]:
    return {
        "name": name,
        "in": place,
        "required": place == "path",
        "schema": schema,
        "description": description,
    }


_PROBLEM = _object(
    ["severity", "code", "message"],
    severity={"enum": ["error", "warning"]},
    **dict.fromkeys(("code", "message", "node", "op", "path"), _STRING),
)
_ERROR = _object(
    ["error", "code", "problems"], error=_STRING, code=_STRING, problems={"type": "array", "items": _PROBLEM}
)
_TENSOR = _object(
    ["name", "datatype", "shape"],
    name=_STRING,
    datatype=_STRING,
    shape={"type": "array", "items": {"type": "integer", "minimum": 0}},
    data={"type": "array", "items": {}},
    parameters=_OBJECT,
)
_TENSORS = {"type": "array", "items": _TENSOR}
_WANTED = {"type": "array", "items": _object(["name"], name=_STRING, parameters=_OBJECT)}
EXAMPLE_INPUTS = {"a": [[1, 2, 3]], "b": [[10, 20, 30]]}
_EXAMPLE_TENSORS = [
    {"name": name, "datatype": "FP32", "shape": [1, 3], "data": rows[0]}
    for name, rows in EXAMPLE_INPUTS.items()
]
_EXAMPLE_PATH = {"name": "add_vectors", "version": 1, "path": "model.onnx"}
_ABOUT = (
    "The examples call `add_vectors`, which `make run` serves. On another server, first send the example of "
    "`PUT /models/{name}/spec` under that name. Those that upload or delete use the name `example`."
)
_INFERENCE = {
    "/models/{name}/infer": (
        "Infer, with nested lists by name, or with records",
        _object([], inputs=_OBJECT, records=_RECORDS, outputs=_NAMES)
        | {"examples": [{"inputs": EXAMPLE_INPUTS}]},
        _object(
            ["model", "version"],
            model=_STRING,
            version={"type": "integer"},
            outputs=_OBJECT,
            records=_RECORDS,
            ignored=_NAMES,
        ),
    ),
    "/v2/models/{name}/infer": (
        "Infer, in the Open Inference Protocol (JSON, or JSON and binary tensors)",
        _object(["inputs"], id=_STRING, parameters=_OBJECT, inputs=_TENSORS, outputs=_WANTED)
        | {"examples": [{"inputs": _EXAMPLE_TENSORS}]},
        _object(
            ["model_name", "outputs"], model_name=_STRING, model_version=_STRING, id=_STRING, outputs=_TENSORS
        ),
    ),
    "/v1/models/{name}:predict": (
        "Infer, in KServe's v1 format",
        _object(["instances"], instances={"type": "array", "items": {}})
        | {"examples": [{"instances": [{"a": [1, 2, 3], "b": [10, 20, 30]}]}]},
        _object(["predictions"], predictions={}),
    ),
}
_PARAMETERS = [
    _parameter("path", "name", _STRING, "The model."),
    _parameter("query", "timings", {"type": "boolean"}, "Adds this run's time, node by node."),
    _parameter("query", "timeout_ms", {"type": "number", "exclusiveMinimum": 0}, "Shortens the deadline."),
]
_VERSION = _parameter("path", "version", {"type": "integer", "minimum": 0}, "The version.")


def _with_example(parameter: dict[str, Any], method: str, path: str) -> dict[str, Any]:
    if parameter["in"] != "path":
        return parameter
    example = _EXAMPLE_PATH.get(parameter["name"], "example")
    if path.startswith("/ops"):
        example = "AddVectors"
    elif parameter["name"] == "name" and method in ("put", "delete") and not path.endswith("timings"):
        example = "example"
    return parameter | {"example": example}


def complete(document: dict[str, Any]) -> dict[str, Any]:
    inference = {}
    for path, (summary, request, reply) in _INFERENCE.items():
        operation = {"tags": ["Inference"], "summary": summary, "requestBody": _json("The inputs.", request)}
        for twin, parameters in (
            (path, []),
            (path.replace("{name}", "{name}/versions/{version}"), [_VERSION]),
        ):
            responses = {"200": _json("The outputs.", reply)}
            inference[twin] = {
                "post": operation | {"parameters": _PARAMETERS + parameters, "responses": responses}
            }
    document["paths"] = inference | document["paths"]
    document["info"]["description"] = _ABOUT
    for path, operations in document["paths"].items():
        for method, described in operations.items():
            described["parameters"] = [
                _with_example(each, method, path) for each in described.get("parameters", ())
            ]
            described["responses"].pop("422", None)  # FastAPI's own form, which is never sent
            described["responses"]["default"] = _json("An error.", {"$ref": "#/components/schemas/Error"})
    bearer = {
        "type": "http",
        "scheme": "bearer",
        "description": "A token from --tokens, OPSERVE_API_TOKEN or OPSERVE_ADMIN_TOKEN, if any is set.",
    }
    document["components"] = {"schemas": {"Error": _ERROR}, "securitySchemes": {"token": bearer}}
    document["security"] = [{}, {"token": []}]
    return document
