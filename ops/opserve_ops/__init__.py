"""Custom ONNX operators in C++, Python and OpenCL, behind one registry."""

from opserve_ops.compiled import library_path
from opserve_ops.python_ops import op

__all__ = ["library_path", "op"]
