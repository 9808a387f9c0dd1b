"""A folder is read without obstore, which is the oracle here because buckets are read with it."""

import os
import time

import obstore
import pytest
from obstore.store import LocalStore

from opserve.errors import Unavailable
from opserve.store.local import LocalObjects


def test_a_folder_is_listed_and_read_as_obstore_would(tmp_path):
    root = tmp_path / "store"
    objects = LocalObjects(root, tmp_path / "cache")
    assert (objects.list_under("logs"), objects.read("logs/a/1")) == ([], None)
    for key in ("logs/a/1", "logs/a/2", "logs/b/deep/1", "logs/.hidden", "logs2/1", "moved/1"):
        objects.create(key, key.encode())
    (root / "logs/linked").symlink_to("../moved")
    (root / "logs/dangling").symlink_to("nothing")
    os.utime(root / "logs/a/1", (0, time.time() - 1000))

    ages = dict(objects.list_under("logs"))
    assert ages.keys() == {item["path"] for item in obstore.list(LocalStore(root), "logs").collect()}
    assert ages["logs/a/2"] < 1000 <= ages["logs/a/1"]
    assert [objects.read(key) for key in ("logs/a/1", "logs/a/3", "logs/a")] == [b"logs/a/1", None, None]


def test_a_store_that_cannot_be_read_does_not_pass_for_an_empty_one(tmp_path):
    (tmp_path / "file").touch()
    objects = LocalObjects(tmp_path / "file", tmp_path / "cache")
    for action in (objects.read, objects.list_under):
        with pytest.raises(Unavailable, match="cannot be reached"):
            action("logs")
