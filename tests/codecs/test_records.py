"""Records in the compiled codec, against Python's own reading of the same JSON."""

import contextlib
import json
import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opserve.codecs.codec import PLAIN, PREDICT
from opserve.codecs.interface import Interface
from opserve.codecs.signature import Port, Signature
from opserve.errors import BadRequest, TooLarge

INPUTS = (
    Port("X", "FP32", (None, 2)),
    Port("home_town", "BYTES", (None, 1)),
    Port("n", "INT64", (None,)),
    Port("extra", "FP16", (None, 2), optional=True),
)
OUTPUTS = (Port("y", "FP32", (None, 1)), Port("classes", "INT64", (2,)))
GOOD = {"a": 1, "2nd": 2.5, "home town": "Zürich", "n": 2**62}


def interface(**fill):
    signature = Signature(INPUTS, OUTPUTS)
    shared = frozenset(["classes"])
    return Interface(
        "m", 1, signature, columns={"X": ["a", "_2nd"]}, fill=fill, shared_outputs=shared
    ).compiled


def decode(records, codec=PLAIN, **fill):
    body = json.dumps({"records" if codec is PLAIN else "instances": records}).encode()
    return codec.decode(interface(**fill), body, None, None)


@pytest.mark.parametrize("codec", [PLAIN, PREDICT])
@pytest.mark.parametrize("count", [1, 20_000])
def test_fields_in_any_order_and_spelling(codec, count):
    rng, records = random.Random(0), []
    for _ in range(count):
        record = {
            "a": rng.choice([None, True, rng.uniform(-9, 9)]),
            rng.choice(["2nd", "_2nd"]): rng.choice([None, -3]),
            "home town": rng.choice(['a,"}', "é", "", None, float("nan")]),
            "other": rng.choice([{"a": [{"n": "}"}]}, [1, [2]], "x"]),
        } | rng.choice([{}, {"n": rng.randrange(-(2**63), 2**63)}])
        records.append(dict(rng.sample(list(record.items()), len(record))))
    inputs = decode(records, codec, n=7, home_town="?", _2nd=0.5)[0]
    assert list(inputs) == ["X", "home_town", "n"]
    rows = [[each["a"], each.get("2nd") or each.get("_2nd") or 0.5] for each in records]
    assert_array_equal(inputs["X"], np.array(rows, np.float32))
    towns = [each["home town"] for each in records]
    assert inputs["home_town"].tolist() == [[town if isinstance(town, str) else "?"] for town in towns]
    assert inputs["n"].tolist() == [each.get("n", 7) for each in records]


def test_the_reply_has_a_record_for_each_and_lists_what_was_ignored():
    _, names, _, form = decode([GOOD | {"id": 1}, GOOD | {'"é': 2, "X": 0}])
    outputs = {"y": np.float32([[1], [2]]), "classes": np.int64([8, 9])}
    reply = json.loads(b"".join(PLAIN.encode(interface(), outputs, names, form, b"", b"")[0]))
    assert reply["records"] == [{"y": 1, "classes": [8, 9]}, {"y": 2, "classes": [8, 9]}]
    assert reply["ignored"] == ["id", '"é', "X"]
    with pytest.raises(BadRequest, match="'y' has 1 rows"):
        PLAIN.encode(interface(), outputs | {"y": np.float32([[1]])}, names, form, b"", b"")


def test_a_matrix_may_still_come_as_rows():
    assert decode([{"X": [1, 2], "home_town": "", "n": 0}])[0]["X"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("third", "message"),
    [
        (GOOD | {"n": None}, "Record 2: field 'n' is null, which INT64 cannot hold"),
        (GOOD | {"home town": float("nan")}, "Record 2: field 'home_town' is null"),
        (
            {"a": 1, "2nd": 2, "home twon": "", "n": 1},
            "Record 2: field 'home_town' is absent; is 'home twon'",
        ),
        ({"a": 1, "home town": "", "n": 1}, "Record 2: field '_2nd' is absent; add it"),
        (GOOD | {"2nd": "x"}, "Record 2: field '_2nd' .FP32. holds \"x\", which is not a number"),
        (GOOD | {"n": 1.5}, "Record 2: field 'n' .INT64. holds 1.5"),
        (GOOD | {"a": [1]}, "Record 2: field 'a' must have the shape of the first"),
        (GOOD | {"a": {}}, "Record 2: field 'a' .FP32. must be a value"),
        (GOOD | {"home town": "\ud800"}, "Record 2: field 'home_town' .BYTES. is not valid"),
        (GOOD | {"home_town": ""}, "Record 2: field 'home_town' is given as both"),
        (GOOD | {"extra": [1, 2]}, "Record 0: field 'extra' has no value; give it in all or in none"),
        (3, "Record 2 must be an object"),
    ],
)
def test_an_error_names_the_record_and_the_field(third, message):
    with pytest.raises(BadRequest, match=message):
        decode([GOOD, GOOD, third, GOOD])


def test_a_half_float_that_is_too_large_is_found():
    with pytest.raises(BadRequest, match=r"Record 1: field 'extra' .* out of range"):
        decode([GOOD | {"extra": [1, 2]}, GOOD | {"extra": [1, 1e6]}])


@pytest.mark.parametrize("records", [{}, [1], [[1]], "a", None])
def test_records_must_be_a_list_of_objects(records):
    with pytest.raises(BadRequest, match="list of objects"):
        decode(records)


def test_there_may_be_more_records_than_the_limit_on_other_json():
    assert len(decode([GOOD | {"note": {"k": "v" * 20}}] * 150_000)[0]["n"]) == 150_000


def test_a_short_body_cannot_take_much_memory():
    with pytest.raises(TooLarge, match="to be filled"):
        decode([{}] * 10_000, a=0, _2nd=0, home_town="", n=0, extra=[0] * 2000)
    with pytest.raises(TooLarge, match="10,000 fields"):
        decode([GOOD | {str(number): 0} for number in range(10_001)])


def test_damaged_bodies_are_read_or_refused():
    """It matters most under ASan."""
    rng, compiled = random.Random(0), interface(n=1)
    whole = json.dumps({"records": [GOOD | {"o": [{"k": "\n"}], "extra": [1, 2]}] * 3}).encode()
    read = 0
    for _ in range(int(os.environ.get("OPSERVE_FUZZ_ROUNDS", 2000))):
        body = bytearray(whole[: rng.choice([None, None, rng.randrange(len(whole))])] or b" ")
        at = rng.randrange(len(body))
        body[at : at + rng.randrange(3)] = bytes(rng.choices(b'{}[]",:\\ 0-.n\xff', k=rng.randrange(3)))
        with contextlib.suppress(BadRequest):
            inputs = PLAIN.decode(compiled, bytes(body), None, None)[0]
            assert len({len(array) for array in inputs.values()}) == 1
            read += 1
    assert read > 20
