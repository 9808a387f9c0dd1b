"""Networks that keep rows apart, and the same networks with one node that does not."""

import re

import numpy as np

from support.models import parse

# Every block takes `in` and gives `out`, both [N, T, 8]. Other names are its own, apart from the
# weights below, and `n` and `t`, which hold those two sizes.
_SIZES = "n = Shape <end=1> (in)  t = Shape <start=1, end=2> (in)"
_CONSTANTS = {
    "zero": [0], "one": [1], "two": [2], "four": [4], "eight": [8], "last": [-1], "end": [2**63 - 1],
    "least": [-(2**63)], "i0": 0, "i1": 1, "i3": 3, "half": np.float32(0.5), "yes": True,
    "halves": [4, 4], "shuffle": [3, 1, 0, 7, 6, 2, 5, 4], "front": [1, 0], "flat": [-1, 8],
}  # fmt: skip
_WEIGHTS = {"w": (8, 8), "b": (8,), "kernel": (8, 8, 3), "cell": (1, 24, 8), "table": (16, 8)}

_HEADS = """
    split = Concat <axis=0> (n, t, two, four)  parts = Reshape(in, split)
    heads = Transpose <perm=[0,2,1,3]> (parts)
    count = Mul(n, two)  folding = Concat <axis=0> (count, last, four)  q = Reshape(heads, folding)
    k = Transpose <perm=[0,2,1]> (q)  scores = MatMul(q, k)  %s  mixed = MatMul(shares, q)
    unfolding = Concat <axis=0> (n, two, t, four)  unfolded = Reshape(mixed, unfolding)
    back = Transpose <perm=[0,2,1,3]> (unfolded)  whole = Shape(in)  out = Reshape(back, whole)
"""
_TIME_MAJOR = "steps = Transpose <perm=[1,0,2]> (in)  %s  out = Transpose <perm=[1,0,2]> (done)"
_FOLDED = "tokens = Reshape(in, flat)  %s  whole = Shape(in)  out = Reshape(done, whole)"
_LOOP = """
    out = Loop(i3, yes, in) <body = body (int64 i, bool go, float[?,?,?] state)
    => (bool again, float[?,?,?] next) {
        again = Identity(go)  %s
    }>
"""
_SCAN = """
    start = ReduceMax <keepdims=0> (in, %(axes)s)
    final, out = Scan(start, in) <num_scan_inputs=1, scan_input_axes=[%(axis)s], scan_output_axes=[%(axis)s],
        body = body (float[?,?] sum, float[?,?] item) => (float[?,?] next, float[?,?] copy) {
            next = Add(sum, item)  copy = Identity(next)
        }>
"""
_IF = """
    long = Greater(t, two)
    out = If(long) <then_branch = a () => (float[?,?,?] first) { %s },
                    else_branch = b () => (float[?,?,?] second) { second = Neg(in) }>
"""

HARMLESS = [
    "out = Tanh(in)",
    "product = MatMul(in, w)  out = Add(product, b)",
    "gate = Sigmoid(in)  out = Mul(in, gate)",
    "out = LayerNormalization(in, b, b)",
    "out = Softmax <axis=1> (in)",
    "out = CumSum(in, i1)",
    "mean = ReduceMean(in, one)  out = Sub(in, mean)",
    "out, places = TopK(in, eight)",
    "out = Gather <axis=2> (in, shuffle)",
    "left, right = Split <axis=-1> (in, halves)  out = Concat <axis=2> (right, left)",
    "out = Slice(in, last, least, one, last)",
    "longer = Pad(in, front, , one)  out = Slice(longer, zero, t, one)",
    "best = ArgMax <axis=2, keepdims=0> (in)  found = Gather(table, best)  out = Add(in, found)",
    "places = Slice(table, zero, t)  out = Add(in, places)",
    "length = Cast <to=1> (t)  out = Div(in, length)",
    "wanted = Concat <axis=0> (n, one, eight)  token = Expand(b, wanted)"
    "  longer = Concat <axis=1> (token, in)  out = Slice(longer, zero, last, one)",
    'scores = Einsum <equation="ntd,nsd->nts"> (in, in)  out = Einsum <equation="nts,nsd->ntd"> (scores, in)',
    "channels = Transpose <perm=[0,2,1]> (in)  filtered = Conv <pads=[1,1]> (channels, kernel)"
    "  out = Transpose <perm=[0,2,1]> (filtered)",
    "codes = QuantizeLinear(in, half)  out = DequantizeLinear(codes, half)",
    _HEADS % "shares = Softmax <axis=-1> (scores)",
    _FOLDED % "done = Gemm(tokens, w, b)",
    _TIME_MAJOR % "states = GRU <hidden_size=8> (steps, cell, cell)  done = Squeeze(states, one)",
    _TIME_MAJOR % "done = Softmax <axis=0> (steps)",
    _TIME_MAJOR
    % "tokens = Reshape(steps, flat)  h = MatMul(tokens, w)  s = Shape(steps)  done = Reshape(h, s)",
    _LOOP % "product = MatMul(state, w)  next = Sin(product)",
    _SCAN % {"axes": "one", "axis": 1},
    _IF % "first = Softmax <axis=2> (in)",
]

MIXING = [
    "out = Softmax <axis=0> (in)",
    "out = Softmax <axis=-3> (in)",
    "out = CumSum(in, i0)",
    "mean = ReduceMean(in, zero)  out = Sub(in, mean)",
    "top = ReduceMax(in)  out = Sub(in, top)",
    "out, places = TopK <axis=0> (in, n)",
    "out = Slice(in, last, least, zero, last)",
    "first = Gather(in, zero)  out = Add(in, first)",
    "longer = Pad(in, front, , zero)  out = Slice(longer, zero, n, zero)",
    "codes, scale, origin = DynamicQuantizeLinear(in)  out = DequantizeLinear(codes, scale, origin)",
    "count = Cast <to=1> (n)  out = Add(in, count)",
    "count = Size(in)  real = Cast <to=1> (count)  out = Add(in, real)",
    "places = Slice(table, zero, n)  column = Unsqueeze(places, one)  out = Add(in, column)",
    "count = Squeeze(n)  numbers = Range(i0, count, i1)  found = Gather(table, numbers)"
    "  column = Unsqueeze(found, one)  out = Add(in, column)",
    'scores = Einsum <equation="ntd,mtd->nm"> (in, in)  out = Einsum <equation="nm,mtd->ntd"> (scores, in)',
    "out = LpNormalization <axis=0> (in)",
    "out = MeanVarianceNormalization <axes=[0,1]> (in)",
    "ones = ConstantOfShape <value=float[1] {1}> (t)"
    "  out, mean, spread = BatchNormalization <training_mode=1> (in, ones, ones, ones, ones)",
    "noise = RandomNormalLike(in)  out = Add(in, noise)",
    "states = GRU <hidden_size=8> (in, cell, cell)  out = Squeeze(states, one)",
    "steps = Transpose <perm=[1,0,2]> (in)  whole = Shape(in)  out = Reshape(steps, whole)",
    "swapped = Concat <axis=0> (t, n, eight)  steps = Reshape(in, swapped)"
    "  out = Transpose <perm=[1,0,2]> (steps)",
    "twice = Concat <axis=0> (in, in)  out = Slice(twice, one, end, zero, two)",
    "single = Equal(n, one)  negated = Neg(in)  out = Where(single, in, negated)",
    _HEADS % "shares = Softmax <axis=0> (scores)",
    _FOLDED % "done = CumSum(tokens, i0)",
    _FOLDED % "pairs = Gemm <transB=1> (tokens, tokens)  done = MatMul(pairs, tokens)",
    _TIME_MAJOR % "done = Softmax <axis=1> (steps)",
    _TIME_MAJOR % "done = Trilu(steps)",
    _LOOP % "next = CumSum(state, i0)",
    _SCAN % {"axes": "zero", "axis": 0},
    _IF % "first = Softmax <axis=0> (in)",
]


def network(seed, planted=None):
    """Two to six random blocks, and with `planted`, that block at a random place among them."""
    rng = np.random.default_rng(seed)
    blocks = [HARMLESS[index] for index in rng.integers(len(HARMLESS), size=rng.integers(2, 7))]
    if planted:
        blocks.insert(rng.integers(len(blocks) + 1), planted)
    lines = [_numbered(block, number) for number, block in enumerate(blocks)]
    length = "T" if rng.random() < 0.5 else 5
    weights = {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in _WEIGHTS.items()}
    header = f"(float[N,{length},8] x0) => (float[N,{length},8] x{len(blocks)})"
    return parse(f"{header} {{ {' '.join(lines)} }}", **_CONSTANTS, **weights)


def _numbered(block, number):
    """Gives the block's names a number. A residual link and Sin keep a planted fault visible downstream."""
    text = f"{_SIZES}  {block}  sum_ = Add(in, out)  x{number + 1} = Sin(sum_)"
    own = set(re.findall(r"(\w+)(?=(?:, \w+)* = [A-Z])", text)) - {f"x{number + 1}"}
    text = re.sub(
        r"\b\w+\b(?![=\"])", lambda word: f"{word[0]}_{number}" if word[0] in own else word[0], text
    )
    return re.sub(r"\bin\b", f"x{number}", text)


def requests(seed):
    rng = np.random.default_rng(seed)
    return [
        {"x0": rng.normal(0, scale, (rows, 5, 8)).astype(np.float32)}
        for rows, scale in ((1, 0.3), (3, 1), (2, 2))
    ]
