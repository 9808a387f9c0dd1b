"""Holds the requests that wait in the server for a run, grouped by what may be merged."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator

from opserve.inference.request import Request


class Queue:
    def __init__(self) -> None:
        self.groups: dict[Hashable, deque[Request]] = {}  # served in turn; none is empty
        self.count = 0
        self.size = 0
        self._turns = 0

    def __iter__(self) -> Iterator[Request]:
        return (request for group in self.groups.values() for request in group)

    def add(self, request: Request) -> None:
        if (group := self.groups.get(request.key)) is None:
            group = self.groups[request.key] = deque()
        group.append(request)
        request.queued = True
        self.count += 1
        self.size += request.size

    def remove(self, request: Request) -> None:
        group = self.groups[request.key]
        group.remove(request)
        if not group:
            del self.groups[request.key]
        request.queued = False
        self.count -= 1
        self.size -= request.size

    def in_order(self) -> Iterable[deque[Request]]:
        """The groups, from the one whose turn it is.

        Among many, two turns in three go to the longest wait. With equal turns, a group that needs more runs
        than the others, as long texts do, would fall far behind.
        """
        if len(self.groups) > 2 and self._turns % 3:
            return sorted(self.groups.values(), key=_waiting_since)
        return self.groups.values()

    def ahead_of(self, key: Hashable, most_rows: float) -> tuple[float, float]:
        """About how many requests and bytes go before a new one, which overtakes any with more rows."""
        own = [request.size for request in self.groups.get(key, ()) if request.rows <= most_rows]
        # While those are served, every other group gets as many turns.
        others = sum(min(len(group), len(own)) for other, group in self.groups.items() if other != key)
        return len(own) + others, sum(own) * (1 + others / (len(own) or 1))

    def draw(self, key: Hashable, rows: int, due: float, fresh: float | None) -> list[Request]:
        """A group's first request, and as many after it as fit in `rows` and can wait until `due`.

        With `fresh`, it draws from the newest end, and only those that began later than that.
        """
        group, self._turns = self.groups.pop(key), self._turns + 1
        end, pop = (0, group.popleft) if fresh is None else (-1, group.pop)
        first = pop()
        drawn, size, first.queued = [first], first.size, False
        rows -= first.rows
        while key is not None and group:
            request = group[end]
            if request.rows > rows or request.split or request.deadline < due:
                break
            if fresh is not None and request.began < fresh:
                break
            drawn.append(pop())
            rows -= request.rows
            size += request.size
            request.queued = False
        if group:
            self.groups[key] = group
        self.count -= len(drawn)
        self.size -= size
        return drawn

    def end_turn(self, key: Hashable) -> None:
        self._turns += 1
        if key in self.groups:
            self.groups[key] = self.groups.pop(key)


def _waiting_since(group: deque[Request]) -> float:
    """A large request would otherwise stay the oldest, and take most turns until it is done."""
    first = group[0]
    return first.split.last_turn if first.split else first.arrived
