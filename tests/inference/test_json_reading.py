"""The compiled JSON reader against Python's own."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from opserve.codecs.json_reading import parse_outline, read_tensor, split_json
from opserve.codecs.json_writing import write_tensor

from opserve.errors import OpserveError
from opserve_ops.datatypes import BY_NUMPY, DATATYPES

NUMERIC = [datatype.numpy for name, datatype in DATATYPES.items() if name not in ("BYTES", "BF16")]
TENSORS = arrays.arrays(st.sampled_from(NUMERIC), arrays.array_shapes(min_dims=0, max_dims=4, max_side=4))
TEXT = st.text('[]{}",:\\NaIn-é\n', max_size=6)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.just("shape"), inner, max_size=3),
)


def read(body, datatype):
    outline, spans = split_json(body)
    return read_tensor("x", datatype, parse_outline(outline)["x"], body, spans)


@settings(max_examples=300)
@given(TENSORS, st.sampled_from([None, 2]))
def test_what_python_or_the_server_writes_is_read_back_exactly(array, indent):
    for body in (
        json.dumps({"x": array.tolist()}, indent=indent).encode(),
        b'{"x":%b}' % write_tensor(array),
    ):
        np.testing.assert_array_equal(read(body, BY_NUMPY[array.dtype]), array, strict=True)


@settings(max_examples=300)
@given(DOCUMENTS)
def test_outline_and_spans_together_are_the_document(document):
    body = json.dumps(document, ensure_ascii=False).encode()
    outline, spans = split_json(body)
    restored = json.loads(
        outline, object_hook=lambda o: json.loads(body[slice(*spans[o["\0"]])]) if "\0" in o else o
    )
    assert restored == document


@settings(max_examples=500)
@given(st.text('[],0123456789.-e "nul', max_size=14), st.sampled_from(["FP64", "INT64"]))
def test_any_text_is_refused_or_read_as_python_reads_it(text, datatype):
    try:
        array = read(b'{"x":[%b]}' % text.encode(), DATATYPES[datatype])
    except OpserveError:
        return
    try:
        expected = json.loads(f"[{text}]")
    except ValueError:  # such as 01 or 1. which have only one possible meaning
        return
    np.testing.assert_array_equal(array, np.array(expected, float))


@pytest.mark.parametrize(
    "body", [b'{"x": [1, 2', b'{"x": "a', b'{"x": [1 2]}', b'{"x": [1,]}', b'{"x": ["\\']
)
def test_broken_text(body):
    with pytest.raises(OpserveError):
        read(body, DATATYPES["FP32"])
