"""Profiles single runs of the session that a worker is serving."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime

from opserve.graph.fusions import TracedNode, trace_nodes
from opserve.graph.outline import outline
from opserve.graph.traversal import all_nodes, subgraphs
from opserve.worker.profiling.profile_reader import ProfileReader, has_node
from opserve.worker.profiling.profiled_runs import (
    MOST_GROWTH,
    PoolLog,
    ProfileFiles,
    growth_limited,
    has_room,
)
from opserve_ops.declarations import OpError

logger = logging.getLogger(__name__)

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SWITCHED_OFF = "Op timings are switched off: start the server without OPSERVE_SAMPLE_TIMINGS=false."
_BYTES_A_NODE = 8 << 10  # for its event, its line of the file, and what that is parsed into
_BYTES_A_PROFILE = 2 << 20


@dataclass
class Capture:
    """The runtime's profile of one run."""

    started: float  # seconds since the epoch
    clock: float  # the same moment, on the monotonic clock
    seconds: float = 0
    text: bytes = b""


class Profiler:
    """For one session. `model` has its nodes named, and `renamed` says whether that changed any."""

    def __init__(
        self, model: onnx.ModelProto, path: Path, scratch: Path, *, renamed: bool = True, enabled: bool = True
    ) -> None:
        self._path = path
        self._scratch = scratch / "profiler"
        self._files = ProfileFiles(self._scratch / "runs")
        self._source = self._scratch / "named.onnx" if renamed else path
        if renamed:
            self._source.write_bytes(model.SerializeToString())
        # The model's own file is at least as long as any weight in it, and their values do not matter.
        self._outline = outline(model, path.name)
        self._options = onnxruntime.SessionOptions()
        self._pool_log: PoolLog | None = None
        self.has_loops = any(node.op_type != "If" and any(subgraphs(node)) for node in all_nodes(model))
        self.reader = ProfileReader((), set())
        self.nodes = 0  # that the runtime runs
        # The first profiled node switches on the thread pool's own profiler, which crashes any unprofiled run
        # that is under way at that moment.
        self.is_primed = False
        self.unavailable = None if enabled else _SWITCHED_OFF

    def session_source(self, options: onnxruntime.SessionOptions) -> str:
        """The file to create the session from. `session_ready` uses `options` again, and changes them."""
        options.add_session_config_entry(DATA_FOLDER, str(self._path.parent))
        self._options = options
        return str(self._source)

    def session_ready(self) -> None:
        if self._source != self._path:
            self._source.unlink()
        try:
            self._files.request(onnxruntime.RunOptions())
            if not self.unavailable:
                self._prepare()
        except OpError as error:
            self.unavailable = str(error)
        except Exception as error:  # a model serves without timings
            logger.warning("The profiler could not be set up.", exc_info=error)
            self.unavailable = "The profiler could not be set up; the server's log has the cause."

    def has_room(self, extra: int = 0) -> bool:
        """Whether the worker's memory limit leaves room for a profile, and for `extra` bytes."""
        for_loops = 3 * MOST_GROWTH if self.has_loops else 0
        return has_room(_BYTES_A_PROFILE + self.nodes * _BYTES_A_NODE + for_loops + extra)

    def clear_pool_log(self) -> None:
        """Of the calling thread."""
        if self._pool_log:
            self._pool_log.clear()

    @contextlib.contextmanager
    def capture(self, run_options: onnxruntime.RunOptions, loop_seconds: float) -> Iterator[Capture]:
        """Wraps one run. `run_options` keep profiling switched on, so they serve for this run only.

        Raises ProfileAbandoned if the model has a loop, and the run outlasts `loop_seconds` or fills memory.
        """
        capture = Capture(time.time(), time.monotonic())
        ticket = self._files.request(run_options)
        try:
            with growth_limited(run_options, loop_seconds) if self.has_loops else contextlib.nullcontext():
                yield capture
            self.is_primed = True
        finally:
            with contextlib.suppress(OSError):
                capture.text = self._files.take(ticket)
            capture.seconds = time.monotonic() - capture.clock
            self.is_primed = self.is_primed or has_node(capture.text)

    def _prepare(self) -> None:
        if self._options.intra_op_num_threads == 1:
            self.is_primed = True
        else:
            self._pool_log = PoolLog(self._files)
        names = {node.name for node in all_nodes(self._outline)}
        self.reader = ProfileReader(self._trace(), names)
        self.nodes = self.reader.known_nodes or len(names)

    def _trace(self) -> list[TracedNode]:
        """Optimises the outline as the runtime did the model, to learn what was fused into what.

        The serving session could save its own graph, but would then write out all its weights, keep
        a second copy of them, and fail with providers that compile nodes.
        """
        source, optimised = self._scratch / "outline.onnx", self._scratch / "optimised.onnx"
        options = self._options
        options.optimized_model_filepath = str(optimised)
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            source.write_bytes(self._outline.SerializeToString())
            onnxruntime.InferenceSession(str(source), options, ["CPUExecutionProvider"])
            graph = onnx.ModelProto.FromString(optimised.read_bytes()).graph
        except Exception as error:  # the runtime's errors have no common base
            logger.warning("Timings will not name the sources of fused nodes: %s", error)
            return []
        finally:
            source.unlink(missing_ok=True)
            optimised.unlink(missing_ok=True)
        return list(trace_nodes(self._outline.graph, graph))
