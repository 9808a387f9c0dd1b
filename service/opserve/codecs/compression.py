"""Expands requests and compresses replies in the server, with gzip or deflate. zlib releases the GIL."""

import functools
import re
import zlib
from collections.abc import Iterator

from opserve.codecs.values import LARGE_BYTES, Bytes, private_bytes
from opserve.errors import BadRequest, TooLarge

MAX_COMPRESSED_REPLY = 32 << 20  # tritonclient refuses to expand more
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_ALIASES = {"x-gzip": "gzip"}
_STEP_BYTES = 32 << 10  # zlib copies the input that it has not used, at every piece and every member
_WEIGHT = re.compile(r"\s*q=([01](?:\.[0-9]*)?)\s*")
# Python's libraries and curl, and so Triton's clients, send a bare `gzip` only when they are told to.
_ASKS_ON_PURPOSE = re.compile(rb"python|curl", re.IGNORECASE)


def request_encoding(content_encoding: bytes) -> str | None:
    listed = content_encoding.decode("latin-1").lower()
    names = [name for item in listed.split(",") if (name := _name(item)) not in ("", "identity")]
    if len(names) > 1 or not _WINDOW_BITS.keys() >= set(names):
        raise BadRequest(f"Content-Encoding {listed[:40]!r} is not supported; use gzip or deflate, once.")
    return names[0] if names else None


@functools.lru_cache(64)  # a server has few kinds of client
def reply_encoding(accept_encoding: bytes, user_agent: bytes) -> str | None:
    """None unless somebody chose it: tensors take longer to compress than a local network to carry them.

    Most libraries send a list unasked. Those of Go, Android and Dart send a bare `gzip`.
    """
    listed = accept_encoding.decode("latin-1").strip().lower()
    if listed == "gzip":
        return "gzip" if _ASKS_ON_PURPOSE.search(user_agent) else None
    weights = dict(_weighted(item) for item in listed.split(",") if item.strip())
    others = weights.get("*", 0)
    best = max(_WINDOW_BITS, key=lambda name: weights.get(name, others))
    is_only_one = [name for name, weight in weights.items() if weight] == [best]
    refuses_plain = weights.get("identity", weights.get("*")) == 0
    return best if is_only_one or (refuses_plain and weights.get(best, others)) else None


def compress(pieces: list[Bytes], encoding: str) -> list[Bytes]:
    packer = zlib.compressobj(level=1, wbits=_WINDOW_BITS[encoding])
    return [*filter(None, map(packer.compress, pieces)), packer.flush()]


def decompress(body: Bytes, encoding: str, limit: int) -> Bytes:
    # The size is measured first, so a body that expands past the limit never takes that memory.
    size, piece = 0, b""
    for piece in _expand_whole(body, encoding):
        if (size := size + len(piece)) > limit:
            raise TooLarge(
                f"The body expands to more than {limit >> 20} MiB; split the request or raise --max-body-mb."
            )
    if len(piece) == size:
        return piece
    expanded, filled = private_bytes(size).data, 0
    for piece in _expand_whole(body, encoding):
        expanded[filled : filled + len(piece)] = piece
        filled += len(piece)
    return expanded


class Expander:
    """Takes a body in chunks, and gives it back in pieces of bounded size. It may have several members."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._member: zlib._Decompress | None = None

    def feed(self, chunk: Bytes) -> Iterator[bytes]:
        try:
            for start in range(0, len(chunk), _STEP_BYTES):
                yield from self._expand(bytes(chunk[start : start + _STEP_BYTES]))
        except zlib.error:
            raise self._damaged() from None

    def finish(self) -> None:
        if not (self._member and self._member.eof):
            raise self._damaged()

    def _expand(self, data: bytes) -> Iterator[bytes]:
        member, piece = self._member, b""
        while data or piece:  # output may be left over when the input is used up
            if member is None:
                member = self._member = zlib.decompressobj(self._window_bits(data[0]))
            elif member.eof:
                if not (data := data.lstrip(b"\0")):  # padding, which gzip allows too
                    return
                member = self._member = zlib.decompressobj(_WINDOW_BITS[self._encoding])
            if piece := member.decompress(data, LARGE_BYTES):
                yield piece
            data = member.unused_data if member.eof else member.unconsumed_tail

    def _window_bits(self, first_byte: int) -> int:
        """Some clients, such as .NET's, leave out deflate's zlib header, whose first four bits are 8."""
        is_bare = self._encoding == "deflate" and first_byte & 15 != 8
        return -zlib.MAX_WBITS if is_bare else _WINDOW_BITS[self._encoding]

    def _damaged(self) -> BadRequest:
        return BadRequest(
            f"The body is not a whole {self._encoding} stream; check it against its Content-Encoding."
        )


def _expand_whole(body: Bytes, encoding: str) -> Iterator[bytes]:
    expander = Expander(encoding)
    yield from expander.feed(body)
    expander.finish()


def _name(text: str) -> str:
    return _ALIASES.get(name := text.strip(), name)


def _weighted(item: str) -> tuple[str, float]:
    name, _, parameter = item.partition(";")
    weight = _WEIGHT.fullmatch(parameter)
    return _name(name), float(weight[1]) if weight else 1
