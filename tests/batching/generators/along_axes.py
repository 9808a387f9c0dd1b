"""Ops that reduce, normalise or multiply along some axes."""

import numpy as np

from batching.generators.elementwise import SCALE, ZERO
from opserve.batching.step import MICROSOFT, rule_for


def _reduce(g):
    dims, moved_in = g.dims(), 13 if g.op == "ReduceSum" else 18
    attributes = {"keepdims": g.either(0, 1), "noop_with_empty_axes": g.since(moved_in, g.either(0, 1))}
    axes = g.either(None, *[g.axes(dims)] * 5)
    return g.call_with(moved_in, g.real(*dims), axes=axes, attributes=attributes)


def _arg_extreme(g):
    dims = g.dims()
    last = g.since(12, g.either(0, 1))
    return g.call(g.real(*dims), axis=g.axis(dims), keepdims=g.either(0, 1), select_last_index=last)


def _softmax(g):
    dims = g.dims()
    axis = g.either(None, *[g.axis(dims)] * 3)
    if g.domain:
        return g.call(g.codes(*dims), SCALE, ZERO, SCALE / 9, ZERO, axis=axis, opset=g.either(11, 13))
    return g.call(g.real(*dims), axis=axis)


def _accumulate(g):
    dims = g.dims()
    return g.call(g.real(*dims), g.axis(dims), exclusive=g.either(0, 1), reverse=g.either(0, 1))


def _top_k(g):
    dims = g.dims()
    axis = g.axis(dims)
    count = g.either(1, g.size(dims[axis]))
    attributes = {"axis": axis, "largest": g.since(11, g.either(0, 1))}
    k = [count] if g.opset >= 10 else count
    return g.call_with(10, g.real(*dims), k=k, outputs=2, attributes=attributes)


def _normalise_from_axis(g):
    dims = g.dims()
    axis = g.axis(dims)
    parameters = g.either(dims[axis:], dims[axis:], g.broadcastable(dims))
    if g.op == "LayerNormalization":
        x, scale, bias = g.real(*dims), g.real(*parameters), g.maybe(g.real(*parameters))
        return g.call(x, scale, bias, axis=axis, outputs=g.either(1, 3))
    return g.call(g.real(*dims), g.real(*parameters), axis=axis)


def _skip_and_normalise(g):
    dims = g.dims(2, 3)
    x, skip = g.single(*dims), g.single(*g.either(dims, dims, dims[-2:], [1, *dims[1:]]))
    results = g.call(x, skip, g.single(dims[-1]), g.maybe(g.single(dims[-1])), outputs=4)
    g.nodes[-1].output[1:3] = "", ""  # the runtime does not fill these
    return [results[0], results[3]]


def _batch_normalise(g):
    dims, training = g.dims(2, 5), g.either(0, 0, 1) if g.opset >= 14 else 0
    spatial = g.either(0, 1) if g.opset < 9 else None
    shape = dims[1:] if spatial == 0 else dims[1:2]
    x, parameters = g.real(*dims), [g.real(*shape, low=0.5) for _ in range(4)]
    mode = g.since(14, training)
    return g.call(x, *parameters, spatial=spatial, training_mode=mode, outputs=3 if training else 1)


def _normalise_channels(g):
    dims = g.dims(3, 5)
    groups = g.either(1, g.size("b")) if g.op == "GroupNormalization" else None
    return g.call(g.real(*dims), g.real("b"), g.real("b"), num_groups=groups)


def _normalise_along(g):
    dims = g.dims()
    if g.op == "LpNormalization":
        return g.call(g.real(*dims), axis=g.axis(dims), p=g.either(1, 2))
    return g.call(g.single(*dims), axes=g.since(9, g.axes(dims)))


def _loss(g):
    dims = g.dims(2, 4)
    scores, targets = g.single(*dims), g.ints(dims[0], *dims[2:], high=g.size("b"))
    reduction = g.either("none", "none", "mean", "sum")
    return g.call(scores, targets, g.maybe(g.single("b")), reduction=reduction, ignore_index=g.maybe(0))


def _reverse_sequence(g):
    dims, batch = g.dims(2, 4), g.either(0, 1)
    x, lengths = g.real(*dims), g.ints(dims[batch], high=g.size(dims[1 - batch]) + 1)
    return g.call(x, lengths, batch_axis=batch, time_axis=1 - batch)


def _fourier(g):
    dims, parts = g.dims(2, 3), g.either(1, 2)
    x, axis, length = g.single(*dims, parts), int(g.rng.integers(len(dims))), g.maybe(g.either(4, 6))
    attributes = g.either({}, {"inverse": 1}, {"onesided": 2 - parts})
    return g.call_with(20, x, length, axis=axis, attributes=attributes)


def _short_fourier(g):
    parts, size = g.either(1, 2), g.either(4, 6)
    x, window = g.single("a", 16, parts), g.maybe(g.single(size))
    return g.call(x, g.either(1, 3), window, size, onesided=g.either(0, 2 - parts))


def _factors(g):
    stack = g.dims(0, 2)
    left = g.either([*stack, "m", "k"], [*stack, "m", "k"], ["k"])
    return left, g.either([*g.broadcastable(stack), "k", "n"], ["k", "n"], ["k"])


def _multiply(g):
    left, right = _factors(g)
    if g.op == "MatMulInteger16":
        return g.call(g.codes(*left, dtype=np.int16), g.codes(*right, dtype=np.int16))
    # The runtime's optimiser crashes on some FP16 products that follow a Transpose.
    dtype = np.promote_types(g.float, np.float32)
    return g.call(g.real(*left, dtype=dtype), g.real(*right, dtype=dtype))


def _multiply_transposed(g):
    stack, shapes, attributes = g.dims(0, 2), [], {}
    by_batch = g.op == "FusedMatMul" and stack and g.either(0, 1)
    for letter, matrix in (("A", ["m", "k"]), ("B", ["k", "n"])):
        flipped = attributes[f"trans{letter}"] = g.either(0, 1)
        first, second = matrix[::-1] if flipped else matrix
        moved = attributes[f"transBatch{letter}"] = g.either(0, 1) if by_batch else None
        shapes.append([first, *stack, second] if moved else [*stack, first, second])
    return g.call(*(g.single(*shape) for shape in shapes), alpha=0.5, **attributes)


def _gemm(g):
    flips = {"transA": g.either(0, 1), "transB": g.either(0, 1)}
    left, right, bias = (
        "km" if flips["transA"] else "mk",
        "nk" if flips["transB"] else "kn",
        g.broadcastable("mn"),
    )
    if g.op == "QGemm":
        a, b, c = g.codes(*left), g.codes(*right), g.maybe(g.codes(*bias, dtype=np.int32))
        return g.call(a, SCALE, ZERO, b, SCALE, ZERO, c, **flips)
    fused = {"activation": "Relu"} if g.domain else {}
    return g.call(g.real(*left), g.real(*right), g.real(*bias), beta=g.either(0.0, 1.0), **flips, **fused)


def _multiply_quantised(g):
    left, right = _factors(g)
    a, b = g.codes(*left), g.codes(*right, dtype=np.uint8)
    columns = g.either([], right[-1:]) if len(right) == 2 else []
    scale, zero = g.single(*columns, low=0.01, high=0.1), g.codes(*columns)
    if g.op == "MatMulInteger":
        return g.call(a, b, g.maybe(ZERO), g.maybe(zero))
    if g.op == "QLinearMatMul":
        return g.call(a, SCALE, ZERO, b, scale, zero, SCALE * 40, ZERO)
    return g.call(a, b, SCALE, scale, ZERO, zero, g.maybe(g.single(right[-1])))


def _multiply_by_packed_weights(g):
    x, sizes = g.single(*g.dims(1, 3), 32), {"K": 32, "N": 5, "block_size": 32}
    if g.op == "MatMulBnb4":
        return g.call(x, g.codes(80), g.single(5), quant_type=g.either(0, 1), **sizes)
    bits = g.either(4, 8)
    return g.call(x, g.codes(5, 1, 4 * bits), g.single(5), bits=bits, accuracy_level=g.either(0, 4), **sizes)


def _multiply_by_row_scales(g):
    return g.call(g.single(*g.dims(1, 3), 7), g.single(7), g.codes(1, 2, 32, 4), g.single(5), g.single(5))


def _mix_experts(g):
    x = g.single(*g.dims(1, 2), 16)
    routes = g.add("MatMul", g.add("Reshape", x, [-1, 16]), g.single(16, 3))
    attributes = {"k": g.either(1, 2), "normalize_routing_weights": g.either(0, 1)}
    attributes |= {"activation_type": "swiglu", "swiglu_fusion": 1}
    if g.op == "MoE":
        return g.call(x, routes, g.single(3, 32, 16), None, g.single(3, 16, 16), **attributes)
    first, second = ((g.codes(3, rows, 16), g.single(3, rows, low=0.001, high=0.01)) for rows in (32, 16))
    return g.call(x, routes, *first, None, *second, expert_weight_bits=8, **attributes)


def _einsum(g):
    terms = ["".join(g.rng.choice(list("abcd"), g.either(1, 2, 3), g.rng.random() < 0.1)) for _ in "xyz"]
    terms = terms[: g.either(1, 2, 2, 3)]
    kept = "".join(g.rng.permutation(sorted(set("".join(terms))))[g.either(0, 1, 2) :])
    dots, more = g.either(("", ""), ("...", "e"))
    equation = ",".join(dots + term for term in terms) + g.either("", *[f"->{dots}{kept}"] * 3)
    return g.call(*(g.single(*more, *term) for term in terms), equation=equation)


def _mean_pool(g):
    mask = g.mask("a", "b", off=np.int64(0), on=np.int64(1))
    return g.call(g.single(*"abc"), mask, normalize=g.either(0, 1))


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def _triangle(g):
    return g.call(g.real(*g.dims(2, 4)), g.maybe(g.either(-1, 0, 1)), upper=g.either(0, 1))


def _square_matrices(g):
    return g.call(g.single(*g.dims(0, 2), *g.either("mm", [3, 3])))


GENERATORS = {
    **rule_for(" ".join(f"Reduce{name}" for name in _REDUCTIONS.split()), _reduce),
    **rule_for("ArgMax ArgMin", _arg_extreme),
    **rule_for("Hardmax LogSoftmax Softmax", _softmax),
    **rule_for("QLinearSoftmax", _softmax, MICROSOFT),
    **rule_for("CumProd CumSum", _accumulate),
    **rule_for("TopK", _top_k),
    **rule_for("Trilu", _triangle),
    **rule_for("Trilu", _triangle, MICROSOFT),
    **rule_for("Det", _square_matrices),
    **rule_for("Inverse", _square_matrices, MICROSOFT),
    **rule_for("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _normalise_from_axis),
    **rule_for("SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_and_normalise, MICROSOFT),
    **rule_for("BatchNormalization", _batch_normalise),
    **rule_for("GroupNormalization InstanceNormalization", _normalise_channels),
    **rule_for("LRN", lambda g: g.call(g.single(*"abcd"), size=g.either(1, 3, 5), alpha=0.5)),
    **rule_for("LpNormalization MeanVarianceNormalization", _normalise_along),
    **rule_for("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", _loss),
    **rule_for("ReverseSequence", _reverse_sequence),
    **rule_for("DFT", _fourier),
    **rule_for("STFT", _short_fourier),
    **rule_for("MatMul", _multiply),
    **rule_for("MatMulInteger16", _multiply, MICROSOFT),
    **rule_for("FusedMatMul TransposeMatMul", _multiply_transposed, MICROSOFT),
    **rule_for("Gemm", _gemm),
    **rule_for("FusedGemm QGemm", _gemm, MICROSOFT),
    **rule_for("MatMulInteger QLinearMatMul", _multiply_quantised),
    **rule_for("MatMulIntegerToFloat", _multiply_quantised, MICROSOFT),
    **rule_for("MatMulBnb4 MatMulNBits", _multiply_by_packed_weights, MICROSOFT),
    **rule_for("CDist", lambda g: g.call(g.real(*"mk"), g.real(*"nk"), metric="sqeuclidean"), MICROSOFT),
    **rule_for("MoE QMoE", _mix_experts, MICROSOFT),
    **rule_for("Einsum", _einsum),
    **rule_for("Int8MatMul", _multiply_by_row_scales, "ai.opserve"),
    **rule_for("MeanPool", _mean_pool, "ai.opserve"),
    **rule_for("SoftmaxTopK", lambda g: g.call(g.single(*g.dims()), k=1, outputs=2), "ai.opserve"),
}
