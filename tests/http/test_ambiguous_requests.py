"""Unusual requests, most of which a careless reader would take to mean something else."""

import numpy as np
import pytest

from support.models import parse
from support.oip import post, refusal, tensor


@pytest.fixture(scope="module")
def minus(server):
    server.upload(
        "minus", parse("(float[N] z, float[N] a) => (float[N] y) { y = Sub(z, a) }", a=np.float32([1]))
    )
    return server


def send(server, name, inputs):
    return server.http.post(f"/models/{name}/infer", content=f'{{"inputs": {inputs}}}')


def predict(server, name, *instances):
    return server.http.post(f"/v1/models/{name}:predict", json={"instances": instances})


@pytest.mark.parametrize("inputs", ['{"z": [5], "a": [2], "z": [7]}', '{"z": 5, "\\u007a": 7}'])
def test_a_name_that_is_repeated_among_nested_lists(minus, inputs):
    assert "'z' is repeated" in refusal(send(minus, "minus", inputs))


def test_an_optional_input_is_in_all_instances_or_in_none(minus):
    both, one = {"z": 5, "a": 3}, {"z": 5}
    for instances in ((both, one), (one, both), (both, one | {"a": None})):
        assert "'a' has no value; give it in all" in refusal(predict(minus, "minus", *instances))
    assert predict(minus, "minus", both, both).json() == {"predictions": [2, 2]}
    assert predict(minus, "minus", one, one | {"a": None}).json() == {"predictions": [4, 4]}


def test_an_object_where_a_tensor_belongs(minus):
    assert "an object arrived" in refusal(minus.post("minus", {"z": {"shape": [1], "data": [1]}}))


def test_long_numbers_overflow_and_underflow_by_their_value(minus):
    zeros = "0" * 400
    assert "out of range" in refusal(send(minus, "minus", f'{{"z": [1{zeros}e-5]}}'))
    assert send(minus, "minus", f'{{"z": [0.{zeros}1, 1e-400]}}').json()["outputs"] == {"y": [-1, -1]}


def test_a_number_for_a_bool_is_read_whole(server):
    server.upload("negate", parse("(bool[N] x) => (bool[N] y) { y = Not(x) }"))
    assert send(server, "negate", '{"x": [1.00, 0, true]}').json()["outputs"] == {"y": [False, True, False]}
    for number in (0.5, 10):
        assert f"holds {number}, which is neither" in refusal(server.post("negate", {"x": [number]}))


@pytest.mark.parametrize("name", ["shape", "outputs"])
def test_an_input_may_have_the_name_of_a_protocol_field(server, name):
    server.upload(name, parse(f"(string[N, 1] {name}) => (string[N, 1] y) {{ y = Identity({name}) }}"))
    for column in ([["round"], ["a:b"]], ["round", "a:b"]):
        assert server.infer(name, {name: column}) == {"y": [["round"], ["a:b"]]}


def test_an_empty_sequence_keeps_its_type(server):
    server.upload("nothing-in-it", parse("(seq(int64[K]) x) => (seq(int64[K]) y) { y = Identity(x) }"))
    (output,) = post(server, "nothing-in-it", tensor("x", [0, 2], [], "INT64")).json()["outputs"]
    assert (output["datatype"], output["data"]) == ("INT64", [])
    assert "/infer" in refusal(predict(server, "nothing-in-it", {"x": [1]}))


def test_empty_rows_are_not_free(server):
    server.upload("hollow", parse("(float[N, L] x, int64[2] s) => (float[A, B] y) { y = Expand(x, s) }"))
    assert server.infer("hollow", {"x": [[]], "s": [2, 1]}) == {"y": [[], []]}
    for reply in (
        server.post("hollow", {"x": [[]], "s": [10**7, 1]}),
        server.post("hollow", {"x": [[]] * 100_001, "s": [1, 1]}),
        post(server, "hollow", tensor("x", [2**39, 0], []), tensor("s", [2], [1, 1], "INT64")),
    ):
        assert "empty lists" in refusal(reply, 413)


def test_bf16_beside_strings_or_sequences_is_refused_by_name(server):
    outputs = """(bfloat16[N] y, seq(float[N]) q) {
        f = Cast <to = 1> (x) y = Cast <to = 16> (f) q = SequenceConstruct(f) }"""
    server.upload("bf16-text", parse(f"(string[N] x) => {outputs}"))
    server.upload("bf16-list", parse(f"(int32[N] x) => {outputs}"))
    assert "of 'x'" in refusal(server.post("bf16-text", {"x": ["1"]}))
    assert "of 'q'" in refusal(server.post("bf16-list", {"x": [1]}))
    reply = server.http.post("/models/bf16-list/infer", json={"inputs": {"x": [1]}, "outputs": ["y"]})
    assert reply.json()["outputs"] == {"y": [1]}
