"""Reads a model's files from the hub or from a folder, and turns each failure into one sentence."""

import contextlib
import importlib
import json
import os
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from opserve.codecs.json_errors import explain_json_error
from opserve.errors import BadRequest, Forbidden, NotFound, OpserveError, Unavailable
from opserve.extras import need
from opserve.store.disk import NO_SPACE


def unfit(message: str) -> BadRequest:
    return BadRequest(message, code="unfit_repository")


class Repository:
    """All files come from one commit. They are downloaded when they are first asked for."""

    def __init__(self, given: str, revision: str | None = None) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        self._hub = need("huggingface_hub", "hub", "Pulling")
        self.name, self.commit, self._tag = given, None, None
        self._folder = Path(given) if given and Path(given).is_dir() else None
        if not self._folder and (given.startswith((".", "/")) or "://" in given or Path(given).is_file()):
            remedy = "give a name such as Xenova/all-MiniLM-L6-v2, or use `opserve upload` for one file"
            raise NotFound(f"There is no folder {given[:200]!r}; {remedy}.", code="unknown_repository")
        if self._folder:
            if revision:
                raise BadRequest(f"{given} is a folder, which has no revisions; leave --revision out.")
            paths = (path.relative_to(self._folder) for path in self._folder.rglob("*") if path.is_file())
            self.files = sorted(
                str(path) for path in paths if not any(part.startswith(".") for part in path.parts)
            )
            return
        with self._explained():
            info = self._hub.model_info(given, revision=revision)
        self.commit, self._tag = info.sha, info.pipeline_tag
        self.files = sorted(each.rfilename for each in info.siblings or ())

    def path(self, file: str) -> Path:
        if file not in self.files:
            raise unfit(
                f"{self.name} has no {file}, which its model needs; add it, or pull another repository."
            )
        if self._folder:
            return self._folder / file
        with self._explained(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Not enough free disk space")  # the error will say so
            return Path(self._hub.hf_hub_download(self.name, file, revision=self.commit))

    def json(self, file: str, kind: type = dict) -> Any:
        """Empty for a file that is not there."""
        if file not in self.files:
            return kind()
        try:
            parsed = json.loads(self.path(file).read_bytes())
        except (ValueError, RecursionError) as error:
            raise unfit(explain_json_error(f"{file} of {self.name}", error)) from None
        if not isinstance(parsed, kind):
            raise unfit(
                f"{file} of {self.name} holds another kind of JSON than it should; save the model again."
            )
        return parsed

    @cached_property
    def card(self) -> dict[str, Any]:
        """The header of its README. A card is prose first, so one that cannot be read says nothing."""
        header = None
        if "README.md" in self.files:
            file = self.path("README.md")
            with contextlib.suppress(Exception):
                header = self._hub.metadata_load(file)
        return {"pipeline_tag": self._tag, **(header or {})}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # those of its HTTP library have no base in common with its own
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> OpserveError:
        errors, name = importlib.import_module("huggingface_hub.errors"), self.name[:200]
        sign_in = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return Forbidden(
                f"{name} is gated; accept its terms on its page at the hub, and {sign_in}.",
                code="gated_repository",
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return NotFound(
                f"{name} has no such revision; give a branch, a tag or a commit.", code="unknown_repository"
            )
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            message = (
                f"{name!r} is neither a folder nor a model that the hub shows you; check the spelling, "
                f"and for a private one {sign_in}."
            )
            return NotFound(message, code="unknown_repository")
        if isinstance(error, OSError) and (error.errno in NO_SPACE or error.filename):
            return disk_fault(error)
        cause = f"answered {status}" if status else "cannot be reached"
        return Unavailable(
            f"The hub {cause}; check the network and try again, or pull a local folder.",
            code="hub_unreachable",
        )


def disk_fault(error: OSError) -> Unavailable:
    if error.errno in NO_SPACE:
        remedy = "free some space, or point HF_HOME and TMPDIR at a larger one"
        return Unavailable(f"The disk is full; {remedy}.", code="disk_full")
    return Unavailable(
        f"{error.filename or 'A file'} cannot be used ({error.strerror}); check its permissions."
    )
