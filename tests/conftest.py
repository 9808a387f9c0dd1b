import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or every command that a test starts spins another core

import hypothesis
import pytest

from opserve_ops.declarations import OpError
from opserve_ops.opencl.devices import choose_device
from support.servers import Server, skip_outside_ci

pytest_plugins = ["fixtures.client", "fixtures.faulty", "fixtures.stores", "fixtures.timings"]

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with default settings. Each module has its own, as a store never reuses a number."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def opencl_driver():
    try:
        choose_device("")
    except OpError as error:
        skip_outside_ci(str(error))


@pytest.fixture
def start_server(tmp_path):
    """Starts servers with the given flags. They share one store, and stop with the test."""
    started = []

    def start(*flags, **options):
        started.append(Server(tmp_path, *flags, **options))
        return started[-1]

    yield start
    for running in started:
        running.stop()
