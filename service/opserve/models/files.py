"""Gets a version's files onto the server's disk: from the store, as a copy of a folder's, or from a spec."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from opserve.errors import InvalidModel, NotFound, OpserveError, Unavailable
from opserve.models.ensembles import Find, build_ensemble, passed_on
from opserve.models.wanted import FolderSource, Source
from opserve.store.disk import describe
from opserve.store.file_watch import FileWatch
from opserve.store.records import StoredFile
from opserve.store.store import Store
from opserve.supervisor.supervisor import MODEL_FILE, Loaded, Supervisor

if TYPE_CHECKING:
    from opserve.models.version import Version


@dataclass(frozen=True)
class FileContext:
    store: Store
    supervisor: Supervisor
    find: Find  # a version that a spec inlines


class VersionFiles:
    def __init__(self, context: FileContext, name: str, number: int, source: Source) -> None:
        self.name, self.number = name, number
        # What each name and number in its spec meant at the last build; None for one that was missing.
        self.inlined: dict[tuple[str, int | None], VersionFiles | None] = {}
        # Of an ensemble, at its last build.
        self.members_gpus: tuple[int, ...] = ()
        self.members_settings: dict[tuple[str, int | None], object] = {}
        self.stored: tuple[StoredFile, ...] = () if isinstance(source, FolderSource) else source.files
        self.created = None if isinstance(source, FolderSource) else source.created
        self._context = context
        self._source: Source | None = source  # None once it is removed
        self._copy: TemporaryDirectory[str] | None = None
        self._watch: FileWatch  # on the copy, while there is one
        self._copying = asyncio.Lock()

    async def path(self) -> Path:
        """The model file, beside any external data."""
        return (await self._fetch()).folder / MODEL_FILE

    async def load(self, start: Callable[[Path], Awaitable[Loaded]]) -> Loaded:
        """The worker that `start` gives for the model file, if no file changed while it read them."""
        for _ in range(2):  # the second fetch mends the damage or names it
            watch = await self._fetch()
            with contextlib.ExitStack() as doubt:
                loaded = await start(watch.folder / MODEL_FILE)
                doubt.callback(loaded.worker.discard)
                if not await asyncio.to_thread(watch.has_changed):
                    doubt.pop_all()
                    return loaded
        raise Unavailable("The model's files keep changing while it loads; stop whatever writes to them.")

    async def find_hashes(self, paths: Sequence[str]) -> None:
        """For a folder's version, whose load should not wait for them. Nothing, unless it has been copied."""
        if self._copy and not self.stored:
            folder = Path(self._copy.name)
            with contextlib.suppress(OSError):  # it was removed meanwhile
                self.stored = await asyncio.to_thread(lambda: tuple(describe(folder, path) for path in paths))

    def remove(self) -> None:
        self._source = None
        self._drop_copy()

    async def _fetch(self) -> FileWatch:
        if self._source and not isinstance(self._source, FolderSource):
            return await asyncio.to_thread(self._context.store.fetch_and_watch, self.name, self._source)
        async with self._copying:
            if self._copy is not None and await asyncio.to_thread(self._watch.has_changed):
                self._drop_copy()
            if self._copy is None and isinstance(self._source, FolderSource):
                await self._make_copy(self._source)
        if self._copy is None:
            raise NotFound(f"Version {self.number} of model {self.name!r} has been removed; try again.")
        return self._watch

    def _drop_copy(self) -> None:
        if self._copy:
            asyncio.get_running_loop().run_in_executor(None, self._copy.cleanup)
            self.stored = ()
        self._copy = None

    async def _make_copy(self, source: FolderSource) -> None:
        """Copies or builds it into a private folder, so that it can load again after its own has changed."""
        supervisor, self.inlined, self.members_settings = self._context.supervisor, {}, {}
        folder = await asyncio.to_thread(supervisor.temporary_folder)
        try:
            if source.triton and source.triton.steps:
                self.members_gpus = await build_ensemble(
                    supervisor, source.triton, self._find_member, Path(folder.name)
                )
            elif source.version.is_spec:
                # It may have served since before sizes were checked, so loading it only warns of them.
                await supervisor.build(
                    source.version.path, Path(folder.name), self._inline, checks_sizes=False
                )
            else:
                await supervisor.copy(source.version.path, Path(folder.name))
            self._watch = await asyncio.to_thread(FileWatch, Path(folder.name))
            with contextlib.suppress(OSError):
                self.created = (await asyncio.to_thread(source.version.path.stat)).st_mtime
            self._copy = folder if self._source else None
        finally:
            if self._copy is None:
                await asyncio.to_thread(folder.cleanup)

    async def _inline(self, name: str, number: int | None) -> Path:
        return await (await self._find(name, number)).files.path()

    async def _find_member(self, name: str, number: int | None) -> "Version":
        found = await self._find(name, number)
        self.members_settings[name, number] = passed_on(found)
        return found

    async def _find(self, name: str, number: int | None) -> "Version":
        """It notes what it finds, so that a change there has this version built again."""
        try:
            found = await self._context.find(name, number)
        except OpserveError:
            self.inlined[name, number] = None
            raise
        self.inlined[name, number] = found.files
        if self._is_part_of(found.files):
            through = "" if name == self.name else f" through {name!r}"
            message = f"Model {self.name!r} inlines itself{through}; inline another model."
            raise InvalidModel(message, code="cycle")
        return found

    def _is_part_of(self, other: "VersionFiles") -> bool:
        """An earlier build of this version counts too, or two specs would rebuild each other for ever."""
        reached = [other]
        for files in reached:
            reached += {each for each in files.inlined.values() if each and each not in reached}
        return any((files.name, files.number) == (self.name, self.number) for files in reached)
