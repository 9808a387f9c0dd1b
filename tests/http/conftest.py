import pytest

from support.servers import Server


@pytest.fixture(scope="session")
def asgi_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("asgi"), "--no-direct-inference") as running:
        yield running


@pytest.fixture(params=["direct", "asgi"])
def either(request):
    """The shared server, or one that answers inference through ASGI: both ways must behave alike."""
    return request.getfixturevalue("server" if request.param == "direct" else "asgi_server")
