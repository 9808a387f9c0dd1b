"""The oracle for the row analysis: requests run alone and merged in bare ONNX Runtime."""

import math

import numpy as np
import onnx
import onnxruntime

from opserve.batching.analysis import input_values
from opserve.batching.sizes import Kind, outer_of
from opserve.batching.values import AbstractValue
from opserve.batching.walk import Walk
from support.models import bare_session, oracle


def literal_session(model):
    """Runs the nodes as written. The optimiser rewrites some reshapes that would fail into ones that work."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def merge(requests, batched):
    first = requests[0]
    return {
        name: np.concatenate([r[name] for r in requests]) if name in batched else first[name]
        for name in first
    }


def same(first, second):
    if isinstance(first, list):  # ZipMap's
        labels = [list(row) for row in first] == [list(row) for row in second]
        return labels and same(*(np.array([list(row.values()) for row in rows]) for rows in (first, second)))
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    scale = np.abs(first[np.isfinite(first)]).max(initial=1)
    return np.allclose(first, second, 0, scale * max(1e-4, 4 * np.finfo(first.dtype).eps), equal_nan=True)


def _row_ranges(requests, batched):
    ends = np.cumsum([len(request[min(batched)]) for request in requests])
    return list(zip([0, *ends], ends, strict=False))


def merging_is_harmless(model, requests, batched=None, shared=()):
    """Whether each request gets from a merged run what it gets alone."""
    batched = batched or set(requests[0])
    session = model if isinstance(model, onnxruntime.InferenceSession) else bare_session(model)
    alone = [oracle(session, request) for request in requests]
    try:
        merged = oracle(session, merge(requests, batched))
    except Exception:
        return False
    ranges = _row_ranges(requests, batched)
    return all(
        same(outputs[name], whole)
        if name in shared
        else np.shape(whole)[:1] == (ranges[-1][1],) and same(outputs[name], whole[start:end])
        for name, whole in merged.items()
        for outputs, (start, end) in zip(alone, ranges, strict=True)
    )


def _exposed(model):
    """The model with every tensor as an output."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:], exposed.graph.value_info[:]
    names = (name for node in model.graph.node for name in node.output if name)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return exposed


def claims_about(model, batched):
    """What the analysis holds true of each tensor that it can follow."""
    exposed = _exposed(model)
    results = Walk(exposed).outputs(input_values(exposed, frozenset(batched)))
    ports = exposed.graph.output
    return {
        port.name: value
        for port, value in zip(ports, results, strict=True)
        if isinstance(value, AbstractValue)
    }


def check_claims(model, requests, batched):
    """Finds a wrong shape or layout even if this graph happens not to turn it into a wrong verdict."""
    claims = claims_about(model, batched)
    session = literal_session(_exposed(model))
    merged_feeds = merge(requests, batched)
    merged, alone = oracle(session, merged_feeds), [oracle(session, request) for request in requests]
    ranges = _row_ranges(requests, batched)
    named = {
        dim.dim_param: size
        for port in model.graph.input
        for dim, size in zip(
            port.type.tensor_type.shape.dim, np.shape(merged_feeds.get(port.name)), strict=False
        )
    }
    for name, claim in claims.items():
        if isinstance(merged[name], np.ndarray):
            _check_claim(name, claim, merged[name], [outputs[name] for outputs in alone], ranges, named)
    return claims


def _check_claim(name, claim, merged, alone, ranges, named):
    rows = ranges[-1][1]
    if claim.shape is not None:
        for size, real in zip(claim.shape, merged.shape, strict=True):
            assert _evaluate(size, rows, named) in (real, None), f"the shape of {name}"
    if claim.contents is not None:
        for element, real in zip(claim.contents.flat, merged.flat, strict=True):
            value = (
                element
                if isinstance(element, float)
                else _evaluate(getattr(element, "size", element), rows, named)
            )
            assert value is None or same(np.array(real), np.array(value, real.dtype)), (
                f"the contents of {name}"
            )
    if not claim.varies:
        assert all(same(merged, own) for own in alone), f"{name} is not shared"
    elif not claim.leak and all(isinstance(s, int) or Kind.PADDED not in s.kinds for s in claim.dims):
        outer = _evaluate(outer_of(claim.dims[claim.axis]), rows, named)
        if outer is not None and merged.size:
            by_row = merged.reshape(math.prod(merged.shape[: claim.axis]) * outer, rows, -1)
            for own, (start, end) in zip(alone, ranges, strict=True):
                assert own.size == by_row[:, start:end].size, f"the rows of {name}"
                assert same(own, by_row[:, start:end].reshape(own.shape)), f"the rows of {name}"


def _evaluate(size, rows, named):
    """None if it has a symbol that is neither the batch size nor a dimension of an input."""
    if isinstance(size, int):
        return size
    total = 0
    for term, factor in size.terms.items():
        values = [(rows if part.kind is Kind.ROWS else named.get(part.key), power) for part, power in term]
        if any(value is None for value, _ in values):
            return None
        total += factor * math.prod(value**power for value, power in values)
    return total
