"""ONNX's own node test cases that use only the protocol's plain tensor types."""

import functools
import random
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnx.backend.test.loader

from opserve_ops.datatypes import BY_ONNX
from support.models import oracle

PLAIN_TYPES = set(BY_ONNX) - {onnx.TensorProto.BFLOAT16}


class NodeCase(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: dict
    rtol: float
    atol: float

    def check(self, outputs):
        for name, expected in self.expected.items():
            actual = outputs[name]
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{self.name}: {name}"
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, self.rtol, self.atol, err_msg=self.name)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=self.name)

    def passes_bare(self):
        try:
            self.check(oracle(self.model, self.feeds))
        except Exception:
            return False
        return True


def _named_arrays(ports, values):
    arrays = (
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values
    )
    return {
        p.name: a.astype(object) if a.dtype.kind == "U" else a for p, a in zip(ports, arrays, strict=False)
    }


@functools.cache
def _plain_cases():
    with warnings.catch_warnings(action="ignore"):
        loaded = onnx.backend.test.loader.load_model_tests(kind="node")
    cases = []
    for case in sorted(loaded, key=lambda case: case.name):
        graph = case.model.graph
        if all(port.type.tensor_type.elem_type in PLAIN_TYPES for port in (*graph.input, *graph.output)):
            inputs, outputs = case.data_sets[0]
            feeds, expected = _named_arrays(graph.input, inputs), _named_arrays(graph.output, outputs)
            cases.append(NodeCase(case.name, case.model, feeds, expected, case.rtol, case.atol))
    return cases


def node_cases(sample=None):
    """The cases that the bare runtime passes: all of them, or those among a seeded sample."""
    cases = _plain_cases() if sample is None else random.Random(0).sample(_plain_cases(), sample)
    return [case for case in cases if case.passes_bare()]
