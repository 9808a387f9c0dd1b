"""Profiles single runs of the session that a worker is serving."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnxruntime

from opserve.graph.fusions import TracedNode, trace_nodes
from opserve.graph.outline import outline
from opserve.graph.traversal import all_nodes, subgraphs
from opserve.ipc.run_profile import RunProfile
from opserve.worker.profiling.profile_reader import ProfileReader
from opserve.worker.profiling.profiled_runs import PoolLog, ProfileAbandoned, ProfileFiles, growth_limited
from opserve.worker.profiling.sampling import SamplingBudget
from opserve_ops.declarations import OpError

logger = logging.getLogger(__name__)

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SWITCHED_OFF = "Op timings are switched off: start the server without OPSERVE_SAMPLE_TIMINGS=false."


class Capture:
    """The profile of one run, which is parsed when it is first asked for."""

    def __init__(self) -> None:
        self.parse: Callable[[], RunProfile | None] = lambda: None

    @functools.cached_property
    def profile(self) -> RunProfile | None:
        return self.parse()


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
        self._has_loops = any(node.op_type != "If" and any(subgraphs(node)) for node in all_nodes(model))
        self._options = onnxruntime.SessionOptions()
        self._reader = ProfileReader((), set())
        self._reading = threading.Lock()
        self._budget = SamplingBudget()
        self._pool_log: PoolLog | None = None
        self._primed = False
        self.unavailable = None if enabled else _SWITCHED_OFF

    def session_source(self, options: onnxruntime.SessionOptions) -> str:
        """The file to create the session from. `session_ready` uses `options` again, and changes them."""
        options.add_session_config_entry(_DATA_FOLDER, str(self._path.parent))
        self._options = options
        return str(self._source)

    def session_ready(self) -> None:
        if self._source != self._path:
            self._source.unlink()
        try:
            self._files.request(onnxruntime.RunOptions())
        except OpError as error:
            self.unavailable = str(error)
        if self.unavailable:
            return
        if self._options.intra_op_num_threads != 1:
            self._pool_log = PoolLog(self._files)
        self._reader = ProfileReader(self._trace(), {node.name for node in all_nodes(self._outline)})

    def due(self, now: float) -> bool:
        """Whether to sample a run that starts at `now`, a reading of time.monotonic.

        Ask before every run that may overlap another. The first profiled node switches on the thread
        pool's own profiler, which crashes any unprofiled run that is under way at that moment.
        """
        return (self._budget.due(now) or not self._primed) and self.unavailable is None

    def share_budget(self, models: int) -> None:
        self._budget.sharers = models

    def restart(self) -> None:
        """Samples the next runs at once, as for a new model."""
        self._budget.restart()

    @contextlib.contextmanager
    def capture(self, run_options: onnxruntime.RunOptions) -> Iterator[Capture]:
        """Wraps one run. `run_options` keep profiling switched on, so they serve for this run only."""
        capture = Capture()
        if self.unavailable:
            yield capture
            return
        started, begun = time.time(), time.monotonic()
        self._budget.spend(begun)
        if self._pool_log:
            self._pool_log.clear()
        ticket = self._files.request(run_options)
        try:
            with growth_limited(run_options) if self._has_loops else contextlib.nullcontext():
                yield capture
            self._primed = True
        except ProfileAbandoned:
            self._primed = True
            self._budget.record_waste(time.monotonic(), time.monotonic() - begun)
            raise
        finally:
            text = self._files.take(ticket)
        capture.parse = functools.partial(self._parse, text, started, time.monotonic() - begun)

    def _parse(self, text: bytes, started: float, elapsed: float) -> RunProfile | None:
        with self._reading:
            begun = time.thread_time()
            profile = self._reader.read(text, started)
            if profile:
                in_nodes = sum(node.total_us for node in profile.nodes) / 1e6
                self._budget.record_cost(max(elapsed - in_nodes, 0) + time.thread_time() - begun)
        return profile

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
