"""Says who made a request, and which models they may see."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, slots=True)
class Identity:
    name: str | None = None  # of the token; None where no token was needed
    models: tuple[str, ...] | None = None  # patterns of names; None is every model

    def sees(self, model: str) -> bool:
        return self.models is None or any(fnmatchcase(model, pattern) for pattern in self.models)
