"""What only a bucket has: a cache, a network that fails, and requests that cost."""

import os
import threading

import obstore
import pytest

from opserve.errors import Unavailable
from opserve.store.store import Store
from support.relay import Relay
from support.stores import add, contents


@pytest.fixture
def place(bucket):
    return bucket


@pytest.fixture
def relay(minio, bucket, monkeypatch):
    with Relay(minio.port) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{running.server_address[1]}")
        yield running
        running.shutdown()


def is_commit(line):
    return line.startswith("PUT") and "/logs/" in line


def test_a_file_of_several_parts_arrives_whole_and_is_then_cached(relay, store, open_store):
    files = {"model.onnx": os.urandom(20 << 20)}
    version = add(store, "m", files)[0].versions[1]
    other = open_store()
    assert contents(other, "m", version) == files
    relay.requests.clear()
    assert contents(other, "m", version) == contents(store, "m", version) == files
    assert relay.requests == []


def test_a_damaged_cache_is_mended_and_a_deleted_version_leaves_it(store, open_store):
    version = add(store, "m", b"graph")[0].versions[1]
    other = open_store()
    other.changes()
    cached = other.fetch("m", version)
    (cached / "model.onnx").write_bytes(b"grape")
    assert contents(other, "m", version) == {"model.onnx": b"graph"}
    store.delete("m", None)
    other.changes()
    assert not cached.exists()


def test_a_poll_is_one_request_and_a_change_three_however_many_models(relay, store, open_store):
    for number in range(10):
        store.change_settings(f"m{number}", {"threads": 1})
    other = open_store()
    assert len(other.changes()) == 10
    relay.requests.clear()
    assert other.changes() == []
    assert len(relay.requests) == 1
    store.change_settings("m3", {"threads": 2})
    relay.requests.clear()
    assert [record.name for record in other.changes()] == ["m3"]
    assert len(relay.requests) == 3


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_a_commit_whose_request_or_reply_is_lost_happens_once(relay, store, open_store, lost):
    faults = [lost] * 5
    relay.fault = lambda line: faults.pop() if faults and is_commit(line) else None
    record, number, created = add(store, "m", b"graph")
    assert len(faults) < 5
    assert (number, created, record.sequence) == (1, True, 1)
    assert open_store().read("m") == record


def test_files_stay_when_it_is_unknown_whether_their_commit_arrived(relay, store, open_store):
    def cut_off_during_the_commit(line):
        if is_commit(line):
            relay.fault = lambda line: "request"
            return "reply"
        return None

    relay.fault = cut_off_during_the_commit
    with pytest.raises(Unavailable):
        add(store, "m", b"graph")
    relay.fault = lambda line: None
    other = open_store()
    assert contents(other, "m", other.read("m").versions[1]) == {"model.onnx": b"graph"}
    assert add(store, "m", b"graph")[1:] == (1, False)


def test_an_outage_loses_no_change_and_names_no_address(relay, store, open_store):
    other = open_store()
    other.changes()
    record, *_ = add(store, "m", b"graph")
    relay.fault = lambda line: "request" if "/logs/" in line else None
    for attempt in (other.changes, lambda: store.change_settings("m", {"threads": 1})):
        with pytest.raises(Unavailable) as refusal:
            attempt()
        assert "127.0.0.1" not in refusal.value.message
    assert contents(store, "m", record.versions[1]) == {"model.onnx": b"graph"}
    relay.fault = lambda line: None
    assert other.changes() == [record]


def test_a_service_without_conditional_writes_is_not_written_to(store, place, monkeypatch):
    put = obstore.put
    monkeypatch.setattr(obstore, "put", lambda *arguments, **options: put(*arguments))
    with pytest.raises(Unavailable, match="If-None-Match"):
        add(store, "m", b"graph")
    assert [item["path"] for item in place.objects.list().collect()] == ["changed"]


def test_a_wrong_key_or_bucket_is_explained_in_the_log(bucket, tmp_path, monkeypatch, caplog):
    with pytest.raises(Unavailable):
        Store("s3://no-such-bucket", tmp_path).changes()
    assert "NoSuchBucket" in caplog.text
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-password")
    with pytest.raises(Unavailable):
        Store(bucket.location, tmp_path).changes()
    assert "SignatureDoesNotMatch" in caplog.text
    assert "not-the-password" not in caplog.text
