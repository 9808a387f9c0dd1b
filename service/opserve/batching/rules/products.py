"""Batching rules for matrix products. They run in a worker.

A product must not sum over the batch axis, or pair one row with another.
"""

from collections import Counter
from functools import partial

from opserve.batching.masks import adds_nothing
from opserve.batching.rules.reshaping import reshaped
from opserve.batching.sizes import Mixing, Size, as_number, product
from opserve.batching.step import MICROSOFT, Step, rule_for
from opserve.batching.values import AbstractValue, Shape, broadcast
from opserve_ops.declarations import OPSERVE_DOMAIN

# The others first subtract something from the zeros that a mask has left.
_PLAIN_PRODUCTS = {"FusedGemm", "FusedMatMul", "Gemm", "MatMul", "TransposeMatMul"}


def _product(step: Step, left: Shape, right: Shape) -> Shape:
    maskable = step.op in _PLAIN_PRODUCTS and adds_nothing(step.inputs[:2])
    step.across((left[-1], right[-2:][0]), "multiplies and sums", maskable=maskable)
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def _operand(step: Step, index: int, letter: str) -> Shape:
    shape = step.data(index).dims
    if step.attribute(f"transBatch{letter}", 0):
        shape = (*shape[1:-1], shape[0], shape[-1])
    return (*shape[:-2], *shape[-2:][::-1]) if step.attribute(f"trans{letter}", 0) else shape


def _multiply(step: Step, right: int = 1, bias: int | None = None) -> AbstractValue:
    shape = _product(step, _operand(step, 0, "A"), _operand(step, right, "B"))
    return AbstractValue(broadcast(shape, step.data(bias).dims) if bias and step.has(bias) else shape)


def _multiply_quantised(step: Step, right: int, parameters: range, bias: int | None = None) -> AbstractValue:
    """The left operand's scale and zero point could be given for each row of one fixed batch."""
    if any(step.has(index) and step.fixed(index).shape not in ((), (1,)) for index in parameters):
        step.across(step.data(0).dims, "varies its scale")
    return _multiply(step, right, bias)


def _multiply_by_packed_weights(step: Step) -> AbstractValue:
    return AbstractValue(_product(step, step.data(0).dims, (step.attribute("K"), step.attribute("N"))))


def _multiply_by_row_scales(step: Step) -> AbstractValue:
    """Int8MatMul, wherever the batch lies among its leading axes."""
    return AbstractValue(_product(step, step.data(0).dims, (*step.fixed(1).dims, *step.fixed(3).dims)))


def _mix_experts(step: Step) -> AbstractValue:
    """Each token is routed by its own row of the second input."""
    *tokens, width = step.data(0).dims
    step.across([width], "multiplies and sums")
    routes = reshaped(step.data(0), (product(map(as_number, tokens)), width)).dims[0]
    step.aligned([1], routes)
    return AbstractValue((*tokens, width))


def _distances(step: Step) -> AbstractValue:
    return AbstractValue(_product(step, step.data(0).dims, step.data(1).dims[::-1]))


def _einsum(step: Step) -> AbstractValue:
    operands, arrow, result = step.attribute("equation").decode().replace(" ", "").partition("->")
    labelled: dict[str, list[Shape]] = {}
    for index, term in enumerate(operands.split(",")):
        for label, sizes in _label_axes(term, step.data(index).dims):
            labelled.setdefault(label, []).append(sizes)
            if term.count(label) > 1 and label != ".":
                step.across(sizes, "takes a diagonal")
    if not arrow:
        result = "." + "".join(
            sorted(label for label, n in Counter(operands).items() if n == 1 and label != ",")
        )
    kept = [label for label in result.replace("...", ".") if label in labelled]
    for label in labelled.keys() - kept:
        summed = (size for sizes in labelled[label] for size in sizes)
        step.across(summed, "sums", maskable=adds_nothing(step.inputs))
    return AbstractValue(tuple(size for label in kept for size in broadcast(*labelled[label])))


def _label_axes(term: str, shape: Shape) -> list[tuple[str, tuple[Size, ...]]]:
    """Each label with its axis, and "." with all the axes of an ellipsis."""
    before, ellipsis, after = term.partition("...")
    end = len(shape) - len(after)
    if end < len(before) or (end > len(before) and not ellipsis):
        raise Mixing("has an equation that does not fit its inputs")
    named = zip(before + after, shape[: len(before)] + shape[end:], strict=True)
    return [*((label, (size,)) for label, size in named), (".", shape[len(before) : end])]


RULES = {
    **rule_for("MatMul", _multiply),
    **rule_for("FusedMatMul MatMulInteger16 TransposeMatMul", _multiply, MICROSOFT),
    **rule_for("Gemm", partial(_multiply, bias=2)),
    **rule_for("FusedGemm", partial(_multiply, bias=2), MICROSOFT),
    **rule_for("MatMulInteger", partial(_multiply_quantised, right=1, parameters=range(2, 3))),
    **rule_for("QLinearMatMul", partial(_multiply_quantised, right=3, parameters=range(1, 3))),
    **rule_for("QGemm", partial(_multiply_quantised, right=3, parameters=range(1, 3), bias=6), MICROSOFT),
    **rule_for(
        "MatMulIntegerToFloat", partial(_multiply_quantised, right=1, parameters=range(2, 5, 2)), MICROSOFT
    ),
    **rule_for("MatMulBnb4 MatMulNBits", _multiply_by_packed_weights, MICROSOFT),
    **rule_for("Int8MatMul", _multiply_by_row_scales, OPSERVE_DOMAIN),
    **rule_for("MoE QMoE", _mix_experts, MICROSOFT),
    **rule_for("CDist", _distances, MICROSOFT),
    **rule_for("Einsum", _einsum),
}
