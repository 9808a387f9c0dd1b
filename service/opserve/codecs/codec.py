"""Pairs a compiled decoder with an encoder for each request format. All formats share one set of checks.

The server uses them for requests, and a worker to read a model's `example` setting.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from opserve.codecs import _compiled
from opserve.codecs.values import Allocate, Bytes, Values


class Codec(NamedTuple):
    """Both functions take `Interface.compiled` first, and let go of the GIL for long work.

    `decode` then takes a body, the length of its JSON if binary tensors follow, and an Allocate. It gives the
    inputs, the names of the wanted outputs, a timeout if the body has one, and the form that the reply needs.

    `encode` takes outputs, their names, that form, the request's id, and more members for the reply, each
    after a comma. It gives the reply in pieces, and the length of its JSON if binary tensors follow.
    """

    decode: Callable[
        [Any, Bytes, int | None, Allocate | None], tuple[Values, tuple[str, ...], float | None, Any]
    ]
    encode: Callable[[Any, Values, tuple[str, ...], Any, bytes, bytes], tuple[list[Bytes], int | None]]


PLAIN = Codec(_compiled.decode_plain, _compiled.encode_plain)
OIP = Codec(_compiled.decode_oip, _compiled.encode_oip)
PREDICT = Codec(_compiled.decode_predict, _compiled.encode_predict)
