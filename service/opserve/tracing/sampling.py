"""Decides which requests are traced, as the OTEL_* variables ask.

The SDK's own samplers need a parsed context, which would cost an unsampled request more than its run.
"""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from random import random
from typing import NamedTuple

_TRACEPARENT = re.compile(
    rb"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{16}([0-9a-f]{16})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)
_FLAG_AT, _EVEN_DIGITS = 54, {b"0", b"2", b"4", b"6", b"8", b"a", b"c", b"e"}
_DEFAULT = "parentbased_always_on"

log = logging.getLogger(__name__)


class Trace(NamedTuple):
    """What a sampled request brought."""

    name: str
    parent: bytes
    state: bytes


def is_wanted() -> bool:
    """A collector or an exporter has to be named, so that nothing is ever sent unasked."""
    named = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")
    is_off = variable("OTEL_SDK_DISABLED") == "true" or variable("OTEL_TRACES_EXPORTER") == "none"
    return any(map(variable, named)) and not is_off


def variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


class Sampler:
    def __init__(self) -> None:
        name = variable("OTEL_TRACES_SAMPLER") or _DEFAULT
        shares = {"always_on": 1.0, "always_off": 0.0, "traceidratio": _ratio()}
        if name.removeprefix("parentbased_") not in shares:
            log.warning("OTEL_TRACES_SAMPLER=%s is not supported, so %s is used.", name, _DEFAULT)
            name = _DEFAULT
        self._follows_parent = name.startswith("parentbased_")
        self._share = shares[name.removeprefix("parentbased_")]

    def begin(self, headers: Mapping[bytes, bytes], name: str) -> Trace | None:
        if (parent := headers.get(b"traceparent")) is not None:
            if self._follows_parent and parent[_FLAG_AT : _FLAG_AT + 1] in _EVEN_DIGITS:  # "not sampled"
                return None
            if found := _TRACEPARENT.match(parent):
                # By the trace's id, so that all services with this ratio choose the same traces.
                is_sampled = self._follows_parent or int(found[1], 16) < self._share * 2**64
                return Trace(name, parent, headers.get(b"tracestate", b"")) if is_sampled else None
        return Trace(name, b"", b"") if random() < self._share else None


def _ratio() -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (ratio := float(variable("OTEL_TRACES_SAMPLER_ARG") or 1)) <= 1:
            return ratio
    log.warning("OTEL_TRACES_SAMPLER_ARG is not a number from 0 to 1, so 1 is used.")
    return 1.0
