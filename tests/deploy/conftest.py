from pathlib import Path

import pytest

from deploy.containers import BASE_IMAGE, Builder, Podman
from deploy.namespaces import Namespaces
from support.servers import ROOT


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker("deploy")


@pytest.fixture
def namespaces(tmp_path):
    with Namespaces({"HOME": str(tmp_path)}) as made:
        yield made


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    with Builder(tmp_path_factory.mktemp("build")) as builder:
        builder.make_base_image()
        return builder.build("opserve", f"--build-arg=BASE_IMAGE={BASE_IMAGE}", ROOT)


@pytest.fixture
def podman(tmp_path):
    with Podman(tmp_path) as made:
        yield made
