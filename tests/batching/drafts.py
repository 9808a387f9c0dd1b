"""A small graph around one op, as a generator draws it: before any of its axes is chosen as the batch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

OLDEST_OPSET, NEWEST_OPSET = 7, 27
WORDS = np.array(["", "rain", "the cat", "Rain on the cat #", "a b a b"], object)


@dataclass
class Tensor:
    """An input of the graph. It becomes a constant unless it has the axis that is chosen as the batch."""

    name: str
    dims: tuple  # sizes, and letters that stand for sizes
    draw: Callable  # takes a shape
    poisonable: bool = True
    mask: tuple | None = None  # what it holds at padded and at real positions, if it is the op's mask


class Draft:
    def __init__(self, domain, op, rng):
        self.domain, self.op, self.rng = domain, op, rng
        self.opset = self.pick(_opsets(op) if domain == "" else [21])
        self.float = self.pick([np.float32] * 6 + [np.float64, np.float16])
        self.tensors, self.nodes, self.constants = [], [], []
        self.used = set()  # the names that nodes read, in subgraphs too
        self._sizes, self._numbers = {}, itertools.count()

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def either(self, *choices):
        return self.pick(choices)

    def maybe(self, value):
        return self.either(value, None)

    def since(self, opset, value):
        """An attribute or input that older opsets lack."""
        return value if self.opset >= opset else None

    def each(self, items, *choices):
        return [self.pick(choices) for _ in items]

    def dims(self, least=1, most=4):
        return list("abcde"[: self.rng.integers(least, most + 1)])

    def size(self, dim, least=1):
        """At most one axis is long enough for a kernel's vector loop."""
        if isinstance(dim, str) and dim not in self._sizes:
            long = [] if max(self._sizes.values(), default=0) > 5 else [9, 19]
            self._sizes[dim] = max(least, self.pick([1, 2, 3, 3, 4, 5, *long]))
        return self._sizes.get(dim, dim)

    def axis(self, dims, extra=0):
        rank = len(dims) + extra
        return int(self.rng.integers(-rank if self.opset >= 11 else 0, rank))

    def axes(self, dims):
        order = self.rng.permutation(len(dims))[: self.either(1, 1, 2, 3)]
        return [int(axis) - self.either(0, len(dims) if self.opset >= 11 else 0) for axis in order]

    def broadcastable(self, dims):
        kept = dims[self.either(0, 0, self.rng.integers(len(dims) + 1)) :]
        return [self.either(dim, dim, 1) for dim in kept]

    def tensor(self, dims, draw, **fields):
        self.tensors.append(Tensor(self.name(), tuple(dims), draw, **fields))
        return self.tensors[-1].name

    def real(self, *dims, low=-2, high=2, dtype=None):
        return self.tensor(dims, lambda shape: self.rng.uniform(low, high, shape).astype(dtype or self.float))

    def single(self, *dims, **limits):
        return self.real(*dims, dtype=np.float32, **limits)

    def ints(self, *dims, low=0, high=4, dtype=np.int64, poisonable=True):
        """From `low` up to but not including `high`."""
        return self.tensor(dims, lambda s: self.rng.integers(low, high, s, dtype), poisonable=poisonable)

    def codes(self, *dims, dtype=np.uint8):
        return self.ints(*dims, high=100, dtype=dtype)

    def flags(self, *dims):
        return self.tensor(dims, lambda shape: self.rng.random(shape) < 0.5)

    def texts(self, *dims):
        return self.tensor(dims, lambda shape: self.rng.choice(WORDS, shape))

    def mask(self, *dims, off, on):
        """Each row keeps its first position."""

        def draw(shape):
            return np.where(self.rng.random(shape) < 0.3 * (np.arange(shape[-1]) > 0), off, on)

        return self.tensor(dims, draw, mask=(off, on))

    def floats(self, count):
        """For an attribute."""
        return self.rng.uniform(0.1, 1, count).tolist()

    def name(self):
        return f"v{next(self._numbers)}"

    def add(self, op, *inputs, outputs=None, domain="", **attributes):
        """Inputs are names, constants, or None for those left out. Attributes that are None are left out."""
        names = [self._input(value) for value in inputs]
        while names and not names[-1]:
            names.pop()
        self.used.update(names)
        results = [self.name() for _ in range(outputs or 1)]
        self.nodes.append(onnx.helper.make_node(op, names, results, domain=domain, **attributes))
        return results if outputs else results[0]

    def call(self, *inputs, **attributes):
        """Adds the op under test."""
        return self.add(self.op, *inputs, domain=self.domain, **attributes)

    def call_with(self, opset, *inputs, outputs=None, attributes=None, **moved):
        """For arguments that were attributes before `opset`, and have been inputs since."""
        if self.opset >= opset:
            return self.call(*inputs, *moved.values(), outputs=outputs, **attributes or {})
        return self.call(*inputs, outputs=outputs, **moved, **attributes or {})

    def length(self, tensor, axis):
        """The size of an axis when the graph runs, as a vector of one element."""
        return self.add("Gather", self.add("Shape", tensor), [axis])

    def body(self, inputs, build):
        """A subgraph. `inputs` are element types, and `build` gives its outputs with theirs."""
        outer, self.nodes = self.nodes, []
        ports = [onnx.helper.make_tensor_value_info(self.name(), kind, None) for kind in inputs]
        results = build(*(port.name for port in ports))
        outputs = [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in results]
        inner, self.nodes = self.nodes, outer
        return onnx.helper.make_graph(inner, self.name(), ports, outputs)

    def _input(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), self.name()))
        return self.constants[-1].name


def _opsets(op):
    """Those in which the op changed, as each has a kernel of its own."""
    found, opset = set(), NEWEST_OPSET
    while opset >= OLDEST_OPSET and onnx.defs.has(op, opset):
        schema = onnx.defs.get_schema(op, opset)
        found |= set() if schema.deprecated else {max(schema.since_version, OLDEST_OPSET)}
        opset = schema.since_version - 1
    return sorted(found) or [9, 9, 21]
