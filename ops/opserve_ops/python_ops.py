"""Defines the `op` decorator, which declares a Python op, and calls that op for a node.

The decorator runs where the op's module is imported: in the fork server or the user's process. The op
itself runs in a worker.
"""

import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from opserve_ops import layouts
from opserve_ops.datatypes import BY_NUMPY, DATATYPES
from opserve_ops.declarations import (
    USER_DOMAIN,
    Attribute,
    Declaration,
    OpError,
    Parameter,
    Shape,
    attribute_kind,
    describe_failure,
)

if TYPE_CHECKING:
    from opserve_ops._bridge import Outputs

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

_KINDS: dict[Any, str] = {
    int: "INT",
    bool: "INT",
    float: "FLOAT",
    str: "STRING",
    list[int]: "INTS",
    list[float]: "FLOATS",
}


@dataclass(frozen=True, kw_only=True)
class PythonOp(Declaration):
    backend = "python"
    implementation: Callable[..., Any]
    custom_setup: Callable[..., Any] | None

    def setup(self, shapes: Sequence[Shape | None], attributes: Mapping[str, Any]) -> Sequence[Shape | None]:
        sizes = layouts.bind_sizes(self.inputs, shapes, attributes)
        declared = layouts.output_shapes(self.outputs, shapes, sizes)
        unranked = any(shape is None and not p.optional for shape, p in zip(shapes, self.inputs, strict=True))
        if self.custom_setup is None or unranked:
            return declared
        try:
            given = self.custom_setup(*shapes, **attributes)
        except Exception as error:
            raise OpError(describe_failure(error)) from error
        if given is None:
            return declared
        if not isinstance(given, list | tuple) or len(given) != len(self.outputs):
            raise OpError(f"the setup of {self.name} must return a list with one shape for each output")
        return [layouts.parse_shape(shape, f"each shape from the setup of {self.name}") for shape in given]

    def create_node(self, attributes: dict[str, Any], _inputs: object) -> Callable[..., None]:
        return _PythonNode(self, attributes).run


def op(
    *,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    rowwise: bool = False,
    name: str | None = None,
    domain: str = USER_DOMAIN,
    setup: Callable[..., Any] | None = None,
) -> Callable[[Implementation], Implementation]:
    """Declares a function, or a class with `__call__`, as an ONNX op. It stays callable as it was.

    Positional parameters are the inputs, as read-only NumPy arrays. Keyword-only parameters are the
    attributes; a class takes them in `__init__`, once for each node. The result is an array, or a
    tuple with one for each output.

    Args:
        inputs: For each input a datatype, a list of datatypes, or `{"datatype", "shape", "like"}`.
        outputs: For each output a datatype, or `{"datatype", "shape", "like", "optional"}`.
        rowwise: Row i of each output depends only on row i of the inputs, so requests may be merged.
        name: The op's name, if not the function's.
        domain: The op's ONNX domain.
        setup: `setup(*shapes, **attributes)` checks the inputs' shapes and may return the outputs'.
    """

    def declare(implementation: Implementation) -> Implementation:
        op_name = name or implementation.__name__
        try:
            parsed = _parse_inputs(implementation, inputs)
            declaration = PythonOp(
                name=op_name,
                domain=domain,
                doc=inspect.cleandoc(implementation.__doc__ or ""),
                inputs=parsed,
                outputs=_parse_outputs(outputs, parsed),
                attributes=_parse_attributes(implementation),
                rowwise=rowwise,
                implementation=implementation,
                custom_setup=setup,
            )
        except OpError as error:
            raise OpError(f"{op_name} is wrongly declared: {error}") from None
        declared_ops.append(declaration)
        return implementation

    return declare


declared_ops: list[PythonOp] = []  # every op that this process has declared, in order


def _parse_inputs(implementation: Any, declared: Sequence[Any]) -> tuple[Parameter, ...]:
    if inspect.isclass(implementation):
        implementation = functools.partial(implementation.__call__, None)
    parameters = inspect.signature(implementation).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if isinstance(declared, str) or len(declared) != len(positional):
        raise OpError(
            f"`inputs` must be a list with an entry for each of its {len(positional)} positional parameters; "
            "attributes go after a `*`"
        )
    parsed = layouts.parse_inputs(declared, [p.name for p in positional])
    return tuple(
        dataclasses.replace(declared, optional=p.default is None)
        for declared, p in zip(parsed, positional, strict=True)
    )


def _parse_outputs(declared: Any, inputs: Sequence[Parameter]) -> tuple[Parameter, ...]:
    if not isinstance(declared, list | tuple):
        return layouts.parse_outputs(declared, inputs)  # which refuses it
    plain = [dict(each) if isinstance(each, Mapping) else each for each in declared]
    optional = [isinstance(each, dict) and bool(each.pop("optional", False)) for each in plain]
    if optional != sorted(optional) or any(optional[:1]):
        raise OpError("only its last outputs may be optional, and never the first")
    outputs = zip(layouts.parse_outputs(plain, inputs), optional, strict=True)
    return tuple(dataclasses.replace(output, optional=is_optional) for output, is_optional in outputs)


def _parse_attributes(implementation: Any) -> tuple[Attribute, ...]:
    attributes = []
    for p in inspect.signature(implementation).parameters.values():
        if p.kind is not p.KEYWORD_ONLY:
            continue
        default = None if p.default is p.empty else p.default
        kind, doc = _read_annotation(p.annotation, implementation.__module__)
        if kind is None and default is None:
            raise OpError(
                f"give '{p.name}' a default, or annotate it as int, float, str or a list of numbers"
            )
        attribute = Attribute(p.name, kind or attribute_kind(default), doc=doc)
        attributes.append(
            attribute
            if default is None
            else dataclasses.replace(attribute, default=attribute.convert(default))
        )
    return tuple(attributes)


def _read_annotation(annotation: Any, module: str) -> tuple[str | None, str]:
    """An attribute's kind and doc, from `float` or `Annotated[float, "The scale."]`."""
    if isinstance(annotation, str):  # from __future__ import annotations
        try:
            annotation = eval(annotation, vars(sys.modules[module]))
        except NameError:  # imported only for type checkers
            return None, ""
    if typing.get_origin(annotation) is typing.Annotated:
        return _KINDS.get(annotation.__origin__), str(annotation.__metadata__[0])
    return _KINDS.get(annotation), ""


class _PythonNode:
    def __init__(self, declaration: PythonOp, attributes: dict[str, Any]) -> None:
        self._op = declaration
        implementation = declaration.implementation
        self._execute: Any
        if inspect.isclass(implementation):
            self._execute = implementation(**attributes)
        else:
            self._execute = functools.partial(implementation, **attributes)
        self._setup = functools.lru_cache(layouts.REMEMBERED_SHAPES)(
            lambda *shapes: declaration.setup(shapes, attributes)
        )

    def run(self, outputs: "Outputs", *inputs: Any) -> None:
        # The name is rebound so that not even a traceback, which the op may keep, leads to the originals.
        inputs = tuple(map(_safe_to_keep, inputs))
        shapes = self._setup(*[None if array is None else array.shape for array in inputs])
        results = self._execute(*inputs)
        if not isinstance(results, tuple) and not (isinstance(results, list) and len(shapes) > 1):
            results = (results,)
        if len(results) != len(shapes):
            raise OpError(f"it returned {len(results)} results, but declares {len(shapes)} outputs")
        for index, declared in enumerate(self._op.outputs):
            if declared.optional and index >= outputs.count():
                break
            like = declared.type_like
            dtype = DATATYPES[declared.datatypes[0]].numpy if like is None else inputs[like].dtype
            result = _check_result(results[index], declared.name, dtype, shapes[index])
            if dtype.hasobject:
                outputs.write_strings(index, result.shape, _strings(result, declared.name))
            else:
                outputs.allocate(index, result.shape)[...] = result


def _safe_to_keep(array: Any) -> Any:
    """Copies a view of a buffer that the runtime will free, or fill with another request's data."""
    if array is None or array.flags.owndata:
        return array
    copy = array.copy()
    copy.setflags(write=False)
    return copy


def _check_result(result: Any, name: str, dtype: np.dtype[Any], shape: Shape | None) -> Any:
    if dtype.hasobject and (isinstance(result, str | list) or getattr(result, "dtype", dtype).kind in "UT"):
        result = np.array(result, object)
    if not isinstance(result, np.ndarray | np.generic):
        raise OpError(f"it returned {type(result).__name__} for '{name}'; return a NumPy array")
    if result.dtype != dtype:
        raise OpError(
            f"it returned {result.dtype} for '{name}', which is declared {BY_NUMPY[dtype].name}; "
            f"convert it with astype('{dtype}')"
        )
    if not layouts.fits(result.shape, shape):
        raise OpError(
            f"it returned shape {layouts.show(result.shape)} for '{name}', "
            f"which is declared {layouts.show(shape)}"
        )
    return result


def _strings(result: Any, name: str) -> list[str]:
    items: list[str] = result.ravel().tolist()
    for item in items:
        if not isinstance(item, str):
            raise OpError(f"it returned {type(item).__name__} in '{name}', whose elements must be str")
    return items
