"""Scans the --models folders, and reports a changed model once its files are at rest. Runs in the server."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from opserve.repository.layouts import FolderModel, find_models
from opserve.repository.snapshot import Snapshot

log = logging.getLogger(__name__)

QUIET_SECONDS = 0.5


class ModelFolders:
    def __init__(self, folders: Sequence[Path], model_name: str | None = None) -> None:
        """`model_name` names the model of a folder that is itself one model."""
        self._folders = [folder.absolute() for folder in folders]
        self._model_name = model_name
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._by_folder: dict[Path, list[FolderModel]] = {}
        self._found: dict[str, FolderModel] = {}
        self._changed_at: dict[str, float] = {}
        self._settled: dict[str, FolderModel] = {}
        self._warnings: set[str] = set()

    def scan(self, *, settle: bool = True) -> dict[str, FolderModel]:
        """The models by name; the very same dict while nothing changes. Blocks, and is thread-safe.

        A model whose files are still changing is given as it was before, unless `settle` is false.
        """
        with self._lock:
            if self._snapshot is None:
                settle = False
            elif settle and not self._changed_at and not self._snapshot.is_due():
                return self._settled
            now = time.monotonic()
            if self._snapshot is None or not self._snapshot.is_current():
                before, self._found = self._found, self._find()
                names = before.keys() | self._found.keys()
                self._changed_at |= {name: now for name in names if before.get(name) != self._found.get(name)}
            quiet = {name for name, at in self._changed_at.items() if not settle or now - at >= QUIET_SECONDS}
            if quiet:
                self._settled = {name: model for name, model in self._settled.items() if name not in quiet}
                self._settled |= {name: model for name, model in self._found.items() if name in quiet}
                self._changed_at = {name: at for name, at in self._changed_at.items() if name not in quiet}
            return self._settled

    def _find(self) -> dict[str, FolderModel]:
        self._snapshot = snapshot = Snapshot()
        models: dict[str, FolderModel] = {}
        warnings = []
        known = {version.path for model in self._settled.values() for version in model.versions.values()}
        for folder in self._folders:
            try:
                self._by_folder[folder] = list(find_models(snapshot, folder, self._model_name, known))
                if not snapshot.is_folder(folder):
                    warnings.append(f"{folder} is not a folder: check --models.")
            except OSError as error:
                snapshot.distrust()
                warnings.append(
                    f"{folder} cannot be read ({error.strerror}), so its models stay as they were."
                )
            for model in self._by_folder.get(folder, ()):
                if models.setdefault(model.name, model) is not model:
                    warnings.append(
                        f"Another model named '{model.name}' in {folder} is not served: rename it."
                    )
                elif model.triton and model.triton.ignored:
                    ignored = ", ".join(model.triton.ignored)
                    warnings.append(f"Model '{model.name}': ignored in config.pbtxt: {ignored}.")
        for warning in warnings:
            if warning not in self._warnings:
                log.warning("%s", warning)
        self._warnings = set(warnings)
        return models
