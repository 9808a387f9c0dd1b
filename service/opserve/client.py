"""A client for an opserve server: NumPy in and out, and errors that carry the server's problems."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx
import numpy as np

from opserve.client_files import model_body
from opserve.errors import BadRequest, OpserveError, Problem, Unavailable
from opserve.signature import Port, Signature
from opserve.statuses import STATUSES
from opserve.values import Array, Values
from opserve.wire.binary import read_binary, write_binary
from opserve.wire.json_reading import read_tensor
from opserve.wire.json_writing import write_value
from opserve_ops.datatypes import BY_NUMPY, DATATYPES

_ERRORS = {status: kind for kind, status in STATUSES.items()}
_JSON_LENGTH = "inference-header-content-length"


class Client:
    """Threads may share one. `timeout` is the seconds to wait for each reply; None leaves that to the server."""

    def __init__(
        self, url: str = "http://127.0.0.1:8000", token: str | None = None, *, timeout: float | None = None
    ) -> None:
        self._url = url if "://" in url else f"http://{url}"
        headers = {"authorization": f"Bearer {token.strip()}"} if token else {}
        self._http = httpx.Client(
            base_url=self._url, headers=headers, timeout=httpx.Timeout(timeout, connect=10)
        )
        self._signatures: dict[str, Signature] = {}

    def infer(
        self,
        name: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        version: int | None = None,
        timeout_ms: float | None = None,
    ) -> dict[str, Any]:
        """Inputs are arrays or nested lists, and are converted to the model's types where they fit.

        Tensors come back as arrays, sequences as lists and maps as dicts.
        """
        path, wanted = _path(name, version), list(outputs or ())
        query = {} if timeout_ms is None else {"timeout_ms": timeout_ms}
        if (known := self._signatures.get(path)) is not None:
            try:
                return self._infer(path, known, inputs, wanted, query)
            except (BadRequest, _NewVersion):
                if self._learn_signature(path) == known:
                    raise
        return self._infer(
            path, self._signatures.get(path) or self._learn_signature(path), inputs, wanted, query
        )

    def upload(
        self,
        name: str,
        model: Any,
        *,
        activate: bool = True,
        progress: Callable[[int, int], None] | None = None,
    ) -> dict[str, Any]:
        """Serves a Graph, a ModelProto or its bytes, a spec (a dict), or the path of an .onnx or .json file.

        A file's external data goes with it. `progress` is given the bytes sent and their total.
        """
        with model_body(model, progress) as body:
            path = _path(name) + "/spec" * body.is_spec
            return self._json(
                "PUT", path, params={"activate": activate}, content=body.chunks, headers=body.headers
            )

    def validate(self, model: Any) -> dict[str, Any]:
        """The report on a model in any form that `upload` takes. Nothing is stored."""
        with model_body(model) as body:
            if not body.is_spec:
                return self._json("POST", "/validate", content=body.chunks, headers=body.headers)
        try:
            return self.validate(self.build(model))
        except _ERRORS[422] as error:
            return {"valid": False, "problems": error.to_json()["problems"]}

    def build(self, spec: Mapping[str, Any] | str | os.PathLike[str], *, portable: bool = False) -> bytes:
        """The .onnx file of a spec, which may inline the server's models."""
        with model_body(spec) as body:
            query = {"portable": portable}
            return self._request(
                "POST", "/build", params=query, content=body.chunks, headers=body.headers
            ).content

    def models(self) -> list[dict[str, Any]]:
        return list(self._json("GET", "/models")["models"])

    def model(self, name: str, version: int | None = None) -> dict[str, Any]:
        return self._json("GET", _path(name, version))

    def spec(self, name: str, version: int | None = None) -> dict[str, Any]:
        return self._json("GET", _path(name, version) + "/spec")

    def timings(self, name: str, version: int | None = None) -> dict[str, Any]:
        return self._json("GET", _path(name, version) + "/timings")

    def configure(self, name: str, /, **settings: Any) -> dict[str, Any]:
        """Changes the model's settings; None restores a default."""
        content = json.dumps(settings, default=lambda array: array.tolist())
        return self._json("PATCH", _path(name) + "/settings", content=content)

    def delete(self, name: str, version: int | None = None) -> None:
        self._request("DELETE", _path(name, version))

    def download(self, name: str, folder: str | os.PathLike[str], version: int | None = None) -> Path:
        """Writes model.onnx and its external data into `folder`, and gives the model's path."""
        described, root = self.model(name, version), Path(folder).resolve()
        for file in described.get("files", ["model.onnx"]):
            if not (target := (root / file).resolve()).is_relative_to(root):
                raise OpserveError(
                    f"The file {file!r} would lie outside {root}; check that this is an opserve server."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            url = f"{_path(name, described['version'])}/files/{quote(file)}"
            with self._stream("GET", url) as reply, target.open("wb") as output:
                output.writelines(reply.iter_bytes())
        return root / "model.onnx"

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    reply.read()
                    raise _error_of(reply)
                yield reply
        except httpx.TransportError as error:
            message = f"No answer from {self._url} ({error or type(error).__name__}); check that the server runs there."
            raise Unavailable(message, code="unreachable") from None

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._stream(method, path, **options) as reply:
            reply.read()
        return reply

    def _json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        return dict(self._request(method, path, **options).json())

    def _learn_signature(self, path: str) -> Signature:
        self._signatures[path] = Signature.from_json(self._json("GET", path))
        return self._signatures[path]

    def _infer(
        self, path: str, signature: Signature, inputs: Mapping[str, Any], wanted: list[str], query: Any
    ) -> Values:
        ports = {port.name: port for port in signature.inputs}
        if all(port.kind == "tensor" for port in (*signature.inputs, *signature.outputs)):
            arrays = {
                name: _as_array(ports.get(name), value) for name, value in inputs.items() if value is not None
            }
            return self._infer_binary(path, arrays, wanted, query)
        # The protocol has no sequences or maps.
        members = (
            b"%b:%b" % (json.dumps(name).encode(), write_value(_plain(v))) for name, v in inputs.items()
        )
        body = b'{"inputs":{%b},"outputs":%b}' % (b",".join(members), json.dumps(wanted).encode())
        answered = self._json("POST", path + "/infer", content=body, params=query)["outputs"]
        ports = {port.name: port for port in signature.outputs}
        if not answered.keys() <= ports.keys():
            raise _NewVersion("The model was replaced during the request; try again.")
        return {name: _from_json(ports[name], value) for name, value in answered.items()}

    def _infer_binary(self, path: str, arrays: dict[str, Array], wanted: list[str], query: Any) -> Values:
        blobs = [write_binary(array) for array in arrays.values()]
        inputs = [
            {
                "name": name,
                "datatype": BY_NUMPY[a.dtype].name,
                "shape": a.shape,
                "parameters": {"binary_data_size": len(blob)},
            }
            for (name, a), blob in zip(arrays.items(), blobs, strict=True)
        ]
        request = {
            "inputs": inputs,
            "outputs": [{"name": name} for name in wanted],
            "parameters": {"binary_data_output": True},
        }
        text = json.dumps(request).encode()
        headers = {_JSON_LENGTH: str(len(text))}
        reply = self._request(
            "POST", f"/v2{path}/infer", content=b"".join([text, *blobs]), headers=headers, params=query
        )
        body = memoryview(bytearray(reply.content))  # so that the arrays can be written to
        at = int(reply.headers.get(_JSON_LENGTH, len(body)))
        outputs = {}
        for tensor in json.loads(bytes(body[:at]))["outputs"]:
            data = body[at : (at := at + tensor["parameters"]["binary_data_size"])]
            outputs[tensor["name"]] = read_binary(
                tensor["name"], DATATYPES[tensor["datatype"]], tuple(tensor["shape"]), data
            )
        return outputs


class _NewVersion(Unavailable):
    """The outputs are not those of the signature that the client knew."""


def _path(name: str, version: int | None = None) -> str:
    return f"/models/{quote(name, safe='') or '%20'}" + ("" if version is None else f"/versions/{version}")


def _error_of(reply: httpx.Response) -> OpserveError:
    try:
        body = reply.json()
        message, code, problems = (
            body["error"],
            body["code"],
            [Problem(**problem) for problem in body["problems"]],
        )
    except (ValueError, KeyError, TypeError):  # a proxy's own page
        message, code, problems = (
            f"{reply.url} answered {reply.status_code} {reply.reason_phrase}.",
            "http_error",
            [],
        )
    kind = _ERRORS.get(reply.status_code, OpserveError)
    return (OpserveError if reply.status_code == 500 and code != kind.code else kind)(
        message, code=code, problems=problems
    )


def _plain(value: Any) -> Any:
    """With NumPy's own string types and scalars in forms that can be written as JSON."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return (
            _plain(array.tolist())
            if array.dtype.kind in "OSU"
            else array.astype(array.dtype.newbyteorder("="))
        )
    return np.array(value) if isinstance(value, float) and not math.isfinite(value) else value


def _as_array(port: Port | None, value: Any) -> Array:
    """The server's own reader converts what is not yet of the right type, so that the same values are refused."""
    if port is None or port.datatype not in DATATYPES:
        return np.empty(0)  # the server refuses it by name
    datatype = DATATYPES[port.datatype]
    if isinstance(value, np.ndarray) and not datatype.numpy.hasobject:
        if value.dtype == datatype.numpy or np.can_cast(value.dtype, datatype.numpy) or not value.size:
            return value.astype(datatype.numpy, copy=False)
        if (
            value.dtype.kind == "f"
            and datatype.name == "FP32"
            and np.abs(value).max() <= np.finfo(np.float32).max
        ):
            return value.astype(np.float32)
    try:
        text = write_value(_plain(value))
    except (TypeError, UnicodeDecodeError) as error:
        raise BadRequest(
            f"Input {port.name!r} must be an array or nested lists of {datatype.name}: {error}."
        ) from None
    array = read_tensor(port.name, datatype, {"\0": 0}, text, [(0, len(text))])
    return array.reshape(value.shape) if isinstance(value, np.ndarray) else array


def _from_json(port: Port, value: Any) -> Any:
    def tensor(nested: Any) -> Array:
        return read_tensor(port.name, DATATYPES[port.datatype], nested, b"", [])

    def mapping(entries: dict[str, Any]) -> dict[Any, Any]:
        keys = entries if port.key_datatype == "BYTES" else map(int, entries)
        return dict(zip(keys, tensor(list(entries.values())).tolist(), strict=True))

    read = mapping if "map" in port.kind else tensor
    return (
        None if value is None else [read(item) for item in value] if "sequence" in port.kind else read(value)
    )
