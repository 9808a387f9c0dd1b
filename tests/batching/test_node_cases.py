"""Each rule against ONNX's own test of its op, with each axis of the first input in turn as the batch."""

import numpy as np
import onnx
import pytest

from batching.truth import check_claims, claims_about
from support.node_cases import node_cases

UNUSABLE = {"test_negative_pad_axes"}  # the runtime refuses its INT32 axes once they are constant


def with_batch_on(case, axis):
    """The model and two requests. Inputs as long as the first on `axis` are batched, the rest constant."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, rows = model.graph, next(iter(case.feeds.values())).shape[axis]
    nodes, ports = list(graph.node), list(graph.input)
    del graph.node[:], graph.input[:]
    first, second = {}, {}
    for position, port in enumerate(ports):
        array = case.feeds[port.name]
        alike = array.ndim > max(axis, 1) and array.shape[axis] == rows
        if position > 0 and not alike:
            graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
            continue
        name, stacked = f"{port.name}_rows", np.moveaxis(array, axis, 0)
        kind = port.type.tensor_type.elem_type
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, ["N", *stacked.shape[1:]]))
        order = [*range(1, axis + 1), 0, *range(axis + 1, array.ndim)]
        graph.node.append(onnx.helper.make_node("Transpose", [name], [port.name], perm=order))
        first[name], second[name] = (
            stacked.copy(),
            stacked[:1, ..., ::-1].copy() if array.ndim > 1 else stacked[:1],
        )
    graph.node.extend(nodes)
    model.ir_version = max(model.ir_version, 4)
    for port in graph.output:
        port.type.tensor_type.ClearField("shape")
    return model, [first, second]


def check_cases(cases):
    """Returns the ops that the analysis followed the batch through."""
    followed = set()
    for case in (case for case in cases if case.name not in UNUSABLE):
        first = next(iter(case.feeds.values()), np.empty(0))
        for axis in range(first.ndim if first.size else 0):
            model, requests = with_batch_on(case, axis)
            if model.graph.output[0].name in claims_about(model, requests[0]):
                check_claims(model, requests, set(requests[0]))
                followed.add(model.graph.node[-1].op_type)
    return followed


def test_a_sample():
    assert len(check_cases(node_cases(sample=150))) > 30


@pytest.mark.slow
def test_all():
    assert len(check_cases(node_cases())) > 130
