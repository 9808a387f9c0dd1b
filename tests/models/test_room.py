"""The pure policy for memory: who gets room, and which versions are unloaded for it."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from opserve.models.room import (
    FILL,
    PATIENCE_SECONDS,
    EndPreloading,
    Grant,
    Holder,
    MemoryStatus,
    Refuse,
    Unload,
    Use,
    Waiter,
    next_steps,
)

LIMIT, BASE = 1000, 100  # so workers may fill 800


def steps(holders, *waiters, now=0):
    return next_steps(MemoryStatus(LIMIT, BASE, 0, holders, waiters), now)


def serving(version, size, use=Use.IDLE):
    """The higher its number, the more recently it was used."""
    return Holder(size, use, since=0, version=version, last_used=version)


def load(size, id=1, **fields):
    return Waiter(id, size // 2, size, since=id / 1000, **fields)


def test_the_least_recently_used_go_and_no_more_than_needed():
    holders = [serving(version, 200) for version in (3, 1, 4, 2)]
    assert steps(holders, load(300)) == [Unload(1), Unload(2)]
    assert steps(holders[:2], load(300)) == [Grant(1, 300)]


def test_memory_that_is_on_its_way_back_is_waited_for():
    assert steps([Holder(400, Use.ENDING, 0), serving(1, 400)], load(300)) == []


def test_a_drain_that_takes_long_does_not_hold_up_a_load():
    assert steps([Holder(400, Use.DRAINING, 0), serving(1, 400)], load(300)) == [Unload(1)]


def test_a_busy_version_is_waited_for_and_then_takes_turns():
    holders = [serving(1, 600, Use.BUSY), serving(2, 100)]
    assert steps(holders, load(400)) == []
    assert steps(holders, load(400), now=PATIENCE_SECONDS + 1) == [Unload(2), Unload(1)]


def test_only_what_would_not_fit_alone_is_refused():
    assert steps([serving(1, 100)], Waiter(1, 901, 2000, 0)) == [Refuse(1)]
    assert steps([serving(1, 100)], Waiter(1, 900, 2000, 0)) == [Unload(1)]
    assert steps([], Waiter(1, 900, 2000, 0)) == [Grant(1, 900)]


def test_a_small_load_does_not_overtake_a_large_one_but_a_copy_does():
    working = [Holder(500, Use.WORKING, 0)]
    assert steps(working, load(600), load(10, id=2)) == []
    assert steps(working, load(600), load(10, id=2, is_load=False)) == [Grant(2, 10)]


def test_a_preload_unloads_nothing():
    assert steps([serving(1, 600)], load(300, is_preload=True)) == [EndPreloading()]
    assert steps([Holder(600, Use.WORKING, 0)], load(300, is_preload=True)) == []
    outgrowing = [serving(1, 100), serving(2, 100), Holder(650, Use.WORKING, 0)]
    assert steps(outgrowing, load(300, is_preload=True)) == [EndPreloading()]


def test_growth_unloads_idle_versions_and_busy_ones_only_beyond_the_limit():
    assert steps([serving(1, 100), serving(2, 100), serving(3, 650, Use.BUSY)]) == [Unload(1)]
    assert steps([serving(1, 850)]) == []
    assert steps([serving(1, 950)]) == [Unload(1)]
    assert steps([serving(1, 400, Use.BUSY), serving(2, 450, Use.BUSY)]) == []
    assert steps([serving(1, 400, Use.BUSY), serving(2, 550, Use.BUSY)]) == [Unload(1)]


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 2000), st.booleans(), st.booleans()), max_size=12))
def test_every_job_is_answered_within_the_limit_though_versions_stay_busy(jobs):
    waiters = {id: load(size, id, is_load=is_load) for id, (size, is_load, _) in enumerate(jobs)}
    holders, refused = {}, set()
    for now in range(30 * len(jobs)):
        for step in steps(list(holders.values()), *waiters.values(), now=now):
            match step:
                case Grant(id, size):
                    total = BASE + size + sum(holder.size for holder in holders.values())
                    assert total <= (FILL * LIMIT if holders else LIMIT)
                    holders[waiters.pop(id).id] = Holder(size, Use.WORKING, now)
                case Refuse(id):
                    refused.add(waiters.pop(id).id)
                case Unload(id):
                    holders[id] = replace(holders[id], use=Use.DRAINING, since=now, version=None)
        for id, holder in list(holders.items()):
            _, is_load, stays_busy = jobs[id]
            if holder.since > now - 3 or holder.version is not None:
                continue
            del holders[id]
            if holder.use is Use.WORKING and is_load:
                holders[id] = Holder(holder.size // 2, Use.BUSY if stays_busy else Use.IDLE, now, id, now)
    assert waiters == {}
    assert refused == {id for id, (size, *_) in enumerate(jobs) if size // 2 > LIMIT - BASE}
