"""The oracle for the row analysis: requests run alone and merged in bare ONNX Runtime."""

import math

import numpy as np
import onnx
import onnxruntime

from opserve.batching.analysis import input_values
from opserve.batching.sizes import Kind, has, outer_of, pads_only_at_end
from opserve.batching.values import AbstractValue
from opserve.batching.walk import Walk
from opserve_ops import registry
from support.models import bare_session, oracle


def literal_session(model, options=None):
    """Runs the nodes as written. The optimiser rewrites some reshapes that would fail into ones that work."""
    options = options or onnxruntime.SessionOptions()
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
    if (first == second).all():
        return True
    scale = np.abs(first[np.isfinite(first)]).max(initial=1)
    return np.allclose(first, second, 0, scale * max(1e-4, 4 * np.finfo(first.dtype).eps), equal_nan=True)


def row_ranges(requests, batched):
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
    ranges = row_ranges(requests, batched)
    return all(
        same(outputs[name], whole)
        if name in shared
        else np.shape(whole)[:1] == (ranges[-1][1],) and same(outputs[name], whole[start:end])
        for name, whole in merged.items()
        for outputs, (start, end) in zip(alone, ranges, strict=True)
    )


def harmless_with_custom_ops(model, requests):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    registry.register(options, model)
    return merging_is_harmless(onnxruntime.InferenceSession(model.SerializeToString(), options), requests)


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
    results = Walk(exposed).outputs(input_values(exposed, dict.fromkeys(batched, 0)))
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
    check_runs(
        model, claims, merged_feeds, merged, dict(zip(row_ranges(requests, batched), alone, strict=True))
    )
    return claims


def check_runs(model, claims, feeds, merged, alone):
    """`merged` is the answer to `feeds`, and `alone` has the answers to some ranges of their rows."""
    named = {
        dim.dim_param: size
        for port in model.graph.input
        for dim, size in zip(port.type.tensor_type.shape.dim, np.shape(feeds.get(port.name)), strict=False)
    }
    rows = max(end for _, end in alone)
    for name, claim in claims.items():
        own = {span: outputs[name] for span, outputs in alone.items()}
        if isinstance(merged[name], np.ndarray):
            _check_claim(name, claim, merged[name], own, rows, named)
        elif claim.items is None:
            assert all(same(maps, merged[name][start:end]) for (start, end), maps in own.items()), name


def _check_claim(name, claim, merged, alone, rows, named):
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
        assert all(same(merged, own) for own in alone.values()), f"{name} is not shared"
    elif not claim.leak and claim.axis is not None and all(map(_can_be_unpadded, claim.dims)):
        outer = _evaluate(outer_of(claim.dims[claim.axis]), rows, named)
        for (start, end), own in alone.items() if outer is not None else ():
            cuts = (
                slice(n if has(size, Kind.PADDED) else None)
                for size, n in zip(claim.dims, own.shape, strict=True)
            )
            if (unpadded := merged[tuple(cuts)]).size:
                by_row = unpadded.reshape(math.prod(unpadded.shape[: claim.axis]) * outer, rows, -1)
                assert own.size == by_row[:, start:end].size, f"the rows of {name}"
                assert same(own, by_row[:, start:end].reshape(own.shape)), f"the rows of {name}"


def _can_be_unpadded(size):
    return not has(size, Kind.PADDED) or pads_only_at_end(size)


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
