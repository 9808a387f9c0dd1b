"""The compiled functions for batches, statistics and HTTP, against the plain Python that they stand for."""

import mmap
import re
from functools import partial
from types import SimpleNamespace

import httptools
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opserve.codecs import _compiled

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=2)
NUMBERS = arrays.arrays(np.int16, SHAPES, elements=st.integers(0, 9))
STRINGS = arrays.arrays(object, SHAPES, elements=st.sampled_from(["", "a", "aa"]))
SECONDS = st.floats(0, 10) | st.sampled_from([0.001, 0.1])


def plain_row_key(inputs, batched, padded, length_class):
    rows = {inputs[name].shape[:1] if name in inputs else () for name in batched}
    if len(rows) != 1 or rows <= {(), (0,)}:
        return None, 0
    key = [length_class]
    for name, array in inputs.items():
        free = 2 if length_class and name in padded else 1
        key.append((name, array.shape[free:] if name in batched else (array.shape, array.tolist())))
    return repr(key), rows.pop()[0]


@pytest.mark.parametrize("batched", [(), ("a",), ("a", "b")])
@pytest.mark.parametrize("padded", [(), ("a",)])
def test_requests_share_a_key_exactly_when_they_can_be_merged(batched, padded):
    rng, pairs = np.random.default_rng(0), set()
    for _ in range(1000):
        shapes = [tuple(rng.choice([0, 1, 1, 2, 2], rng.integers(3))) for _ in range(3)]
        inputs = {
            "a": np.zeros(shapes[0]),
            "b": np.array(rng.integers(2, size=shapes[1])).T,
            "c": np.array(rng.choice(["", "a", "aa"], shapes[2][:1]), object),
        }
        inputs.pop(rng.choice(["b", "c", "none"]), None)
        arguments = inputs, batched, padded, int(rng.integers(3))
        (key, rows), (expected, expected_rows) = _compiled.row_key(*arguments), plain_row_key(*arguments)
        assert (key is None, rows) == (expected is None, expected_rows)
        pairs.add((key, expected))
    assert len(pairs) == len({key for key, _ in pairs}) == len({expected for _, expected in pairs})


@pytest.mark.parametrize("other", [[np.zeros(1)], {1: 1.0}, np.zeros(2**20 + 1, np.uint8)])
def test_a_request_with_a_sequence_a_map_or_a_large_shared_input_runs_alone(other):
    assert _compiled.row_key({"a": np.zeros(1), "b": other}, ["a"], (), 0) == (None, 0)


@given(st.lists(NUMBERS | NUMBERS.map(np.transpose), max_size=4), st.integers(0, 9))
def test_copy_rows(parts, offset):
    expected = bytes(offset) + b"".join(part.tobytes() for part in parts) + b"\0"
    with mmap.mmap(-1, len(expected)) as memory:
        _compiled.copy_rows(parts, memory, offset)
        assert memory[:] == expected


@pytest.mark.parametrize(
    ("array", "offset"), [(np.ones(2), 1), (np.ones(1), 17), (np.ones(1), -1), (np.array(["a"], object), 0)]
)
def test_copy_rows_stays_inside_the_memory_and_copies_no_pointers(array, offset):
    with mmap.mmap(-1, 16) as memory:
        with pytest.raises((ValueError, IndexError)):
            _compiled.copy_rows([array], memory, offset)
        assert memory[:] == bytes(16)


@given((NUMBERS | STRINGS).map(np.atleast_1d), st.integers(0, 2), st.integers(0, 2))
def test_cut_rows(array, start, stop):
    own = _compiled.cut_rows(
        {"rows": array, "list": array.tolist(), "shared": array}, {"shared"}, start, stop
    )
    assert own["rows"].tolist() == own["list"] == array.tolist()[start:stop]
    assert own["shared"] is array


@given(st.lists(st.tuples(SECONDS, SECONDS), max_size=8))
def test_count_stages(requests):
    bounds = np.array([0.001, 0.1, 1])
    tables = bounds, np.zeros((2, 4), np.int64), np.zeros(2), np.zeros((3, 2))
    _, buckets, totals, recent = expected = [table.copy() for table in tables]
    for turn, stages in enumerate(requests):
        buckets[[0, 1], np.searchsorted(bounds, stages)] += 1
        totals += stages
        recent[turn % 3] = stages
    _compiled.count_stages(tables, requests[:2], 0)
    _compiled.count_stages(tables, requests[2:], 2)
    assert [table.tolist() for table in tables] == [table.tolist() for table in expected]


FIELDS = st.lists(
    st.tuples(st.text("aAzZ-", min_size=1, max_size=3), st.text("aZ@[ \t\xc9", max_size=3)), max_size=5
)


def usual_head(line, fields=(), limit=1000):
    """What is read of a request that llhttp gets byte by byte."""
    head, found = [b"left over"], []
    parser = httptools.HttpRequestParser(
        SimpleNamespace(
            on_message_begin=partial(_compiled.begin_head, head),
            on_url=partial(_compiled.add_url, head),
            on_header=partial(_compiled.add_field, head),
            on_headers_complete=lambda: found.append(_compiled.read_usual_head(head, parser, limit)),
        )
    )
    text = "".join([line, "\r\n", *(f"{name}: {value}\r\n" for name, value in fields), "\r\n"])
    for byte in text.encode("latin-1"):
        parser.feed_data(bytes([byte]))
    return found[0]


@given(FIELDS, st.integers(-1, 1))
def test_read_usual_head(fields, spare):
    fields = [("x", "x"), *((name, "x" + value) for name, value in fields)]
    size = len("/a?b=%20") + sum(len(name + value) for name, value in fields)
    headers = {name.lower().encode(): value.rstrip(" \t").encode("latin-1") for name, value in fields}
    expected = None if spare < 0 else ("/a", "b=%20", headers)
    assert usual_head("POST /a?b=%20 HTTP/1.1", fields, size + spare) == expected


@pytest.mark.parametrize(
    ("line", "field"),
    [
        ("GET /a HTTP/1.1", ("a", "b")),
        ("POST /a HTTP/1.0", ("Connection", "keep-alive")),
        ("POST /%61 HTTP/1.1", ("a", "b")),
        ("POST /a?b#c HTTP/1.1", ("a", "b")),
        ("POST /a HTTP/1.1", ("Connection", "close")),
        ("POST /a HTTP/1.1", ("Expect", "100-continue")),
        ("POST /a HTTP/1.1", ("Transfer-Encoding", "chunked")),
        ("POST /a HTTP/1.1", ("Upgrade", "h2c")),
    ],
)
def test_any_other_head_is_left_to_uvicorn(line, field):
    assert usual_head(line, [field]) is None


def test_is_safe_id():
    for text in (b"", b"a" * 128, b"a" * 129, *(b"a%cz" % byte for byte in range(256))):
        assert _compiled.is_safe_id(text) == bool(re.fullmatch(rb"[\w.:=@/+-]{1,128}", text))


@settings(max_examples=100)
@given(st.lists(st.binary() | st.binary().map(memoryview)), st.tuples(*[st.integers(0, 10**10)] * 4))
def test_reply_head(pieces, microseconds):
    head = _compiled.reply_head(b"opening\r\n", pieces, b"r1", [count / 1e6 for count in microseconds])
    assert head == (
        b"opening\r\ncontent-length: %d\r\nx-request-id: r1\r\n"
        b"server-timing: decode;dur=%.3f, queue;dur=%.3f, run;dur=%.3f, encode;dur=%.3f\r\n\r\n"
    ) % (sum(map(len, pieces)), *(count / 1000 for count in microseconds))
