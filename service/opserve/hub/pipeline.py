"""Writes the spec that surrounds a repository's network."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from opserve.codecs.values import Array
from opserve.graph.spec.export import opsets_of
from opserve.hub.repository import unfit

NETWORK = "model"  # its name in the spec, which is the first part of its nodes' names

_OLDEST_OPSET = 13  # the nodes here are written for it, or for any later one
_FIRST_OPSET_WITH_AXES_INPUTS = 18


class Pipeline:
    def __init__(self, network: onnx.ModelProto) -> None:
        self.network = network
        self.opset = max(opsets_of(network).get("", 0), _OLDEST_OPSET)
        self.inputs: list[dict[str, Any]] = []
        self.nodes: list[dict[str, Any]] = []
        self.outputs: list[str] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.metadata: dict[str, str] = {}
        self.notes: list[str] = []  # for the user

    def text_input(self, name: str) -> str:
        self.inputs.append({"name": name, "datatype": "BYTES", "shape": ["N"]})
        return name

    def constant(self, name: str, value: Array) -> str:
        self.constants[name] = onnx.numpy_helper.from_array(value)
        return name

    def add(self, op: str, *inputs: Any, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Gives the node's first output."""
        outputs = list(outputs) or [f"{op}_{len(self.nodes)}"]
        self.nodes.append({"op": op, "inputs": list(inputs), "outputs": outputs, "attributes": attributes})
        return outputs[0]

    def largest(self, values: str, axis: int) -> str:
        if self.opset < _FIRST_OPSET_WITH_AXES_INPUTS:
            return self.add("ReduceMax", values, axes=[axis], keepdims=0)
        return self.add("ReduceMax", values, [axis], keepdims=0)

    def output(self, name: str, value: str) -> None:
        self.outputs.append(self.add("Identity", value, outputs=[name]))

    def run_network(self, offered: Mapping[str, str], wanted: Sequence[str]) -> str:
        """Feeds it those of the offered values that it takes. Gives the first wanted output, as FP32."""
        graph = self.network.graph
        defaults = {tensor.name for tensor in graph.initializer}
        takes = {
            port.name: port.type.tensor_type.elem_type for port in graph.input if port.name not in defaults
        }
        gives = [port.name for port in graph.output]
        remedy = "give `opserve pull` another --file, or --task raw"
        if unknown := [name for name in takes if name not in offered]:
            raise unfit(
                f"The network takes {unknown[0]!r}, and only {', '.join(offered)} can be supplied; {remedy}."
            )
        if (output := next((name for name in wanted if name in gives), None)) is None:
            raise unfit(f"The network gives {', '.join(gives[:8])}, and none is {wanted[0]!r}; {remedy}.")
        if "attention_mask" in offered and "attention_mask" not in takes:
            self.notes.append(
                "Its network has no attention_mask, so send one text a request: padding changes answers."
            )
        inputs = {name: self.add("Cast", offered[name], to=kind) for name, kind in takes.items()}
        self.nodes.append({"model": NETWORK, "inputs": inputs, "outputs": {output: output}})
        return self.add("Cast", output, to=onnx.TensorProto.FLOAT)

    def to_spec(self) -> dict[str, Any]:
        fields = ("opset", "inputs", "constants", "nodes", "outputs", "metadata")
        return {field: getattr(self, field) for field in fields}
