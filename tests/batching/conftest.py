import pytest

from support.holding import FAULTY_OPS
from support.servers import Server


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """A shared server with the ops of support/faulty_ops.py."""
    with Server(tmp_path_factory.mktemp("faulty"), "--ops", FAULTY_OPS) as running:
        yield running
