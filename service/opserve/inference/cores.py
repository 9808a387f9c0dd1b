"""Shares the machine's cores among the runs of all models. It runs in the server."""

import math
from dataclasses import dataclass
from typing import Protocol

from opserve.inference.busy_polling import BusyLoop

LIGHT_SECONDS = 3e-4  # a shorter run is over before it could have been given a turn
_MUCH_LONGER = 8
_PEAK_SECONDS = 0.005  # the gap between one caller's requests, which must not look like a free core


class User(Protocol):
    def advance(self, now: float) -> None:
        """A core may have become free."""

    def limit_helpers(self, each: int) -> None:
        """Its runs may keep only this many helper threads each."""


@dataclass(slots=True, eq=False)
class Claim:
    user: User
    cores: int
    started: float
    seconds: float  # expected


class Cores:
    """A run needs a core of its own. The cores that no run needs help those that are under way."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.conversions = 0  # large bodies that are being decoded or encoded
        self.busy_loop = BusyLoop(total)
        self._claims: list[Claim] = []
        self._claimed = 0
        self._waiting: dict[User, None] = {}  # in order
        self._peak, self._peak_until = 0, 0.0
        self._crowd_until = 0.0

    def turn_at(self, user: User, seconds: float, now: float, *, is_running: bool) -> float:
        """When a run of this length may start. If that is later, `user` also hears of each free core.

        A model with no run does not wait behind much longer ones, or one stuck model would stop all.
        """
        moment = -math.inf
        if self._claimed >= self.total:
            long = _MUCH_LONGER * seconds
            comparable = (claim.started + long for claim in self._claims if claim.seconds < long)
            moment = math.inf if is_running else max(comparable, default=-math.inf)
        if moment > now:
            self._waiting[user] = None
        else:
            self._waiting.pop(user, None)
        return moment

    def claim(self, user: User, cores: int, seconds: float, now: float) -> Claim:
        self._claims.append(claim := Claim(user, cores, now, seconds))
        self._claimed += cores
        if len(self._claims) > 1:
            each = self.helpers(0, now)
            for other in self._claims:
                if other.user is not user:
                    other.user.limit_helpers(each)
        return claim

    def release(self, claim: Claim, now: float) -> None:
        self._note_demand(0, now)
        self._claims.remove(claim)
        self._claimed -= claim.cores
        waiting, self._waiting = self._waiting, {}
        known = len(self._claims)
        for user in waiting:
            user.advance(now)
        for served in self._claims[known:]:  # if it wants yet another core, it goes to the back
            if served.user in self._waiting:
                self._waiting[served.user] = self._waiting.pop(served.user)

    def is_wanted_by_others(self, user: User | None) -> bool:
        return any(each is not user for each in self._waiting)

    def note_crowd(self, now: float) -> None:
        """Light runs claim nothing, but a crowd of them keeps the event loop's core busy."""
        self._crowd_until = now + _PEAK_SECONDS

    def helpers(self, unclaimed: int, now: float) -> int:
        """The helper threads for each run, if that many more runs than have claims want a core."""
        self._note_demand(unclaimed, now)
        return max(0, self.total // self._peak - 1)

    def _note_demand(self, unclaimed: int, now: float) -> None:
        others = len(self._waiting) + self.conversions + (now < self._crowd_until)
        demand = max(1, self._claimed + unclaimed + others)
        if demand >= self._peak or now > self._peak_until:
            self._peak, self._peak_until = demand, now + _PEAK_SECONDS
