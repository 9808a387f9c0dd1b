"""Maps the Open Inference Protocol's datatypes to NumPy's and ONNX's. Every process uses it."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np


class Datatype(NamedTuple):
    name: str
    numpy: np.dtype[Any]
    onnx: int  # TensorProto.DataType


DATATYPES = {
    name: Datatype(name, np.dtype(scalar), code)
    for name, scalar, code in (
        ("BOOL", np.bool_, 9),
        ("UINT8", np.uint8, 2),
        ("UINT16", np.uint16, 4),
        ("UINT32", np.uint32, 12),
        ("UINT64", np.uint64, 13),
        ("INT8", np.int8, 3),
        ("INT16", np.int16, 5),
        ("INT32", np.int32, 6),
        ("INT64", np.int64, 7),
        ("FP16", np.float16, 10),
        ("BF16", ml_dtypes.bfloat16, 16),
        ("FP32", np.float32, 1),
        ("FP64", np.float64, 11),
        ("BYTES", np.object_, 8),  # arrays of str: the runtime corrupts bytes and NumPy's S and U types
    )
}
BY_NUMPY = {datatype.numpy: datatype for datatype in DATATYPES.values()}
BY_ONNX = {datatype.onnx: datatype for datatype in DATATYPES.values()}
