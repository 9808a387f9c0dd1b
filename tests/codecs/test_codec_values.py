"""The compiled codecs read and write the same values as json, struct and NumPy do."""

import json
import struct
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opserve.codecs import _compiled
from opserve.codecs.codec import OIP, PLAIN, PREDICT
from opserve.codecs.interface import Interface
from opserve.codecs.signature import Port, Signature
from opserve.codecs.values import private_bytes
from opserve.errors import BadRequest
from opserve_ops.datatypes import DATATYPES

TEXT = st.text('[]{}",:\\/NaIn-\0\né😀', max_size=6)
SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def tensors(datatype, min_dims=0):
    dtype = DATATYPES[datatype].numpy
    shapes = arrays.array_shapes(min_dims=min_dims, max_dims=4, max_side=3)
    if datatype == "BYTES":
        return arrays.arrays(dtype, shapes, elements=TEXT)
    if datatype == "BOOL":
        return arrays.arrays(dtype, shapes)
    return arrays.arrays(f"u{dtype.itemsize}", shapes).map(lambda bits: bits.view(dtype))


def compiled(*ports):
    return Interface("m", 3, Signature(ports, ports)).compiled


def packed(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in array.flat)


def assert_same(actual, expected):
    """`repr` tells the two zeros apart, and one NaN from no other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert repr(actual.tolist()) == repr(expected.tolist())


def assert_written(nested, expected):
    written = np.array(nested, object)
    if expected.dtype.kind in "fV":
        assert all(type(item) is float or item in SPELLINGS.values() for item in written.flat)
        written = written.astype(float)
    assert_same(written.astype(expected.dtype), expected)


def exchange(codec, interface, request, binary=None, **style):
    """The inputs, and the JSON and the binary part of a reply that has them as its outputs."""
    text = json.dumps(request, **style).encode()
    length = None if binary is None else len(text)
    inputs, names, _, form = codec.decode(interface, text + (binary or b""), length, private_bytes)
    pieces, length = codec.encode(interface, inputs, names, form, b"r1", b',"extra":1')
    reply = b"".join(pieces)
    return inputs, json.loads(reply[:length]), reply[length or len(reply) :]


def check_plain(datatype, array, **style):
    interface = compiled(Port("x", datatype, None))
    inputs, reply, _ = exchange(PLAIN, interface, {"inputs": {"x": array.tolist()}}, **style)
    assert_same(inputs["x"], array)
    assert_written(reply["outputs"].pop("x"), array)
    assert reply == {"model": "m", "version": 3, "outputs": {}, "extra": 1}


def check_oip(datatype, array, sent_as, binary_reply):
    described = {"name": "x", "datatype": datatype, "shape": list(array.shape)}
    as_binary = {"parameters": {"binary_data_size": len(packed(array))}}
    data = {"flat": {"data": array.ravel().tolist()}, "nested": {"data": array.tolist()}, "binary": as_binary}
    request = {"inputs": [described | data[sent_as]], "parameters": {"binary_data_output": binary_reply}}
    binary = packed(array) if sent_as == "binary" else None
    inputs, reply, tail = exchange(OIP, compiled(Port("x", datatype, None)), request, binary)
    assert_same(inputs["x"], array)
    (output,) = reply.pop("outputs")
    assert reply == {"model_name": "m", "model_version": "3", "id": "r1", "extra": 1}
    if binary_reply:
        assert (output, tail) == (described | as_binary, binary or packed(inputs["x"]))
    else:
        assert_written(output.pop("data"), array.ravel())
        assert (output, tail) == (described, b"")


@pytest.mark.parametrize("datatype", DATATYPES)
@settings(max_examples=25)
@given(data=st.data(), indent=st.sampled_from([None, 2]), ensure_ascii=st.booleans())
def test_plain(datatype, data, indent, ensure_ascii):
    check_plain(datatype, data.draw(tensors(datatype)), indent=indent, ensure_ascii=ensure_ascii)


@pytest.mark.parametrize("datatype", DATATYPES)
@settings(max_examples=30)
@given(data=st.data(), sent_as=st.sampled_from(["flat", "nested", "binary"]), binary_reply=st.booleans())
def test_oip(datatype, data, sent_as, binary_reply):
    check_oip(datatype, data.draw(tensors(datatype)), sent_as, binary_reply)


@pytest.mark.parametrize("datatype", DATATYPES)
@settings(max_examples=15)
@given(data=st.data())
def test_predict(datatype, data):
    array, port = data.draw(tensors(datatype, min_dims=1)), Port("x", datatype, None)
    inputs, reply, _ = exchange(PREDICT, compiled(port), {"instances": array.tolist()})
    assert_same(inputs["x"], array)
    assert_written(reply["predictions"], array)

    instances = [{"n": index, "x": row} for index, row in enumerate(array.tolist())]
    inputs, reply, _ = exchange(PREDICT, compiled(port, Port("n", "INT8", None)), {"instances": instances})
    assert list(inputs) == ["x", "n"]
    assert_same(inputs["x"], array)
    assert_written([row["x"] for row in reply["predictions"]], array)
    assert [row["n"] for row in reply["predictions"]] == list(range(len(array)))


@pytest.mark.parametrize("datatype", ["BOOL", "INT64", "FP16", "FP32", "BYTES"])
def test_tensors_that_take_several_pieces(datatype):
    numbers = np.random.default_rng(0).normal(0, 3, (700, 100))
    array = (numbers.round(2).astype(str) if datatype == "BYTES" else numbers).astype(
        DATATYPES[datatype].numpy
    )
    check_plain(datatype, array)
    check_oip(datatype, array, "binary", binary_reply=True)


@pytest.mark.parametrize("datatype", DATATYPES)
@settings(max_examples=10)
@given(data=st.data())
def test_single_values_of_any_layout(datatype, data):
    array, port = data.draw(tensors(datatype)).T, Port("x", datatype, None)
    assert _compiled.write_binary_tensor(array) == packed(array)
    assert_same(_compiled.read_binary_tensor(port, array.shape, packed(array)), array)
    assert_same(_compiled.read_json_tensor(port, _compiled.write_json(array)), array)


@given(st.lists(tensors("INT16"), max_size=3), st.lists(st.dictionaries(TEXT, TEXT, max_size=3), max_size=3))
def test_sequences_and_maps(members, maps):
    interface = compiled(
        Port("members", "INT16", None, "sequence"),
        Port("maps", "BYTES", (), "sequence_of_maps", "BYTES"),
        Port("map", "FP32", (), "map", "INT64"),
    )
    values = {"members": [member.tolist() for member in members], "maps": maps, "map": {"-3": 0.5}}
    inputs, reply, _ = exchange(PLAIN, interface, {"inputs": values})
    assert (inputs["maps"], inputs["map"], reply["outputs"]) == (maps, {-3: 0.5}, values)
    for actual, expected in zip(inputs["members"], members, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_is_written_with_the_fewest_digits(dtype):
    limits = np.finfo(dtype)
    powers = [2.0**power for power in range(limits.minexp - limits.nmant, limits.maxexp)]
    edges = np.array([*powers, *(10.0**power for power in range(-37, 39))], dtype)
    anywhere = np.frombuffer(np.random.default_rng(0).bytes(160_000), dtype)
    numbers = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf), anywhere])
    numbers = numbers[np.isfinite(numbers)]
    written = json.loads(_compiled.write_json(numbers), parse_float=Decimal)
    assert written == [Decimal(np.format_float_scientific(number)) for number in numbers]


def test_a_decimal_near_halfway_between_two_floats_is_rounded_as_numpy_does():
    rng = np.random.default_rng(0)
    below = (10 ** rng.uniform(-33, 20, 1000)).astype(np.float32)
    halfway = (below.astype(float) + np.nextafter(below, np.inf)) / 2
    texts = [
        f"{Decimal(f'{number:.{digits}e}'):f}" for number in halfway for digits in (3, 8, *range(13, 21), 45)
    ]
    read = _compiled.read_json_tensor(Port("x", "FP32", None), f"[{','.join(texts)}]".encode())
    assert_same(read, np.array([float(text) for text in texts], np.float32))


@settings(max_examples=400)
@given(st.text('[],0123456789.-e "nul', max_size=14), st.sampled_from(["FP32", "FP64", "INT64"]))
def test_any_text_is_refused_or_read_as_python_reads_it(text, datatype):
    try:
        array = _compiled.read_json_tensor(Port("x", datatype, None), f"[{text}]".encode())
        expected = json.loads(f"[{text}]")
    except (BadRequest, json.JSONDecodeError):  # such as 01 or 1. which have only one possible meaning
        return
    np.testing.assert_array_equal(array, np.array(expected, array.dtype))


@pytest.mark.parametrize("array", [np.array(["a"]), np.array([b"abc"]), np.ones(2, np.complex64)])
def test_an_array_of_a_foreign_type_is_not_written_as_numbers(array):
    with pytest.raises(TypeError, match="cannot carry"):
        _compiled.write_json(array)


def test_a_binary_tensor_respects_the_memory_that_it_lies_in():
    port, data = Port("x", "UINT8", None), bytearray(b"ab")
    assert not _compiled.read_binary_tensor(port, [2], memoryview(b"ab")).flags.writeable
    array = _compiled.read_binary_tensor(port, [2], data)
    with pytest.raises(BufferError):
        data.clear()
    assert (array.tobytes(), array.flags.writeable) == (b"ab", True)
