"""Says who made a request to the server, and what they may see and do."""

import re
from collections.abc import Collection, Mapping
from fnmatch import translate
from typing import TypeVar

T = TypeVar("T")


class Identity:
    __slots__ = ("_matches", "is_admin", "name")

    def __init__(self, name: str, is_admin: bool = False, patterns: Collection[str] | None = None) -> None:
        """`patterns` are those of the models' names. None stands for every model."""
        self.name, self.is_admin = name, is_admin
        self._matches = None
        if patterns is not None and "*" not in patterns:
            self._matches = re.compile("|".join(map(translate, patterns)) or "(?!)").match

    @property
    def sees_all(self) -> bool:
        return self._matches is None

    def sees(self, model: str) -> bool:
        return self._matches is None or self._matches(model) is not None

    def visible(self, by_name: Mapping[str, T]) -> dict[str, T]:
        """In the order of their names."""
        return {name: by_name[name] for name in sorted(by_name) if self.sees(name)}


ANONYMOUS = Identity("anonymous")  # where no token is needed
