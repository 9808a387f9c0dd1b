"""Compiles an OpenCL kernel, and checks that its `args` fit its parameters. Runs in a worker."""

import re
import warnings
from typing import Any, NamedTuple

from opserve_ops.declarations import OpError, without_folders
from opserve_ops.kernels import Argument, KernelOp
from opserve_ops.opencl.devices import choose_device, pyopencl

_LONGEST_LOG = 4000
_DATATYPES = {
    "char": "INT8",
    "uchar": "UINT8",
    "short": "INT16",
    "ushort": "UINT16",
    "int": "INT32",
    "uint": "UINT32",
    "long": "INT64",
    "ulong": "UINT64",
    "half": "FP16",
    "float": "FP32",
    "double": "FP64",
}
# The binding kinds that fit a parameter in each address space.
_FITTING = {
    "global": ("input", "output"),
    "constant": ("input",),
    "local": ("local",),
    "private": ("dim", "attribute"),
}


class KernelParameter(NamedTuple):
    text: str  # as in the source, for messages
    space: str  # a key of _FITTING
    datatype: str | None  # of its elements; None for a typedef or a struct
    read_only: bool
    is_number: bool


class Program(NamedTuple):
    queue: Any
    kernel: Any
    parameters: list[KernelParameter]


def compile_kernel(op: KernelOp) -> Program:
    cl = pyopencl()
    device = choose_device(op.device)
    context = cl.Context([device])
    program = _build(op, context)
    program.get_info(cl.program_info.BINARY_SIZES)  # PoCL would leave code generation to the first request
    kernel = _find_entry(op, program)
    parameters = [_read_parameter(kernel, index) for index in range(kernel.num_args)]
    if len(parameters) != len(op.arguments):
        raise OpError(
            f"Kernel '{op.name}' has {len(parameters)} parameters ({', '.join(p.text for p in parameters)}), "
            f'but "args" binds {len(op.arguments)}.'
        )
    for argument, parameter in zip(op.arguments, parameters, strict=True):
        if fault := _binding_fault(op, argument, parameter):
            raise OpError(
                f"Kernel '{op.name}' binds {argument.kind} {argument.value} to `{parameter.text}`, {fault}."
            )
    return Program(cl.CommandQueue(context), kernel, parameters)


def _build(op: KernelOp, context: Any) -> Any:
    cl = pyopencl()
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            # A cached binary would lack the parameters' descriptions.
            return cl.Program(context, op.source).build(f"{op.options} -cl-kernel-arg-info", cache_dir=False)
    except (cl.Error, ValueError) as error:
        raise OpError(f"Kernel '{op.name}' does not compile:\n{_compiler_log(str(error))}") from None


def _compiler_log(message: str) -> str:
    """pyopencl wraps the log in a description of the device and a list of the options."""
    log = re.sub(r"(?s)^.*?Build on <.*?>:|\(options: .*", "", message).strip() or message.partition("\n")[0]
    return without_folders(re.sub(r"/\S+\.cl\b", "source", log))[:_LONGEST_LOG]


def _find_entry(op: KernelOp, program: Any) -> Any:
    names = sorted(filter(None, program.kernel_names.split(";")))
    entry = op.entry or (names[0] if len(names) == 1 else "")
    if entry not in names:
        raise OpError(
            f"The \"entry\" of kernel '{op.name}' must name a __kernel function of its source: "
            f"{', '.join(names) or 'there is none'}."
        )
    return pyopencl().Kernel(program, entry)


def _read_parameter(kernel: Any, index: int) -> KernelParameter:
    cl = pyopencl()
    fields = cl.kernel_arg_info
    type_name = kernel.get_arg_info(index, fields.TYPE_NAME)
    space = cl.kernel_arg_address_qualifier.to_string(
        kernel.get_arg_info(index, fields.ADDRESS_QUALIFIER)
    ).lower()
    constant = kernel.get_arg_info(index, fields.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
    prefix = "" if space == "private" else f"__{space} {'const ' * bool(constant)}"
    return KernelParameter(
        text=f"{prefix}{type_name} {kernel.get_arg_info(index, fields.NAME)}",
        space=space,
        datatype=_DATATYPES.get(type_name.rstrip("*0123456789")),
        read_only=bool(constant) or space == "constant",
        is_number=type_name in _DATATYPES,
    )


def _binding_fault(op: KernelOp, argument: Argument, parameter: KernelParameter) -> str | None:
    fitting = _FITTING[parameter.space]
    if argument.kind not in fitting:
        return f'which takes {" or ".join(fitting)}; list "args" in the order of the parameters'
    if argument.kind == "output" and parameter.read_only:
        return 'which is const; list "args" in the order of the parameters'
    if parameter.space == "private" and not parameter.is_number:
        return "which must be a plain number, such as int or float"
    is_float = any(a.name == argument.value and a.kind == "FLOAT" for a in op.attributes)
    if argument.kind == "attribute" and is_float and "INT" in str(parameter.datatype):
        return "which is an integer; give the attribute an integer default"
    return None
