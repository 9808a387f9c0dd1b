import pytest

from support import churn
from support.servers import Server


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("tables")) as running:
        running.upload("churn", churn.exported(), fill=churn.FILL)
        yield running
