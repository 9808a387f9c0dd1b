"""Gets a version's files onto the server's disk: from the store, as a copy of a folder's, or from a spec."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from opserve.errors import InvalidModel, NotFound, OpserveError
from opserve.models.wanted import FolderSource, Source
from opserve.store.store import Store
from opserve.supervisor.supervisor import MODEL_FILE, Supervisor


@dataclass(frozen=True)
class FileContext:
    store: Store
    supervisor: Supervisor
    find: Callable[[str, int | None], Awaitable["VersionFiles"]]  # those of a model that a spec inlines


class VersionFiles:
    def __init__(self, context: FileContext, name: str, number: int, source: Source) -> None:
        self.name, self.number = name, number
        # What each name and number in its spec meant at the last build; None for one that was missing.
        self.inlined: dict[tuple[str, int | None], VersionFiles | None] = {}
        self._context = context
        self._source: Source | None = source  # None once it is removed
        self._copy: TemporaryDirectory[str] | None = None
        self._copying = asyncio.Lock()

    async def path(self) -> Path:
        """The model file, beside any external data. Nothing changes these while the version lives."""
        if self._source and not isinstance(self._source, FolderSource):
            return await asyncio.to_thread(self._context.store.fetch, self.name, self._source) / MODEL_FILE
        async with self._copying:
            if self._copy is None and isinstance(self._source, FolderSource):
                await self._make_copy(self._source)
        if self._copy is None:
            raise NotFound(f"Version {self.number} of model {self.name!r} has been removed; try again.")
        return Path(self._copy.name, MODEL_FILE)

    def remove(self) -> None:
        if self._copy:
            asyncio.get_running_loop().run_in_executor(None, self._copy.cleanup)
        self._source = self._copy = None

    async def _make_copy(self, source: FolderSource) -> None:
        """Copies or builds it into a private folder, since a session keeps reading its weights' files."""
        supervisor, self.inlined = self._context.supervisor, {}
        folder = await asyncio.to_thread(supervisor.temporary_folder)
        try:
            if source.version.is_spec:
                await supervisor.build(source.version.path, Path(folder.name), self._inline)
            else:
                await supervisor.copy(source.version.path, Path(folder.name))
            self._copy = folder if self._source else None
        finally:
            if self._copy is None:
                await asyncio.to_thread(folder.cleanup)

    async def _inline(self, name: str, number: int | None) -> Path:
        try:
            found = self.inlined[name, number] = await self._context.find(name, number)
        except OpserveError:
            self.inlined[name, number] = None
            raise
        if self._is_part_of(found):
            raise InvalidModel(f"Model {self.name!r} inlines itself; inline another model.", code="cycle")
        return await found.path()

    def _is_part_of(self, other: "VersionFiles") -> bool:
        """An earlier build of this version counts too, or two specs would rebuild each other for ever."""
        reached = [other]
        for files in reached:
            reached += {each for each in files.inlined.values() if each and each not in reached}
        return any((files.name, files.number) == (self.name, self.number) for files in reached)
