"""Limits the server's memory for large bodies that are not yet decoded, and replies not yet read."""

from opserve.errors import Unavailable
from opserve.inference.request import Request

SMALL_BYTES = 64 << 10  # what needs no share: the limit on connections bounds it
_BODIES_IN_BUDGET = 4


class Budget:
    def __init__(self, max_body: int) -> None:
        self.free_bytes = max(_BODIES_IN_BUDGET * max_body, 64 << 20)

    def hold_body(self, request: Request, size: int) -> None:
        """`size` is all that has arrived so far."""
        if size - request.held_bytes > self.free_bytes:
            raise _overloaded()
        self._hold(request, size)

    def hold_reply(self, request: Request, size: int) -> None:
        """One reply may overdraw the budget, so that any single one can pass."""
        if size > SMALL_BYTES and self.free_bytes <= 0:
            raise _overloaded()
        self._hold(request, size)

    def release(self, request: Request) -> None:
        self._hold(request, 0)

    def _hold(self, request: Request, size: int) -> None:
        self.free_bytes -= size - request.held_bytes
        request.held_bytes = size


def _overloaded() -> Unavailable:
    return Unavailable(
        "Too many large requests or replies are under way; try again shortly.", code="overloaded"
    )
