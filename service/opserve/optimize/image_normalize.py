"""Replaces the casting, scaling and transposing of pixels with ImageNormalize. Runs in a worker."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper

from opserve.codecs.values import Array
from opserve.optimize.editor import Editor, attribute_of, other_input
from opserve_ops.declarations import OPSERVE_DOMAIN

_CHANNELS_FIRST = [0, 3, 1, 2]


@dataclass
class _Chain:
    """So far, the nodes have computed pixel * gains + offsets."""

    last: NodeProto
    gains: Array
    offsets: Array
    is_transposed: bool


def rewrite(editor: Editor) -> bool:
    changed = False
    for cast in editor.nodes("Cast") if any(map(_moves_channels, editor.nodes("Transpose"))) else ():
        if attribute_of(cast, "to") != TensorProto.FLOAT:
            continue
        before = editor.maker(cast.input[0], "Transpose")
        first = before if before and _moves_channels(before) else cast
        chain = _Chain(cast, np.ones(1), np.zeros(1), is_transposed=first is not cast)
        while _extend(editor, chain):
            pass
        if chain.is_transposed and np.isfinite([*chain.gains, *chain.offsets]).all() and chain.gains.all():
            changed |= _replace(editor, first.input[0], chain)
    return changed


def _moves_channels(node: NodeProto) -> bool:
    return bool(attribute_of(node, "perm") == _CHANNELS_FIRST)


def _extend(editor: Editor, chain: _Chain) -> bool:
    tensor = chain.last.output[0]
    node = editor.only_reader(tensor, "Add", "Div", "Mul", "Sub", "Transpose")
    if node is None:
        return False
    if node.op_type == "Transpose":
        if chain.is_transposed or not _moves_channels(node):
            return False
        chain.last, chain.is_transposed = node, True
        return True
    values = editor.constant(other_input(node, tensor))
    if values is None or values.ndim > 4 or (node.op_type in ("Div", "Sub") and node.input[0] != tensor):
        return False
    if (1, 1, 1, 1, *values.shape)[-3 if chain.is_transposed else -1] != values.size:
        return False
    apply = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Sub": np.subtract}[node.op_type]
    with np.errstate(all="ignore"):
        chain.last, chain.offsets = node, apply(chain.offsets, values.ravel())
        if node.op_type in ("Div", "Mul"):
            chain.gains = apply(chain.gains, values.ravel())
    return True


def _replace(editor: Editor, source: str, chain: _Chain) -> bool:
    pixels = next(editor.observe([source]))[source]
    if (pixels.dtype, pixels.ndim) != (np.uint8, 4) or len(chain.offsets) not in (1, pixels.shape[3]):
        return False
    gains, offsets = (np.broadcast_to(each, pixels.shape[3]) for each in (chain.gains, chain.offsets))
    node = helper.make_node(
        *("ImageNormalize", [source], chain.last.output, chain.last.name),
        domain=OPSERVE_DOMAIN,
        mean=(-offsets / gains).tolist(),
        std=(1 / gains).tolist(),
        scale=1.0,
    )
    editor.replace(chain.last, node)
    return True
