import pytest

from support.servers import ROOT, Server


@pytest.fixture(scope="session")
def ops_server(tmp_path_factory):
    """Allows kernels, and has the example op and those of sample_ops.py."""
    flags = ["--ops", ROOT / "tests/ops/sample_ops.py", "--ops", ROOT / "models/ops/cube.py"]
    with Server(tmp_path_factory.mktemp("ops"), "--allow-kernels", *flags) as running:
        yield running
