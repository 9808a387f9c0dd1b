"""Parses and evaluates the types and shapes that Python ops and OpenCL kernels declare.

An example is `{"datatype": "FP32", "shape": ["N", 4]}`. A name in an input's shape stands for that size.
A size anywhere else is a number, such a name, an integer attribute, or arithmetic on those, like
"(N + 63) // 64 * 64". Runs in the fork server, in workers and in the user's process.
"""

import ast
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve_ops.datatypes import DATATYPES
from opserve_ops.declarations import Dimension, OpError, Parameter, Shape, check_names, parse_datatype

Sizes = Mapping[str, Dimension]

REMEMBERED_SHAPES = 256  # a node repeats its setup step only for input shapes that it has not just seen

_FIELDS = ("name", "doc", "datatype", "shape", "like")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_LONGEST_SUM = 200


def parse_inputs(layouts: Any, names: Sequence[str]) -> tuple[Parameter, ...]:
    inputs: list[Parameter] = []
    for layout, name in zip(layouts, names, strict=True):
        inputs.append(_parse(layout, name, inputs))
    return tuple(inputs)


def parse_outputs(layouts: Any, inputs: Sequence[Parameter]) -> tuple[Parameter, ...]:
    if not isinstance(layouts, list | tuple) or not layouts:
        raise OpError('outputs must be a list of at least one, such as [{"like": 0}]')
    names = ["output"] if len(layouts) == 1 else [f"output{index}" for index in range(len(layouts))]
    outputs = tuple(_parse(layout, name, inputs) for layout, name in zip(layouts, names, strict=True))
    for output in outputs:
        if len(output.datatypes) > 1:
            raise OpError(f"'{output.name}' needs one datatype, or `like` to take an input's")
    return outputs


def _parse(layout: Any, name: str, inputs: Sequence[Parameter]) -> Parameter:
    fields = layout if isinstance(layout, Mapping) else {"datatype": layout}
    check_names(fields, _FIELDS, "an input or output has no field")
    name, like, datatypes = str(fields.get("name", name)), fields.get("like"), fields.get("datatype")
    if like is not None and (type(like) is not int or not 0 <= like < len(inputs)):
        raise OpError(f"`like` of '{name}' must be the position of an earlier input, counted from 0")
    type_like = None
    if not datatypes and like is not None:
        type_like, datatypes = like if inputs[like].type_like is None else inputs[like].type_like, []
    elif not isinstance(datatypes, list | tuple):
        datatypes = list(DATATYPES) if datatypes is None else [datatypes]
    shape = parse_shape(fields["shape"], f"the shape of '{name}'") if "shape" in fields else None
    return Parameter(
        name,
        tuple(dict.fromkeys(map(parse_datatype, datatypes))),
        type_like,
        shape,
        shape_like=like if shape is None else None,
        doc=str(fields.get("doc", "")),
    )


def parse_shape(sizes: Any, what: str) -> Shape:
    if isinstance(sizes, list | tuple):
        plain = [int(size) if isinstance(size, np.integer) else size for size in sizes]
        if all(isinstance(size, str | None) or (type(size) is int and -1 <= size < 2**63) for size in plain):
            return tuple(None if size == -1 else size for size in plain)
    raise OpError(f'{what} must be a list of sizes and names, such as ["N", 4]')


def bind_sizes(
    inputs: Sequence[Parameter], shapes: Sequence[Shape | None], attributes: Mapping[str, Any]
) -> dict[str, Dimension]:
    """Checks the inputs' shapes, and returns what each name stands for."""
    sizes: dict[str, Dimension] = {name: value for name, value in attributes.items() if type(value) is int}
    for declared, shape in zip(inputs, shapes, strict=True):
        pattern = declared.shape
        if declared.shape_like is not None:
            wanted = shapes[declared.shape_like]
        else:
            wanted = None if pattern is None else tuple(_wanted(size, sizes) for size in pattern)
        if not fits(shape, wanted):
            raise OpError(f"input '{declared.name}' must have shape {show(wanted)}, not {show(shape)}")
        for axis, name in enumerate(pattern or ()):
            if isinstance(name, str):
                known, size = sizes.get(name), None if shape is None else shape[axis]
                if isinstance(known, int) and isinstance(size, int) and known != size:
                    raise OpError(
                        f"input '{declared.name}' must have shape {show(pattern)}, not {show(shape)}"
                    )
                sizes[name] = size if known is None or isinstance(size, int) else known
    return sizes


def _wanted(size: Dimension, sizes: Sizes) -> Dimension:
    known = sizes.get(size) if isinstance(size, str) else None
    return known if isinstance(known, int) else size


def output_shapes(
    outputs: Sequence[Parameter], input_shapes: Sequence[Shape | None], sizes: Sizes
) -> list[Shape | None]:
    return [
        input_shapes[output.shape_like]
        if output.shape_like is not None
        else evaluate_shape(output.shape, sizes)
        for output in outputs
    ]


def evaluate_shape(shape: Shape | None, sizes: Sizes) -> Shape | None:
    return None if shape is None else tuple([evaluate(size, sizes) for size in shape])


def evaluate(size: Dimension, sizes: Sizes) -> Dimension:
    """A number where the sizes that it needs are known; otherwise a name or None."""
    if not isinstance(size, str):
        return size
    value = sizes[size] if size in sizes else _compute(_parse_sum(size), sizes)
    if isinstance(value, int) and not 0 <= value < 2**63:
        raise OpError(f"'{size}' comes to {value}, which cannot be a size")
    return value


def names_in(size: Dimension) -> set[str]:
    tree = _parse_sum(size) if isinstance(size, str) else ast.Constant(0)
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


@functools.cache
def _parse_sum(text: str) -> ast.expr:
    """Text that is not a sum is a name, however odd."""
    allowed = (ast.BinOp, ast.Name, ast.Load, *_OPERATORS)
    try:
        tree = ast.parse(text.strip(), mode="eval").body if len(text) <= _LONGEST_SUM else ast.Name(text)
    except (SyntaxError, ValueError):
        return ast.Name(text)
    is_sum = all(
        isinstance(node, allowed) or (isinstance(node, ast.Constant) and type(node.value) is int)
        for node in ast.walk(tree)
    )
    return tree if is_sum else ast.Name(text)


def _compute(node: Any, sizes: Sizes) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return sizes.get(node.id)
    left, right = _compute(node.left, sizes), _compute(node.right, sizes)
    if not (isinstance(left, int) and isinstance(right, int)):
        return None
    if right == 0 and isinstance(node.op, ast.FloorDiv):
        raise OpError(f"'{ast.unparse(node)}' divides by zero")
    return _OPERATORS[type(node.op)](left, right)


def fits(shape: Shape | None, wanted: Shape | None) -> bool:
    if shape is None or wanted is None or shape == wanted:
        return True
    return len(shape) == len(wanted) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in zip(shape, wanted, strict=True)
    )


def show(shape: Shape | None) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape or ())}]"
