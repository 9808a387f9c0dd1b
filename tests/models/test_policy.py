"""The life cycle's pure policy, in a simulated server that meets random changes and mishaps."""

import itertools
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from opserve.errors import InvalidModel, Unavailable
from opserve.models import policy
from opserve.models.states import (
    NEXT_STATES,
    TAKES_REQUESTS,
    Failure,
    Mode,
    ModelStatus,
    Routing,
    State,
    VersionStatus,
)
from opserve.models.wanted import Wanted
from opserve.settings import ModelSettings

IDLE_SECONDS = 100
IS_LOADING = (State.LOADING, State.RELOADING)
NUMBERS, PICK = st.integers(1, 3), st.integers(0, 99)
SETTINGS = st.sampled_from([{}, {"instances": 2}, {"max_queue": 7}])


@st.composite
def wishes(draw):
    """A source is a name here. Those that start with `bad` never load."""
    in_folder, stored = draw(st.booleans()), draw(SETTINGS)
    if in_folder and draw(st.integers(0, 4)) == 0:
        return Wanted(True, {}, None, {}, stored, "The config is broken.")
    contents = st.sampled_from(["a", "b", "bad"] if in_folder else ["stored", "stored", "bad stored"])
    files = draw(st.dictionaries(NUMBERS, contents, min_size=1))
    sources = {number: f"{content} {number}" for number, content in files.items()}
    return Wanted(in_folder, sources, draw(st.sampled_from(sorted(sources))), {}, stored)


class AnyHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.wanted, self.versions, self.routing, self.mode = None, {}, Routing(), Mode.ON_DEMAND
        self.now, self.ids = 0.0, itertools.count(1)

    def change(self, id, **fields):
        if "state" in fields:
            assert fields["state"] in NEXT_STATES[self.versions[id].state]
        self.versions[id] = replace(self.versions[id], **fields)

    def having(self, *states):
        return [version for version in self.versions.values() if version.state in states]

    def default_serves(self):
        return (
            self.routing.default is not None and self.versions[self.routing.default].state in TAKES_REQUESTS
        )

    def reconcile(self):
        before = self.versions[self.routing.default] if self.default_serves() else None
        for _ in range(6):
            status = ModelStatus(dict(self.versions), self.routing, self.mode)
            actions = policy.next_actions(self.wanted, status, self.now, IDLE_SECONDS)
            assert actions == policy.next_actions(self.wanted, status, self.now, IDLE_SECONDS)
            for action in actions:
                self.carry_out(action)
        assert actions == [], "the policy does not come to rest"
        for version in self.having(*set(State) - {State.LOADING}):
            self.change(version.id, is_requested=False)
        if before and self.wanted and self.mode is not Mode.UNLOADED:
            is_deleted = not self.wanted.in_folder and self.wanted.sources.get(before.number) != before.source
            assert is_deleted or self.default_serves(), "a change left a gap"

    def carry_out(self, action):
        match action:
            case policy.Add(number, source):
                id = next(self.ids)
                self.versions[id] = VersionStatus(id, number, source, ModelSettings(), {})
            case policy.Configure(id, new, folder_settings):
                self.change(id, settings=new, folder_settings=folder_settings)
            case policy.Reroute(routing):
                for number, id in routing.by_number.items():
                    old, new = self.versions.get(self.routing.by_number.get(number)), self.versions[id]
                    if self.wanted.in_folder and old and old is not new and old.has_loaded:
                        assert not new.failure, "a copy that has worked was given up for a broken one"
                self.routing = routing
            case policy.Load(id):
                version = self.versions[id]
                state = State.RELOADING if version.worker_settings else State.LOADING
                self.change(id, state=state, tried_settings=version.settings)
            case policy.Stop(id):
                self.change(id, state=State.DRAINING, worker_settings=None, tried_settings=None)
            case policy.Remove(id):
                self.change(id, state=State.REMOVED)
                del self.versions[id]

    def finish(self, version, error=None):
        error = InvalidModel("It is bad.") if version.source.startswith("bad") else error
        if version.state is State.DRAINING:
            self.change(version.id, state=State.FAILED if version.failure else State.IDLE)
        elif error is None:
            loaded = {"worker_settings": version.tried_settings, "has_loaded": True, "last_used": self.now}
            self.change(version.id, state=State.SERVING, failure=None, **loaded)
        elif version.state is State.RELOADING:
            self.change(version.id, state=State.SERVING)
        else:
            self.change(version.id, state=State.FAILED, failure=Failure(error, self.now + 1))
        self.reconcile()

    @rule(wanted=wishes() | wishes() | wishes() | st.none())
    def want(self, wanted):
        self.wanted = wanted
        self.reconcile()

    @rule(mode=st.sampled_from([Mode.RESIDENT, Mode.RESIDENT, *Mode]))
    def set_mode(self, mode):
        self.mode = mode
        self.reconcile()

    @precondition(lambda self: self.routing.by_number)
    @rule(pick=PICK)
    def request(self, pick):
        ids = list(self.routing.by_number.values())
        self.change(id := ids[pick % len(ids)], is_requested=True)
        self.reconcile()
        version = self.versions[id]
        assert (
            version.state in (State.LOADING, *TAKES_REQUESTS) or version.failure or self.mode is Mode.UNLOADED
        )

    @precondition(lambda self: self.having(*IS_LOADING, State.DRAINING))
    @rule(pick=PICK, error=st.sampled_from([None, None, None, Unavailable("The store is away.")]))
    def end_a_load_or_a_drain(self, pick, error):
        busy = self.having(*IS_LOADING, State.DRAINING)
        self.finish(busy[pick % len(busy)], error)

    @precondition(lambda self: self.having(State.SERVING))
    @rule(pick=PICK)
    def lose_a_worker(self, pick):
        serving, failure = self.having(State.SERVING), Failure(Unavailable("No restart."), self.now + 1)
        self.change(
            serving[pick % len(serving)].id, state=State.FAILED, worker_settings=None, failure=failure
        )
        self.reconcile()

    @precondition(lambda self: self.versions and self.wanted and self.wanted.in_folder)
    @rule(pick=PICK)
    def change_an_inlined_model(self, pick):
        self.change(list(self.versions)[pick % len(self.versions)], is_stale=True)
        self.reconcile()

    @rule(seconds=st.sampled_from([2, 2 * IDLE_SECONDS]))
    def wait(self, seconds):
        self.now += seconds
        self.reconcile()

    @rule()
    def come_to_rest(self):
        for _ in range(3):
            self.wait(2 * IDLE_SECONDS)
            for _ in range(30):
                if busy := self.having(*IS_LOADING, State.DRAINING):
                    self.finish(busy[0])
        assert not self.having(*IS_LOADING, State.DRAINING)
        assert {version.id for version in self.having(State.SERVING)} <= {self.routing.default}
        wanted = self.wanted
        if wanted is None:
            assert self.versions == {}
        elif not wanted.error and not any(source.startswith("bad") for source in wanted.sources.values()):
            assert {version.number: version.source for version in self.versions.values()} == wanted.sources
            assert len(self.versions) == len(wanted.sources)
            assert not any(version.is_stale for version in self.versions.values())
            assert self.versions[self.routing.default].number == wanted.default
            if self.mode is Mode.RESIDENT:
                assert (self.default_serves(), self.routing.error) == (True, None)

    @invariant()
    def routes_lead_to_versions(self):
        assert all(self.versions[id].number == number for number, id in self.routing.by_number.items())
        assert self.routing.default in (None, *self.routing.by_number.values())

    @invariant()
    def an_unloaded_or_removed_model_runs_nothing(self):
        if self.wanted is None or self.mode is Mode.UNLOADED:
            assert not self.having(State.LOADING, *TAKES_REQUESTS)

    @invariant()
    def a_default_that_is_not_the_wanted_one_is_explained(self):
        if self.wanted and not self.wanted.error and not self.having(*IS_LOADING):
            default = self.versions[self.routing.default]
            assert self.routing.error or default.source == self.wanted.sources[self.wanted.default]

    def teardown(self):
        self.come_to_rest()


TestAnyHistory = AnyHistory.TestCase
TestAnyHistory.settings = settings(max_examples=200, stateful_step_count=40)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9)), min_size=1), st.integers(1, 5), PICK)
def test_eviction_takes_the_least_recently_used_and_spares_the_newest(uses, limit, pick):
    serving = [
        VersionStatus(id, 1, "a", ModelSettings(), {}, State.SERVING, has_callers=busy, last_used=used)
        for id, (busy, used) in enumerate(uses)
    ]
    newest = pick % len(serving)
    evicted = set(policy.evictions(serving, newest, limit))
    assert newest not in evicted
    assert len(serving) - len(evicted) == min(limit, len(serving))
    kept = set(range(len(serving))) - evicted - {newest}
    assert all(uses[gone] <= uses[stays] for gone in evicted for stays in kept)
