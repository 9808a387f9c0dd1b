"""Chooses the OpenCL device that a kernel runs on. Runs in a worker."""

import functools
import os
import re
from typing import Any

from opserve_ops.declarations import OpError
from opserve_ops.extras import import_extra

DEVICE_VARIABLE = "OPSERVE_OPENCL_DEVICE"
# How PoCL describes an x86 CPU that is newer than its compiler, and for which it can compile nothing.
_UNKNOWN_CPU = re.compile(r"PoCL HSTR: \S+-x86_64-\S+-generic$", re.IGNORECASE)


@functools.cache
def pyopencl() -> Any:
    # PoCL would otherwise compile a kernel again, inside a request, for each new work size.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    return import_extra("pyopencl", "opencl", "An OpenCL kernel")


def choose_device(wanted: str) -> Any:
    """`wanted` is "gpu", "cpu", or part of a device's or platform's name. Among matches, GPUs come first."""
    wanted = wanted or os.environ.get(DEVICE_VARIABLE, "")
    found = sorted(_devices(), key=lambda device: _kind(device) != "gpu")
    devices = [device for device in found if not _UNKNOWN_CPU.search(device.version)]
    if not devices:
        cause = "The installed PoCL is too old for this CPU" if found else "This machine has no OpenCL device"
        raise OpError(
            f"{cause}; install your GPU's OpenCL driver, or for the CPU the package pocl-opencl-icd."
        )
    for device in devices:
        words = _kind(device) if wanted.lower() in ("cpu", "gpu") else _title(device).lower()
        if wanted.lower() in words:
            return device
    raise OpError(f"No OpenCL device matches '{wanted}'; there are: {'; '.join(map(_title, devices))}.")


def _devices() -> list[Any]:
    cl = pyopencl()
    try:
        return [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.LogicError:  # no driver is installed
        return []


def _kind(device: Any) -> str:
    types = pyopencl().device_type
    return "gpu" if device.type & types.GPU else "cpu" if device.type & types.CPU else "other"


def _title(device: Any) -> str:
    return f"{device.name} ({_kind(device)}, {device.platform.name})"
