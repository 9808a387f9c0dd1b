"""Writes Prometheus's text format for the server. Its own library takes 4 ms for one version's series."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def label(name: str, value: str) -> str:
    """Several labels are joined with commas."""
    return f'{name}="{value.translate(_ESCAPES)}"'


class Family:
    """A metric's name and type. Its methods give lines of text."""

    def __init__(
        self, name: str, kind: Literal["counter", "gauge", "histogram", "untyped"], doc: str
    ) -> None:
        self.name = name
        self.heading = f"# HELP {name} {doc}\n# TYPE {name} {kind}\n".encode()

    def line(self, labels: str, value: float) -> str:
        return f"{self.name}{{{labels}}} {value}\n" if labels else f"{self.name} {value}\n"

    def lines(self, labels: str, by: str, values: Mapping[str, float]) -> str:
        """One for each value, whose key becomes the label `by`."""
        return "".join([self.line(f"{labels},{label(by, key)}", value) for key, value in values.items()])


class Histogram(Family):
    def __init__(self, name: str, doc: str, bounds: Iterable[float]) -> None:
        super().__init__(name, "histogram", doc)
        self._bounds = [*(str(float(bound)) for bound in bounds), "+Inf"]

    def buckets(self, labels: str, counts: Sequence[int], total: float) -> str:
        """`counts` has each bucket's own count, and last that of the values above every bound."""
        start, running = f'{self.name}_bucket{{{labels},le="', list(itertools.accumulate(counts))
        lines = [f'{start}{bound}"}} {count}\n' for bound, count in zip(self._bounds, running, strict=True)]
        lines.append(f"{self.name}_count{{{labels}}} {running[-1]}\n{self.name}_sum{{{labels}}} {total}\n")
        return "".join(lines)


class Page:
    """Takes lines in any order and gives them by family, because the format wants a family in one place."""

    def __init__(self) -> None:
        self.size = 0  # in bytes
        self._pieces: dict[Family, list[bytes]] = {}

    def add(self, lines_by_family: Iterable[tuple[Family, str]]) -> None:
        for family, lines in lines_by_family:
            if not lines:
                continue
            if family not in self._pieces:
                self._pieces[family] = [family.heading]
                self.size += len(family.heading)
            piece = lines.encode()
            self._pieces[family].append(piece)
            self.size += len(piece)

    def drain(self, chunk_bytes: int) -> Iterator[bytes]:
        """Gives the text once, in chunks of about that size: copying or freeing it all at once takes long."""
        chunk = bytearray()
        for pieces in self._pieces.values():
            pieces.reverse()
            while pieces:
                chunk += pieces.pop()
                if len(chunk) >= chunk_bytes:
                    yield bytes(chunk)
                    chunk.clear()
        yield bytes(chunk)
