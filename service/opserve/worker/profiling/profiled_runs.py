"""Switches the runtime's profiler on for one run of a worker, and guards against its side effects."""

import contextlib
import ctypes
import itertools
import resource
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from opserve_ops.profiling import profile_run

MOST_GROWTH = 32 << 20
_WATCH_SECONDS = 0.004
_ONE_NODE = '<ir_version: 10, opset_import: ["": 21]> one (bool x) => (bool y) { y = Not(x) }'


class ProfileAbandoned(Exception):
    """A loop's profile took too much memory or time and the run was stopped: run it again without."""


class ProfileFiles:
    """The runtime hands over a profile only as a file. Each one is removed as its run ends."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._numbers = itertools.count()

    def request(self, run_options: onnxruntime.RunOptions) -> str:
        """Switches profiling on, and returns the ticket for `take`."""
        self._folder.mkdir(parents=True, exist_ok=True)  # a cleaner of temporary files may have been here
        prefix = f"{next(self._numbers)}-"
        profile_run(run_options, str(self._folder / prefix))
        return prefix

    def take(self, prefix: str) -> bytes:
        """Empty if no file could be written. The runtime ends a file's name with the time."""
        for file in self._folder.glob(f"{prefix}*"):
            try:
                return file.read_bytes()
            finally:
                file.unlink()
        return b""


class PoolLog:
    """Once a thread pool has been profiled, each calling thread logs its parallel work for ever.

    The next profiled node on that thread writes the log out, and is charged with the time: 500 us
    after 200 runs of MiniLM. Profiling a node of another session just before takes the charge instead.
    """

    def __init__(self, files: ProfileFiles) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2  # a session without a pool leaves the log alone
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = onnx.parser.parse_model(_ONE_NODE).SerializeToString()
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._files = files

    def clear(self) -> None:
        run_options = onnxruntime.RunOptions()
        prefix = self._files.request(run_options)
        self._session.run(None, {"x": np.array(True)}, run_options)
        self._files.take(prefix)


@contextlib.contextmanager
def growth_limited(run_options: onnxruntime.RunOptions, seconds: float) -> Iterator[None]:
    """Stops a run that outlasts `seconds`, or whose profile, at 2 kB for each execution, fills memory."""
    finished, stopped = threading.Event(), threading.Event()
    before, until = _heap_bytes(), time.monotonic() + seconds

    def watch() -> None:
        while not finished.wait(_WATCH_SECONDS):
            growth = ctypes.c_int(_heap_bytes() - before).value
            if (growth > MOST_GROWTH or time.monotonic() > until) and not run_options.terminate:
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


def has_room(size: int) -> bool:
    """Whether the worker's memory limit leaves that many bytes. The runtime aborts if a profile runs out."""
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    return limit == resource.RLIM_INFINITY or used + size < limit


class _Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 7), ("uordblks", ctypes.c_int), ("after", ctypes.c_int * 2))


_mallinfo = ctypes.CFUNCTYPE(_Mallinfo)(("mallinfo", ctypes.CDLL(None)))  # mallinfo2 needs glibc 2.33


def _heap_bytes() -> int:
    """What malloc has handed out, but for the large blocks that it maps. It wraps round like a C int.

    Resident memory would count a run's tensors, and would miss the pages that the last profile left
    free, so that each profile could grow larger than the one before.
    """
    return int(_mallinfo().uordblks)
