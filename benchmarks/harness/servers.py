"""opserve with its defaults, in a folder that is removed afterwards."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from harness.load import wrk
from harness.models import Feed
from harness.processes import settle
from harness.requests import Traffic, inference
from harness.samples import Sample
from support.servers import Server, wait_for


@contextmanager
def serving(
    models: Mapping[str, Path | bytes], *flags: object, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Serves each file, or serialised model, under its name from a model folder."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "models")
        folder.mkdir()
        for name, model in models.items():
            if isinstance(model, Path):
                (folder / f"{name}.onnx").symlink_to(model)
            else:
                (folder / f"{name}.onnx").write_bytes(model)
        with Server(temporary, "--models", folder, *flags, env=env, wait=False) as server:
            wait_for(lambda: server.http.get("/v2/health/ready").is_success, seconds=600)
            yield server


def sample(server: Server, traffic: Traffic, connections: int, seconds: int) -> Sample:
    """Loads the server, and leaves it idle for whatever is measured next."""
    result = wrk(server.url, traffic, connections, seconds)
    settle(server.process.pid)
    return result


def traffic_for(name: str, feeds: Iterable[Feed]) -> Traffic:
    return Traffic(inference(name, feed) for feed in feeds)


def fill_store(server: Server, model: bytes, numbers: range) -> None:
    """Uploads a copy of the model for each number."""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: server.upload(f"copy{number}", model), numbers))
