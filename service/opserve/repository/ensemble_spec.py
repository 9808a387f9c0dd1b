"""Writes a Triton ensemble as a spec that inlines its members. Runs in the server.

Between two steps a tensor has the shape that Triton shows for it, which may not be either model's own.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opserve.codecs.reshapes import agree
from opserve.codecs.signature import Port
from opserve.codecs.tasks import LABELS
from opserve.codecs.values import Shape
from opserve.errors import InvalidModel
from opserve.repository.ensemble_steps import Step, ensemble_fault
from opserve.repository.tensors import ShownTensor, ShownTensors
from opserve.repository.triton import TritonConfig, TritonTensor

_OLDEST_OPSET = 7  # that the runtime supports
_FREE = -1


@dataclass(frozen=True)
class Member:
    tensors: ShownTensors
    opset: int
    labels: Mapping[str, Sequence[str]]
    defaults: Mapping[str, Any]


class _Tensor(NamedTuple):
    name: str
    datatype: str | None
    shape: Shape | None  # None if only the run can tell


def ensemble_spec(config: TritonConfig, members: Sequence[Member]) -> tuple[dict[str, Any], list[Step]]:
    """`members` are those of `config.steps`. Also gives the step of each of the spec's nodes."""
    writer = _Writer(config)
    for step, member in zip(config.steps, members, strict=True):
        writer.add(step, member)
    outputs = [tensor.name for tensor in config.outputs]
    labels = {name: writer.labels[name] for name in outputs if name in writer.labels}
    optional = [each["name"] for each in config.document["input"] if each.get("optional")]
    defaults = {name: _default_of(name, config.steps, members) for name in optional}
    spec = {
        # ONNX's converter can do more upwards than downwards.
        "opset": max(_OLDEST_OPSET, *(member.opset for member in members)),
        "metadata": {LABELS: json.dumps(labels)} if labels else {},
        "inputs": [
            _input(tensor, bool(config.max_batch_size)) | defaults.get(tensor.name, {})
            for tensor in config.inputs
        ],
        "nodes": writer.nodes,
        "outputs": outputs,
    }
    return spec, writer.steps


def _default_of(name: str, steps: Sequence[Step], members: Sequence[Member]) -> dict[str, Any]:
    """In one graph an input has one default, so it stays required unless all who read it have the same."""
    found = [
        member.defaults.get(own)
        for step, member in zip(steps, members, strict=True)
        for own, ours in step.inputs.items()
        if ours == name
    ]
    return {"default": found[0]} if found and found[0] and found.count(found[0]) == len(found) else {}


def _input(tensor: TritonTensor, has_rows: bool) -> dict[str, Any]:
    shape = _inner_shape(tensor)
    if tensor.datatype is None or shape is None:
        raise ensemble_fault(f"The ensemble's input {tensor.name!r} needs a data_type and dims: add them")
    return {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": ["N", *shape[1:]] if has_rows else shape,
    }


def _inner_shape(tensor: TritonTensor) -> Shape | None:
    return tensor.shape if tensor.reshape is None else tensor.reshape


class _Writer:
    def __init__(self, config: TritonConfig) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.steps: list[Step] = []
        self.labels: dict[str, Sequence[str]] = {}
        self._tensors = {
            each.name: _Tensor(each.name, each.datatype, _inner_shape(each)) for each in config.inputs
        }
        self._output_shapes = {each.name: _inner_shape(each) for each in config.outputs}

    def add(self, step: Step, member: Member) -> None:
        self._step, shown = step, member.tensors
        takes = self._ports("input", step.inputs, shown.signature.inputs, shown.inputs)
        gives = self._ports("output", step.outputs, shown.signature.outputs, shown.outputs)
        for port in shown.signature.inputs:
            if not port.optional and port.name not in step.inputs:
                raise ensemble_fault(f"The ensemble's {step} needs its input {port.name!r}: add an input_map")
        inputs = {name: self._feed(self._tensors[step.inputs[name]], *port) for name, port in takes.items()}
        outputs = {name: self._give(step.outputs[name], *port) for name, port in gives.items()}
        self._append(model=step.model, version=step.version, inputs=inputs, outputs=outputs)
        self.labels |= {
            ours: member.labels[own] for own, ours in step.outputs.items() if own in member.labels
        }

    def _ports(
        self, side: str, mapped: Mapping[str, str], ports: Sequence[Port], shown: Sequence[ShownTensor]
    ) -> dict[str, tuple[Port, Shape | None, Shape | None]]:
        """Each with the shape that Triton shows, and the model's own."""
        found: dict[str, tuple[Port, Shape | None, Shape | None]] = {
            port.name: (port, None, None) for port in ports
        }
        for tensor in shown:
            if tensor.port.kind == "tensor" and (tensor.is_declared or tensor.port.shape is not None):
                found[tensor.port.name] = tensor.port, tensor.shape, tensor.own_shape
        for name in (name for name in mapped if name not in found):
            raise ensemble_fault(
                f"The ensemble's {self._step} has no {side} {name!r}: "
                f"make the key of its {side}_map one of {list(found)[:20]}"
            )
        return {name: found[name] for name in mapped}

    def _feed(self, tensor: _Tensor, port: Port, shown: Shape | None, own: Shape | None) -> str:
        def mismatch(wanted: object, given: object) -> InvalidModel:
            takes = f"The ensemble's {self._step} takes {wanted} for {port.name!r}"
            return ensemble_fault(f"{takes}, but is given {tensor.name!r}, which is {given}: make them agree")

        if tensor.datatype != port.datatype:
            raise mismatch(port.datatype, tensor.datatype)
        if tensor.shape is None or shown is None or own is None:
            return tensor.name
        if not agree(tensor.shape, shown) and not _differ_by_one_row(tensor.shape, shown):
            if agree(tensor.shape, own):
                return tensor.name
            raise mismatch(list(shown), list(tensor.shape))
        if shown == own and len(tensor.shape) == len(own):
            return tensor.name
        name = f"{self._step.number}/{port.name}/input"
        self._reshape(tensor.name, len(tensor.shape), shown, own, name)
        return name

    def _give(self, name: str, port: Port, shown: Shape | None, own: Shape | None) -> str:
        """The name under which the model gives it."""
        wanted = self._output_shapes.get(name)
        if wanted is not None and shown is not None and own is not None and not agree(shown, wanted):
            shown = own if agree(own, wanted) else wanted if _differ_by_one_row(shown, wanted) else shown
        self._tensors[name] = _Tensor(name, port.datatype, shown)
        if shown is None or own is None or shown == own:
            return name
        self._reshape(inner := f"{self._step.number}/{port.name}/output", len(own), own, shown, name)
        return inner

    def _reshape(self, tensor: str, rank: int, source: Shape, target: Shape, result: str) -> None:
        """The free sizes of `source` carry over in their order. The tensor may have an axis more or less."""
        axes = iter([axis + rank - len(source) for axis, size in enumerate(source) if size == _FREE])
        origins = {at: next(axes, _FREE) for at, size in enumerate(target) if size == _FREE}
        fixed = [1 if size == _FREE else size for size in target]
        moved = [at for at, axis in origins.items() if axis not in (at, _FREE)]
        sizes: Any
        if len(moved) <= 1:  # to Reshape, 0 keeps an axis and -1 takes what is left
            sizes = [
                0 if origins.get(at) == at else -1 if at in moved else one for at, one in enumerate(fixed)
            ]
            sizes = {"datatype": "INT64", "shape": [len(sizes)], "data": sizes}
        else:
            picks = [
                axis if (axis := origins.get(at, _FREE)) >= 0 else rank + at for at in range(len(target))
            ]
            own, both, sizes = (f"{result}/{part}" for part in ("shape", "sizes", "new shape"))
            self._append(op="Shape", inputs=[tensor], outputs=[own])
            self._append(op="Concat", inputs=[own, fixed], outputs=[both], attributes={"axis": 0})
            self._append(op="Gather", inputs=[both, picks], outputs=[sizes])
        self._append(op="Reshape", inputs=[tensor, sizes], outputs=[result])

    def _append(self, **node: Any) -> None:
        self.nodes.append(node)
        self.steps.append(self._step)


def _differ_by_one_row(given: Shape, shown: Shape) -> bool:
    """Triton adds or drops a batch axis of 1 between a model that batches and one that does not."""
    longer, shorter = (given, shown) if len(given) > len(shown) else (shown, given)
    return longer[0] == _FREE and agree(longer[1:], shorter)
