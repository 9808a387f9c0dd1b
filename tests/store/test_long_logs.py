"""What a long log costs to read, in files read and keys listed, and when its checkpoint is not believed."""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import obstore
import pytest

from opserve.errors import OpserveError
from opserve.store import change_feed
from opserve.store import store as store_module
from opserve.store.history import History
from opserve.store.store import Store
from support.stores import add, contents

on_a_folder = pytest.mark.parametrize("place", ["folder"], indirect=True)
on_a_bucket = pytest.mark.parametrize("place", ["bucket"], indirect=True)


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test here cuts the power


@pytest.fixture
def cost(monkeypatch):
    """Runs an action, and counts its reads and listed keys below the store's own code."""

    def measure(action):
        seen = []
        scandir, list_keys = os.scandir, obstore.list

        def counted(kind, function):
            return lambda *arguments, **options: seen.append(kind) or function(*arguments, **options)

        def counted_scandir(path):
            with scandir(path) as found:
                names = list(found)
            seen.extend(["listed"] * len(names))
            return contextlib.nullcontext(names)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", counted("read", Path.read_bytes))
            patch.setattr(Path, "stat", counted("listed", Path.stat))
            patch.setattr(os, "scandir", counted_scandir)
            patch.setattr(obstore, "get", counted("read", obstore.get))
            patch.setattr(obstore, "list", lambda *a, **k: CountedListing(list_keys(*a, **k), seen))
            action()
        return Counter(seen)

    return measure


class CountedListing:
    def __init__(self, stream, seen):
        self._stream, self._seen = stream, seen

    def __iter__(self):
        for page in self._stream:
            self._seen.extend(["listed"] * len(page))
            yield page

    def collect(self):
        return [item for page in self for item in page]


def sealed(document):
    line = json.dumps(document).encode()
    return b"%s\n%s\n" % (line, hashlib.sha256(line).hexdigest().encode())


def key(number, name="m"):
    return f"logs/{name}/{number:010}"


def write_entries(place, first, last, name="m"):
    """Setting changes as an earlier release leaves them, with no checkpoint. Entry n sets max_queue to n."""

    def put(number):
        entry = {"action": "set", "settings": {"max_queue": number}, "name": name, "time": 0}
        place.objects.put(key(number, name), sealed({**entry, "id": uuid.uuid4().hex}))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(first, last + 1)))


def change(store, numbers):
    for number in numbers:
        store.change_settings("m", {"max_queue": number})


def stored(place, path):
    return bytes(place.objects.get(path).bytes())


def saved_checkpoint(place):
    return json.loads(stored(place, "checkpoints/m").splitlines()[0])


@pytest.fixture
def costs(cost, open_store, monkeypatch):
    """What each way of reading the store costs now. It makes one change, for the poll to find."""

    def measure():
        server = open_store()
        found = {"start": cost(server.changes), "lookup": cost(lambda: open_store().read("m"))}
        found["write"] = cost(lambda: open_store().change_settings("m", {"note": uuid.uuid4().hex}))
        found["poll"] = cost(server.changes)
        with monkeypatch.context() as later:
            later.setattr(change_feed, "FULL_LISTING_SECONDS", 0)
            later.setattr(store_module, "LITTER_SECONDS", -1)
            server = open_store()
            server.changes()
            found["full listing"], found["sweep"] = cost(server.changes), cost(server.sweep)
        return found

    return measure


@on_a_folder
def test_reading_costs_the_same_after_2_000_changes_as_after_80(store, open_store, costs):
    add(store, "m", b"graph")
    change(store, range(80))
    early = costs()
    change(store, range(81, 2_000))  # a multiple of 64 further on
    assert costs() == early
    assert early["start"]["read"] < 64
    assert open_store().read("m").settings["max_queue"] == 1_999


@on_a_bucket
def test_reading_a_bucket_costs_the_same_once_the_log_fills_a_page(store, open_store, place, costs):
    add(store, "m", b"graph")
    neighbours = ["l", "m-a", "m.a", "m0", "n"]
    for name in neighbours:
        store.change_settings(name, {"threads": 1})
    write_entries(place, 2, 1_020)
    change(store, range(10))
    early = costs()
    write_entries(place, 1_032, 2_044)
    place.objects.delete("notices/m.0000001031")  # as the writer of the next entry would
    change(store, range(10))
    late = costs()
    # A write reads its entry back if the connection was reset, so its count varies a little.
    assert max(early.pop("write")["read"], late.pop("write")["read"]) < 20
    assert late == early
    assert early["start"]["read"] < 64
    lengths = {record.name: record.sequence for record in open_store().changes()}
    assert lengths == {"m": 2_055} | dict.fromkeys(neighbours, 1)


@on_a_bucket
def test_a_bucket_that_lists_in_no_order_is_listed_to_the_end(open_store, place, monkeypatch):
    write_entries(place, 1, 70)
    write_entries(place, 1, 1, name="a")
    open_store().changes()
    found = place.objects.list("logs").collect()
    pages = [[found[2], found[1]], [found[0]], found[3:]]  # the log of "a" comes late
    monkeypatch.setattr("opserve.store.bucket._PAGE_KEYS", 2)
    monkeypatch.setattr(obstore, "list", lambda *_, offset, **__: [] if offset else pages)
    assert {record.name: record.sequence for record in open_store().changes()} == {"a": 1, "m": 70}


def test_a_log_from_an_earlier_release_is_read_whole_only_once(open_store, place, cost):
    write_entries(place, 1, 150)
    assert cost(open_store().changes)["read"] > 150
    assert cost(open_store().changes)["read"] < 10
    write_entries(place, 151, 160)
    assert [record.settings for record in open_store().changes()] == [{"max_queue": 160}]


def test_a_server_that_is_far_behind_skips_ahead(store, open_store, cost):
    change(store, [0])
    behind = open_store()
    behind.changes()
    change(store, range(1, 130))
    assert cost(behind.changes)["read"] < 10
    assert behind.read("m") == store.read("m")


def test_a_checkpoint_keeps_all_that_the_entries_say(store, open_store, place, cost):
    add(store, "M", b"1")
    store.delete("M", None)
    for content in (b"2", b"3", {"model.onnx": b"4", "w/é": b"data"}, b"5", b"6"):
        add(store, "m", content, activate=content != b"5", info={"ops": {"Add": 1}})
    store.delete("m", 6)
    store.change_settings("m", {"default_version": 2, "labels": {"y": ["café"]}, "batching": False})
    change(store, range(55))
    later = open_store()
    assert cost(later.changes)["read"] < 10
    from_checkpoint = open_store().changes()
    place.objects.delete("checkpoints/m")
    assert from_checkpoint == open_store().changes()
    assert [record.name for record in from_checkpoint] == ["M", "m"]
    assert later.change_settings("m", {"default_version": None}).default_version == 4
    assert add(later, "m", b"7")[1] == 7


@on_a_folder
def test_a_new_field_of_the_history_needs_a_new_layout(store, place):
    change(store, range(64))
    fields = {"name", "sequence", "last_number", "versions", "settings", "activated", "spellings"}
    saved = saved_checkpoint(place)
    assert (saved["layout"], set(saved["history"])) == (1, fields)
    assert {field.name for field in dataclasses.fields(History)} == fields


SPOILERS = {
    "empty": lambda saved: b"",
    "cut short": lambda saved: sealed(saved)[:-1],
    "changed": lambda saved: sealed(saved).replace(b"wrong", b"wrung"),
    "another layout": lambda saved: sealed({**saved, "layout": 2}),
    "another log": lambda saved: sealed({**saved, "entry_sha256": "0" * 64}),
    "no history": lambda saved: sealed({**saved, "history": {}}),
    "no object": lambda saved: sealed([saved]),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_checkpoint_in_doubt_is_passed_over_and_replaced(open_store, place, spoil):
    write_entries(place, 1, 64)
    expected = open_store().changes()
    good, saved = stored(place, "checkpoints/m"), saved_checkpoint(place)
    saved["history"]["settings"] = {"wrong": 1}
    place.objects.put("checkpoints/m", spoil(saved))
    assert open_store().changes() == expected
    assert stored(place, "checkpoints/m") == good


@pytest.mark.parametrize("kept", [0, 40])
def test_a_checkpoint_does_not_outlive_a_log_that_was_removed_or_restored(store, open_store, place, kept):
    change(store, range(1, 65))
    place.objects.delete([key(number) for number in range(kept + 1, 65)])
    assert [record.sequence for record in open_store().changes()] == ([kept] if kept else [])
    assert open_store().change_settings("m", {"threads": 1}).sequence == kept + 1
    write_entries(place, kept + 2, 66)
    assert open_store().read("m").settings == {"threads": 1, "max_queue": 66}


def test_a_server_that_ran_through_a_restore_saves_no_mixture_of_two_logs(store, open_store, place):
    store.change_settings("m", {"from_the_old_log": 1})
    write_entries(place, 1, 64)
    assert "from_the_old_log" in store.read("m").settings
    assert open_store().read("m").settings == {"max_queue": 64}


def test_a_gap_after_the_checkpoint_is_not_taken_for_the_end(store, open_store, place, caplog):
    change(store, range(127))
    place.objects.delete([key(number) for number in range(65, 127)])
    later = open_store()
    assert later.changes() == []
    assert "Entry 65 in the stored log of model 'm' is missing" in caplog.text
    with pytest.raises(OpserveError, match="backup"):
        later.change_settings("m", {"threads": 1})


def test_the_sweep_keeps_files_that_are_named_beyond_a_gap_of_any_length(
    store, open_store, place, monkeypatch
):
    change(store, range(64))
    early = stored(place, "checkpoints/m")
    write_entries(place, 65, 140)
    version = add(store, "m", b"graph")[0].versions[1]
    place.objects.put("checkpoints/m", early)
    place.objects.delete([key(number) for number in range(65, 141)])
    monkeypatch.setattr(store_module, "LITTER_SECONDS", -1)
    open_store().sweep()
    assert contents(open_store(), "m", version) == {"model.onnx": b"graph"}


def test_damage_before_the_checkpoint_does_not_stop_the_model(store, open_store, place):
    change(store, range(70))
    place.objects.put(key(2), b"damaged")
    assert open_store().changes() == [store.read("m")]


@on_a_folder
def test_a_read_only_store_does_without_a_checkpoint(open_store, place, cost, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    write_entries(place, 1, 150)
    monkeypatch.setattr(Path, "mkdir", refuse)  # permissions would not stop a test that runs as root
    server = open_store()
    assert [record.sequence for record in server.changes()] == [150]
    assert cost(lambda: server.read("m"))["read"] == 1
    assert caplog.text.count("No checkpoint was saved") == 1
    assert [path.name for path in Path(place.location).iterdir()] == ["logs"]


def test_a_write_succeeds_though_its_checkpoint_cannot_be_read_or_saved(folder, tmp_path):
    Path(folder.location, "checkpoints").touch()
    change(Store(folder.location, tmp_path), range(70))
    assert [record.sequence for record in Store(folder.location, tmp_path).changes()] == [70]


def test_writers_that_race_past_a_checkpoint_each_learn_their_own_version(open_store, place):
    write_entries(place, 1, 58)

    def upload(writer):
        store = open_store()
        return [(add(store, "m", data)[1], data) for data in (b"%d-%d" % (writer, i) for i in range(3))]

    with ThreadPoolExecutor(4) as pool:
        told = dict(pair for pairs in pool.map(upload, range(4)) for pair in pairs)
    reader = open_store()
    assert {n: contents(reader, "m", v)["model.onnx"] for n, v in reader.read("m").versions.items()} == told
    assert saved_checkpoint(place)["history"]["sequence"] >= 64


def test_a_log_keeps_one_change_marker(store, open_store, place):
    for number, writer in enumerate([store, open_store(), store]):
        change(writer, [number])
    assert [item["path"] for item in place.objects.list("notices").collect()] == ["notices/m.0000000003"]
