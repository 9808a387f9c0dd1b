"""The analysis gives a verdict on any file, at a cost in proportion to its size."""

import numpy as np
import onnx
import onnx.parser
import pytest

from batching.planted_graphs import network
from opserve.batching.analysis import analyse_rows
from support.models import parse


def with_nodes(nodes, **constants):
    return parse(f"(float[N,2] x) => (float[N,2] y) {{ {nodes} }}", **constants)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Relu(missing)",
        "y = Add(x, z)  z = Neg(y)",
        "z = Relu(x)",
        "y = Softmax <axis=5> (x)",
        "y = Gather(x)",
    ],
)
def test_a_broken_graph_is_not_merged(nodes):
    assert not analyse_rows(with_nodes(nodes)).independent


def test_an_empty_model():
    assert not analyse_rows(onnx.ModelProto()).independent


def test_an_op_without_a_rule_is_named():
    verdict = analyse_rows(with_nodes("[odd] y = someone.Else(x)"))
    assert verdict.reason == "Node 'odd' (Else) is not known to keep rows apart."


def test_external_data_is_not_read():
    model = with_nodes("y = MatMul(x, w)", w=np.eye(2, dtype=np.float32))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "absent.bin")
    model.graph.initializer[0].ClearField("raw_data")
    assert analyse_rows(model).independent


def test_functions_that_double_at_each_level_end_the_walk():
    header = '<domain: "f", opset_import: ["": 21, "f": 1]>'
    levels = (f"{header} F{n} (a) => (c) {{ b = f.F{n + 1}(a)  c = f.F{n + 1}(b) }}" for n in range(40))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "f": 1]> test (float[N] x) => (float[N] y) {{ y = f.F0(x) }}
        {" ".join(levels)} {header} F40 (a) => (c) {{ c = Relu(a) }}
    """)
    assert "nested too deeply" in analyse_rows(model).reason


@pytest.mark.parametrize("start", ["Shape(x)", "Shape <start=1> (x)", "Identity(three)"])
@pytest.mark.parametrize("op", ["Mul", "Concat <axis=0>"])
def test_sizes_that_explode_are_given_up_on(start, op):
    steps = "  ".join(f"t{n} = Add(s{n}, three)  s{n + 1} = {op}(s{n}, t{n})" for n in range(200))
    model = parse(f"(float[N,L] x) => (float[N,L] y) {{ s0 = {start}  {steps}  y = Relu(x) }}", three=[3])
    assert analyse_rows(model).independent


def test_products_that_explode_are_given_up_on():
    steps = "  ".join(f"t{n} = Concat <axis=0> (s{n}, s{n})  s{n + 1} = ReduceProd(t{n})" for n in range(200))
    assert analyse_rows(with_nodes(f"{steps}  y = Relu(x)", s0=[3])).independent


def test_damaged_nodes_never_raise():
    rng = np.random.default_rng(0)
    verdicts = []
    for seed in range(150):
        model = network(seed)
        nodes = model.graph.node
        victim, donor = (nodes[int(index)] for index in rng.integers(len(nodes), size=2))
        if seed % 2:
            victim.op_type = donor.op_type
        else:
            victim.ClearField(str(rng.choice(["input", "attribute", "output"])))
        verdicts.append(analyse_rows(model).independent)
    assert set(verdicts) == {True, False}
