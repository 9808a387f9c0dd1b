"""Completes a model's tensors as Triton does, for the /v2 routes to show and to serve. Runs in the server."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from opserve.codecs.interface import Interface
from opserve.codecs.reshapes import InputReshape, OutputReshape, agree
from opserve.codecs.signature import Port, Signature
from opserve.codecs.values import Shape
from opserve.repository.triton import TritonConfig, TritonTensor
from opserve.settings import ModelSettings


@dataclass(frozen=True)
class ShownTensor:
    """Both shapes include the batch axis, and have -1 for a free size."""

    port: Port
    shape: Shape  # never empty, and more than the batch axis
    reshape: Shape | None  # what the model takes or gives instead, if that differs
    is_declared: bool  # its shape is the config's, and not derived from the model's

    @property
    def own_shape(self) -> Shape:
        """What the model takes or gives."""
        if self.port.kind == "tensor" and self.port.shape == ():
            return ()
        return self.shape if self.reshape is None else self.reshape


@dataclass(frozen=True)
class ShownTensors:
    signature: Signature
    config: TritonConfig | None
    has_batch_axis: bool  # whether max_batch_size is above 0
    inputs: tuple[ShownTensor, ...]
    outputs: tuple[ShownTensor, ...]

    def interface(
        self, name: str, version: int, settings: ModelSettings, shared_outputs: frozenset[str] = frozenset()
    ) -> Interface:
        make = partial(
            Interface,
            name,
            version,
            self.signature,
            settings.labels or {},
            columns=settings.columns,
            fill=settings.fill,
            shared_outputs=shared_outputs,
        )
        if self.config is None:
            # Nobody has asked for Triton's shapes, so replies keep the model's own, and any rows.
            has_rows = any(_sizes(tensor.port)[:1] == (-1,) for tensor in self.inputs)
            return make(classifies_rows=has_rows)
        inputs = {
            tensor.port.name: InputReshape(tensor.port.name, tensor.shape, tensor.own_shape)
            for tensor in self.inputs
            if tensor.is_declared and (tensor.reshape is not None or _differs_from_port(tensor))
        }
        outputs = {
            tensor.port.name: OutputReshape(tensor.shape, tensor.own_shape)
            for tensor in self.outputs
            if tensor.reshape is not None or not tensor.port.shape
        }
        listed = tuple(tensor.port.name for tensor in self.outputs)
        return make(inputs, outputs, listed, self.has_batch_axis)


def complete_tensors(signature: Signature, config: TritonConfig | None, merges: bool) -> ShownTensors:
    """`merges` is the batching verdict, which settles what the model's shapes leave open."""
    inputs = _paired(config.inputs if config else (), signature.inputs)
    listed = {port.name for port, _ in inputs}
    inputs += [(port, None) for port in _expected_inputs(signature) if port.name not in listed]
    outputs = _paired(config.outputs if config else (), signature.outputs)
    outputs = outputs or [(port, None) for port in signature.outputs]

    limit = config.max_batch_size if config else None
    pairs = [*inputs, *outputs]
    if limit is None:
        has_batch_axis = (
            bool(inputs)
            and all(_may_have_rows(port, merges) for port, _ in pairs)
            and (merges or not any(_has_other_rows(port, signature) for port, _ in outputs))
            # Triton would refuse dims that include the batch axis here, but their meaning is plain.
            and not any(_suits(given, port) and not _suits(_batched(given), port) for port, given in pairs)
        )
    else:
        has_batch_axis = limit > 0 and all(
            _suits(given, port) or _may_have_rows(port) for port, given in pairs
        )

    def show(port: Port, given: TritonTensor | None) -> ShownTensor:
        return _shown(port, _batched(given) if has_batch_axis and limit is None else given, has_batch_axis)

    return ShownTensors(
        signature,
        config,
        has_batch_axis,
        tuple(show(*pair) for pair in inputs),
        tuple(show(*pair) for pair in outputs),
    )


def _paired(tensors: Iterable[TritonTensor], ports: Iterable[Port]) -> list[tuple[Port, TritonTensor | None]]:
    """In the config's order, by which PyTriton's client binds positional inputs."""
    by_name = {port.name: port for port in ports}
    return [(by_name.pop(tensor.name), tensor) for tensor in tensors if tensor.name in by_name]


def _expected_inputs(signature: Signature) -> Sequence[Port]:
    """Without the weights that some exporters list as inputs, which perf_analyzer would fill with noise."""
    expected = [port for port in signature.inputs if not port.optional or _may_have_rows(port)]
    return expected or signature.inputs


def _sizes(port: Port) -> Shape:
    """Those of the tensor that carries the port's value. An unknown rank shows as one free size."""
    own = (-1,) if port.shape is None else tuple(size if isinstance(size, int) else -1 for size in port.shape)
    return {"tensor": own, "sequence": (-1, *own), "map": (-1,), "sequence_of_maps": (-1, -1)}[port.kind]


def _may_have_rows(port: Port, if_unknown: bool = True) -> bool:
    if port.kind == "sequence" or (port.kind == "tensor" and port.shape is None):
        return if_unknown
    return port.kind != "map" and _sizes(port)[:1] == (-1,)


def _has_other_rows(output: Port, signature: Signature) -> bool:
    """Such as a detector's boxes, of which a client that trusted a batch axis would keep only the first."""
    rows = {port.shape[0] for port in signature.inputs if port.shape and not port.optional}
    first = output.shape[0] if output.shape and output.kind == "tensor" else None
    return isinstance(first, str) and first not in rows and None not in rows


def _batched(given: TritonTensor | None) -> TritonTensor | None:
    if given is None or given.shape is None:
        return given
    return replace(
        given, shape=(-1, *given.shape), reshape=None if given.reshape is None else (-1, *given.reshape)
    )


def _suits(given: TritonTensor | None, port: Port) -> bool:
    """Whether the config gives the tensor a shape that the model can have."""
    if given is None or given.shape is None:
        return False
    if port.kind != "tensor" or port.shape is None:
        return True
    declared = given.shape if given.reshape is None else given.reshape
    return agree(declared, _sizes(port)) if port.shape else set(declared) <= {1, -1}


def _shown(port: Port, given: TritonTensor | None, has_batch_axis: bool) -> ShownTensor:
    if given and given.shape and _suits(given, port):
        return ShownTensor(port, given.shape, given.reshape, True)
    sizes = _sizes(port)
    if not has_batch_axis:
        return ShownTensor(port, sizes or (1,), None, False)
    if port.kind == "tensor" and port.shape is None:
        return ShownTensor(port, (-1, -1), None, False)
    if len(sizes) == 1:  # Triton's dims cannot be empty, so a row that is one number becomes a column
        return ShownTensor(port, (-1, 1), sizes, False)
    return ShownTensor(port, sizes, None, False)


def _differs_from_port(tensor: ShownTensor) -> bool:
    return tensor.port.shape is None or tensor.shape != _sizes(tensor.port)
