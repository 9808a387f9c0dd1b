"""Keeps what is known of traced requests, and has a thread of its own turn that into spans and send them.

A request only appends to a queue. When the thread falls behind, or the collector is away, traces are lost.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opserve.extras import need
from opserve.tracing.sampling import Sampler, Trace, is_wanted

if TYPE_CHECKING:
    from opserve.inference.request import Request, Run

_MOST_WAITING = 2048
_PAUSE_SECONDS = 0.5
_PROFILE_SECONDS = 3  # that a trace waits for the profile of its run, which a worker reads in its spare time
_TIME_SHARE = 0.05  # of a core. The thread holds the GIL while it works, so callers pay for this
_WARNING_SECONDS = 60
_LAST_SECONDS = 2  # that a server which is stopping waits for the collector

log = logging.getLogger(__name__)


class Finished(NamedTuple):
    trace: Trace
    model: str
    version: int | None
    request_id: bytes
    outcome: str  # "success", "cancelled" or an error's code
    began: float  # on the monotonic clock
    ended: float
    stages: Sequence[float]
    run: "Run | None"


Export = Callable[[Callable[[], Finished | None]], bool]  # takes a few, sends them, and says if it took any


class Tracer:
    def __init__(self, export: Export) -> None:
        self.begin = Sampler().begin
        self._export = export
        self._waiting: deque[Finished] = deque()
        self._lost = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="traces", daemon=True)
        self._thread.start()

    def end(self, request: "Request", outcome: str, now: float) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            self._lost += 1
        elif trace := request.trace:
            number = request.version.number if request.version else request.number
            began, model = request.began or now, request.model[:200]
            self._waiting.append(
                Finished(trace, model, number, request.id, outcome, began, now, request.stages, request.run)
            )

    def close(self) -> None:
        """Blocks."""
        self._closed.set()
        self._thread.join(_LAST_SECONDS)

    def _work(self) -> None:
        pause, warn_at = _PAUSE_SECONDS, 0.0
        while not self._closed.wait(pause) or self._waiting:
            before = time.thread_time()
            try:
                took_any = self._export(self._take)
            except Exception:
                took_any = False
                log.exception("Traces could not be sent.")
            pause = max(
                (time.thread_time() - before) / _TIME_SHARE,
                0 if took_any and self._waiting else _PAUSE_SECONDS,
            )
            if self._lost and time.monotonic() >= warn_at:
                log.warning(
                    "%d traces were dropped; check the collector, or sample fewer with OTEL_TRACES_SAMPLER.",
                    self._lost,
                )
                self._lost, warn_at = 0, time.monotonic() + _WARNING_SECONDS

    def _take(self) -> Finished | None:
        if not self._waiting:
            return None
        first = self._waiting[0]
        lacks_profile = first.run and first.run.is_sampled and not first.run.profile
        if lacks_profile and time.monotonic() < first.ended + _PROFILE_SECONDS and not self._closed.is_set():
            return None
        return self._waiting.popleft()


def start_tracer(replica: str) -> Tracer | None:
    """A cluster may give the variables to every pod, so a server that cannot follow them still starts."""
    if not is_wanted():
        return None
    try:
        need("opentelemetry.sdk.trace", "otel", "Tracing")
        from opserve.tracing.spans import SpanExport

        return Tracer(SpanExport(replica))
    except Exception as error:  # the SDK's errors have no common base
        log.warning("No traces are sent. %s", error)
        return None
