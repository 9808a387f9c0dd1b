"""DecodeImage on files that Pillow cannot write, and so are made here from their bytes."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from support.op_specs import one_node

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
BYTE, ASCII, SHORT, LONG, RATIONAL, UNDEFINED, FLOAT = 1, 2, 3, 4, 5, 7, 11
MAKE, ORIENTATION, X_RESOLUTION, RESOLUTION_UNIT, EXIF_PART, GPS_PART = 271, 274, 282, 296, 34665, 34853
TURNED = (ORIENTATION, SHORT, 1, b"\6")


@pytest.fixture(scope="module")
def decode(ops_server):
    ops_server.upload("odd", one_node("DecodeImage", {"x": ("BYTES", ["N"])}, height=4, width=6))
    return lambda data: np.array(ops_server.infer("odd", {"x": [base64.b64encode(data).decode()]})["y"][0])


def exif(*entries):
    """Each entry is a tag, a type, a count, and up to four bytes of value."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in sorted(entries))
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def photo(pixels, kind, tags):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, exif=tags, quality=100, subsampling=0)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("tag", [MAKE, X_RESOLUTION, EXIF_PART, GPS_PART])
def test_a_tag_of_any_wrong_type_does_not_matter(decode, kind, tag):
    for mistyped in [(BYTE, 1), (ASCII, 2), (SHORT, 2), (LONG, 1), (RATIONAL, 1), (UNDEFINED, 4), (FLOAT, 1)]:
        tags = exif(TURNED, (RESOLUTION_UNIT, SHORT, 1, b"\2"), (tag, *mistyped, b"\x08"))
        assert_allclose(decode(photo(np.rot90(PIXELS), kind, tags)), PIXELS, atol=5, err_msg=str(mistyped))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "tags",
    [
        b"Exif\0\0nonsense",
        exif(TURNED)[:12],
        exif((ORIENTATION, ASCII, 3, b"up")),
        exif((*TURNED[:3], b"\x09")),
    ],
    ids=["nonsense", "cut short", "a word", "out of range"],
)
def test_a_photo_whose_orientation_cannot_be_read_stays_as_it_is(decode, kind, tags):
    assert_allclose(decode(photo(PIXELS, kind, tags)), PIXELS, atol=5)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(4, PIXELS[::-1]), (5, PIXELS.swapaxes(0, 1)), (7, PIXELS[::-1, ::-1].swapaxes(0, 1))],
)
def test_mirrored_photos_whose_orientation_is_too_wide_an_integer(decode, orientation, stored):
    assert_allclose(decode(photo(stored, "PNG", exif((ORIENTATION, LONG, 1, bytes([orientation]))))), PIXELS)


@pytest.mark.parametrize("tag", [(BYTE, 1, b"\3"), (UNDEFINED, 1, b"\3"), (ASCII, 2, b"3")])
def test_an_orientation_of_the_wrong_type_still_turns(decode, tag):
    assert_allclose(decode(photo(PIXELS[::-1, ::-1], "JPEG", exif((ORIENTATION, *tag)))), PIXELS, atol=5)


def png(samples, bits, key=None):
    """From an array of [height, width, channels]."""
    height, width, channels = samples.shape
    digits = np.unpackbits(samples.astype(">u2").view(np.uint8)).reshape(height, -1, 16)[..., -bits:]
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in digits)
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[channels]),
        *([] if key is None else [b"tRNS" + key.astype(">u2").tobytes()]),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def over_white(colour, alpha):
    return np.broadcast_to(255 * (colour * alpha + 1 - alpha), (4, 6, 3))


@pytest.mark.parametrize("channels", [2, 4], ids=["grey", "colour"])
def test_16_bits_with_an_alpha_channel(decode, channels):
    samples = np.random.default_rng(1).integers(0, 65536, (4, 6, channels))
    expected = over_white(samples[..., :-1] / 65535, samples[..., -1:] / 65535)
    assert_allclose(decode(png(samples, 16)), expected, atol=2)


@pytest.mark.parametrize(("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
@pytest.mark.parametrize("key", [0, 0x1211])
def test_exactly_the_transparent_colour_becomes_white(decode, bits, channels, key):
    most = 2**bits - 1
    samples, key = (
        np.random.default_rng(2).integers(0, most + 1, (4, 6, channels)),
        np.full(channels, key & most),
    )
    samples[0, :3] = key, key ^ 1, key << 8 & most  # the last two share a byte with it
    expected = over_white(samples / most, (samples != key).any(axis=2, keepdims=True))
    assert_allclose(decode(png(samples, bits, key)), expected, atol=1)
