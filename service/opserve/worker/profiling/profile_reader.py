"""Turns the runtime's profile of one run into tables with the user's node names, in a worker."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson

from opserve.graph.fusions import TracedNode
from opserve.ipc.run_profile import ProfiledNodes
from opserve.worker.profiling.groups import Groups

_NODE_SUFFIX = "_kernel_time"
_SPANS_PER_NODE = 32
_NEXT_EVENT = b',\n{"cat"'
# Each is about half a millisecond of work.
_SLICE_BYTES = 32 << 10
_SLICE_EVENTS = 128

T = TypeVar("T")
Rest = Callable[[], None]


class _Event(NamedTuple):
    """One execution of a node."""

    name: str
    op: str
    node_index: str
    start: int
    duration: int
    details: bytes  # JSON, since thousands of nested lists would set off long garbage collections
    children: Sequence["_Event"]  # what ran inside it


@dataclass(eq=False)
class _Label:
    """What a node of the running graph is called, and the labels of its subgraphs' nodes."""

    name: str
    sources: tuple[str, ...]
    unseen: dict[tuple[str, str], deque["_Label"]] = field(default_factory=lambda: defaultdict(deque))
    seen: dict[tuple[str, str], "_Label"] = field(default_factory=dict)


class ProfileReader:
    """It learns which event is which node as it meets them."""

    def __init__(self, traced: Iterable[TracedNode], uploaded_names: set[str]) -> None:
        self._uploaded_names = uploaded_names
        self._groups = Groups(uploaded_names)
        self._uses: Counter[str] = Counter()
        self._learning = threading.Lock()
        self._root = _Label("", ())
        self.known_nodes = 0
        self._add_labels(self._root, traced)

    def read(self, text: bytes, rest: Rest = lambda: None) -> ProfiledNodes:
        """`rest` is called often, to let other threads have the interpreter.

        Raises ValueError if the file is not whole, as when the disk is full.
        """
        events, start, end = _nest(_parse(text, rest))
        numbers: dict[_Label, int] = {}
        latest: dict[_Label, tuple[_Label, _Event]] = {}
        totals: list[int] = []
        spans: list[int] = []
        for label, parent, event in _sliced(self._labelled(events, self._root), rest):
            if (number := numbers.setdefault(label, len(numbers))) == len(latest):
                totals += (0, 0)
            latest[label] = parent, event
            own = max(event.duration - sum(child.duration for child in event.children), 0)
            totals[2 * number] += 1
            totals[2 * number + 1] += own
            if totals[2 * number] <= _SPANS_PER_NODE:
                spans += (number, event.start - start, event.duration, own)
        return ProfiledNodes(
            end - start,
            tuple(label.name for label in latest),
            tuple(self._describe(label, *latest[label]) for label in _sliced(latest, rest)),
            tuple(event.op for _, event in latest.values()),
            np.array(totals, np.int64).reshape(-1, 2),
            np.array(spans, np.int64).reshape(-1, 4),
        )

    def _describe(self, label: _Label, parent: _Label, event: _Event) -> bytes:
        described = {
            "name": label.name,
            "op": event.op,
            "group": self._groups.of(label.name),
            "sources": label.sources,
            "parent": parent.name or None,
        }
        return orjson.dumps(described)[:-1] + b"," + event.details[1:]

    def _add_labels(self, parent: _Label, nodes: Iterable[TracedNode]) -> None:
        for node in nodes:
            label = _Label(self._unique(node.name), node.sources)
            parent.unseen[node.runtime_name, node.op].append(label)
            self.known_nodes += 1
            self._add_labels(label, node.children)

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self._unique(f"{name} #{self._uses[name]}")

    def _labelled(self, events: Iterable[_Event], parent: _Label) -> Iterator[tuple[_Label, _Label, _Event]]:
        for event in events:
            key = event.name, event.node_index
            with self._learning:
                if (label := parent.seen.get(key)) is None:
                    label = parent.seen[key] = self._identify(event, parent)
            yield label, parent, event
            if event.children:
                yield from self._labelled(event.children, label)

    def _identify(self, event: _Event, parent: _Label) -> _Label:
        name, op = event.name, event.op
        # The profile calls an unnamed node OP_INDEX. Such nodes run in the order of the traced graph.
        unnamed = name == f"{op}_{event.node_index}"
        if candidates := parent.unseen[name, op] or (unnamed and parent.unseen["", op]):
            return candidates.popleft()
        # Another execution provider has optimised the graph in its own way.
        if name in self._uploaded_names:
            return _Label(name, (name,))
        return _Label(self._unique(name), parent.sources)


def has_node(text: bytes) -> bool:
    return _NODE_SUFFIX.encode() in text


def _parse(text: bytes, rest: Rest) -> Iterator[dict[str, Any]]:
    """A slice of the list at a time, because the parser keeps the interpreter for the whole of a call."""
    start = text.index(b"[") + 1
    while (end := text.find(_NEXT_EVENT, start + _SLICE_BYTES)) > 0:
        yield from orjson.loads(b"[%b]" % text[start:end])
        start = end + 1
        rest()
    yield from orjson.loads(b"[" + text[start:])


def _sliced(items: Iterable[T], rest: Rest) -> Iterator[T]:
    for count, item in enumerate(items, 1):
        yield item
        if not count % _SLICE_EVENTS:
            rest()


def _nest(records: Iterable[dict[str, Any]]) -> tuple[list[_Event], int, int]:
    """The main graph's nodes, and when the run began and ended.

    An event is written when it ends, so its children are the latest ones that began after it did.
    """
    threads: dict[int, list[_Event]] = defaultdict(list)
    moments: list[int] = []
    for record in records:
        start, duration = record["ts"], record["dur"]
        moments += (start, start + duration)
        if record["cat"] == "Node" and record["name"].endswith(_NODE_SUFFIX):
            finished, given = threads[record["tid"]], record["args"]
            first = len(finished)
            while first and finished[first - 1].start >= start:
                first -= 1
            name, children = record["name"].removesuffix(_NODE_SUFFIX), tuple(finished[first:])
            finished[first:] = [
                _Event(
                    name, given["op_name"], given["node_index"], start, duration, _details(given), children
                )
            ]
    return [event for finished in threads.values() for event in finished], min(moments), max(moments)


def _details(given: dict[str, Any]) -> bytes:
    details = {
        "provider": given["provider"],
        "input_shapes": [shape for tensor in given["input_type_shape"] for shape in tensor.values()],
        "output_shapes": [shape for tensor in given["output_type_shape"] for shape in tensor.values()],
        "output_bytes": int(given["output_size"]),
    }
    return bytes(memoryview(orjson.dumps(details)))  # a copy, without the kilobyte of room to grow
