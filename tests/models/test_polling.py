"""The registry's work in the background, under faults that no file can provoke."""

import asyncio
import contextlib

import pytest

from opserve.models import registry, watcher
from opserve.repository.folders import ModelFolders
from opserve.settings import ServerSettings
from opserve.store.store import Store
from opserve.supervisor.fork_client import ForkClient
from opserve.supervisor.supervisor import Supervisor


@pytest.mark.parametrize(("owner", "method"), [(Store, "changes"), (ModelFolders, "scan")])
def test_polls_outlast_an_unexpected_exception(tmp_path, monkeypatch, caplog, owner, method):
    calls, real = [], getattr(owner, method)

    def faulty(*arguments, **options):
        calls.append(method)
        if len(calls) <= 3:
            raise RuntimeError("unforeseen")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, faulty)
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.001)
    settings = ServerSettings(store=str(tmp_path / "store"), models=[tmp_path])

    async def watch(supervisor):
        models = registry.Registry(settings, supervisor)
        await supervisor.open()
        await models.open()
        async with asyncio.timeout(30):
            while not (models.ready and len(calls) > 4):
                await asyncio.sleep(0.001)
        await models.close()

    with contextlib.closing(Supervisor(settings, ForkClient())) as supervisor:
        asyncio.run(watch(supervisor))
    assert caplog.text.count("RuntimeError: unforeseen") == 1
