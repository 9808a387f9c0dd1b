"""The public surface that a running server shows over HTTP."""

import json
import re

import httpx

from support.servers import Server, wait_for
from support.surface_facts import schema_facts

_TOKEN = "token"
_SPEC = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 1]}],
    "nodes": [{"op": "Relu", "inputs": ["x"], "outputs": ["y"]}],
    "outputs": ["y"],
}
_TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}
_INFERENCE = {
    "/models/{name}/infer": {"inputs": {"x": [[1]]}},
    "/v2/models/{name}/infer": {"id": "1", "inputs": [_TENSOR]},
    "/v1/models/{name}:predict": {"instances": [[1]]},
}
# OpenAPI leaves these out, so each is asked for.
_HIDDEN = (
    *(f"GET {path}" for path in ("/docs", "/openapi.json", "/ui", "/ui/", "/ui/index.html", "/v2/")),
    *(f"HEAD /v2/health/{probe}" for probe in ("live", "ready")),
    *(f"{verb} /v2/{kind}sharedmemory/status" for verb in ("GET", "POST") for kind in ("system", "cuda")),
)
_DESCRIPTIONS = (
    *(f"GET /models{rest}" for rest in ("", "/{name}", "/{name}/timings", "/{name}/graph", "/{name}/spec")),
    *(f"GET /v2/models/{{name}}{rest}" for rest in ("", "/config", "/ready", "/stats")),
    *(f"GET {path}" for path in ("/", "/v1/models", "/v2", "/v2/health/live", "/v2/health/ready")),
    "GET /ops/Elu",
    "POST /v2/repository/index",
)


def http_facts(folder):
    with Server(folder, env={"OPSERVE_ADMIN_TOKEN": _TOKEN, "OPSERVE_API_TOKEN": _TOKEN}) as server:
        http = server.http
        http.headers["authorization"] = f"Bearer {_TOKEN}"
        yield from _fields("reply of an upload: ", server.upload("m", _SPEC))
        yield from _routes(http)
        yield from _inference(http)
        wait_for(lambda: http.get("/models/m/timings").json()["nodes"])
        yield from _descriptions(http)
        yield from _metrics(http.get("/metrics").text)
        yield from _ops(http.get("/ops").json()["ops"])
        yield from _spec_format(http.get("/spec/schema").json())
        yield from _refusals(server)


def _url(path):
    return path.format(name="m", version=1)


def _routes(http):
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            route = f"route {method.upper()} {path}"
            yield route
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "query":
                    yield from schema_facts(f"{route} ?{parameter['name']}", parameter["schema"])
                    if parameter.get("required"):
                        yield f"{route} requires ?{parameter['name']}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json")
            if body and "/versions/" not in path and "$defs" not in body["schema"]:
                yield from schema_facts(f"{route} body", body["schema"])
    for route in _HIDDEN:
        yield f"route {route} answers {http.request(*route.split()).status_code}"


def _inference(http):
    """OpenAPI's entries for these are written apart from the routes, so they prove nothing."""
    for unversioned, body in _INFERENCE.items():
        for path in (unversioned, unversioned.replace("{name}", "{name}/versions/{version}")):
            route, reply = f"POST {path}", http.post(_url(path), json=body)
            yield f"route {route} answers {reply.status_code}"
            yield from _headers(route, reply)
            yield from _fields(f"reply of {route}: ", reply.json())
            for name in ("timings", "timeout_ms"):
                if http.post(_url(path), json=body, params={name: "?"}).status_code == 400:
                    yield f"route {route} checks ?{name}"
    timed = http.post("/models/m/infer?timings=true", json=_INFERENCE["/models/{name}/infer"])
    yield from _fields("reply with ?timings: ", timed.json())
    binary = {"inputs": [_TENSOR], "parameters": {"binary_data_output": True}}
    reply = http.post("/v2/models/m/infer", json=binary, headers={"accept-encoding": "gzip"})
    yield from _headers("a compressed binary reply", reply)
    for stage in re.findall(r"(\w+);dur=", reply.headers.get("server-timing", "")):
        yield f"header server-timing has {stage}"


def _descriptions(http):
    for route in _DESCRIPTIONS:
        yield from _fields(f"reply of {route}: ", http.request(*_url(route).split()).json())
    report = http.post("/validate", content=http.get("/models/m/onnx").content)
    yield from _fields("reply of POST /validate: ", report.json())
    yield from (f"extension {name}" for name in http.get("/v2").json()["extensions"])


def _refusals(server):
    faulty = _SPEC | {"nodes": [{"name": "n", "op": "Relu", "inputs": [], "outputs": ["y"]}]}
    yield from _fields("reply of an error: ", server.http.put("/models/bad/spec", json=faulty).json())
    server.http.post("/v2/repository/models/m/unload")
    for reply in (
        server.post("m", {"x": [[1]]}),
        httpx.post(f"{server.url}/models/m/infer"),
        server.http.get("/models/m/infer"),
    ):
        yield from _headers(f"a {reply.status_code} from inference", reply)


def _headers(subject, reply):
    return (f"header {name} on {subject}" for name in reply.headers if name not in ("date", "server"))


def _fields(prefix, value):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield f"{prefix}{key}"
        yield from _fields(f"{prefix}{key}.", inner)
    for item in value if isinstance(value, list) else ():
        yield from _fields(f"{prefix.removesuffix('.')}[].", item)


def _metrics(text):
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE):
        yield f"metric {name} is {kind}"
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", text, re.MULTILINE):
        for label, value in re.findall(r'(\w+)="(.*?)"', labels):
            yield f"metric {name} has {label}" + (
                f"={value}" if label in ("outcome", "reason", "stage") else ""
            )


def _ops(ops):
    for op in (op for op in ops if op["domain"] == "ai.opserve"):
        subject = f"op {op['name']}"
        yield subject
        for side in ("input", "output"):
            for position, port in enumerate(op[f"{side}s"]):
                yield f"{subject} has {side} {position} {port['name']}"
                for datatype in op["types"].get(port["type"], [port["type"]]):
                    yield f"{subject} {side} {position} may be {datatype}"
                if side == "input" and not port["optional"]:
                    yield f"{subject} requires input {position}"
        for attribute in op["attributes"]:
            name = f"attribute {attribute['name']}"
            yield f"{subject} has {name} of type {attribute['type']}"
            if attribute["required"]:
                yield f"{subject} requires {name}"
            else:  # stored models leave it out, so another default would change their answers
                yield f"{subject} {name} defaults to {json.dumps(attribute.get('default'))}"


def _spec_format(schema):
    yield from schema_facts("spec", schema)
    for name, definition in schema["$defs"].items():
        yield from schema_facts(f"spec {name}", definition)
