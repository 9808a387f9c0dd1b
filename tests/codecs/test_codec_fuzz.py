"""Whatever bytes come, a decoder gives values that can be encoded again, or raises an OpserveError.

.ci/check-native runs this for longer, under sanitizers, by setting OPSERVE_FUZZ_ROUNDS.
"""

import json
import math
import os
import random
import re
import struct

import numpy as np
import pytest

from opserve.codecs.codec import OIP, PLAIN, PREDICT
from opserve.codecs.interface import Interface
from opserve.codecs.signature import Port, Signature
from opserve.codecs.values import LARGE_BYTES, private_bytes
from opserve.errors import OpserveError
from opserve_ops.datatypes import DATATYPES

ROUNDS = int(os.environ.get("OPSERVE_FUZZ_ROUNDS", "4000"))
CODECS = {"oip": OIP, "plain": PLAIN, "predict": PREDICT}
MODELS = [
    *((Port("x", datatype, None),) for datatype in DATATYPES),
    *((Port("x", datatype, (None, 2)),) for datatype in ("FP32", "BOOL", "BYTES")),
    (Port("x", "FP32", ("n", 2)), Port("shape", "INT64", ("n",)), Port("é", "BYTES", None, optional=True)),
    (Port("x", "INT8", (None, 1)), Port("y", "FP16", (None, None, 3))),
    (Port("x", "FP64", ()),),
    (Port("x", "FP32", None, "sequence"),),
    (Port("x", "BYTES", (2,), "sequence"), Port("y", "UINT8", None)),
    (Port("x", "FP32", (), "map", "INT64"),),
    (Port("x", "BYTES", (), "sequence_of_maps", "BYTES"),),
]
WORDS = [
    *rb'[ ] { } , : " \ [] {} [[]] [1,{}] [1,2] "" "x" "a":1, "\u00e9" "\ud800" \u0000 \n \x'.split(),
    *b"0 1 -1 -0 01 1. .5 0.0 0e0 1e2 1e 1e39 1e999 1e-999 65520 4294967296 18446744073709551616".split(),
    *b'1099511627776 100001 null true false NaN -Infinity "NaN" "FP32" "input-1" "shape" "data"'.split(),
    *(b" ", b"\0", b"\n", b"\xff", b"\xc3", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"[" * 40, b"9" * 40),
]
TOKEN = re.compile(rb'"[^"]*"|[\w.+-]+|\[[^][]*\]')


def element(rng, datatype):
    if datatype == "BYTES":
        return "".join(rng.choices('ab"\\\n,[]{é😀', k=rng.randrange(4)))
    if datatype == "BOOL":
        return rng.random() < 0.5
    if "INT" in datatype:
        return rng.randrange(128)
    return rng.choice([rng.gauss(0, 1), round(rng.gauss(0, 99), 2), rng.random() * 1e-9, math.inf, 7])


def tensor(rng, port, rows):
    declared = [None] * rng.randrange(1, 4) if port.shape is None else port.shape
    shape = [size if type(size) is int else rng.choice([0, 1, 2, 2, 3]) for size in declared]
    if shape and type(declared[0]) is not int:
        shape[0] = rows
    pool = [element(rng, port.datatype) for _ in range(8)]
    return np.array(rng.choices(pool, k=math.prod(shape)), object).reshape(shape)


def plain_value(rng, port, rows):
    def member():
        if "map" in port.kind:
            return {str(key): element(rng, port.datatype) for key in range(rng.randrange(4))}
        return tensor(rng, port, rows if port.kind == "tensor" else 2).tolist()

    return [member() for _ in range(rows)] if "sequence" in port.kind else member()


def oip_request(rng, ports, rows):
    inputs, binary = [], b""
    for port in ports:
        array = tensor(rng, port, rows)
        inputs.append({"name": port.name, "datatype": port.datatype, "shape": array.shape})
        if rng.random() < 0.7:
            inputs[-1]["data"] = rng.choice([array, array.ravel()]).tolist()
            continue
        if port.datatype == "BYTES":
            data = b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in array.flat)
        else:
            data = rng.randbytes(array.size * DATATYPES[port.datatype].numpy.itemsize)
        inputs[-1]["parameters"] = {"binary_data_size": len(data)}
        binary += data
    wanted = {"binary_data": rng.random() < 0.5, "classification": 0}
    extras = {
        "id": rng.choice(["a", "é\n", 7]),
        "parameters": {"timeout": 5, "sequence_id": 0, "binary_data_output": rng.random() < 0.5},
        "outputs": [{"name": rng.choice(ports).name, "parameters": wanted} for _ in range(2)],
    }
    return {"inputs": inputs, **dict(rng.sample(list(extras.items()), rng.randrange(4)))}, binary


def valid_request(rng, form, ports, rows):
    """Its JSON, and the binary tensors that follow. A model with maps has no valid request in `oip`."""
    ports, binary = rng.sample(ports, len(ports)), b""
    if form == "oip":
        request, binary = oip_request(rng, ports, rows)
    elif form == "plain":
        request = {"inputs": {port.name: plain_value(rng, port, rows) for port in ports}, "outputs": ["x"]}
    elif len(ports) == 1 and rng.random() < 0.5:
        request = {"instances": plain_value(rng, ports[0], rows)}
    else:
        columns = {port.name: np.atleast_1d(tensor(rng, port, rows)).tolist() for port in ports}
        instances = zip(*columns.values(), strict=False)
        request = {"instances": [dict(zip(columns, row, strict=True)) for row in instances]}
    if rng.random() < 0.3:
        request["unread"] = {"a": "text", "b": [1.5, {"c": None}], "d": [2, 3]}
    return json.dumps(request, ensure_ascii=rng.random() < 0.5).encode(), binary


def mutated(rng, text):
    start = rng.randrange(len(text) + 1)
    token = TOKEN.search(text, start)
    match rng.randrange(10):
        case 0:
            return text[:start]
        case 1:
            return text[:start] + rng.randbytes(1) + text[start + 1 :]
        case 2:
            return text[:start] + text[start + rng.randrange(1, 9) :]
        case 3:
            return text[: start + rng.randrange(40)] + text[start:]
        case 4:
            return text[:start] + rng.choice(WORDS) + text[start:]
        case _:
            return text[: token.start()] + rng.choice(WORDS) + text[token.end() :] if token else text


def damaged_request(rng, form, ports, rows):
    """A body and the length of its JSON."""
    if rng.random() < 0.05:
        noise = rng.choice([rng.randbytes(rng.randrange(33)), b"".join(rng.choices(WORDS, k=6))])
        return noise, rng.choice([None, 0, 0, 5, 2**62])
    text, binary = valid_request(rng, form, ports, rows)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        if binary and rng.random() < 0.3:
            binary = mutated(rng, binary)
        else:
            text = mutated(rng, text)
    return text + binary, len(text) if binary else None


def echo(codec, interface, body, json_length):
    """Whether the body was answered. Unlike `bytes`, an array has no spare byte to hide an over-read."""
    exact = memoryview(np.frombuffer(body, np.uint8).copy())
    try:
        inputs, names, _, form = codec.decode(interface.compiled, exact, json_length, private_bytes)
        if json_length == 0 and any(port.kind != "tensor" for port in interface.signature.inputs):
            return False  # a bare body is always one tensor, which the runtime then refuses
        outputs = {name: inputs.get(name) for name in names}
        pieces, length = codec.encode(interface.compiled, outputs, names, form, b"id", b"")
    except OpserveError:
        return False
    assert isinstance(json.loads(b"".join(pieces)[:length].decode()), dict)
    return True


@pytest.fixture(scope="module")
def interfaces():
    return [Interface("m", 1, Signature(ports, ports)) for ports in MODELS]


@pytest.mark.parametrize("form", CODECS)
def test_small_bodies(interfaces, form):
    rng, answered = random.Random(form), 0
    for interface in rng.choices(interfaces, k=ROUNDS):
        request = damaged_request(rng, form, interface.signature.inputs, rng.randrange(4))
        answered += echo(CODECS[form], interface, *request)
    assert ROUNDS / 10 < answered < ROUNDS / 2


@pytest.mark.parametrize("form", CODECS)
def test_bodies_that_are_read_without_the_gil(interfaces, form):
    rng, outcomes = random.Random(form), []
    while len(outcomes) < max(ROUNDS // 1000, 6):
        interface = rng.choice(interfaces)
        body, json_length = damaged_request(rng, form, interface.signature.inputs, 20_000)
        if len(body) > LARGE_BYTES:
            outcomes.append(echo(CODECS[form], interface, body, json_length))
    assert set(outcomes) == {True, False}
