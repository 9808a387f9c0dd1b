"""Pooling over padded text passes only if the mask leaves what the pooling ignores."""

import numpy as np
import onnx
import pytest

from batching.differential import TOKENIZER
from batching.truth import harmless_with_custom_ops
from opserve.batching.analysis import analyse_rows
from support.models import parse

TEXTS = [{"text": np.array([text], object)} for text in ("a", "b c d", "d b")]
POOLINGS = {
    "k = Mul(h, m)  y = ReduceSum(k, one)": True,
    "k = Mul(h, m)  y = ReduceMax(k, one)": False,
    "k = Mul(h, m)  y = ReduceMin(k, one)": False,
    "k = Mul(h, m)  e = Exp(k)  y = ReduceSum(e, one)": False,
    "k = Mul(h, m)  c = Cos(k)  y = ReduceSum(c, one)": False,
    "d = Div(h, m)  k = Mul(d, m)  y = ReduceSum(k, one)": False,
    "l = Log(m)  s = Add(h, l)  k = Mul(s, m)  y = ReduceSum(k, one)": False,
    "k = Where(real, h, low)  y = ReduceMax(k, one)": True,
    "k = Where(real, h, low)  y = ReduceSum(k, one)": False,
    "off = Sub(unit, m)  far = Mul(off, low)  k = Sub(h, far)  y = ReduceMin(k, one)": True,
    # SPLADE: no real position is below the zeros.
    "r = Relu(h)  s = Add(r, unit)  l = Log(s)  k = Mul(l, m)  y = ReduceMax(k, one)": True,
    "k = Where(real, h, low)  p = Softmax <axis=1> (k)  w = Mul(p, h)  y = ReduceSum(w, one)": True,
    "k = Mul(h, m)  p = Softmax <axis=1> (k)  w = Mul(p, h)  y = ReduceSum(w, one)": False,
    "t = Transpose <perm=[0,2,1]> (m)  y = MatMul(t, h)": True,
    "s = Add(m, unit)  t = Transpose <perm=[0,2,1]> (s)  y = MatMul(t, h)": False,
}


def with_tokens(nodes, **constants):
    model = parse(
        f"""(string[N] text) => (float[N,1,2] y) {{
            ids, mask = ai.opserve.Tokenize(text)  h = Gather(table, ids)  column = Unsqueeze(mask, two)
            m = Cast <to=1> (column)  real = Cast <to=9> (column)  {nodes}
        }}""",
        table=np.float32([[number + 1, -number - 1] for number in range(10)]),
        one=[1],
        two=[2],
        **constants,
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("tokenizer", TOKENIZER))
    return model


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling(pooling):
    model = with_tokens(pooling, unit=np.float32(1), low=np.float32(-1e9))
    verdict = analyse_rows(model)
    assert verdict.independent == harmless_with_custom_ops(model, TEXTS) == POOLINGS[pooling], verdict.reason


@pytest.mark.parametrize(("length", "independent"), [(1, True), (3, False)])
def test_a_table_of_positions_that_is_not_cut_to_the_length(length, independent):
    nodes = "s = Add(h, places)  k = Mul(s, m)  y = ReduceSum(k, one)"
    model = with_tokens(nodes, places=np.ones((length, 2), np.float32))
    assert analyse_rows(model).independent == harmless_with_custom_ops(model, TEXTS[:2]) == independent


@pytest.mark.parametrize(("fill", "independent"), [(0, True), (1e4, False)])
def test_padding_that_outweighs_an_attention_mask(fill, independent):
    nodes = """
        p = Abs(h)  x = Where(real, p, fill)  keys = Cast <to=6> (mask)
        a = com.microsoft.MultiHeadAttention <num_heads=1> (p, x, x, "", keys)
        k = Mul(a, m)  y = ReduceSum(k, one)
    """
    model = with_tokens(nodes, fill=np.float32(fill))
    assert analyse_rows(model).independent == harmless_with_custom_ops(model, TEXTS) == independent
