"""Checks all of a store or its backup, and writes nothing to it. Runs in the user's process."""

from dataclasses import dataclass, field
from pathlib import Path

from opserve.errors import NotFound, OpserveError, Problem
from opserve.store.entries import highest_numbers
from opserve.store.history import History
from opserve.store.log import ModelLog
from opserve.store.objects import DamagedFile, Objects
from opserve.store.store import check_format, open_objects, upload_key


@dataclass
class Verified:
    models: int = 0
    versions: int = 0
    entries: int = 0
    size_bytes: int = 0
    problems: list[Problem] = field(default_factory=list)


def verify_store(location: str, cache: Path) -> Verified:
    if Path(location).is_file():
        raise NotFound(f"{location} is a file; give the store's folder, and unpack an archive first.")
    objects, verified = open_objects(location, cache), Verified()
    format_line = objects.read("format")
    check_format(format_line)
    lengths = highest_numbers(key for key, _ in objects.list_under("logs"))
    folders = {key.split("/")[1] for key, _ in objects.list_under("files") if key.count("/") >= 3}
    if format_line is None and not (lengths or folders):
        raise NotFound(f"There is no store at {location}; give the place that --store names.")
    if format_line is None:
        message = "The file 'format' is missing; copy it from the original store."
        verified.problems.append(Problem("error", "corrupt_file", message))
    for key in sorted(folders - lengths.keys()):
        message = (
            f"Model '{key}' has files but no log; copy logs/{key} too, unless its only upload broke off."
        )
        verified.problems.append(Problem("error", "corrupt_file", message))
    for key, length in lengths.items():
        try:
            history = ModelLog(objects, key).replay(length)
        except OpserveError as error:
            if error.code == "store_unavailable":
                raise
            verified.problems.append(Problem("error", error.code, error.message))
            continue
        verified.entries += length
        _verify_files(objects, history, verified)
    return verified


def _verify_files(objects: Objects, history: History, verified: Verified) -> None:
    verified.models += bool(history.versions)
    for version in history.versions.values():
        upload = upload_key(history.name, version.upload)
        verified.versions += 1
        verified.size_bytes += sum(file.size for file in version.files)
        try:
            objects.fetch_upload(upload, version.files, cached=False)
        except DamagedFile as damaged:
            message = (
                f"The file '{damaged}' of model '{history.name}', version {version.number}, is missing or "
                f"does not match its hash; restore {upload}, or upload the model again."
            )
            verified.problems.append(Problem("error", "corrupt_file", message))
        finally:
            objects.forget_upload(upload)
