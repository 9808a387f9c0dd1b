"""Caches drawings of models in the server. Any client may ask for one, so they are made one at a time."""

import asyncio
from weakref import WeakKeyDictionary

from opserve.models.version import Version
from opserve.supervisor.supervisor import Supervisor

_KEPT = 16


class Drawings:
    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[Version, bytes] = WeakKeyDictionary()
        self._turn = asyncio.Lock()

    async def of(self, version: Version, supervisor: Supervisor) -> bytes:
        """As JSON."""
        if version in self._kept:
            return self._kept[version]
        async with self._turn:
            if version not in self._kept:
                self._kept[version] = await supervisor.draw(await version.files.path())
            if len(self._kept) > _KEPT:
                del self._kept[next(iter(self._kept))]
            return self._kept[version]
