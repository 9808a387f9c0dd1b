"""Defines `Client`, which calls a server from the user's process and raises its errors as exceptions."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import httpx

from opserve.client import values as client_values
from opserve.client.bodies import Checks, is_spec, model_body
from opserve.client.scoring import Scorer
from opserve.codecs.json_values import to_json
from opserve.codecs.signature import Signature
from opserve.codecs.values import Values
from opserve.errors import (
    STATUSES,
    BadRequest,
    DeadlineExceeded,
    InvalidModel,
    OpserveError,
    Problem,
    Unavailable,
    WorkerDied,
)
from opserve.store.names import check_model_name

_ERRORS = {status: kind for kind, status in STATUSES.items()}
_PROBLEM_FIELDS = {field.name for field in dataclasses.fields(Problem)}  # a newer server may send more
_JSON_LENGTH = "inference-header-content-length"
_CONNECT_SECONDS = 10
_TRIES = 3  # how often one inference is sent, if the model's inputs or outputs keep changing


class _Known(NamedTuple):
    """What the client last learnt of a model."""

    versions: frozenset[int | None]  # that have this signature; with a traffic setting, several answer
    signature: Signature


class Client:
    """A connection to an opserve server, which several threads may share.

    `timeout` is the number of seconds to wait for a reply. With None, only the server's deadline applies.
    """

    def __init__(
        self, url: str = "http://127.0.0.1:8000", token: str | None = None, *, timeout: float | None = None
    ) -> None:
        headers = {b"authorization": f"Bearer {token.strip()}".encode()} if token else {}
        if token and not token.strip().isprintable():
            raise BadRequest("The token holds a line break or a control character; copy it again.")
        try:
            self._http = httpx.Client(
                base_url=url if "://" in url else f"http://{url}",
                headers=headers,
                timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            )
        except httpx.InvalidURL as error:
            raise BadRequest(
                f"The URL is not valid ({error}); give one such as http://127.0.0.1:8000."
            ) from None
        self._url = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")  # for messages
        self._known: dict[str, _Known] = {}

    def infer(
        self,
        name: str,
        inputs: Mapping[str, Any],
        *,
        outputs: str | Iterable[str] | None = None,
        version: int | None = None,
        timeout_ms: float | None = None,
    ) -> dict[str, Any]:
        """Inputs are arrays or nested lists, and are converted to the model's types where they fit.

        Tensors come back as arrays, sequences as lists and maps as dicts.
        """
        if not isinstance(inputs, Mapping):
            raise BadRequest('The inputs must be given by name, as in {"x": array}.')
        path, wanted = _path(name, version), _names(outputs)
        query = {} if timeout_ms is None else {"timeout_ms": timeout_ms}
        # The request is written for the signature last seen, and again if the model now has another.
        for _ in range(_TRIES):
            known = self._known.get(path) or self._learn(path, path)
            binary = client_values.has_only_tensors(known.signature)
            send = self._infer_binary if binary else self._infer_plain
            try:
                answered_by, answer = send(path, known.signature, inputs, wanted, query)
            except BadRequest:
                if self._learn(path, path).signature == known.signature:
                    raise
                continue
            if (
                answered_by in known.versions
                or self._learn(path, _path(name, answered_by)).signature == known.signature
            ):
                return answer if binary else client_values.read_plain_outputs(known.signature, answer)
        raise Unavailable(f"The inputs or outputs of {name!r} keep changing; name a version, or try again.")

    def score(
        self, name: str, table: Any, *, outputs: str | Iterable[str] | None = None, version: int | None = None
    ) -> Any:
        """Gives a pandas, Polars or Arrow table, or a list of records, with the model's outputs added."""
        from opserve.client.frames import score_table  # few programs need its library

        return score_table(self._scorer(name, version, outputs), table)

    def inspect(
        self,
        name: str,
        inputs: Mapping[str, Any],
        *,
        tensors: str | Iterable[str] | None = None,
        version: int | None = None,
    ) -> dict[str, Any]:
        """Runs one input, and describes every tensor. Those in `tensors` have their `data`, as arrays."""
        content = to_json({"inputs": inputs, "tensors": _names(tensors)}, "An input")
        report = self._json("POST", _path(name, version) + "/inspect", content=content)
        for tensor in report["tensors"]:
            if "data" in tensor and "kind" not in tensor:
                tensor["data"] = client_values.read_inspected(tensor)
        return report

    def comparison(self, name: str) -> dict[str, Any]:
        """How the answers of the model's shadow differ from those of its default version."""
        return self._json("GET", _path(name) + "/comparison")

    def upload(
        self,
        name: str,
        model: Any,
        *,
        activate: bool = True,
        progress: Callable[[int, int], None] | None = None,
        note: str | None = None,
        strict: bool = False,
        force: bool = False,
        checks: Checks | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        min_agreement: float | None = None,
    ) -> dict[str, Any]:
        """Serves a Graph, a ModelProto or its bytes, a spec (a dict), or the path of an .onnx or .json file.

        A file's external data goes with it. `progress` is given the bytes sent and their total. `checks` is
        the path of expected answers, or dicts of `inputs` and `outputs`.
        """
        query = _given(
            note=note, strict=strict, force=force, rtol=rtol, atol=atol, min_agreement=min_agreement
        )
        with model_body(model, progress, checks) as body:
            path, query["activate"] = _path(name) + "/spec" * body.is_spec, activate
            return self._json("PUT", path, params=query, content=body.chunks, headers=body.headers)

    def validate(
        self,
        model: Any,
        *,
        strict: bool = False,
        checks: Checks | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        min_agreement: float | None = None,
    ) -> dict[str, Any]:
        """The report on a model in any form that `upload` takes. Nothing is stored."""
        if is_spec(model):
            try:
                model = self.build(model)
            except InvalidModel as error:
                return {"valid": False, "problems": error.to_json()["problems"]}
        query = _given(strict=strict, rtol=rtol, atol=atol, min_agreement=min_agreement)
        with model_body(model, checks=checks) as body:
            return self._json("POST", "/validate", params=query, content=body.chunks, headers=body.headers)

    def build(self, spec: Any, *, portable: bool = False) -> bytes:
        """The .onnx file of a Graph, or of a spec (a dict or a path), which may inline served models."""
        with model_body(spec.to_spec() if hasattr(spec, "to_spec") else spec) as body:
            query = {"portable": portable}
            return self._request(
                "POST", "/build", params=query, content=body.chunks, headers=body.headers
            ).content

    def optimize(
        self,
        name: str,
        *,
        precision: str = "exact",
        examples: Iterable[Mapping[str, Any]] | None = None,
        max_error: float | None = None,
        min_agreement: float | None = None,
        into: str | None = None,
        activate: bool = False,
        version: int | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> dict[str, Any]:
        """Derives a faster version. The reply's `version` is None if nothing was worth storing.

        `examples` are dicts with `inputs`, as for /infer. `progress` is told what the server is doing.
        """
        fields: dict[str, Any] = {"precision": precision, "into": into, "activate": activate}
        fields |= {"max_error": max_error, "min_agreement": min_agreement}
        content = to_json(fields | {"examples": list(examples or ())}, "An example")
        path, headers = _path(name, version) + "/optimize", {"accept": "application/x-ndjson"}
        with self._stream("POST", path, content=content, headers=headers) as reply:
            for line in map(json.loads, reply.iter_lines()):
                if "progress" not in line:
                    if (outcome := httpx.Response(line["status"], json=line["body"])).is_error:
                        raise _error_of(outcome, self._url)
                    return dict(line["body"])
                if progress:
                    progress(line["progress"])
        raise Unavailable(f"{self._url} broke off before the outcome; see its log.", code="unreachable")

    def models(self) -> list[dict[str, Any]]:
        return list(self._json("GET", "/models")["models"])

    def model(self, name: str, version: int | None = None) -> dict[str, Any]:
        return self._json("GET", _path(name, version))

    def spec(self, name: str, version: int | None = None) -> dict[str, Any]:
        return self._json("GET", _path(name, version) + "/spec")

    def timings(self, name: str, version: int | None = None, *, size: str | None = None) -> dict[str, Any]:
        """`size` is the id of one of the report's `sizes`, and leaves out the runs of all others."""
        query = {} if size is None else {"size": size}
        return self._json("GET", _path(name, version) + "/timings", params=query)

    def history(self, name: str, *, limit: int | None = None) -> list[dict[str, Any]]:
        """The model's uploads, activations, changes of settings and deletions, newest first."""
        return list(self._json("GET", _path(name) + "/history", params=_given(limit=limit))["events"])

    def configure(self, name: str, /, *, before_upload: bool = False, **settings: Any) -> dict[str, Any]:
        """Changes the model's settings; None restores a default. `before_upload` takes a new name."""
        content, query = to_json(settings, "A setting"), _given(before_upload=before_upload)
        return self._json("PATCH", _path(name) + "/settings", params=query, content=content)

    def activate(self, name: str, version: int) -> dict[str, Any]:
        """Makes a version the default."""
        return self.configure(name, default_version=version)

    def reload_ops(self) -> dict[str, Any]:
        """Makes the server read its --ops files again."""
        return self._json("POST", "/ops/reload")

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
            self._save(f"{_path(name, described['version'])}/files/{quote(file)}", target)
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
                    raise _error_of(reply, self._url)
                yield reply
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            message = (
                f"{self._url} did not answer in {self._http.timeout.read:g} s; raise the client's timeout."
            )
            raise DeadlineExceeded(message, code="client_timeout") from None
        except httpx.TransportError as error:
            reason = str(error) or type(error).__name__
            message = f"No answer from {self._url} ({reason}); check that the server runs there."
            raise Unavailable(message, code="unreachable") from None

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._stream(method, path, **options) as reply:
            reply.read()
        return reply

    def _json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        reply = self._request(method, path, **options)
        try:
            return dict(reply.json())
        except (ValueError, TypeError):
            message = f"{self._url} did not answer with a JSON object; check that it is an opserve server."
            raise OpserveError(message, code="http_error") from None

    def _save(self, path: str, target: Path) -> None:
        """A download that breaks off leaves the earlier file as it was."""
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_name(f".{target.name}.partial")
        try:
            with self._stream("GET", path) as reply, unfinished.open("wb") as output:
                output.writelines(reply.iter_bytes())
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)

    def _learn(self, path: str, described_at: str) -> _Known:
        described = self._json("GET", described_at)
        signature, before = Signature.from_json(described), self._known.get(path)
        alike = before.versions if before and before.signature == signature else frozenset()
        self._known[path] = known = _Known(alike | {described["version"]}, signature)
        return known

    def _infer_binary(
        self, path: str, signature: Signature, inputs: Mapping[str, Any], wanted: list[str], query: Any
    ) -> tuple[int, Values]:
        parts = client_values.write_binary_request(signature, inputs, wanted)
        return client_values.read_binary_reply(*self._post_binary(path, parts, query))

    def _scorer(self, name: str, version: int | None, outputs: str | Iterable[str] | None) -> Scorer:
        described = self.model(name, version)
        return Scorer(
            described, _names(outputs), partial(self._post_binary, _path(name, described["version"]))
        )

    def _post_binary(self, path: str, parts: list[bytes], query: Any = None) -> tuple[bytes, int]:
        headers = {_JSON_LENGTH: str(len(parts[0]))}
        reply = self._request(
            "POST", f"/v2{path}/infer", content=b"".join(parts), headers=headers, params=query
        )
        return reply.content, int(reply.headers.get(_JSON_LENGTH, len(reply.content)))

    def _infer_plain(
        self, path: str, _: Signature, inputs: Mapping[str, Any], wanted: list[str], query: Any
    ) -> tuple[int, Values]:
        content = to_json({"inputs": dict(inputs), "outputs": wanted}, "An input")
        reply = self._json("POST", f"{path}/infer", content=content, params=query)
        return reply["version"], reply["outputs"]


def _path(name: str, version: int | None = None) -> str:
    check_model_name(name)  # so it is also one plain segment of a URL
    return f"/models/{name}" + ("" if version is None else f"/versions/{int(version)}")


def _names(outputs: str | Iterable[str] | None) -> list[str]:
    return [outputs] if isinstance(outputs, str) else list(outputs or ())


def _given(**parameters: Any) -> dict[str, Any]:
    return {key: value for key, value in parameters.items() if value is not None and value is not False}


def _error_of(reply: httpx.Response, url: str) -> OpserveError:
    try:
        body = reply.json()
        message, code = body["error"], body["code"]
        problems = [Problem(**{key: p[key] for key in p.keys() & _PROBLEM_FIELDS}) for p in body["problems"]]
    except (ValueError, KeyError, TypeError):  # a proxy's own page
        message = f"{url} answered {reply.status_code} {reply.reason_phrase}; check the URL and any proxy."
        code, problems = "http_error", []
    kind = _ERRORS.get(reply.status_code, OpserveError)
    if kind is WorkerDied and code != WorkerDied.code:
        kind = OpserveError
    return kind(message, code=code, problems=problems)
