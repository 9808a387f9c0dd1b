"""Ops that work element by element."""

import numpy as np
import onnx

from opserve.batching.step import MICROSOFT, ML, rule_for

SCALE, ZERO = np.float32(0.05), np.uint8(3)


def unary(kind="real", **attributes):
    return lambda g: g.call(getattr(g, kind)(*g.dims()), **attributes)


def binary(kind="real", **attributes):
    def generate(g):
        dims, make = g.dims(), getattr(g, kind)
        return g.call(*(make(*shape) for shape in _operands(g, dims, 2)), **attributes)

    return generate


def _operands(g, dims, count):
    shapes = [dims, *(g.broadcastable(dims) for _ in range(count - 1))]
    return [shapes[index] for index in g.rng.permutation(count)]


def _variadic(g):
    return g.call(*(g.real(*shape) for shape in _operands(g, g.dims(), g.either(1, 2, 3))))


def _where(g):
    condition, *branches = _operands(g, g.dims(), 3)
    if g.op == "Where":
        return g.call(g.flags(*condition), *(g.real(*shape) for shape in branches))
    first, second = (g.codes(*shape) for shape in branches)
    return g.call(g.flags(*condition), first, SCALE, ZERO, second, SCALE, ZERO, SCALE, ZERO)


def _clip(g):
    x = g.real(*g.dims())
    return g.call(x, g.maybe(g.float(-1)), g.maybe(g.float(1))) if g.opset >= 11 else g.call(x, min=-1.0)


def _slope(g):
    dims = g.dims()
    return g.call(g.real(*dims), g.real(*g.broadcastable(dims)))


def _bias_and_gelu(g):
    dims = g.dims()
    return g.call(g.single(*dims), g.single(dims[-1]))


def _quantised_pair(g):
    first, second = (g.codes(*shape) for shape in _operands(g, g.dims(), 2))
    return g.call(first, SCALE, ZERO, second, SCALE, ZERO, SCALE * 4, ZERO)


def _quantise(g):
    dims = g.dims()
    axis, block = g.axis(dims), g.since(21, g.either(None, None, 2)) if not g.domain else None
    shape = g.either([], [dims[axis]]) if g.opset >= 13 else []
    if block:
        shape = [*dims]
        shape[axis] = -(-g.size(dims[axis]) // block)
    x = g.single(*dims) if g.op == "QuantizeLinear" else g.codes(*dims)
    scale = g.single(*shape, low=0.02, high=0.1)
    return g.call(x, scale, g.maybe(g.codes(*shape)), axis=g.since(13, axis), block_size=block)


def _one_hot(g):
    dims = g.dims(1, 3)
    return g.call(g.ints(*dims), np.int64(4), np.float32([0, 1]), axis=g.axis(dims, 1))


def _dropout(g):
    training = g.since(12, g.either(None, False, True))
    return g.call(g.real(*g.dims()), g.since(12, np.float32(0.5)), training, outputs=g.either(1, 2))


def _same_shapes(g):
    dims = g.dims()
    return g.call(g.real(*dims), g.real(*dims))


_UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Scale Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
"""
_BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Pow Sub"

GENERATORS = {
    **rule_for(_UNARY, unary()),
    **rule_for("Affine ParametricSoftplus ScaledTanh", unary(alpha=0.5, beta=2.0)),
    **rule_for("Scale", unary(scale=2.0)),
    **rule_for("ImageScaler", lambda g: g.call(g.single(*"abcd"), bias=g.floats(g.size("b")), scale=2.0)),
    **rule_for("Gelu QuickGelu", unary("single"), MICROSOFT),
    **rule_for("Not", unary("flags")),
    **rule_for("BitwiseNot", unary("ints")),
    **rule_for("BitCast", unary("single", to=onnx.TensorProto.INT32)),
    **rule_for("RegexFullMatch", unary("texts", pattern=".*cat")),
    **rule_for("MurmurHash3", unary("texts"), MICROSOFT),
    **rule_for("Binarizer", unary("single", threshold=0.5), ML),
    **rule_for("CategoryMapper", unary("texts", cats_strings=["rain", ""], cats_int64s=[1, 2]), ML),
    **rule_for("LabelEncoder", unary("texts", keys_strings=["rain", ""], values_floats=[1.0, 2.0]), ML),
    **rule_for(_BINARY, binary()),
    **rule_for("Mod", binary(fmod=1)),
    **rule_for("And Or Xor", binary("flags")),
    **rule_for("BitwiseAnd BitwiseOr BitwiseXor", binary("ints")),
    **rule_for("BitShift", binary("codes", direction="LEFT")),
    **rule_for("StringConcat", binary("texts")),
    **rule_for("Max Mean Min Sum", _variadic),
    **rule_for("Where", _where),
    **rule_for("QLinearWhere", _where, MICROSOFT),
    **rule_for("Clip", _clip),
    **rule_for("PRelu", _slope),
    **rule_for("BiasGelu FastGelu", _bias_and_gelu, MICROSOFT),
    **rule_for("Cast", lambda g: g.call(g.either(g.real, g.ints)(*g.dims()), to=g.either(1, 2, 6, 7, 9, 10))),
    **rule_for("CastLike", lambda g: g.call(g.real(*g.dims()), g.either(g.ints, g.single)(*g.dims()))),
    **rule_for("QLinearAdd QLinearMul", _quantised_pair, MICROSOFT),
    **rule_for(
        "QLinearLeakyRelu QLinearSigmoid",
        lambda g: g.call(g.codes(*g.dims()), SCALE, ZERO, SCALE, ZERO),
        MICROSOFT,
    ),
    **rule_for("QuantizeLinear DequantizeLinear", _quantise),
    **rule_for("QuantizeLinear DequantizeLinear", _quantise, MICROSOFT),
    **rule_for("OneHot", _one_hot),
    **rule_for("Dropout", _dropout),
    **rule_for("AddVectors", _same_shapes, "ai.opserve"),
}
