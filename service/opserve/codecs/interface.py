"""Holds what a codec must know about one model version: its inputs, outputs, labels and reshapes.

The server makes one for each version that it serves, and a worker makes one to read the `example` setting.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opserve.codecs._compiled import compile_interface
from opserve.codecs.fields import Fields
from opserve.codecs.oip_outputs import OipOutputs
from opserve.codecs.signature import Signature
from opserve.codecs.values import Shape

Reshape = Callable[[Shape], Shape | None]  # None for a shape that it does not apply to


@dataclass
class Interface:
    name: str
    version: int
    signature: Signature
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Where a Triton configuration shows a tensor in another shape than the model's own.
    input_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    output_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    listed_outputs: tuple[str, ...] = ()  # a Triton configuration's, which /v2 gives unless asked for others
    classifies_rows: bool = True  # or else, classification takes a whole tensor for one vector
    # For records: the settings of these names, and the outputs that have no rows.
    columns: Mapping[str, Sequence[str]] | None = None
    fill: Mapping[str, Any] | None = None
    shared_outputs: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        # Only these need converting. Other binary tensors are used in place, in the request's body.
        self.converts_binary = any(
            port.datatype in ("BYTES", "BOOL") or port.kind != "tensor" for port in self.signature.inputs
        )
        outputs = OipOutputs(
            self.name, self.signature, self.labels, self.output_reshapes, self.classifies_rows
        )
        self.version_header = b"x-model-version: %d\r\n" % self.version
        self.as_tensor = outputs.as_tensor
        self.fields = Fields(self.signature, self.columns, self.fill)
        self.compiled: Any = compile_interface(self)
