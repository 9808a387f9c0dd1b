"""Groups nodes by the prefix of their names, in a worker, so that a network's timings read by layer."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Exporters join a node's scopes with one of these. The first that a name has is taken to be its separator.
_SEPARATORS = "/._"
_NUMBER = re.compile(r"[._]*\d+")

Scopes = tuple[str, ...]


class Groups:
    """A *layer* is a scope that differs from a sibling only by a number, as `layer.0` does from `layer.1`.

    A node's group is its outermost layer. Outside all layers, it is the outermost scope that holds neither a
    layer nor every named node.
    """

    def __init__(self, names: Iterable[str]) -> None:
        paths = {path for name in names if (path := _split(name)[1])}
        siblings: defaultdict[tuple[Scopes, str], set[Scopes]] = defaultdict(set)
        for scope in {path[:end] for path in paths for end in range(1, len(path) + 1)}:
            siblings[scope[:-1], _NUMBER.sub("", scope[-1])].add(scope)
        self._layers = {scope for alike in siblings.values() if len(alike) > 1 for scope in alike}
        self._too_wide = {layer[:end] for layer in self._layers for end in range(1, len(layer))}
        first = min(paths, default=())
        for end in range(1, len(first) + 1):
            if all(path[:end] == first[:end] for path in paths):
                self._too_wide.add(first[:end])

    def of(self, name: str) -> str:
        """Empty for a name without a prefix."""
        separator, path = _split(name)
        scopes = (path[:end] for end in range(1, len(path)))
        found = next(
            (scope for scope in scopes if scope in self._layers or scope not in self._too_wide), path
        )
        return separator * name.startswith(separator) + separator.join(found) if found else ""


def _split(name: str) -> tuple[str, Scopes]:
    """The separator, and the scopes that the node is in."""
    separator = next((each for each in _SEPARATORS if each in name), "/")
    return separator, tuple(name.removeprefix(separator).split(separator)[:-1])
