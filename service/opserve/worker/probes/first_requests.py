"""Decides in a worker, from real requests, the verdict that made-up input could not."""

import threading
from collections.abc import Hashable
from dataclasses import replace

from opserve.codecs._compiled import size_in_bytes
from opserve.codecs.values import Values
from opserve.ipc.merging import Verdict, merge_key
from opserve.worker.probes.padding import PaddingProbe
from opserve.worker.probes.rows import decide
from opserve.worker.probes.solos import KEPT_REQUEST_BYTES, same_rows, successes
from opserve.worker.session import Session

_REQUESTS_TO_DECIDE = 3
_KEPT_GROUPS = 16


class FirstRequests:
    """They are served singly while the verdict is pending. Instances share one."""

    def __init__(self, session: Session, verdict: Verdict, padding: PaddingProbe) -> None:
        self._session = session
        self._verdict = verdict
        self._padding = padding
        self._groups: dict[Hashable, list[Values]] = {}
        self._lock = threading.Lock()

    def keep(self, inputs: Values) -> list[Values] | None:
        """Gives the requests to decide from, once there are enough that could be merged."""
        key, rows, _ = merge_key(self._verdict, inputs)
        with self._lock:
            if not rows or not self._verdict.pending or size_in_bytes(inputs) > KEPT_REQUEST_BYTES:
                return None
            group = self._groups[key] = self._groups.pop(key, [])
            if not any(same_rows(self._verdict, inputs, kept) for kept in group):
                group.append({name: array.copy() for name, array in inputs.items()})
            if len(self._groups) > _KEPT_GROUPS:
                del self._groups[next(iter(self._groups))]
            if len(group) < _REQUESTS_TO_DECIDE:
                return None
            self._verdict = replace(self._verdict, pending=False)
            self._groups.clear()
            return group

    def decide(self, requests: list[Values]) -> Verdict:
        verdict = decide(self._session, self._verdict, list(successes(self._session, requests)))
        return self._padding.run(verdict, requests)
