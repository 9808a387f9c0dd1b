"""Decides who gets memory, and which versions are unloaded for it. It is part of the server's pure policy.

A worker starts only once there is room for its peak. Whatever a worker holds comes free in the end, so a job
waits its turn, and is refused only if it would not fit alone.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

FILL = 0.9  # of the limit; the rest is for what requests take before that is noticed
PATIENCE_SECONDS = 2  # that a job waits for a busy version to fall idle, and that such a version stays


class Use(IntEnum):
    """What a worker is doing, in the order in which its memory is counted on."""

    ENDING = auto()
    IDLE = auto()
    DRAINING = auto()
    BUSY = auto()
    WORKING = auto()  # on a load or another job, which is left to finish


@dataclass(frozen=True)
class Holder:
    size: int
    use: Use
    since: float
    version: int | None = None  # the id of the one that it serves
    last_used: float = -math.inf


@dataclass(frozen=True)
class Waiter:
    id: int
    least: int
    expected: int
    since: float
    is_load: bool = True
    is_preload: bool = False  # nobody has asked for the version yet


@dataclass(frozen=True)
class MemoryStatus:
    limit: int
    base: int  # the server and the fork server
    buffers: int
    holders: Sequence[Holder]
    waiters: Sequence[Waiter]


@dataclass(frozen=True)
class Grant:
    waiter: int
    size: int


@dataclass(frozen=True)
class Refuse:
    waiter: int


@dataclass(frozen=True)
class Unload:
    version: int


@dataclass(frozen=True)
class EndPreloading:
    """Memory is full, so the models that are left load on first use."""


Step = Grant | Refuse | Unload | EndPreloading


def next_steps(memory: MemoryStatus, now: float) -> Sequence[Step]:
    capacity = memory.limit - memory.base
    if hopeless := [Refuse(waiter.id) for waiter in memory.waiters if waiter.least > capacity]:
        return hopeless
    total = memory.base + memory.buffers + sum(holder.size for holder in memory.holders)
    excess = total - int(FILL * memory.limit)
    if first := min(memory.waiters, key=_turn, default=None):
        size = min(first.expected, capacity)
        if excess + size <= 0 or not memory.holders:
            return [Grant(first.id, size)]
        if first.is_preload:
            if excess > 0 or all(holder.use in (Use.IDLE, Use.BUSY) for holder in memory.holders):
                return [EndPreloading()]
        elif unloads := _make_room(memory.holders, excess + size, first.since, now):
            return unloads
    return _relieve(memory.holders, excess, is_over_limit=total > memory.limit)


def _turn(waiter: Waiter) -> tuple[bool, bool, float]:
    """Loads go in order, or small ones would starve a large one.

    Other jobs go first, the smallest before the rest: a build holds memory while it waits for a copy.
    """
    return waiter.is_preload, waiter.is_load, waiter.since if waiter.is_load else waiter.expected


def _make_room(holders: Sequence[Holder], missing: int, since: float, now: float) -> list[Unload]:
    """Unloads nothing until that would be enough. A version that is never idle has to take turns."""
    since = max([since, *(holder.since for holder in holders if holder.use is Use.WORKING)])
    available = [
        holder
        for holder in holders
        if holder.use < Use.BUSY
        or (holder.use is Use.BUSY and now >= max(since, holder.since) + PATIENCE_SECONDS)
    ]
    is_enough = len(available) == len(holders) or sum(holder.size for holder in available) >= missing
    return _unload(available, missing) if is_enough else []


def _relieve(holders: Sequence[Holder], excess: int, *, is_over_limit: bool) -> list[Unload]:
    """For workers that have grown. The version last used stays if it can, as it would only load again."""
    serving = (holder for holder in holders if holder.version is not None)
    last = max(serving, key=lambda holder: (holder.use, holder.last_used), default=None)
    if is_over_limit:
        available = (h for h in holders if h.use <= Use.BUSY and (h is not last or h.use is Use.IDLE))
    else:
        available = (h for h in holders if h.use < Use.BUSY and h is not last)
    return _unload(available, excess)


def _unload(available: Iterable[Holder], missing: int) -> list[Unload]:
    """The least recently used versions, for what the workers that are ending will not free."""
    unloads = []
    for holder in sorted(available, key=lambda holder: (holder.use, holder.last_used)):
        if missing <= 0:
            break
        missing -= holder.size
        if holder.version is not None:
            unloads.append(Unload(holder.version))
    return unloads
