"""Wraps a worker's ONNX Runtime session, so that it takes and gives opserve's values."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from opserve.codecs.values import Values
from opserve.errors import BadRequest
from opserve.ipc.messages import LoadModel
from opserve_ops.datatypes import BY_ONNX, DATATYPES
from opserve_ops.registry import register

_BF16 = DATATYPES["BF16"]
_FATAL_ONLY = 4  # the runtime's errors reach the caller, and its log lines may quote tensors
_LEVELS = {
    "off": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_CARRIED_TYPES = {f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" for code in BY_ONNX}


class Session:
    """Several threads may run it at once. They share a pool of `pool_threads` - 1 helpers."""

    def __init__(
        self, job: LoadModel, model: onnx.ModelProto, pool_threads: int, source: Callable[[Any], str | bytes]
    ) -> None:
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        options = _options(job, pool_threads)
        register(options, model)
        providers = [(name, dict(job.provider_options.get(name, {}))) for name in job.providers]
        self.runtime = onnxruntime.InferenceSession(source(options), options, providers, enable_fallback=0)
        if lost := set(job.providers) - set(self.runtime.get_providers()):
            raise RuntimeError(f"{min(lost)} did not start for this model; check the device's free memory.")
        types = {port.name: port.type for port in self.runtime.get_outputs()}
        self.output_names = tuple(types)
        self._bf16_outputs = {name for name, kind in types.items() if kind == "tensor(bfloat16)"}
        self._collections = {name for name, kind in types.items() if kind.startswith(("seq", "map"))}
        self._uncarried = {
            n: t for n, t in types.items() if t.startswith("tensor") and t not in _CARRIED_TYPES
        }
        self.foreign_outputs = self._uncarried | {
            name: types[name] for name in self._bf16_outputs
        }  # to NumPy
        inputs = (*self.runtime.get_inputs(), *self.runtime.get_overridable_initializers())
        self._plain = not (self._bf16_outputs or self._uncarried or any("bfloat16" in p.type for p in inputs))

    def run(self, inputs: Values, names: Sequence[str] | None = None, options: Any = None) -> Values:
        names = self.output_names if names is None else names
        if self._plain:
            return dict(zip(names, self.runtime.run(names, inputs, options), strict=True))
        for name in self._uncarried.keys() & names:
            raise BadRequest(
                f"Output {name!r} is a {self._uncarried[name]}, which replies cannot carry; "
                "select other outputs, or add a Cast to the model.",
                code="unsupported_type",
            )
        return dict(zip(names, self._run_with_bf16(inputs, names, options), strict=True))

    def _run_with_bf16(self, inputs: Values, names: Sequence[str], options: Any) -> list[Any]:
        """The runtime's NumPy interface does not know this type."""
        feeds = {name: _wrap(value) for name, value in inputs.items()}
        if self._bf16_outputs.isdisjoint(names):
            return list(self.runtime.run(names, feeds, options))
        others = [name for name, value in feeds.items() if not isinstance(value, onnxruntime.OrtValue)]
        for name in others + [name for name in names if name in self._collections]:
            raise BadRequest(
                f"The runtime cannot give BF16 in one run with the strings, sequence or map of {name!r}; "
                "select other outputs, or add a Cast to the model.",
                code="unsupported_type",
            )
        results = self.runtime.run_with_ort_values(names, feeds, options)
        return [
            _unwrap_bf16(result) if name in self._bf16_outputs else result.numpy()
            for name, result in zip(names, results, strict=True)
        ]


def _options(job: LoadModel, pool_threads: int) -> onnxruntime.SessionOptions:
    given = job.session_options
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = pool_threads
    options.inter_op_num_threads = min(given.get("inter_op_threads") or job.cores, job.cores)
    if given.get("parallel"):
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.graph_optimization_level = _LEVELS[given.get("graph_level", "all")]
    options.enable_cpu_mem_arena = given.get("memory_arena", True)
    # A pattern is kept for every input shape ever seen, and batching makes many.
    options.enable_mem_pattern = given.get("memory_pattern", False)
    # Helpers spin between the nodes of a run, and sleep between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def _wrap(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return value
    if value.dtype == _BF16.numpy:
        bits = np.require(value, requirements="C").view(np.uint16)
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BF16.onnx)
    return onnxruntime.OrtValue.ortvalue_from_numpy(np.require(value, requirements="C"))


def _unwrap_bf16(value: onnxruntime.OrtValue) -> Any:
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return np.frombuffer(data, _BF16.numpy).reshape(value.shape())
