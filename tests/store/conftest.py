import itertools
import os
import uuid
from typing import NamedTuple

import pytest
from obstore.store import LocalStore

from opserve.store.store import Store
from support.minio import Minio


class Place(NamedTuple):
    location: str
    objects: object  # an obstore client for the same place
    env: dict


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture
def bucket(minio, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    prefix = f"tests/{uuid.uuid4().hex}"
    return Place(f"{minio.url}/{prefix}", minio.objects(prefix), minio.env)


@pytest.fixture
def folder(tmp_path):
    return Place(str(tmp_path / "store"), LocalStore(tmp_path / "store", mkdir=True), {})


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def open_store(place, tmp_path):
    """Opens the place as one more server would, with a cache of its own."""
    numbers = itertools.count()
    return lambda: Store(place.location, tmp_path / f"cache-{next(numbers)}")


@pytest.fixture
def store(open_store):
    return open_store()
