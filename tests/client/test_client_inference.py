"""`Client.infer` against a real server, with the bare runtime or NumPy as the oracle."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

from opserve import BadRequest, Client, DeadlineExceeded, NotFound, OpserveError
from opserve_ops.datatypes import DATATYPES
from support.models import oracle, parse
from support.specs import node, port, spec

X = np.array([[1, -2], [3, 4]], np.float32)


@pytest.fixture(scope="module")
def echo(server):
    """Gives back the input of one datatype, through a model that has an optional input of each."""
    inputs = [port(name, name, None, default={"datatype": name, "data": []}) for name in DATATYPES]
    nodes = [node("Identity", [name], f"{name}_out") for name in DATATYPES]
    with Client(server.url) as client:
        client.upload(
            "client-echo", spec(*nodes, inputs=inputs, outputs=[f"{name}_out" for name in DATATYPES])
        )
        yield lambda name, value: client.infer("client-echo", {name: value}, outputs=f"{name}_out")[
            f"{name}_out"
        ]


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("datatype", DATATYPES.values(), ids=DATATYPES)
def test_every_datatype_comes_back_as_it_went(echo, datatype, shape):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    array = np.array(numbers.astype(str) if datatype.name == "BYTES" else numbers, datatype.numpy)
    answer = echo(datatype.name, array)
    assert (answer.dtype, answer.shape, answer.tolist()) == (array.dtype, shape, array.tolist())
    assert answer.flags.writeable


class Frame:
    """Like a pandas or PyTorch value."""

    def __array__(self, *_, **__):
        return X.astype(np.float64)


@pytest.mark.parametrize(
    ("datatype", "value", "expected"),
    [
        ("FP32", X.tolist(), X),
        ("FP32", list(X), X),
        ("FP32", X.astype(">f4").T, X.T),
        ("FP32", X.astype(np.int64), X),
        ("FP32", Frame(), X),
        ("FP32", np.array([np.nan, -np.inf, 0.1]), np.float32([np.nan, -np.inf, 0.1])),
        ("FP16", [float("nan"), np.float32("inf")], [np.nan, np.inf]),
        ("FP64", float("nan"), np.nan),
        ("BF16", np.array([1.5]), [1.5]),
        ("INT64", [2**53 + 1, 1.0], [2**53 + 1, 1]),
        ("INT32", X, X),
        ("UINT64", [2**64 - 1], np.array([2**64 - 1], np.uint64)),
        ("BOOL", (True, np.False_), [True, False]),
        ("BYTES", ["é日本", "", "a\0b"], np.array(["é日本", "", "a\0b"], object)),
        ("BYTES", np.array([["é", "b"]]), [["é", "b"]]),
        ("BYTES", np.array([b"ab", "é".encode()]), ["ab", "é"]),
        ("BYTES", "alone", "alone"),
    ],
)
def test_values_are_converted_where_they_fit(echo, datatype, value, expected):
    answer = echo(datatype, value)
    assert (answer.dtype, answer.shape) == (DATATYPES[datatype].numpy, np.shape(expected))
    assert_array_equal(answer, expected)


@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        ("UINT8", np.array([256])),
        ("UINT64", np.array([-1])),
        ("INT64", np.array([2**63], np.uint64)),
        ("INT64", np.array([2.0**63])),
        ("INT32", np.array([1.5])),
        ("INT32", np.array([np.nan])),
        ("FP16", np.array([70000.0])),
        ("FP32", np.array([1e300])),
        ("FP32", np.array([1j])),
        ("FP32", [[1], [2, 3]]),
        ("FP32", ["one"]),
        ("FP32", {1, 2}),
        ("BYTES", [1]),
        ("BYTES", [b"\xff"]),
        ("BYTES", ["\ud800"]),
    ],
)
def test_values_that_do_not_fit_are_refused_by_name(echo, datatype, value):
    with pytest.raises(BadRequest, match=f"Input '{datatype}'"):
        echo(datatype, value)


def test_wrong_names_and_shapes(client):
    client.upload("client-neg", spec(node("Neg", ["x"])))
    for inputs, options, words in (
        ({"z": X}, {}, "'z' is unknown; the model's inputs are: 'x'"),
        ({}, {}, "No value came for 'x'"),
        ({"x": X[0]}, {}, r"shape \[N, 2\]"),
        ({"x": X}, {"outputs": ["z"]}, "outputs are 'y'"),
        (X, {}, "by name"),
    ):
        with pytest.raises(BadRequest, match=words):
            client.infer("client-neg", inputs, **options)
    with pytest.raises(NotFound):
        client.infer("client-neg", {"x": X}, version=9)


@pytest.mark.parametrize(
    "labels", [np.array([3, 5, 7]), np.array(["a", "b", "c"])], ids=["integers", "strings"]
)
def test_a_scikit_learn_classifier_gives_maps(client, labels):
    features, classes = load_iris(return_X_y=True)
    rows = features[::50].astype(np.float32)
    model = to_onnx(LogisticRegression(max_iter=500).fit(features, labels[classes]), rows)
    client.upload("client-iris", model)
    answer, expected = client.infer("client-iris", {"X": features[::50]}), oracle(model, {"X": rows})
    assert_array_equal(answer["output_label"], expected["output_label"], strict=True)
    assert answer["output_probability"] == [
        pytest.approx(row, abs=1e-6) for row in expected["output_probability"]
    ]


def test_sequences_in_and_out(client):
    inputs = [port("parts", shape=[-1], kind="sequence")]
    client.upload("client-parts", spec(node("SequenceInsert", ["parts", [9.0]]), inputs=inputs))
    answer = client.infer("client-parts", {"parts": [X[0], [float("inf")]]})["y"]
    assert [(part.dtype, part.tolist()) for part in answer] == [
        ("f4", [1, -2]),
        ("f4", [np.inf]),
        ("f4", [9]),
    ]


def test_one_client_follows_a_model_whose_signature_changes(client):
    tenth = {"x": [[0.1, 0.2]]}
    for document, expected in (
        (spec(node("Neg", ["x"])), np.float32([[-0.1, -0.2]])),
        (spec(node("Abs", ["x"])), np.float32([[0.1, 0.2]])),
        (
            spec(node("ZipMap", ["x"], classlabels_int64s=[1, 2])),
            [dict(enumerate(np.float32([0.1, 0.2]), 1))],
        ),
        (spec(node("Neg", ["x"]), inputs=[port("x", "FP64")]), np.array([[-0.1, -0.2]])),
        (spec(node("Abs", ["x"])), np.float32([[0.1, 0.2]])),
    ):
        client.upload("client-changing", document)
        assert_array_equal(client.infer("client-changing", tenth)["y"], expected, strict=True)
    assert client.infer("client-changing", tenth, version=1)["y"][0, 0] < 0


def test_threads_share_a_client(client):
    client.upload("client-neg", spec(node("Neg", ["x"])))
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda k: client.infer("client-neg", {"x": X * k})["y"], range(40)))
    assert_allclose(answers, [-X * k for k in range(40)])


def test_the_servers_deadline_and_the_clients(server, client):
    body = {"inputs": ["i", "go", "a"], "nodes": [node("Neg", ["a"], "b")], "outputs": ["go", "b"]}
    loop = node("Loop", ["turns", True, 1.0], body=body)
    client.upload("client-slow", spec(loop, inputs=[port("turns", "INT64", [])]))
    with pytest.raises(DeadlineExceeded) as raised:
        client.infer("client-slow", {"turns": 10**12}, timeout_ms=50)
    assert raised.value.code == "deadline_exceeded"
    with Client(server.url, timeout=0.3) as hasty, pytest.raises(DeadlineExceeded, match=r"in 0\.3 s"):
        hasty.infer("client-slow", {"turns": 10**12})
    client.delete("client-slow")


def test_a_failed_run_is_a_bad_request_only_if_a_node_refuses_the_input(client):
    graph = "(int64[1] n) => (float y) { z = ConstantOfShape(n) y = ReduceMax <keepdims = 0> (z) }"
    client.upload("client-hungry", parse(graph))
    client.configure("client-hungry", memory_mb=200)
    for size, kind, code in (-1, BadRequest, "run_failed"), (10**8, OpserveError, "out_of_memory"):
        with pytest.raises(OpserveError) as raised:
            client.infer("client-hungry", {"n": [size]})
        assert (type(raised.value), raised.value.code) == (kind, code)
