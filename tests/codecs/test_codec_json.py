"""Which JSON the compiled codecs accept, and with which code they refuse the rest."""

import json

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve.codecs.codec import OIP, PLAIN, PREDICT
from opserve.codecs.interface import Interface
from opserve.codecs.signature import Port, Signature
from opserve.errors import OpserveError

X, Y = Port("x", "FP32", None), Port("y", "INT8", (2,), optional=True)
TEXT = st.text('[]{}",:\\NaIn-é\n', max_size=6)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.just("shape"), inner, max_size=3),
)
STRING_PARTS = [
    *rb"a \n \/ \x \ \u00e9 \u12 \u+123 \ud83d \ude00 \udbff\udfff".split(),
    *(character.encode() for character in "\0\x1f\x7f\x80\u0800\ud7ff\U00010000\U0010ffff"),
    *map(bytes.fromhex, ["80", "c3", "c080", "e09fbf", "eda080", "f08fbfbf", "f4908080", "f888808080", "ff"]),
]
TENSOR = b'{"name":"x","datatype":"FP32","shape":[1],"data":[1]}'


def decode(codec, body, ports=(X, Y), json_length=None, **settings):
    interface = Interface("m", 1, Signature(ports, ports), **settings)
    return codec.decode(interface.compiled, body, json_length, None)


def refusal(*arguments, **settings):
    try:
        decode(*arguments, **settings)
    except OpserveError as error:
        return error.code
    return None


def check_like_orjson(value):
    body = b'{"inputs":{"x":1},"unread":%b}' % value
    try:
        orjson.loads(body)
        expected = None
    except orjson.JSONDecodeError:
        expected = "invalid_json"
    assert refusal(PLAIN, body) == expected


@settings(max_examples=150)
@given(DOCUMENTS, st.booleans())
def test_any_document_may_stand_in_a_member_that_is_not_read(document, ensure_ascii):
    body = json.dumps({"a": document, "inputs": {"x": [1]}, "b": document}, ensure_ascii=ensure_ascii)
    assert decode(PLAIN, body.encode())[0]["x"].tolist() == [1]


def test_strings_and_names_that_are_not_read_must_be_valid():
    for first in STRING_PARTS:
        for second in (b"", *STRING_PARTS):
            check_like_orjson(b'"%b%b"' % (first, second))
            check_like_orjson(b'[1,{"%b%b":1}]' % (first, second))


@settings(max_examples=400)
@given(st.text("0019.-+eE", max_size=6) | st.sampled_from(["1e308", "1e309", "1e-999", "9" * 30, "9" * 400]))
def test_numbers_that_are_not_read_must_be_valid(text):
    check_like_orjson(text.encode())


@pytest.mark.parametrize(
    ("codec", "body", "code"),
    [
        (PLAIN, b'{"inputs":{"x":[1, 2', "invalid_json"),
        (PLAIN, b'{"inputs":{"x":"a', "invalid_json"),
        (PLAIN, b'{"inputs":{"x":["\\', "invalid_json"),
        (PLAIN, b'{"inputs":{"x":01}}', "invalid_json"),
        (PLAIN, b'{"inputs":{"x":[1 2]}}', "invalid_tensor"),
        (PLAIN, b'{"inputs":{"x":[1,]}}', "invalid_tensor"),
        (PLAIN, b'{"inputs":{"x":[1,{}]}}', "invalid_tensor"),
        (PLAIN, b'{"inputs":{"x":[1,{]}}', "invalid_json"),
        (PLAIN, b'{"inputs":{"x":1,"x":1}}', "invalid_inputs"),
        (PLAIN, b'{"inputs":{"x":1},"outputs":["x"[]]}', "invalid_outputs"),
        (OIP, b'{"inputs":[%b]}' % TENSOR.replace(b"[1],", b"[1[]],"), "invalid_shape"),
        (OIP, b'{"inputs":[%b],"id":"\xff"}' % TENSOR, "invalid_json"),
        (OIP, b'{"inputs":[%b],"id":18446744073709551616}' % TENSOR, "bad_request"),
        (OIP, b'{"inputs":[%b],"parameters":{"sequence_id":0e0}}' % TENSOR, None),
        (OIP, b'{"inputs":[%b],"outputs":[{"name":"x","parameters":1},{"name":"x"}]}' % TENSOR, None),
        (PREDICT, b'{"instances":[{"x":"a","x":1}]}', None),
        # Of two faults, the same one is always reported.
        (PLAIN, b'{"inputs":{"y":[1],"x":"a"}}', "invalid_shape"),
        (PLAIN, b'{"inputs":{"x":"a"},"outputs":[,]}', "invalid_json"),
        (OIP, b'{"inputs":[%b],"outputs":1}' % TENSOR.replace(b"[1]}", b"[]}"), "invalid_outputs"),
        (PREDICT, b'{"instances":[{"y":[1],"x":"a"}]}', "invalid_tensor"),
        (PREDICT, b'{"instances":[{"x":1},{"x":[1]},{"x":"a"}]}', "invalid_tensor"),
        (PREDICT, b'{"instances":[{"x":1,"y":1},{"x":1}]}', "invalid_inputs"),
    ],
)
def test_codes(codec, body, code):
    assert refusal(codec, body) == code


@pytest.mark.parametrize(
    ("sent", "echoed"),
    [
        (b'"\\u00e9\\n"', "é\n"),
        (b"-7", "-7"),
        (b"-0", "0"),
        (b"NaN", "NaN"),
        (b"true", "True"),
        (b'""', "r1"),
    ],
)
def test_the_id_comes_back_as_a_string(sent, echoed):
    interface = Interface("m", 1, Signature((X,), (X,))).compiled
    inputs, names, _, form = OIP.decode(interface, b'{"inputs":[%b],"id":%b}' % (TENSOR, sent), None, None)
    assert json.loads(b"".join(OIP.encode(interface, inputs, names, form, b"r1", b"")[0]))["id"] == echoed


def test_a_bare_nan_outside_a_list_is_a_string():
    inputs = decode(PLAIN, b'{"inputs":{NaN:-Infinity}}', [Port("NaN", "BYTES", ())])[0]
    assert inputs["NaN"].tolist() == "-Infinity"


def test_a_tensor_may_have_the_name_of_a_list_in_the_format():
    ports = Port("shape", "INT8", None), Port("outputs", "INT8", None)
    values = {"shape": [1, 2, 3], "outputs": [[1], [2]]}
    inputs = decode(PLAIN, json.dumps({"inputs": values}).encode(), ports)[0]
    assert {name: array.tolist() for name, array in inputs.items()} == values


def test_a_reshape_to_another_size_is_refused():
    assert refusal(OIP, b'{"inputs":[%b]}' % TENSOR, input_reshapes={"x": lambda _: (2,)}) == "invalid_shape"


def test_a_declared_shape_whose_size_overflows_fits_no_bare_tensor():
    assert refusal(OIP, b"", [Port("x", "UINT8", (2**32, 2**32))], 0) == "invalid_shape"


@pytest.mark.parametrize(("count", "code"), [(799_000, None), (801_000, "too_large")])
def test_the_limit_outside_tensors_counts_the_bytes_that_were_sent(count, code):
    padding = b"a" * ((8 << 20) - 1_600_000)
    assert refusal(PLAIN, b'{"inputs":{"x":1},"%b":[{}%b]}' % (padding, b",1" * count)) == code


def test_the_limit_on_empty_lists_does_not_count_instances():
    body = b'{"instances":[%b]}' % b",".join([b'{"x":[]}'] * 100_001)
    assert decode(PREDICT, body)[0]["x"].shape == (100_001, 0)
