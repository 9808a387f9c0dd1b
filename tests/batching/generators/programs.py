"""Control flow, sequences, the ops that make tensors, and those that never keep rows apart."""

import numpy as np
import onnx
from onnx import TensorProto

from batching.differential import TOKENIZER
from opserve.batching.step import MICROSOFT, rule_for

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def _some_step(g, x, dims):
    return g.add(g.either("Softmax", "LogSoftmax"), x, axis=g.axis(dims))


def _if(g):
    dims = g.dims()
    x, condition = g.single(*dims), g.either(g.flags(), g.add("Greater", g.single(), np.float32(0)))
    then, otherwise = (g.body([], lambda: [(_some_step(g, x, dims), FLOAT)]) for _ in range(2))
    return g.call(condition, then_branch=then, else_branch=otherwise)


def _loop(g):
    dims = g.dims()
    x = g.single(*dims)

    def step(_, going, state):
        results = (g.add("Add", _some_step(g, state, dims), x), g.add("Neg", state))
        return [(g.add("Identity", going), BOOL), *((name, FLOAT) for name in results)]

    body = g.body([INT64, BOOL, FLOAT], step)
    for port in body.input[:2]:
        port.type.tensor_type.shape.SetInParent()
    return g.call(g.either(1, 3), True, x, body=body, outputs=2)


def _scan(g):
    dims = g.dims(2, 4)
    axis = g.axis(dims)
    rest = [dim for dim in dims if dim != dims[axis]]
    x, start = g.single(*dims), g.single(*rest)

    def step(state, item):
        total = g.add("Add", _some_step(g, state, rest), item)
        return [(total, FLOAT), (g.add("Neg", total), FLOAT)]

    attributes = {"scan_input_axes": [axis], "scan_output_axes": [g.axis(dims)], "num_scan_inputs": 1}
    attributes["scan_input_directions"] = [g.either(0, 1)]
    return g.call(start, x, body=g.body([FLOAT, FLOAT], step), outputs=2, **attributes)


def _sequence(g):
    """Builds a sequence, changes it and reads it, as each of these ops needs some of the others."""
    dims = g.dims()
    axis, sizes = g.axis(dims), g.either(None, 2, [1, 3])
    if g.op == "SplitToSequence":
        dims[axis] = g.either(4, 4, dims[axis])
        items = g.call(g.real(*dims), sizes, axis=axis, keepdims=g.either(0, 1) if sizes is None else None)
        return g.add("SequenceAt", items, g.either(0, -1))
    items = g.add("SequenceConstruct", g.single(*dims), g.single(*dims))
    items = g.call() if g.op == "SequenceEmpty" else items
    for _ in range(2):
        items = g.add("SequenceInsert", items, g.single(*dims), g.either(None, 0))
    items = g.add("SequenceErase", items, g.either(None, 0, -2))
    last = g.add("Sub", g.add("SequenceLength", items), 1)
    joined = g.add("ConcatFromSequence", items, axis=axis, new_axis=g.either(0, 1))
    return joined if g.op == "ConcatFromSequence" else g.add("SequenceAt", items, g.either(0, last))


def _filled(g):
    g.opset = max(g.opset, 9)
    dims = g.dims()
    x = g.single(*dims)
    if g.op == "Constant":
        return g.add(
            "Add", x, g.call(value=onnx.numpy_helper.from_array(np.ones(g.either(1, 3), np.float32)))
        )
    if g.op == "Size":
        size = g.add("Reshape", g.call(x), [1])
        return g.add("Reshape", x, g.either(size, g.add("Concat", [1], size, axis=0)))
    shape = g.add("Shape", x, start=g.since(15, g.maybe(g.axis(dims))))
    return g.add("ConstantOfShape", shape, value=onnx.numpy_helper.from_array(np.float32([2])))


def _range(g):
    dims = g.dims()
    x, axis = g.single(*dims), g.axis(dims)
    numbers = g.call(0, g.add("Gather", g.add("Shape", x), axis), 1)
    if g.either(True, True, False):
        return g.add("Gather", x, numbers, axis=axis)
    return g.add("Add", x, g.add("Cast", numbers, to=FLOAT))


def _window(g):
    return g.add("Mul", g.single(*g.dims(1, 2), 6), g.call(6, periodic=g.either(0, 1)))


def _mel_weights(g):
    return g.add("MatMul", g.single(*g.dims(1, 2), 9), g.call(4, 16, 8000, np.float32(0), np.float32(4000)))


def _identity_matrix(g):
    return g.add("Add", g.single(*"abc"), g.call(g.single(*"bc"), k=g.either(-1, 0, 1)))


def _tokenize(g):
    texts = g.tensor("a", lambda shape: g.rng.choice(np.array(["a", "b c", "d a b"], object), shape))
    return g.call(texts, tokenizer=TOKENIZER, max_length=g.either(0, 2), outputs=2)


def _added_to_rows(**attributes):
    return lambda g: g.add("Add", g.single("a", 2), g.call(**attributes))


def _on_rows(g):
    return g.call(g.single("a", 2))


_SEQUENCES = """
    ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SplitToSequence
"""

# Their rules only say why rows cannot be merged, so no use of them may be judged batchable.
REFUSED = {
    **rule_for("RandomNormal RandomUniform", _added_to_rows(shape=[2])),
    **rule_for("Bernoulli Multinomial RandomNormalLike RandomUniformLike", _on_rows),
    **rule_for("DynamicQuantizeLinear NonMaxSuppression NonZero Unique", _on_rows),
    **rule_for("DynamicQuantizeLSTM DynamicQuantizeMatMul Sampling", _on_rows, MICROSOFT),
}

GENERATORS = {
    **rule_for("If", _if),
    **rule_for("Loop", _loop),
    **rule_for("Scan", _scan),
    **rule_for(_SEQUENCES, _sequence),
    **rule_for("Constant ConstantOfShape Shape Size", _filled),
    **rule_for("Range", _range),
    **rule_for("Range", _range, MICROSOFT),
    **rule_for("BlackmanWindow HammingWindow HannWindow", _window),
    **rule_for("MelWeightMatrix", _mel_weights),
    **rule_for("EyeLike", _identity_matrix),
    **rule_for("Tokenize", _tokenize, "ai.opserve"),
}
