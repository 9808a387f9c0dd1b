"""Corruption, litter and lost hints, on a folder and on a bucket."""

import os
import time

import pytest

from opserve.errors import OpserveError, Unavailable
from opserve.store import change_feed
from opserve.store import store as store_module
from support.stores import add, contents

LITTER = "files/m/" + "a" * 32 + "/model.onnx"


def keys(place, prefix):
    return {item["path"] for item in place.objects.list(prefix).collect()}


def damage(place, key, how):
    content = bytes(place.objects.get(key).bytes())
    if how == "missing":
        place.objects.delete(key)
    else:
        place.objects.put(key, {"short": content[:-1], "changed": content.replace(b"e", b"E", 1)}[how])


@pytest.mark.parametrize("how", ["changed", "short", "missing"])
def test_a_damaged_file_is_never_handed_out_and_an_upload_repairs_it(store, open_store, place, how):
    files = {"model.onnx": b"graph", "data": b"weights"}
    version = add(store, "m", files)[0].versions[1]
    damage(place, f"files/m/{version.upload}/data", how)
    with pytest.raises(OpserveError, match=r"'data'.*upload the model again") as refusal:
        open_store().fetch("m", version)
    assert refusal.value.code == "corrupt_file"
    record, number, created = add(store, "m", files)
    assert (number, created) == (2, True)
    assert contents(open_store(), "m", record.versions[2]) == files


@pytest.mark.parametrize("how", ["changed", "short", "missing"])
def test_a_damaged_log_stops_only_its_model_and_costs_no_files(
    store, open_store, place, how, caplog, monkeypatch
):
    for content in (b"1", b"2", b"3"):
        add(store, "m", content)
    add(store, "other", b"1")
    entry = bytes(place.objects.get("logs/m/0000000002").bytes())
    damage(place, "logs/m/0000000002", how)
    later = open_store()
    assert [record.name for record in later.changes()] == ["other"]
    assert "Entry 2 in the stored log of model 'm'" in caplog.text
    for attempt in (lambda: later.read("m"), lambda: add(later, "m", b"4")):
        with pytest.raises(OpserveError, match="backup"):
            attempt()
    monkeypatch.setattr(store_module, "LITTER_SECONDS", -1)
    later.sweep()
    place.objects.put("logs/m/0000000002", entry)
    versions = later.read("m").versions.values()
    assert [contents(later, "m", version)["model.onnx"] for version in versions] == [b"1", b"2", b"3"]


def test_a_log_that_was_removed_under_a_server_is_not_continued(store, place):
    add(store, "m", b"1")
    place.objects.delete("logs/m/0000000001")
    with pytest.raises(Unavailable, match="restart the server"):
        add(store, "m", b"2")
    assert keys(place, "logs") == set()


def test_a_later_format_is_left_alone(store, open_store, place, caplog):
    add(store, "m", b"1")
    place.objects.put("format", b"opserve store, format 2\n")
    later = open_store()
    for attempt in (later.changes, later.sweep, lambda: later.read("m"), lambda: store.delete("m", None)):
        with pytest.raises(Unavailable, match="upgrade opserve"):
            attempt()
    assert "upgrade opserve" in caplog.text


def test_a_change_without_a_marker_is_found_by_the_next_full_listing(store, open_store, place, monkeypatch):
    monkeypatch.setattr(change_feed, "FULL_LISTING_SECONDS", 0)
    other = open_store()
    assert other.changes() == []
    record, *_ = add(store, "m", b"1")
    place.objects.delete(["changed", *keys(place, "notices")])
    assert other.changes() == [record]


def test_litter_goes_by_age_and_nothing_else_does(store, place, monkeypatch):
    add(store, "m", b"1")
    strangers = {"files/m/notes.txt", "files/holiday/photo.jpg", "notices/readme", "staging/notes.txt"}
    for key in (LITTER, *strangers):
        place.objects.put(key, b"x")
    before = keys(place, None)
    store.sweep()
    assert keys(place, None) == before
    monkeypatch.setattr(store_module, "LITTER_SECONDS", -1)
    monkeypatch.setattr(change_feed, "_MARKER_SECONDS", -1)
    store.sweep()
    assert before - keys(place, None) == {LITTER, "notices/m.0000000001"}


def test_staging_is_swept_only_when_nothing_in_it_is_being_written(store):
    long_ago = (time.time() - 7 * 3600,) * 2
    with store.staging() as abandoned, store.staging() as slow:
        for folder in (abandoned, slow):
            (folder / "model.onnx").write_bytes(b"half")
            os.utime(folder, long_ago)
        os.utime(abandoned / "model.onnx", long_ago)
        store.sweep()
        assert (abandoned.exists(), slow.exists()) == (False, True)


def test_an_upload_slow_enough_to_be_swept_is_not_committed(store, place, monkeypatch):
    monkeypatch.setattr(store_module, "LITTER_SECONDS", 0)
    with pytest.raises(Unavailable, match="upload it again"):
        add(store, "m", b"1")
    assert keys(place, "logs") | keys(place, "files") == set()
