"""opserve with its defaults, in a folder that is removed afterwards."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from harness.load import Request, Sample, wrk
from harness.processes import settle
from opserve.store.store import Store
from support.servers import Server, wait_for
from support.stores import add, contents


@contextmanager
def serving(models: Mapping[str, Path | bytes], *flags: object) -> Iterator[Server]:
    """Serves each file, or serialised model, under its name from a model folder."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "models")
        folder.mkdir()
        for name, model in models.items():
            if isinstance(model, Path):
                (folder / f"{name}.onnx").symlink_to(model)
            else:
                (folder / f"{name}.onnx").write_bytes(model)
        with Server(temporary, "--models", folder, *flags, wait=False) as server:
            wait_for(lambda: server.http.get("/v2/health/ready").is_success, seconds=600)
            yield server


def sample(server: Server, requests: Sequence[Request], connections: int, seconds: int) -> Sample:
    """Loads the server, and leaves it idle for whatever is measured next."""
    result = wrk(server.url, requests, connections, seconds)
    settle(server.process.pid)
    return result


def fill_store(location: str, name: str, count: int) -> None:
    """Adds copies of a stored model until there are `count`. Uploads would each be validated."""
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(8) as pool:
        store = Store(location, Path(cache))
        version = store.read(name).versions[1]
        files = contents(store, name, version)
        list(pool.map(lambda number: add(store, f"copy{number}", files, info=version.info), range(1, count)))
