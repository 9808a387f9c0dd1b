"""Copies a library of ops before the fork server loads it.

A loaded library is mapped from its file, so writing a new one over it crashes every process that has it.
"""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

_RESOLVED = re.compile(r"^\t.* => (/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)


def private_copy(library: Path, folder: Path) -> Path:
    """The copy keeps its place among its neighbours, which it may find through $ORIGIN.

    The libraries that it finds that way are copied too. Its folder's other entries are linked.
    """
    root = folder / hashlib.sha256(os.fsencode(library)).hexdigest()[:16]
    copy = root / library.relative_to(library.anchor)
    if copy.exists():
        return copy
    copy.parent.mkdir(parents=True)
    for file in (library, *_neighbours(library)):
        place = Path(os.path.normpath(file))
        (target := root / place.relative_to(place.anchor)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    for entry in library.parent.iterdir():
        if not (link := copy.with_name(entry.name)).exists():
            link.symlink_to(entry)
    return copy


def can_hold_libraries(folder: Path) -> bool:
    """A container's /tmp is often mounted with noexec."""
    return not os.statvfs(folder).f_flag & os.ST_NOEXEC


def _neighbours(library: Path) -> list[Path]:
    """ldd puts the library's folder in the place of $ORIGIN, and leaves any `..` after it."""
    listing = os.fsdecode(subprocess.run(["ldd", library], capture_output=True).stdout)
    return [path for path in map(Path, _RESOLVED.findall(listing)) if path.is_relative_to(library.parent)]
