"""Each limit on a request that the manual states holds at its exact value, in every format, with a 413."""

import json

import numpy as np
import pytest

from opserve.codecs._compiled import check_arrays
from opserve.codecs.codec import OIP, PLAIN, PREDICT
from opserve.codecs.interface import Interface
from opserve.codecs.signature import Port, Signature
from opserve.errors import TooLarge

NUMBERS, STRINGS = Port("x", "FP32", None), Port("x", "BYTES", None)
SEQUENCE = Port("x", "FP32", None, kind="sequence")


def compiled(port):
    return Interface("m", 1, Signature((port,), (port,))).compiled


def v2(port, array, **fields):
    return {"inputs": [{"name": "x", "datatype": port.datatype, "shape": array.shape, **fields}]}


def send(form, port, array):
    """The shape that the model gets."""
    interface, value = compiled(port), list(array) if port is SEQUENCE else array
    if form == "arrays":
        return np.shape(check_arrays(interface, {"x": value}, ())[0]["x"])
    if form == "binary":
        data = bytes(4 * array.size)  # zeros, or empty strings
        head = json.dumps(v2(port, array, parameters={"binary_data_size": len(data)})).encode()
        return np.shape(OIP.decode(interface, head + data, len(head), None)[0]["x"])
    rows = array.tolist()
    codec, document = {
        "plain": lambda: (PLAIN, {"inputs": {"x": rows}}),
        "v2": lambda: (OIP, v2(port, array, data=rows)),
        "v1": lambda: (PREDICT, {"instances": rows}),
        "v1 by name": lambda: (PREDICT, {"instances": [{"x": row} for row in rows]}),
    }[form]()
    return np.shape(codec.decode(interface, json.dumps(document).encode(), None, None)[0]["x"])


FORMS = ["plain", "v2", "binary", "v1", "v1 by name", "arrays"]
# The port, the largest shape, one that is just beyond it, and the words of the refusal.
LIMITS = {
    "dimensions": (NUMBERS, (1,) * 32, (1,) * 33, "32 dimensions"),
    "strings": (STRINGS, (2, 1_000_000), (3, 666_667), "2,000,000 strings"),
    "members": (SEQUENCE, (100_000, 1), (100_001, 1), "100,000 members"),
    "empty lists": (NUMBERS, (2, 50_000, 0), (11, 9_091, 0), "100,000 empty lists"),
}
# Instances hold no sequence, and their empty lists are all written out, so the body's limit bounds them.
UNLIMITED = {("members", "v1 by name"), ("empty lists", "v1 by name")}


@pytest.mark.parametrize(
    ("limit", "form"), [(a, b) for a in LIMITS for b in FORMS if (a, b) not in UNLIMITED]
)
def test_a_tensor_at_the_limit_passes_and_the_next_does_not(limit, form):
    port, largest, beyond, words = LIMITS[limit]
    element = np.array("", object) if port is STRINGS else np.float32(0)
    assert send(form, port, np.full(largest, element)) == largest
    with pytest.raises(TooLarge, match=words):
        send(form, port, np.full(beyond, element))


def test_the_sizes_of_an_empty_tensor():
    assert send("binary", NUMBERS, np.empty((0, 2**40), "f4")) == (0, 2**40)
    for shape in ((0, 2**40 + 1), (2**41, 0)):
        with pytest.raises(TooLarge):
            send("binary", NUMBERS, np.empty(shape, "f4"))


NESTINGS = {
    "lists": lambda levels: "[" * levels + "1" + "]" * levels,
    "empty lists": lambda levels: "[" * levels + "]" * levels,
    "objects": lambda levels: '{"a":' * levels + "1" + "}" * levels,
    "lists in objects": lambda levels: '{"a":' * 30 + NESTINGS["lists"](levels - 30) + "}" * 30,
    "an object in lists": lambda levels: "[" * (levels - 1) + "{}" + "]" * (levels - 1),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize(
    ("codec", "members"),
    [
        (PLAIN, '"inputs": {"x": [1]}'),
        (OIP, '"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]'),
        (PREDICT, '"instances": [1]'),
    ],
    ids=["plain", "v2", "v1"],
)
def test_a_body_may_have_64_levels_with_its_own(codec, members, nesting):
    def decode(levels):
        body = f'{{{members}, "unread": {NESTINGS[nesting](levels - 1)}}}'
        return codec.decode(compiled(NUMBERS), body.encode(), None, None)[0]["x"].tolist()

    assert decode(64) == [1]
    with pytest.raises(TooLarge, match="64 levels"):
        decode(65)
