"""A spec means the same for ever, and the published schema agrees with the reader."""

import json

import jsonschema_rs
import numpy as np
import pytest

from opserve.graph.spec.convert import export_spec, spec_schema
from support.models import oracle, parse
from support.servers import ROOT
from support.specs import build, node, port, problems, spec

FROZEN = ROOT / "tests/graph/spec/format_1.json"
VALIDATOR = jsonschema_rs.validator_for(spec_schema())


def build_frozen():
    return build(FROZEN.read_bytes(), lambda *_: parse("(float[N,2] a) => (float[N,2] b) { b = Neg(a) }", 13))


def test_a_format_1_spec_keeps_its_opsets_and_its_answers():
    model = build_frozen()
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    assert opsets == {"": 21, "ai.onnx.ml": 5, "ai.opserve": 1, "com.microsoft": 1}
    outputs = oracle(model, {"x": np.array([[2, 4], [1, -1]], np.float32)})
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "score": [[6], [0.75]],
        "word": [["right"], ["left"]],
        "half": [[2, 4], [0, -8]],
        "upper": [[-2, -4], [0, 1]],
        "looped": [[5, 10], [4, 5]],
    }


def test_the_schema_accepts_the_examples_and_exports():
    jsonschema_rs.meta.validate(spec_schema())
    for path in (FROZEN, *(ROOT / "models").glob("*.json")):
        VALIDATOR.validate(json.loads(path.read_text()))
    VALIDATOR.validate(json.loads(export_spec(build_frozen())))


@pytest.mark.parametrize(
    "document",
    [
        spec(node("Relu", ["x"]), constant={}),
        spec({"op": "Relu", "inputs": ["x"]}),
        spec(node("Relu", ["x"]), inputs=["x"]),
        spec(node("Relu", ["x"]), inputs=[port("x", shape=[-2])]),
        spec(node("Relu", ["x"]), constants={"k": {"values": [1]}}),
        spec(node("If", [True], then_branch={"nodes": [], "output": ["x"]}, else_branch={"outputs": ["x"]})),
    ],
)
def test_the_schema_refuses_what_the_reader_does(document):
    assert problems(document)
    assert not VALIDATOR.is_valid(document)
