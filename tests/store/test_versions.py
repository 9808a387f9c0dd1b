"""The store's rules, on a folder and on a bucket."""

import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from opserve.errors import BadRequest, Conflict, NotFound
from opserve.store.names import check_file_name
from opserve.store.store import Store
from support.stores import add, contents


def keys(place, prefix):
    return [item["path"] for item in place.objects.list(prefix).collect()]


def test_another_server_reads_what_was_stored(store, open_store):
    files = {"model.onnx": b"graph", "w/é 100%#1?.bin": b"weights", "empty": b""}
    record, number, created = add(store, "Model_1.a", files, info={"ops": {"Add": 1}})
    other = open_store()
    assert (number, created, record.default_version) == (1, True, 1)
    assert other.read("Model_1.a") == record
    version = record.versions[1]
    assert contents(other, "Model_1.a", version) == files
    assert version.info == {"ops": {"Add": 1}}
    assert {f.path: (f.size, f.sha256) for f in version.files} == {
        path: (len(data), hashlib.sha256(data).hexdigest()) for path, data in files.items()
    }


def test_only_the_first_version_is_the_default_without_activation(store):
    assert add(store, "m", b"1", activate=False)[0].default_version == 1
    assert add(store, "m", b"2", activate=False)[0].default_version == 1
    assert add(store, "m", b"3")[0].default_version == 3


def test_an_equal_upload_makes_no_version_but_activates(store, place):
    add(store, "m", b"1")
    add(store, "m", b"2")
    pinned = store.change_settings("m", {"default_version": 1})
    assert add(store, "m", b"2", activate=False) == (pinned, 2, False)
    record, number, created = add(store, "m", b"2")
    assert (record.default_version, record.settings, number, created) == (2, {}, 2, False)
    assert add(store, "m", b"2") == (record, 2, False)
    assert len(keys(place, "files")) == 2
    assert add(store, "m", b"1")[1:] == (3, True)


def test_a_rollback_lasts_until_an_upload_or_null(store):
    for content in (b"1", b"2"):
        add(store, "m", content)
    assert store.change_settings("m", {"default_version": 1}).default_version == 1
    assert add(store, "m", b"3", activate=False)[0].default_version == 1
    assert store.change_settings("m", {"default_version": None}).default_version == 2
    with pytest.raises(NotFound, match="1, 2, 3"):
        store.change_settings("m", {"default_version": 4, "threads": 2})
    assert store.read("m").settings == {}


def test_deleting_the_default_returns_to_what_served_before(store):
    for content in (b"good", b"bad"):
        add(store, "m", content)
    store.change_settings("m", {"default_version": 1, "threads": 2})
    add(store, "m", b"also bad")
    assert store.delete("m", 3).default_version == 1
    store.change_settings("m", {"default_version": 2})
    record = store.delete("m", 2)
    assert (record.default_version, record.settings) == (1, {"threads": 2})


@pytest.mark.parametrize("deletions", [[None], [2, 1]])
def test_deleting_all_frees_files_and_settings_but_no_number(store, open_store, place, deletions):
    add(store, "m", b"1")
    add(store, "m", {"model.onnx": b"2", "a/b": b"data"})
    store.change_settings("m", {"threads": 2})
    for version in deletions:
        record = store.delete("m", version)
    assert (record.versions, record.settings, record.default_version) == ({}, {}, None)
    assert keys(place, "files") == []
    assert add(open_store(), "m", b"1")[1:] == (3, True)


def test_what_is_not_there_cannot_be_deleted_or_fetched(store, open_store):
    version = add(store, "m", b"1")[0].versions[1]
    for name, number in [("other", None), ("../m", None), ("M", None), ("m", 2)]:
        with pytest.raises(NotFound):
            store.delete(name, number)
    open_store().delete("m", None)
    with pytest.raises(NotFound):
        store.delete("m", None)
    with pytest.raises(NotFound, match="deleted"):
        open_store().fetch("m", version)


def test_a_model_without_versions_has_settings(store, open_store):
    store.change_settings("m", {"default_version": 7, "padding_mask": False, "max_delay_ms": 0})
    record = open_store().read("m")
    assert record.settings == {"default_version": 7, "padding_mask": False, "max_delay_ms": 0}
    assert (record.versions, record.default_version) == ({}, None)


def test_a_setting_is_replaced_by_one_that_only_python_finds_equal(store):
    store.change_settings("m", {"example": {"inputs": {"x": [1]}}})
    assert store.change_settings("m", {"example": {"inputs": {"x": [True]}}}).sequence == 2


def test_names_that_differ_in_case_collide_until_one_is_deleted(store, open_store):
    add(store, "Bert", b"1")
    other = open_store()
    other.changes()
    assert other.read("bert") is None
    with pytest.raises(Conflict, match="'Bert'"):
        add(other, "bert", b"2")
    with pytest.raises(Conflict):
        other.change_settings("BERT", {"threads": 1})
    store.delete("Bert", None)
    add(store, "bert", b"2")
    assert {record.name: list(record.versions) for record in other.changes()} == {"Bert": [], "bert": [2]}


def test_changes_gives_everything_and_then_only_news(store, open_store):
    add(store, "a", b"1")
    add(store, "b", b"1")
    other = open_store()
    assert sorted(record.name for record in other.changes()) == ["a", "b"]
    assert other.changes() == []
    for change in (
        lambda: add(store, "c", b"1")[0],
        lambda: store.change_settings("a", {"threads": 1}),
        lambda: store.delete("b", None),
    ):
        record = change()
        assert other.read(record.name) == record
        assert other.changes() == [record]
        assert other.changes() == []


def test_racing_writers_lose_nothing(open_store, place):
    def work(writer):
        store = open_store()
        store.change_settings("m", {f"key{writer}": writer})
        return {add(store, "m", data)[1]: data for data in (b"%d-%d" % (writer, i) for i in range(3))}

    with ThreadPoolExecutor(6) as pool:
        acknowledged = dict(itertools.chain(*(numbers.items() for numbers in pool.map(work, range(6)))))
    reader = open_store()
    record = reader.read("m")
    assert sorted(acknowledged) == list(range(1, 19))
    assert {n: contents(reader, "m", v)["model.onnx"] for n, v in record.versions.items()} == acknowledged
    assert record.settings == {f"key{writer}": writer for writer in range(6)}
    assert len(keys(place, "files")) == 18


def test_racing_equal_uploads_make_one_version(open_store, place):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: add(open_store(), "m", b"same")[1:], range(6)))
    assert sorted(results) == [(1, False)] * 5 + [(1, True)]
    assert len(keys(place, "files")) == 1


def test_of_racing_spellings_one_wins(open_store, place):
    def attempt(name):
        try:
            return add(open_store(), name, name.encode())[0].name
        except Conflict:
            return None

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(attempt, ["ab", "Ab", "aB", "AB"]))
    assert [record.name for record in open_store().changes()] == [winner]
    assert len(keys(place, "files")) == 1


@pytest.mark.parametrize("name", ["", ".", "..", "../m", "a/b", "-a", "a b", "a\n", "é", "stats", "a" * 129])
def test_bad_model_names_are_refused(tmp_path, name):
    store = Store(str(tmp_path / "store"), tmp_path)
    with pytest.raises(BadRequest, match="cannot name a model"):
        store.change_settings(name, {"threads": 1})
    assert store.read(name) is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "path",
    [
        "",
        "/etc/x",
        "../x",
        "a/../b",
        "a//b",
        "a/",
        "./a",
        "a\\b",
        "a\0",
        "\udc80",
        "é" * 128,
        "a/" * 300 + "a",
    ],
)
def test_bad_file_names_are_refused(path):
    with pytest.raises(BadRequest, match="cannot name a model's file"):
        check_file_name(path)


def test_reading_an_absent_store_makes_nothing(tmp_path):
    store = Store(str(tmp_path / "deep" / "store"), tmp_path / "cache")
    assert (store.changes(), store.read("m"), store.sweep()) == ([], None, None)
    assert list(tmp_path.iterdir()) == []
    record, *_ = add(Store(str(tmp_path / "deep" / "store"), tmp_path / "cache"), "m", b"1")
    assert store.changes() == [record]


def test_an_unknown_scheme_is_not_taken_for_a_folder(tmp_path):
    with pytest.raises(BadRequest, match="s3://bucket/prefix"):
        Store("gs://models", tmp_path)
