"""Turns the runtime's profile of one run into a RunProfile with the user's node names, in a worker."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from opserve.graph.fusions import TracedNode
from opserve.ipc.run_profile import ProfiledNode, RunProfile, Shapes, Span

_NODE_SUFFIX = "_kernel_time"
_SPANS_PER_NODE = 32

Event = dict[str, Any]


@dataclass(eq=False)
class _Label:
    """What a node of the running graph is called, and the labels of its subgraphs' nodes."""

    name: str
    sources: tuple[str, ...]
    unseen: dict[tuple[str, str], deque["_Label"]] = field(default_factory=lambda: defaultdict(deque))
    seen: dict[tuple[str, str], "_Label"] = field(default_factory=dict)


class ProfileReader:
    """Not thread-safe: it learns which event is which node as it meets them."""

    def __init__(self, traced: Iterable[TracedNode], uploaded_names: set[str]) -> None:
        self._uploaded_names = uploaded_names
        self._uses: Counter[str] = Counter()
        self._root = _Label("", ())
        self._add_labels(self._root, traced)

    def read(self, text: bytes, started: float) -> RunProfile | None:
        """None if the file is not whole, as when the disk is full."""
        try:
            events = orjson.loads(text)
        except orjson.JSONDecodeError:
            return None
        if not events:
            return None
        start = min(event["ts"] for event in events)
        duration = max(event["ts"] + event["dur"] for event in events) - start

        executions: dict[_Label, list[tuple[Event, int]]] = defaultdict(list)
        parents = {}
        for label, parent, event in self._labelled(_nest(events), self._root):
            own = event["dur"] - sum(child["dur"] for child in event["children"])
            executions[label].append((event, max(own, 0)))
            parents[label] = parent.name or None
        nodes = tuple(_summarise(label, parents[label], runs) for label, runs in executions.items())
        spans = tuple(
            Span(index, event["ts"] - start, event["dur"], own)
            for index, runs in enumerate(executions.values())
            for event, own in runs[:_SPANS_PER_NODE]
        )
        return RunProfile(started, duration, nodes, spans)

    def _add_labels(self, parent: _Label, nodes: Iterable[TracedNode]) -> None:
        for node in nodes:
            label = _Label(self._unique(node.name), node.sources)
            parent.unseen[node.runtime_name, node.op].append(label)
            self._add_labels(label, node.children)

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self._unique(f"{name} #{self._uses[name]}")

    def _labelled(self, events: list[Event], parent: _Label) -> Iterator[tuple[_Label, _Label, Event]]:
        for event in events:
            key = event["name"], event["args"]["node_index"]
            if (label := parent.seen.get(key)) is None:
                label = parent.seen[key] = self._identify(event, parent)
            yield label, parent, event
            if event["children"]:
                yield from self._labelled(event["children"], label)

    def _identify(self, event: Event, parent: _Label) -> _Label:
        name, op = event["name"].removesuffix(_NODE_SUFFIX), event["args"]["op_name"]
        # The profile calls an unnamed node OP_INDEX. Such nodes run in the order of the traced graph.
        unnamed = name == f"{op}_{event['args']['node_index']}"
        if candidates := parent.unseen[name, op] or (unnamed and parent.unseen["", op]):
            return candidates.popleft()
        # Another execution provider has optimised the graph in its own way.
        if name in self._uploaded_names:
            return _Label(name, (name,))
        return _Label(self._unique(name), parent.sources)


def _nest(events: list[Event]) -> list[Event]:
    """The main graph's node events, with those that ran inside each as its `children`.

    An event is written when it ends, so its children are the latest ones that began after it did.
    """
    threads: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith(_NODE_SUFFIX):
            finished = threads[event["tid"]]
            first = len(finished)
            while first and finished[first - 1]["ts"] >= event["ts"]:
                first -= 1
            event["children"] = finished[first:]
            finished[first:] = [event]
    return [event for finished in threads.values() for event in finished]


def _summarise(label: _Label, parent: str | None, runs: list[tuple[Event, int]]) -> ProfiledNode:
    details = runs[-1][0]["args"]
    return ProfiledNode(
        name=label.name,
        op=details["op_name"],
        sources=label.sources,
        parent=parent,
        provider=details["provider"],
        input_shapes=_shapes(details["input_type_shape"]),
        output_shapes=_shapes(details["output_type_shape"]),
        output_bytes=int(details["output_size"]),
        executions=len(runs),
        total_us=sum(own for _, own in runs),
    )


def _shapes(typed: list[dict[str, list[int]]]) -> Shapes:
    return tuple(tuple(shape) for tensor in typed for shape in tensor.values())
