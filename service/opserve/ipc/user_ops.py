"""Names the user's ops with the hashes of their files, so that a change shows. All processes use it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class UserOp:
    """A third-party library, whose ops cannot be listed, is one with an empty name."""

    domain: str
    name: str
    path: Path
    sha256: str

    def to_json(self) -> dict[str, Any]:
        """Without the folder, which is the server's."""
        return {"name": self.name, "domain": self.domain, "file": self.path.name, "sha256": self.sha256}


def code_for(loaded: Sequence[UserOp], names: Iterable[tuple[str, str]]) -> tuple[UserOp, ...]:
    """For each domain and name, the op that is declared so, or else every library that could hold it."""
    declared = {(op.domain, op.name): [op] for op in loaded}
    libraries = [op for op in loaded if not op.name]
    return tuple(
        replace(op, domain=domain, name=name)
        for domain, name in sorted(set(names))
        for op in declared.get((domain, name), libraries)
    )
