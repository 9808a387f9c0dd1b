"""Expands requests and compresses replies in the server, with gzip or deflate. zlib releases the GIL."""

import zlib

from opserve.codecs.values import Bytes
from opserve.errors import BadRequest, TooLarge

_WINDOW_BITS = {"gzip": 31, "deflate": 15}
MAX_COMPRESSED_REPLY = 32 << 20  # tritonclient refuses to expand more


def request_encoding(content_encoding: bytes) -> str | None:
    encoding = content_encoding.decode("latin-1").strip().lower()
    if encoding in ("", "identity"):
        return None
    if encoding not in _WINDOW_BITS:
        raise BadRequest(f"Content-Encoding {encoding[:40]!r} is not supported; use gzip or deflate.")
    return encoding


def reply_encoding(accept_encoding: bytes) -> str | None:
    """None unless the client names exactly one. Libraries send a list unasked, and tensors shrink little."""
    encoding = accept_encoding.decode("latin-1").strip().lower()
    return encoding if encoding in _WINDOW_BITS else None


def compress(pieces: list[Bytes], encoding: str) -> list[Bytes]:
    packer = zlib.compressobj(level=1, wbits=_WINDOW_BITS[encoding])
    return [*filter(None, map(packer.compress, pieces)), packer.flush()]


def decompress(body: Bytes, encoding: str, limit: int) -> bytes:
    # The size is measured first, in steps, so a body that expands past the limit never takes that memory.
    expander = zlib.decompressobj(_WINDOW_BITS[encoding])
    size = 0
    try:
        for start in range(0, len(body), 4096):
            size += len(expander.decompress(body[start : start + 4096]))
            if size > limit:
                raise TooLarge(
                    f"The body expands to more than {limit >> 20} MiB; "
                    "split the request or raise --max-body-mb."
                )
            if expander.eof:
                break
        return zlib.decompress(body, _WINDOW_BITS[encoding], size or 1)
    except zlib.error:
        raise BadRequest(
            f"The body is not a whole {encoding} stream; check it against its Content-Encoding."
        ) from None
