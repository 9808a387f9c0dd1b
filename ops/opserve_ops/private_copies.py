"""Copies a library of ops before the fork server loads it.

A loaded library is mapped from its file, so writing a new one over it crashes every process that has it.
"""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

_RESOLVED = re.compile(r"^\t.* => (/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)
_LINKED_LEVELS = 4  # a library's own folder, and those above it


def private_copy(library: Path, folder: Path) -> Path:
    """The copy keeps its place among its neighbours, which it may find through $ORIGIN.

    The libraries that it finds that way are copied too. Whatever else lies near them is linked.
    """
    root = folder / hashlib.sha256(os.fsencode(library)).hexdigest()[:16]
    copy = root / library.relative_to(library.anchor)
    if copy.exists():
        return copy
    originals = [library, *(Path(os.path.normpath(file)) for file in _neighbours(library))]
    for file in originals:
        (target := root / file.relative_to(file.anchor)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    for near in {folder for file in originals for folder in file.parents[:_LINKED_LEVELS]}:
        with contextlib.suppress(PermissionError):  # a home folder may be entered, but not listed
            for entry in near.iterdir():
                if not os.path.lexists(link := root / entry.relative_to(entry.anchor)):
                    link.symlink_to(entry)
    return copy


def can_hold_libraries(folder: Path) -> bool:
    """A container's /tmp is often mounted with noexec."""
    return not os.statvfs(folder).f_flag & os.ST_NOEXEC


def _neighbours(library: Path) -> list[Path]:
    """ldd puts the library's folder in the place of $ORIGIN, and leaves any `..` after it."""
    if not (ldd := shutil.which("ldd", path=os.defpath) or shutil.which("ldd")):
        return []  # they are then linked, and still load
    listing = os.fsdecode(subprocess.run([ldd, library], capture_output=True).stdout)
    return [path for path in map(Path, _RESOLVED.findall(listing)) if path.is_relative_to(library.parent)]
