"""Translates a Triton config.pbtxt into settings and checks it against the model. Runs in the server.

docs/triton.md lists the fields.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opserve.codecs.reshapes import agree
from opserve.codecs.signature import Port, Signature
from opserve.errors import InvalidModel, Problem
from opserve.repository.ensemble_steps import Step, read_steps
from opserve.settings import ModelSettings

_CPU_INSTANCES = 2  # Triton's count for a group of this back end that gives none
_LONGEST_MS = 2**31  # that a setting takes
_GRAPH_LEVELS = {-1: "basic", 1: "extended", 2: "off"}
_NOT_SUPPORTED = {
    "sequence_batching": "sequence batching is not supported: pass the state as inputs and outputs",
    "batch_input": "ragged batching is not supported: send its tensor as an ordinary input",
    "batch_output": "ragged batching is not supported: return its tensor as an ordinary output",
}


@dataclass(frozen=True)
class TritonTensor:
    """Both shapes have -1 for a free size, and the batch axis if the config gives a max_batch_size."""

    name: str
    datatype: str | None
    shape: tuple[int, ...] | None  # what clients send and receive; None: as the model has it
    reshape: tuple[int, ...] | None  # what the model takes or gives instead, if that differs
    label_filename: str | None


@dataclass(frozen=True)
class TritonConfig:
    document: Mapping[str, Any]  # the fields that were given and are known, as Triton's JSON has them
    max_batch_size: int | None  # None: the config leaves it to the server
    inputs: tuple[TritonTensor, ...]
    outputs: tuple[TritonTensor, ...]
    settings: Mapping[str, Any]  # all but the labels, which are in other files
    session: Mapping[str, Any]  # graph_level, inter_op_threads, parallel, memory_arena, memory_pattern
    ignored: tuple[str, ...]
    steps: tuple[Step, ...]  # of an ensemble

    @property
    def gpus(self) -> tuple[int, ...]:
        """Those that it asks for. Without a list, Triton would use all, and here the first will do."""
        groups = self.document.get("instance_group", ())
        on_gpus = (each for each in groups if each.get("kind") == "KIND_GPU" or "gpus" in each)
        return tuple(dict.fromkeys(gpu for group in on_gpus for gpu in group.get("gpus", [0])))

    @property
    def model_filename(self) -> str | None:
        return self.document.get("default_model_filename") or None

    def choose_versions(self, present: Collection[int]) -> list[int]:
        policy = self.document.get("version_policy", {})
        if "all" in policy:
            return sorted(present)
        if "specific" in policy:
            if chosen := sorted(set(present) & set(policy["specific"].get("versions", ()))):
                return chosen
            raise InvalidModel(
                f"The version_policy of config.pbtxt names none of the versions {sorted(present)}: add one."
            )
        return sorted(present)[-policy.get("latest", {}).get("num_versions", 1) :]

    def advice_on_failure(self, broken: int, older: int | None) -> str:
        """How to serve `older`, the version below one that does not load."""
        if older is None or "all" in self.document.get("version_policy", {}):
            return ""
        return (
            f"To serve version {older} in place of version {broken}, put "
            f"'version_policy {{ specific {{ versions: {older} }} }}' in config.pbtxt."
        )

    def check(self, signature: Signature) -> list[Problem]:
        """Where the config contradicts the model. Triton refuses to load such a model."""
        # Until it is known whether there is a batch axis, dims have two readings.
        shapes = self.max_batch_size is not None
        faults = [
            *_mismatches("input", self.inputs, signature.inputs, shapes),
            *_mismatches("output", self.outputs, signature.outputs, shapes),
        ]
        return [Problem("error", "config_mismatch", f"config.pbtxt {fault}.") for fault in faults]


def read_config(text: str) -> TritonConfig:
    """Raises InvalidModel for a config that is malformed or needs what opserve lacks."""
    from opserve.repository import pbtxt  # protobuf takes 70 ms to import, and most servers have no config

    try:
        document, ignored = pbtxt.parse(text)
    except ValueError as error:
        remedy = "save it as UTF-8" if "\0" in text else "correct it"  # UTF-16 is full of zeros
        raise _refusal(f"is not valid protobuf text ({error}): {remedy}") from None
    if faults := list(_unsupported(document)):
        raise _refusal("asks for too much: " + "; ".join(faults), "config_unsupported")
    _check_ranges(document)
    _complete_counts(document.get("instance_group", []))
    parameters = {
        p.get("key", ""): p.get("value", {}).get("string_value", "") for p in document.get("parameters", ())
    }
    if parameters:
        document["parameters"] = {key: {"string_value": value} for key, value in parameters.items()}
    max_batch_size = _max_batch_size(document)
    inputs, outputs = (
        tuple(_tensor(side, described, max_batch_size) for described in document.get(side, ()))
        for side in ("input", "output")
    )
    # These two take out the parameters that they use.
    settings, session = _settings(document, max_batch_size, parameters), _session(document, parameters)
    ignored += [*(f"parameters.{key}" for key in parameters), *_without_effect(document)]
    steps = read_steps(document) if "ensemble_scheduling" in document else ()
    return TritonConfig(document, max_batch_size, inputs, outputs, settings, session, tuple(ignored), steps)


def _refusal(fault: str, code: str = "invalid_config") -> InvalidModel:
    return InvalidModel(f"config.pbtxt {fault}.", code=code)


def _unsupported(document: Mapping[str, Any]) -> Iterator[str]:
    for field, ours in (("platform", "onnxruntime_onnx"), ("backend", "onnxruntime")):
        theirs = document.get(field) or ours
        if theirs == "ensemble":
            if "ensemble_scheduling" not in document:
                yield "an ensemble without ensemble_scheduling has no steps: add them"
        elif theirs != ours:
            yield f"{field} {theirs[:80]!r} is not supported: export the model to ONNX and use '{ours}'"
    yield from (f"for {field}, {reason}" for field, reason in _NOT_SUPPORTED.items() if field in document)
    if any(tensor.get("allow_ragged_batch") for tensor in document.get("input", ())):
        yield "allow_ragged_batch is not supported: remove it, and requests are grouped by shape"
    if document.get("model_transaction_policy", {}).get("decoupled"):
        yield "a decoupled model_transaction_policy is not supported: every request has one reply"
    if document.get("model_repository_agents"):
        yield "model_repository_agents are not supported: do their work first, and remove the field"


def _without_effect(document: Mapping[str, Any]) -> Iterator[str]:
    batching = document.get("dynamic_batching", {})
    for field in ("preferred_batch_size", "priority_levels", "default_priority_level"):
        if field in batching:
            yield f"dynamic_batching.{field}"
    if document.get("model_operations"):
        yield "model_operations (give the library to --ops)"


def _check_ranges(document: Mapping[str, Any]) -> None:
    policy = document.get("version_policy", {})
    if len(policy) > 1:
        raise _refusal("has more than one version_policy: keep one of latest, all and specific")
    if policy.get("latest", {}).get("num_versions") == 0:
        raise _refusal("serves the latest 0 versions: make num_versions at least 1")
    if document.get("max_batch_size", 0) < 0:
        raise _refusal("has a negative max_batch_size: give 0 for a model without a batch axis")
    if any(group.get("count", 0) < 0 for group in document.get("instance_group", ())):
        raise _refusal("has a negative count in instance_group: make it at least 1")


def _complete_counts(groups: list[dict[str, Any]]) -> None:
    """Where no group has a count, the choice stays with the server."""
    if any(group.get("count") for group in groups):
        for group in groups:
            on_cpu = group.get("kind", "KIND_AUTO") in ("KIND_CPU", "KIND_AUTO")
            group["count"] = group.get("count") or (_CPU_INSTANCES if on_cpu else 1)


def _max_batch_size(document: Mapping[str, Any]) -> int | None:
    """To Triton, 0 and absent both mean "look at the model", unless inputs and outputs are declared."""
    declared = document.get("input") and document.get("output")
    return document.get("max_batch_size") or (0 if declared else None)


def _tensor(side: str, described: Mapping[str, Any], max_batch_size: int | None) -> TritonTensor:
    name, dims = described.get("name"), described.get("dims")
    if not name:
        raise _refusal(f"has an {side} without a name: give it the name that the model uses")
    reshape = described["reshape"].get("shape", []) if "reshape" in described else None
    if any(size < -1 for size in (*(dims or ()), *(reshape or ()))):
        raise _refusal(f"gives {side} '{name}' a size below -1: use -1 for a size that varies")
    if reshape is not None and (dims is None or _stretches(dims) != _stretches(reshape)):
        raise _refusal(
            f"reshapes {side} '{name}' from {dims} to {reshape}: give both the same number of elements"
        )
    batch = (-1,) if max_batch_size else ()
    datatype = described.get("data_type", "TYPE_INVALID").removeprefix("TYPE_")
    return TritonTensor(
        name,
        {"INVALID": None, "STRING": "BYTES"}.get(datatype, datatype),
        shape=None if dims is None else (*batch, *dims),
        reshape=None if reshape in (None, dims) else (*batch, *(reshape or ())),
        label_filename=described.get("label_filename") or None,
    )


def _stretches(shape: Collection[int]) -> list[int]:
    """The number of elements in each stretch between free sizes."""
    counts = [1]
    for size in shape:
        if size == -1:
            counts.append(1)
        else:
            counts[-1] *= size
    return counts


def _mismatches(
    side: str, tensors: tuple[TritonTensor, ...], ports: tuple[Port, ...], check_shapes: bool
) -> Iterator[str]:
    by_name = {port.name: port for port in ports}
    for tensor in tensors:
        if (port := by_name.get(tensor.name)) is None:
            yield f"has the {side} '{tensor.name}', but the model's are {list(by_name)}: use those names"
            continue
        if port.kind != "tensor":
            continue
        if tensor.datatype not in (None, port.datatype):
            yield (
                f"gives {side} '{port.name}' the type {tensor.datatype}, but the model has {port.datatype}: "
                "correct data_type"
            )
        declared = tensor.shape if tensor.reshape is None else tensor.reshape
        actual = tuple(size if isinstance(size, int) else -1 for size in port.shape or ())
        # Triton cannot tell a scalar from an unknown rank, so it checks neither.
        if check_shapes and declared is not None and actual and not agree(declared, actual):
            yield (
                f"gives {side} '{port.name}' the shape {list(declared)}, but the model has {list(actual)}: "
                "correct dims, which leave out the batch axis when max_batch_size is above 0"
            )


def _settings(
    document: Mapping[str, Any], max_batch_size: int | None, parameters: dict[str, str]
) -> dict[str, Any]:
    if "ensemble_scheduling" in document:  # its max_batch_size bounds one request, and never a merged batch
        return {}
    batching = document.get("dynamic_batching", {})
    queue = batching.get("default_queue_policy", {})
    settings = {
        "batching": "off" if max_batch_size == 0 else None,
        "max_batch_rows": max_batch_size,
        "max_delay_ms": batching.get("max_queue_delay_microseconds", 0) / 1000,
        "max_queue": queue.get("max_queue_size"),
        **_time_limits(queue),
        "instances": sum(group.get("count", 0) for group in document.get("instance_group", ())),
        "threads": _take(parameters, "intra_op_thread_count", _count),
    }
    # In Triton, 0 means no limit or the default.
    return {key: value for key, value in settings.items() if value}


def _time_limits(queue: Mapping[str, Any]) -> dict[str, float]:
    """Triton's timeout is for the wait alone, and with DELAY a request that exceeds it is still served."""
    wait = min(queue.get("default_timeout_microseconds", 0) / 1000, _LONGEST_MS)
    limits = {} if queue.get("timeout_action") == "DELAY" else {"queue_timeout_ms": wait}
    deadline = ModelSettings().timeout_ms
    if wait > deadline / 2:  # the usual deadline would cut such a wait short, or leave little for the run
        limits["timeout_ms"] = min(round(wait) + deadline, _LONGEST_MS)
    return limits


def _session(document: Mapping[str, Any], parameters: dict[str, str]) -> dict[str, Any]:
    options = {
        "graph_level": _GRAPH_LEVELS.get(document.get("optimization", {}).get("graph", {}).get("level")),
        "inter_op_threads": _take(parameters, "inter_op_thread_count", _count) or None,
        "parallel": _take(parameters, "execution_mode", _switch),
        "memory_arena": _take(parameters, "enable_mem_arena", _switch),
        "memory_pattern": _take(parameters, "enable_mem_pattern", _switch),
    }
    return {key: value for key, value in options.items() if value is not None}


def _take(parameters: dict[str, str], key: str, convert: Callable[[str], int]) -> int | None:
    if key not in parameters:
        return None
    text = parameters.pop(key)
    try:
        return convert(text)
    except ValueError as wanted:
        raise _refusal(f"sets the parameter {key} to {text[:40]!r}: give {wanted}") from None


def _count(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 5:
        raise ValueError("a number of threads, or 0 for the default")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("0", "false", "off", "1", "true", "on"):
        raise ValueError("0 or 1")
    return text.lower() in ("1", "true", "on")
