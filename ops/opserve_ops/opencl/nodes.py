"""Launches a compiled OpenCL kernel on the runtime's buffers, for each call of a node. Runs in a worker."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from opserve_ops import layouts
from opserve_ops._bridge import Outputs, address
from opserve_ops.datatypes import DATATYPES
from opserve_ops.declarations import OpError, TensorInfo
from opserve_ops.kernels import Argument, KernelOp
from opserve_ops.opencl.devices import pyopencl
from opserve_ops.opencl.program import KernelParameter, compile_kernel

# OpenCL has no type of their own for these.
_STAND_INS = {"BOOL": ("UINT8", "INT8"), "BF16": ("UINT16",)}
# The runtime's own alignment. A kernel that reads vectors may fault on less.
_ALIGNMENT = 64


class Launch(NamedTuple):
    """All that follows from the shapes of one call's inputs."""

    output_shapes: list[Any]
    global_size: Any
    local_size: Any
    values: list[Any]  # for each argument; None where a tensor goes


class CompiledKernel:
    """Shared by every node of a session that uses the kernel."""

    def __init__(self, op: KernelOp) -> None:
        op.check_sizes()
        self.op = op
        self._cl = pyopencl()
        self._queue, self._kernel, self.parameters = compile_kernel(op)
        self._context = self._queue.context
        self._lock = threading.Lock()  # a kernel object holds its arguments until it is queued

    def create_node(self, attributes: dict[str, Any], inputs: Sequence[str | None]) -> Callable[..., None]:
        """`inputs` are the datatypes of the node's inputs."""
        outputs = self.op.infer([TensorInfo(datatype, None) for datatype in inputs], attributes)
        datatypes = {"input": inputs, "output": [output.datatype for output in outputs]}
        for (kind, index), parameter in zip(self.op.arguments, self.parameters, strict=True):
            datatype = datatypes[kind][index] if kind in datatypes else None
            if datatype and parameter.datatype not in (None, datatype, *_STAND_INS.get(datatype, ())):
                raise OpError(
                    f"it binds {kind} {index}, which is {datatype}, to `{parameter.text}`; "
                    f"make the tensor {parameter.datatype} or change the parameter"
                )
        return _KernelNode(self, attributes).run

    def launch(self, launch: Launch, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
        cl = self._cl
        try:
            written = [self._buffer(array, writable=True, in_place=True) for array in outputs]
            values = list(launch.values)
            for position, (kind, index) in enumerate(self.op.arguments):
                if kind == "output":
                    values[position] = written[index]
                elif kind == "input":
                    # Other nodes read the same input, so a kernel that may write to it gets a copy.
                    read_only = self.parameters[position].read_only
                    values[position] = self._buffer(inputs[index], not read_only, in_place=read_only)
            with self._lock:
                for position, value in enumerate(values):
                    self._kernel.set_arg(position, value)
                cl.enqueue_nd_range_kernel(self._queue, self._kernel, launch.global_size, launch.local_size)
            # A device that shares the host's memory copies nothing here.
            reads = [
                cl.enqueue_copy(self._queue, array, buffer, is_blocking=False)
                for array, buffer in zip(outputs, written, strict=True)
                if buffer is not None
            ]
            cl.wait_for_events(reads)
        except cl.Error as error:
            sizes = f"global size {launch.global_size} and local size {launch.local_size}"
            raise OpError(f"the device refused {sizes}: {str(error).splitlines()[0]}") from None

    def _buffer(self, array: NDArray[Any], writable: bool, in_place: bool) -> Any:
        if not array.size:
            return None  # OpenCL has no empty buffers, so the kernel gets a null pointer
        flags = self._cl.mem_flags
        shared = in_place and address(array) % _ALIGNMENT == 0
        access = flags.READ_WRITE if writable else flags.READ_ONLY
        return self._cl.Buffer(
            self._context, access | (flags.USE_HOST_PTR if shared else flags.COPY_HOST_PTR), 0, array
        )


class _KernelNode:
    def __init__(self, kernel: CompiledKernel, attributes: dict[str, Any]) -> None:
        self._kernel, self._op, self._attributes = kernel, kernel.op, attributes
        self._plan = functools.lru_cache(layouts.REMEMBERED_SHAPES)(self._make_plan)

    def run(self, outputs: Outputs, *inputs: NDArray[Any]) -> None:
        launch = self._plan(*[array.shape for array in inputs])
        arrays = [outputs.allocate(index, shape) for index, shape in enumerate(launch.output_shapes)]
        for array in arrays:
            array.fill(0)  # what the kernel leaves unwritten must not be some earlier request's data
        if all(launch.global_size) and any(array.size for array in arrays):
            self._kernel.launch(launch, inputs, arrays)

    def _make_plan(self, *shapes: tuple[int, ...]) -> Launch:
        op = self._op
        sizes = layouts.bind_sizes(op.inputs, shapes, self._attributes)
        output_shapes: list[Any] = layouts.output_shapes(op.outputs, shapes, sizes)
        return Launch(
            output_shapes,
            layouts.evaluate_shape(op.global_size, sizes) or (math.prod(output_shapes[0]),),
            layouts.evaluate_shape(op.local_size, sizes),
            [self._value(*pair, sizes) for pair in zip(op.arguments, self._kernel.parameters, strict=True)],
        )

    def _value(self, argument: Argument, parameter: KernelParameter, sizes: layouts.Sizes) -> Any:
        if argument.kind in ("input", "output"):
            return None
        is_attribute = argument.kind == "attribute"
        value = self._attributes[argument.value] if is_attribute else layouts.evaluate(argument.value, sizes)
        if argument.kind == "local":
            return pyopencl().LocalMemory(value)
        try:
            return DATATYPES[str(parameter.datatype)].numpy.type(value)
        except OverflowError:
            raise OpError(f"{argument.value} is {value}, which does not fit `{parameter.text}`") from None
