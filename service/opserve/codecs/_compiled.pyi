"""Gives the types of the C++ module in service/native, which does the work that every request needs.

It runs mainly in the server, but also in the client and the workers. Every argument is positional.
"""

from collections.abc import Callable, Collection, Sequence
from mmap import mmap
from typing import Any, NewType

from opserve.codecs.interface import Interface
from opserve.codecs.signature import Port
from opserve.codecs.values import Array, Bytes, Values

_Compiled = NewType("_Compiled", object)
_Names = tuple[str, ...]
_Allocate = Callable[[int], Array] | None
_Decoded = tuple[Values, _Names, float | None, Any]
_Encoded = tuple[list[Bytes], int | None]

def compile_interface(interface: Interface, /) -> _Compiled: ...
def check_arrays(
    interface: _Compiled, inputs: Values, outputs: Sequence[str], /
) -> tuple[Values, _Names]: ...

# codec.py describes these.
def decode_oip(
    interface: _Compiled, body: Bytes, json_length: int | None, allocate: _Allocate, /
) -> _Decoded: ...
def decode_plain(
    interface: _Compiled, body: Bytes, json_length: int | None, allocate: _Allocate, /
) -> _Decoded: ...
def decode_predict(
    interface: _Compiled, body: Bytes, json_length: int | None, allocate: _Allocate, /
) -> _Decoded: ...
def encode_oip(
    interface: _Compiled, outputs: Values, names: _Names, form: Any, id: bytes, extra: bytes, /
) -> _Encoded: ...
def encode_plain(
    interface: _Compiled, outputs: Values, names: _Names, form: Any, id: bytes, extra: bytes, /
) -> _Encoded: ...
def encode_predict(
    interface: _Compiled, outputs: Values, names: _Names, form: Any, id: bytes, extra: bytes, /
) -> _Encoded: ...

# Single values, for the client.
def read_json_tensor(port: Port, text: bytes, /) -> Array: ...
def read_binary_tensor(port: Port, shape: Sequence[int], data: Bytes | bytearray, /) -> Array: ...
def write_json(value: Any, /) -> bytes: ...
def write_binary_tensor(array: Array, /) -> bytes: ...

# Batches.
def size_in_bytes(values: Values, /) -> int:
    """Roughly the memory that these values hold."""

def row_key(
    inputs: Values, batched: Collection[str], padded: Collection[str], length_class: int, /
) -> tuple[bytes | None, int]:
    """A key that requests must share to be merged, or None if this one runs alone, and its row count."""

def copy_rows(arrays: list[Array], memory: mmap, offset: int, /) -> None: ...
def cut_rows(outputs: Values, shared: Collection[str], start: int, stop: int, /) -> Values: ...
def count_stages(
    tables: tuple[Array, Array, Array, Array], stages: Sequence[Sequence[float]], turn: int, /
) -> None:
    """The tables are the buckets' bounds, their counts, the totals, and a ring of recent requests."""

# HTTP. A head is a list: the URL, and then each header's name and value. llhttp calls the first three.
def begin_head(head: list[bytes], /) -> None: ...
def add_url(head: list[bytes], piece: bytes, /) -> None: ...
def add_field(head: list[bytes], name: bytes, value: bytes, /) -> None: ...
def read_usual_head(
    head: list[bytes], parser: Any, limit: int, /
) -> tuple[str, str, dict[bytes, bytes]] | None:
    """The path, the query, and the values by lowercase name, of a POST that needs nothing from uvicorn."""

def is_safe_id(id: bytes, /) -> bool: ...
def reply_head(opening: bytes, pieces: list[Bytes], request_id: bytes, stages: Sequence[float], /) -> bytes:
    """`opening`, then Content-Length, X-Request-Id, Server-Timing and the empty line."""
