"""Profiles single runs of the session that is serving."""

import contextlib
import functools
import itertools
import logging
import mmap
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnxruntime

from opserve.graph.fusions import TracedNode, trace_nodes
from opserve.graph.outline import outline
from opserve.graph.traversal import all_nodes, subgraphs
from opserve.run_profile import RunProfile
from opserve.worker.profile_reader import ProfileReader
from opserve.worker.sampling import SamplingBudget
from opserve_ops.declarations import OpError
from opserve_ops.profiling import profile_run

logger = logging.getLogger(__name__)

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_MOST_GROWTH = 32 << 20
_WATCH_SECONDS = 0.01


class ProfileAbandoned(Exception):
    """A loop's profile grew too large and the run was stopped: run it again with new, plain RunOptions."""


class Capture:
    """The profile of one run, which is parsed when it is first asked for."""

    def __init__(self) -> None:
        self.parse: Callable[[], RunProfile | None] = lambda: None

    @functools.cached_property
    def profile(self) -> RunProfile | None:
        return self.parse()


class Profiler:
    """For one session. `model` has its nodes named, and `renamed` says whether that changed any."""

    def __init__(self, model: onnx.ModelProto, path: Path, scratch: Path, *, renamed: bool = True) -> None:
        self._path = path
        self._scratch = scratch / "profiler"
        self._profiles = self._scratch / "runs"
        self._profiles.mkdir(parents=True, exist_ok=True)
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
        self._numbers = itertools.count()
        self.unavailable: str | None = None

    def session_source(self, options: onnxruntime.SessionOptions) -> str:
        """The file to create the session from. `session_ready` uses `options` again, and changes them."""
        options.add_session_config_entry(_DATA_FOLDER, str(self._path.parent))
        self._options = options
        return str(self._source)

    def session_ready(self) -> None:
        if self._source != self._path:
            self._source.unlink()
        try:
            profile_run(onnxruntime.RunOptions(), str(self._profiles / "probe"))
        except OpError as error:
            self.unavailable = str(error)
            return
        self._reader = ProfileReader(self._trace(), {node.name for node in all_nodes(self._outline)})

    def due(self, now: float) -> bool:
        """Whether to sample a run that starts at `now`, a reading of time.monotonic."""
        return self._budget.due(now) and self.unavailable is None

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
        prefix = f"{next(self._numbers)}-"
        profile_run(run_options, str(self._profiles / prefix))
        started, begun = time.time(), time.monotonic()
        self._budget.spend(begun)
        try:
            with _growth_limited(run_options) if self._has_loops else contextlib.nullcontext():
                yield capture
        except ProfileAbandoned:
            self._budget.record_waste(time.monotonic(), time.monotonic() - begun)
            raise
        finally:
            text = self._take_file(prefix)
        capture.parse = functools.partial(self._parse, text, started, time.monotonic() - begun)

    def _take_file(self, prefix: str) -> bytes:
        """The runtime ends the file's name with the time, and writes nothing on a full disk."""
        for file in self._profiles.glob(f"{prefix}*"):
            try:
                return file.read_bytes()
            finally:
                file.unlink()
        return b""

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


@contextlib.contextmanager
def _growth_limited(run_options: onnxruntime.RunOptions) -> Iterator[None]:
    """Stops a run whose profile fills memory: each turn of a loop adds about 2 kB for every node."""
    finished, stopped = threading.Event(), threading.Event()
    limit = _resident_bytes() + _MOST_GROWTH

    def watch() -> None:
        while not finished.wait(_WATCH_SECONDS):
            if _resident_bytes() > limit and not run_options.terminate:
                stopped.set()
                run_options.terminate = True

    watcher = threading.Thread(target=watch, name="profile-watch", daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        if stopped.is_set():
            raise ProfileAbandoned from error
        raise
    finally:
        finished.set()
        watcher.join()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
