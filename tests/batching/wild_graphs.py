"""Graphs of random ops with random axes and shapes, built with no idea of which ones mix rows."""

import itertools
import math

import numpy as np
import onnx

from batching.truth import literal_session
from support.models import oracle, parse

ROW_COUNTS = (1, 3, 2)


class WildGraph:
    """Grows by trial: a step is kept if the runtime can run it for every batch size."""

    def __init__(self, rng):
        self.rng = rng
        self.numbers = itertools.count()
        trailing = self.pick([(), (4,), (2, 3), (3, 2, 2), (2, 2)])
        declared = ["N", *(self.pick([size, f"D{axis}"]) for axis, size in enumerate(trailing))]
        self.model = parse(f"(float[{','.join(map(str, declared))}] x) => (float x) {{}}")
        self.requests = [{"x": rng.normal(0, 2**n, (n, *trailing)).astype(np.float32)} for n in ROW_COUNTS]
        self.shapes = {"x": (sum(ROW_COUNTS), *trailing)}  # in the merged run

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, op, *inputs, **attributes):
        graph = self.model.graph
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"v{next(self.numbers)}"
        graph.node.append(onnx.helper.make_node(op, names, [name], name, **attributes))
        return name

    def constant(self, value):
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.asarray(value)))

    def grow(self):
        graph, before = self.model.graph, len(self.model.graph.node)
        source = self.pick([*self.shapes, *list(self.shapes)[-1:] * 4])
        name = self.pick(_STEPS)(self, source)
        self._drop_unused(name, before)
        graph.output[0].CopyFrom(onnx.ValueInfoProto(name=name))
        try:
            session = literal_session(self.model)
            for request in self.requests:
                oracle(session, request)
            result = oracle(session, {"x": np.concatenate([request["x"] for request in self.requests])})[name]
        except Exception:
            result = np.empty(0)
        if 0 < result.size < 5000 and result.ndim > 0:
            self.shapes[name] = result.shape
        else:
            del graph.node[before:]
            graph.output[0].name = list(self.shapes)[-1]

    def _drop_unused(self, result, start):
        """A step builds all its alternatives, and then picks one."""
        nodes, needed = self.model.graph.node, {result}
        for index in reversed(range(start, len(nodes))):
            if nodes[index].name in needed:
                needed.update(nodes[index].input)
            else:
                del nodes[index]

    def other(self):
        return self.pick(list(self.shapes))

    def axis(self, name, extra=0):
        rank = len(self.shapes[name]) + extra
        return int(self.rng.integers(-rank, rank))

    def size(self, name, axis=None):
        return self.add("Gather", self.add("Shape", name), [self.axis(name) if axis is None else axis])

    def some_size(self):
        kind = self.rng.integers(8)
        if kind == 0:
            return self.add(
                self.pick(["Mul", "Mul", "Add", "Div", "Max"]), self.some_size(), self.some_size()
            )
        return self.constant([int(self.rng.integers(1, 4))]) if kind < 3 else self.size(self.other())


def _reshape(g, x):
    """Regroups the tensor's own sizes in any order, or those of another tensor."""
    like = g.pick([x, x, g.other()])
    axes = range(len(g.shapes[like]))
    sizes = [g.size(like, int(axis)) for axis in g.pick([axes, g.rng.permutation(axes)])]
    if len(sizes) > 1 and g.rng.random() < 0.6:
        at = g.rng.integers(len(sizes) - 1)
        sizes[at : at + 2] = [g.add("Mul", *sizes[at : at + 2])]
    if g.rng.random() < 0.6:
        sizes[g.rng.integers(len(sizes))] = g.pick([[-1], [-1], [0]])
    if g.rng.random() < 0.3:
        sizes.insert(g.rng.integers(len(sizes) + 1), g.pick([[-1], [1], [2], g.some_size()]))
    return g.add("Reshape", x, g.add("Concat", *sizes, axis=0))


def _slice(g, x):
    start, end = (g.pick([[0], [0], [1], [-1], [2**63 - 1], [-(2**63)], g.some_size()]) for _ in range(2))
    return g.add("Slice", x, start, end, [g.axis(x)], [g.pick([1, 1, 1, 2, -1])])


def _sizes_like(g, x):
    sizes = [g.pick([[1], [1], g.some_size()]) for _ in g.shapes[x]]
    return g.add("Concat", *sizes, axis=0)


def _counted(g):
    return g.add("Range", 0, g.add("Squeeze", g.some_size(), [0]), 1)


def _gather_flattened(g, x):
    starts = g.add("Mul", _counted(g), g.some_size())
    offset = g.pick([[0], [1], [-1], [3], g.add("ArgMax", g.other(), axis=-1, keepdims=0)])
    return g.add("Gather", g.add("Flatten", x, axis=g.axis(x)), g.add("Add", starts, offset))


def _coordinates(g, x):
    column = g.add("Unsqueeze", _counted(g), [1])
    zeros = g.add(
        "ConstantOfShape", g.add("Shape", column), value=onnx.numpy_helper.from_array(np.zeros(1, int))
    )
    return g.add("Concat", *g.pick([[column], [column, zeros], [zeros, column]]), axis=-1)


def _scatter_nd(g, x):
    coordinates = _coordinates(g, x)
    updates = g.pick([g.other(), g.add("Neg", g.add("GatherND", x, coordinates))])
    return g.add("ScatterND", x, coordinates, updates, reduction="add")


def _arg_max(g, x):
    return g.add("ArgMax", x, axis=g.axis(x))


def _einsum(g, x):
    other = g.other()
    terms = [
        "".join(g.rng.permutation(list("abcdef"[: len(g.shapes[n]) + 1]))[: len(g.shapes[n])])
        for n in (x, other)
    ]
    labels = g.rng.permutation(sorted(set("".join(terms))))
    return g.add("Einsum", x, other, equation=f"{','.join(terms)}->{''.join(labels[g.rng.integers(2) :])}")


def _weights(g, x):
    shape = [g.pick([1, size]) for size in g.shapes[x][g.rng.integers(len(g.shapes[x])) :]]
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def _real(g, name):
    return g.add("Cast", name, to=onnx.TensorProto.FLOAT)


_STEPS = [
    *[_reshape] * 8,
    *[lambda g, x: g.add("Transpose", x, perm=g.rng.permutation(len(g.shapes[x])).tolist())] * 4,
    *[_slice] * 2,
    _gather_flattened,
    _scatter_nd,
    _einsum,
    lambda g, x: g.add("Flatten", x, axis=g.axis(x)),
    lambda g, x: g.add("Unsqueeze", x, [g.axis(x, 1)]),
    lambda g, x: g.add("Squeeze", x, *g.pick([[], [[g.axis(x)]]])),
    lambda g, x: g.add(g.pick(["Add", "Mul", "Max", "MatMul"]), x, g.other()),
    lambda g, x: g.add(g.pick(["Add", "MatMul"]), x, _weights(g, x)),
    lambda g, x: g.add("Gemm", x, g.other(), transA=g.pick([0, 1]), transB=g.pick([0, 1])),
    lambda g, x: g.add(g.pick(["Softmax", "LpNormalization"]), x, axis=g.axis(x)),
    lambda g, x: g.add(g.pick(["ReduceSum", "ReduceMax"]), x, [g.axis(x)], keepdims=g.pick([0, 1])),
    lambda g, x: g.add("CumSum", x, g.axis(x)),
    lambda g, x: g.add("Trilu", x),
    lambda g, x: g.add("Concat", x, g.other(), axis=g.axis(x)),
    lambda g, x: g.add(
        "Gather", x, g.pick([0, [-1, 0], _counted(g), _arg_max(g, g.other())]), axis=g.axis(x)
    ),
    lambda g, x: g.add("GatherElements", x, _arg_max(g, g.other()), axis=g.axis(x)),
    lambda g, x: g.add(
        "GatherND", x, g.pick([_coordinates(g, x), _arg_max(g, x)]), batch_dims=g.pick([0, 0, 1])
    ),
    lambda g, x: g.add(
        "ScatterElements", x, _arg_max(g, x), g.add("ReduceSum", x, [g.axis(x)]), axis=g.axis(x)
    ),
    lambda g, x: g.add(g.pick(["Tile", "Expand"]), x, _sizes_like(g, x)),
    lambda g, x: g.add(g.pick(["Tile", "Expand"]), _weights(g, x), _sizes_like(g, x)),
    lambda g, x: g.add("Pad", x, g.add("Concat", g.pick([[0], [1]]), g.some_size(), axis=0), "", [g.axis(x)]),
    lambda g, x: g.add("Resize", x, "", np.float32([g.pick([1, 1, 2, 0.5]) for _ in g.shapes[x]])),
    lambda g, x: g.add("ConstantOfShape", _sizes_like(g, x)),
    lambda g, x: g.add("Add", x, _real(g, g.pick([g.some_size(), _counted(g)]))),
    lambda g, x: g.add(
        "MaxPool", x, kernel_shape=[2], strides=[2], pads=[g.pick([0, 1]), 0], ceil_mode=g.pick([0, 1])
    ),
]


def wild_graph(seed, steps=10):
    graph = WildGraph(np.random.default_rng(seed))
    for _ in range(steps):
        graph.grow()
    return graph
