"""Reads a request to inspect, and writes its reply."""

import difflib
import json
import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import onnx
import orjson

from opserve.codecs._compiled import write_json
from opserve.codecs.codec import PLAIN
from opserve.codecs.fields import listed
from opserve.codecs.values import Array
from opserve.errors import BadRequest, TooLarge
from opserve.graph.traversal import names_read
from opserve.graph.value_types import DATATYPE_NAMES, read_datatype
from opserve.ipc.messages import Inspect
from opserve.worker.inspection.running import GraphRunner, Outcome
from opserve.worker.validation.checks import check_model

MOST_VALUES = 4_000_000
_NICENESS = 10  # which leaves it about a tenth of a core that serving wants

Lookup = Callable[[str], Any]


def inspect(job: Inspect) -> None:
    os.nice(_NICENESS)
    checked = check_model(job.model.path, allow_kernels=job.model.allow_kernels)
    body = job.body.read_bytes()
    inputs = PLAIN.decode(job.model.interface(checked.signature).compiled, body, None, None)[0]
    weights = {tensor.name: tensor for tensor in checked.model.graph.initializer if tensor.name not in inputs}
    runner = GraphRunner(job.model, checked.model, job.seconds)
    wanted = _wanted(
        body, {*inputs, *weights, *(name for node in runner.nodes for name in node.output if name)}
    )
    outcome = runner.run(inputs)

    @cache
    def value_of(name: str) -> Any:
        if name in weights:
            return onnx.numpy_helper.to_array(weights[name], str(job.model.path.parent))
        return inputs.get(name, outcome.values.get(name))

    if sum(_elements(value_of(name)).size for name in wanted) > MOST_VALUES:
        raise TooLarge(
            f"The named tensors have over {MOST_VALUES:,} values; name fewer, or send a smaller input."
        )
    makers = {name: node for node in outcome.nodes for name in node.output if name}
    outputs = [port.name for port in checked.signature.outputs]
    culprit = _first_non_finite(outcome, value_of, inputs, outputs)
    # A model has too many weights to list, so only those that were named or that matter are.
    shown_weights = wanted | {*outputs, *(names_read(makers[culprit]) if culprit else ())}
    tensors = [
        {"name": name, "node": makers[name].name if name in makers else None}
        | _describe(value_of(name), outcome.widened.get(name))
        | ({"data": orjson.Fragment(write_json(_writable(value_of(name))))} if name in wanted else {})
        for name in (*inputs, *(name for name in weights if name in shown_weights), *makers)
    ]
    first = culprit and {"node": makers[culprit].name, "op": makers[culprit].op_type, "tensor": culprit}
    reply = {"tensors": tensors, "first_non_finite": first, "failed": _failed(outcome, value_of)}
    job.reply.write_bytes(orjson.dumps({"model": job.name, "version": job.version} | reply))


def _wanted(body: bytes, known: set[str]) -> set[str]:
    if "tensor" in (fields := json.loads(body)):
        raise BadRequest('There is no field "tensor"; give a list of names in "tensors".')
    names = fields.get("tensors") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BadRequest('"tensors" must be a list of names.')
    for name in (name for name in names if name not in known):
        nearest = listed(difflib.get_close_matches(name[:200], known, n=3, cutoff=0.3))
        remedy = f"the nearest are {nearest}" if nearest else "leave it out to have them all listed"
        raise BadRequest(f"The graph has no tensor {name[:200]!r}; {remedy}.", code="unknown_tensor")
    return set(names)


def _elements(value: Any) -> Array:
    """Those of a tensor, a map or a sequence."""
    if isinstance(value, dict):
        scores = np.array(list(value.values()))
        return scores.astype(np.float32) if scores.dtype.kind == "f" else scores  # Python widened them
    if isinstance(value, list) and value:
        return np.concatenate([_elements(member) for member in value])
    return np.ravel(value) if isinstance(value, np.ndarray) else np.zeros(0)


def _writable(value: Any) -> Any:
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype.kind == "V" else value


def _type_and_shape(value: Any, own_type: str | None = None) -> dict[str, Any]:
    dtype = _elements(value).dtype
    datatype = DATATYPE_NAMES[
        read_datatype(own_type) if own_type else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    ]
    if isinstance(value, np.ndarray):
        return {"datatype": datatype, "shape": value.shape}
    kind = "absent" if value is None else "map" if isinstance(value, dict) else "sequence"
    return {"datatype": datatype if value else None, "shape": [len(value or ())], "kind": kind}


def _describe(value: Any, own_type: str | None) -> dict[str, Any]:
    """The range and the mean are those of its finite values."""
    numbers, figures = _numbers(value), dict.fromkeys(("min", "max", "mean"))
    if (finite := numbers[np.isfinite(numbers)]).size:
        mean = float((finite / np.float64(finite.size)).sum(dtype=np.float64))  # a plain sum could overflow
        figures = {"min": finite.min().item(), "max": finite.max().item(), "mean": mean}
    return _type_and_shape(value, own_type) | figures | {"non_finite": numbers.size - finite.size}


def _numbers(value: Any) -> Array:
    elements = _writable(_elements(value))
    if elements.dtype.kind == "b":
        return np.asarray(elements, np.uint8)
    return elements if elements.dtype.kind in "iuf" else np.zeros(0)


def _first_non_finite(
    outcome: Outcome, value_of: Lookup, inputs: Iterable[str], outputs: list[str]
) -> str | None:
    """The first such tensor that was made from finite ones.

    One from a constant, such as a mask of -inf or a damaged weight, matters only if an output suffers.
    """
    has_inf_or_nan = cache(lambda name: not np.isfinite(_numbers(value_of(name))).all())
    nodes = [node for node in outcome.nodes if node.op_type not in ("Constant", "ConstantOfShape")]
    computed = {*inputs, *(name for node in nodes for name in node.output)}

    def first(is_bad: Callable[[str], bool], counts: Callable[[str], bool]) -> str | None:
        for node in nodes:
            made = next(filter(is_bad, node.output), None)
            if made and not any(counts(name) and is_bad(name) for name in names_read(node)):
                return str(made)
        return None

    found = first(has_inf_or_nan, bool)
    if found or any(map(has_inf_or_nan, inputs)) or not any(map(has_inf_or_nan, outputs)):
        return found
    is_computed = computed.__contains__
    return first(lambda name: bool(np.isnan(_numbers(value_of(name))).any()), is_computed) or first(
        has_inf_or_nan, is_computed
    )


def _failed(outcome: Outcome, value_of: Lookup) -> dict[str, Any] | None:
    if outcome.failed is None:
        return None
    node, problem = outcome.failed
    reached = [
        {"name": name, **_type_and_shape(value_of(name), outcome.widened.get(name))}
        for name in dict.fromkeys(names_read(node))
        if value_of(name) is not None
    ]
    return {"node": node.name, "op": node.op_type, "message": problem.message, "inputs": reached}
