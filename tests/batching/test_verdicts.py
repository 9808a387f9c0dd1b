"""Small graphs, each with one thing to get right. The runtime confirms every verdict."""

import numpy as np
import onnx
import onnx.parser
import pytest

from batching.truth import check_claims, merging_is_harmless
from opserve.batching.analysis import analyse_rows
from support.models import parse

NUMBERS = {
    "zero": [0],
    "one": [1],
    "last": [-1],
    "i0": 0,
    "i1": 1,
    "i2": 2,
    "yes": True,
    "half": np.float32(0.5),
}
TEXTS = [{"x": np.array(texts, object)} for texts in (["rain"], ["the cat sat", "rain #"])]


def graph(nodes, inputs="float[N,2,2] x", output="float[?,?,?] y", opset=21, **constants):
    model = parse(f"({inputs}) => ({output}) {{ {nodes} }}", opset, **NUMBERS, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def requests(*trailing):
    rng = np.random.default_rng(0)
    return [{"x": rng.normal(0, 3**rows, (rows, *trailing)).astype(np.float32)} for rows in (1, 3, 2)]


# What has hurt people on servers that merge whatever has a free first axis.
REPORTED = {
    "quantised": (
        graph("[culprit] q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", "float[N,2] x"),
        ([[0.1, 0.2]], [[1000, 0]]),
        "takes its quantisation scale from the whole batch",
    ),
    "softmax": (
        graph("[culprit] y = Softmax <axis=0> (x)", "float[N,2] x"),
        ([[1, 2]], [[3, 5]]),
        "normalises across the batch axis",
    ),
    "nonzero": (
        parse("(float[N,3] x) => (int64[N,2] y) { [culprit] found = NonZero(x)  y = Transpose(found) }"),
        ([[1, 1, 0]], [[0, 0, 0]]),
        "makes the number of results depend on the data",
    ),
    "reshape": (
        graph("[culprit] y = Reshape(x, target)", target=[1, 4]),
        ([[[1, 2], [3, 4]]], [[[5, 6], [7, 8]]]),
        "reshapes to a size that fits only one batch size",
    ),
    "running-sum": (
        graph("[culprit] y = CumSum(x, i0)", "float[T,N,2] x"),
        ([[[1, 2]]], [[[3, 4]]]),
        "accumulates across the batch axis",
    ),
}


@pytest.mark.parametrize("name", REPORTED)
def test_a_reported_case_is_refused_with_its_node(name):
    model, rows, reason = REPORTED[name]
    assert not merging_is_harmless(model, [{"x": np.float32(x)} for x in rows])
    verdict = analyse_rows(model)
    assert (verdict.independent, verdict.node, verdict.batched_inputs) == (False, "culprit", {"x"})
    assert reason in verdict.reason


@pytest.mark.parametrize("name", REPORTED)
def test_the_server_names_the_node(server, name):
    model, _, reason = REPORTED[name]
    server.upload(f"rows-{name}", model)
    batching = server.describe(f"rows-{name}")["batching"]
    assert not batching["enabled"]
    assert "'culprit'" in batching["reason"]
    assert reason in batching["reason"]


def test_a_fixed_first_axis_is_no_batch(server):
    server.upload("rows-fixed", graph("y = Relu(x)", "float[1,4] x"))
    batching = server.describe("rows-fixed")["batching"]
    assert not batching["enabled"]
    assert "No input has a first axis of variable size" in batching["reason"]


REFUSED = {
    "y = Transpose <perm=[1,0,2]> (x)": "leaves the batch on axis 1 of output 'y'",
    "y = Flatten <axis=2> (x)": "more than one row for each input row",
    "n = Shape(x)  y = Cast <to=1> (n)": "puts the batch size into output 'y'",
    "s = Constant <value_ints=[3]> ()  y = Slice(x, zero, s)": "slices across the batch axis",
    "parts = SplitToSequence(x)  y = SequenceAt(parts, i0)": "splits across the batch axis",
    "y = Squeeze(x)": "drops axes of size 1",
    "y = Concat <axis=0> (x, x)": "joins across the batch axis",
    "f = Flatten(x)  y = Gemm <transB=1> (f, f)": "pairs every row with every other row",
    "f = Flatten(x)  y = Gemm <transA=1> (f, f)": "multiplies and sums across the batch axis",
    "p, i = MaxPool <kernel_shape=[2]> (x)  y = Cast <to=1> (i)": "has an output that is not known",
    "d, kept = Dropout(x, half, yes)  y = Cast <to=1> (kept)": "draws random numbers",
    "r = RandomUniform <shape=[2]> ()  y = Add(x, r)": "draws random numbers",
    "v = ReduceSum <keepdims=0> (x, inner)  y = ai.onnx.ml.Normalizer(v)": "combines features",
    "f = Flatten <axis=2> (x)  n = Shape <end=1> (x)  count = Squeeze(n)  r = Range(i0, count, i1)"
    "  starts = Mul(r, i2)  places = Add(starts, last)  y = Gather(f, places)": "a row's position",
    "n = Shape <end=1> (x)  single = Equal(n, one)  y = If(single) <then_branch = a () => (float[?,?,?] a)"
    " { a = Neg(x) }, else_branch = b () => (float[?,?,?] b) { b = Abs(x) }>": "the size of the batch",
    "n = Shape <end=1> (x)  y = Loop(n, yes, x) <body = b (int64 i, bool c, float[?,?,?] s)"
    " => (bool d, float[?,?,?] t) { d = Identity(c)  t = Sin(s) }>": "decides what to run",
    # Harmless the first time round, when the batch is still on the first axis.
    "y = Loop(i2, yes, x) <body = b (int64 i, bool c, float[?,?,?] s) => (bool d, float[?,?,?] t)"
    " { d = Identity(c)  m = Softmax <axis=1> (s)  t = Transpose <perm=[1,0,2]> (m) }>": "in different ways",
    # Harmless the first time round, when the axis is still 1.
    "y, z = Loop(i2, yes, x, i1) <body = b (int64 i, bool c, float[?,?,?] s, int64 a)"
    " => (bool d, float[?,?,?] t, int64 e) { d = Identity(c)  t = CumSum(s, a)  e = Sub(a, i1) }>": "axis",
}


@pytest.mark.parametrize("nodes", REFUSED, ids=REFUSED.values())
def test_refused(nodes):
    model = graph(nodes, inner=[1, 2])
    assert not merging_is_harmless(model, requests(2, 2))
    verdict = analyse_rows(model)
    assert not verdict.independent
    assert REFUSED[nodes] in verdict.reason


PASSED = [
    "y = ReduceMean(x, one)",
    "y = Relu(h)  h = Neg(x)",
    "unused = Softmax <axis=0> (x)  y = Relu(x)",
    "y, unused = MaxPool <kernel_shape=[2]> (x)",
    "y = Dropout(x, half)",
    "q, s, z = DynamicQuantizeLinear(half)  w = DequantizeLinear(q, s, z)  y = Mul(x, w)",
    "y = Reshape(x, keep_first)",
    "n = Shape <end=1> (x)  s = Concat <axis=0> (n, one, one)  ones = Tile(token, s)"
    "  y = Concat <axis=1> (ones, x)",
    # TensorFlow's exports pass shapes through floats.
    "s = Shape(x)  f = Cast <to=1> (s)  n = Slice(f, zero, one)  i = Cast <to=7> (n)"
    "  t = Concat <axis=0> (i, last)  y = Reshape(x, t)",
    # PyTorch's x[arange(N), x.argmax(1)], on the flattened tensor and by coordinates.
    "f = Flatten <axis=2> (x)  n = Shape <end=1> (x)  count = Squeeze(n)  r = Range(i0, count, i1)"
    "  starts = Mul(r, i2)  top = ReduceMax <keepdims=0> (x, last)  best = ArgMax <axis=1, keepdims=0> (top)"
    "  places = Add(starts, best)  y = Gather(f, places)",
    "n = Shape <end=1> (x)  count = Squeeze(n)  r = Range(i0, count, i1)  column = Unsqueeze(r, one)"
    "  top = ReduceMax <keepdims=0> (x, last)  best = ArgMax <axis=1> (top)"
    "  places = Concat <axis=1> (column, best)  picked = GatherND(x, places)  less = Neg(picked)"
    "  y = ScatterND(x, places, less)",
    # Sizes that are computed with floats must come out right for a Reshape to [-1, 2].
    "s = Shape <start=2> (x)  f = Cast <to=1> (s)  h = Mul(f, half)  w = Floor(h)  end = Cast <to=7> (w)"
    "  cut = Slice(x, zero, end, last)  y = Reshape(cut, pairs)",
    "parts = SplitToSequence <axis=1, keepdims=0> (x)  a = SequenceAt(parts, i0)  b = SequenceAt(parts, i1)"
    "  swapped = SequenceConstruct(b, a)  y = ConcatFromSequence <axis=1, new_axis=1> (swapped)",
    # PyTorch's instance normalisation, with each row's channels folded into those of one sample.
    "f = Reshape(x, one_sample)  n = Shape <end=1> (x)  w = Tile(gains, n)"
    "  b, m, v = BatchNormalization <training_mode=1> (f, w, w, w, w)  s = Shape(x)  y = Reshape(b, s)",
    "f = Reshape(x, one_sample)  n = Shape <end=1> (x)  w = Tile(gains, n)"
    "  b = InstanceNormalization(f, w, w)  s = Shape(x)  y = Reshape(b, s)",
    # A state that grows, as in greedy decoding.
    "y = Loop(i2, yes, x) <body = b (int64 i, bool c, float[?,?,?] s) => (bool d, float[?,?,?] t)"
    " { d = Identity(c)  m = ReduceSum(s, one)  t = Concat <axis=1> (s, m) }>",
    "all = Loop(i2, yes) <body = b (int64 i, bool c) => (bool d, float[?,?] t)"
    " { d = Identity(c)  t = Gather <axis=1> (x, i) }>  y = Transpose <perm=[1,0,2]> (all)",
    "y = If(yes) <then_branch = a () => (float[?,?,?] a) { a = Neg(x) },"
    " else_branch = b () => (float[?,?,?] b) { b = Softmax <axis=0> (x) }>",
]


@pytest.mark.parametrize("nodes", PASSED, ids=range(len(PASSED)))
def test_passed(nodes):
    shapes = {"keep_first": [0, -1], "pairs": [-1, 2], "one_sample": [1, -1, 2]}
    model = graph(nodes, **shapes, token=np.ones((1, 1, 2), np.float32), gains=np.float32([1, 3]))
    verdict = analyse_rows(model)
    assert verdict.independent, verdict.reason
    assert merging_is_harmless(model, requests(2, 2))
    check_claims(model, requests(2, 2), {"x"})


@pytest.mark.parametrize(("opset", "independent"), [(11, False), (13, True)])
def test_softmax_flattened_its_input_before_opset_13(opset, independent):
    nodes = "t = Transpose <perm=[1,0,2]> (x)  s = Softmax <axis=0> (t)  y = Transpose <perm=[1,0,2]> (s)"
    model = graph(nodes, opset=opset)
    assert analyse_rows(model).independent == merging_is_harmless(model, requests(2, 2)) == independent


@pytest.mark.parametrize(
    ("nodes", "output", "reason"),
    [
        ('y = StringNormalizer <stopwords=["rain"], locale="C"> (x)', "string", "drops stop words"),
        ("y, counts = StringSplit(x)", "string", "padded to the batch's longest row"),
        (
            't = com.microsoft.Tokenizer <mark=0, mincharnum=1, pad_value="#", separators=[" "]> (x)'
            '  y = TfIdfVectorizer <mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0,'
            '  ngram_counts=[0], ngram_indexes=[0,1], pool_strings=["rain","#"]> (t)',
            "float",
            "counts across an axis that is padded",
        ),
    ],
)
def test_text_whose_shape_depends_on_other_rows(nodes, output, reason):
    model = graph(nodes, "string[N] x", f"{output}[?] y")
    assert not merging_is_harmless(model, TEXTS)
    assert reason in analyse_rows(model).reason


@pytest.mark.parametrize(("call", "independent"), [("", True), ("<along=1>", True), ("<along=0>", False)])
def test_functions_are_followed_with_their_attributes(call, independent):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        test (float[N,2,2] x) => (float[N,2,2] y) {{ [call] y = local.Shares {call} (x) }}
        <domain: "local", opset_import: ["": 21]>
        Shares <along: int = -1> (a, least) => (b) {{
            c = Clip(a, least)  b = Softmax <axis: int = @along> (c)
        }}
    """)
    verdict = analyse_rows(model)
    assert verdict.independent == merging_is_harmless(model, requests(2, 2)) == independent
    assert verdict.node == (None if independent else "call")


@pytest.mark.parametrize(
    ("inputs", "nodes", "batched"),
    [
        ("float[N,2] x, float k", "y = Mul(x, k)", {"x"}),
        ("float[N,2] x, float[2] k", "y = Mul(x, k)", {"x"}),
        ("float[N,2] x, float[M,2] k", "y = Mul(x, k)", {"x", "k"}),
        ("float[?,2] x, float[?,2] k", "y = Mul(x, k)", {"x", "k"}),
        ("float[K,2] k, float[N,2] x", "y = Gemm <transB=1> (x, k)", {"x"}),
        ("float[N,2] x, float[K] half", "y = Mul(x, half)", {"x"}),
    ],
)
def test_which_inputs_are_batched(inputs, nodes, batched):
    verdict = analyse_rows(graph(nodes, inputs))
    assert (verdict.independent, verdict.batched_inputs) == (True, batched)


@pytest.mark.parametrize(
    ("inputs", "hint"),
    [
        ("float[T,N,2] x", "The batch seems to be on axis 1 of input 'x', but"),
        ("float[5,?,2] x", "The batch seems to be on axis 1 of input 'x', but"),
        ("float[N,2] x, float[2,2,N] k", "The batch is on axis 2 of input 'k', but"),
        ("float[N,2] x", None),
    ],
)
def test_a_batch_on_another_axis_is_pointed_out(inputs, hint):
    reason = analyse_rows(graph("y = CumSum(x, i0)", inputs)).reason
    assert hint in reason if hint else reason.endswith("accumulates across the batch axis.")


def test_an_axis_that_a_request_can_override_is_not_trusted():
    assert not analyse_rows(graph("y = CumSum(x, i1)", "float[N,2] x, int64 i1")).independent


def test_outputs_that_no_row_affects_are_shared():
    model = parse("""(float[N,L] x, float k) => (float[N,L] y, float twice, int64[1] length) {
        y = Mul(x, k)  twice = Add(k, k)  length = Shape <start=1> (x) }""")
    verdict = analyse_rows(model)
    assert (verdict.independent, verdict.shared_outputs) == (True, {"twice", "length"})
    feeds = [{**request, "k": np.array(2, np.float32)} for request in requests(3)]
    assert merging_is_harmless(model, feeds, verdict.batched_inputs, verdict.shared_outputs)
