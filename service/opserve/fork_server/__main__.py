"""The fork server. It imports the runtime once and forks every worker, so that they share its memory.

It starts no thread, which a fork would not copy. For each worker it holds a lifeline, which is a socket to
the server. When the server closes it, the worker is killed; when the worker ends, its exit status is sent.
Once another fork server has taken its place, with new ops, it stays only until its last worker has ended.
"""

import contextlib
import ctypes
import gc
import logging
import os
import pickle
import resource
import selectors
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from opserve.errors import OpserveError
from opserve.ipc.messages import Setup
from opserve.system.logs import configure_logging
from opserve.worker.jobs import warm_up, work
from opserve.worker.validation.provenance import loaded_ops
from opserve_ops.declarations import OpError
from opserve_ops.private_copies import can_hold_libraries
from opserve_ops.registry import load_sources

_PR_SET_PDEATHSIG = 1
_MAX_DESCRIPTORS = 253

log = logging.getLogger("opserve.worker")


def main(descriptor: int) -> None:
    server = socket.socket(fileno=descriptor)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # it holds a lifeline for every worker
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    warm_up()
    if not (greeting := server.recv(1 << 20)):
        return
    setup: Setup = pickle.loads(greeting)
    configure_logging(setup.log_format, setup.log_level)
    copies, is_server_gone = setup.scratch / f"ops-{os.getpid()}", False
    try:
        _load_ops(setup, copies)
    except OpError as error:
        server.send(pickle.dumps(OpserveError(str(error), code="invalid_ops")))
    else:
        server.send(pickle.dumps(loaded_ops()))
        gc.freeze()  # or each worker's collector would write to, and so copy, every page of objects
        is_server_gone = _Workers(server).serve()
    # A server that was killed could not remove its own folder.
    shutil.rmtree(setup.scratch if is_server_gone else copies, ignore_errors=True)


def _load_ops(setup: Setup, copies: Path) -> None:
    sys.dont_write_bytecode = True  # cached bytecode can miss a quick edit of a module that an op imports
    if not (can_copy := can_hold_libraries(setup.scratch)) and any(".so" in name for name in setup.ops):
        log.warning("TMPDIR is mounted with noexec, so libraries of ops are not copied: never overwrite one.")
    for warning in load_sources(setup.ops, copies if can_copy else None):
        log.warning("%s", warning)


class _Workers:
    def __init__(self, server: socket.socket) -> None:
        self._server = server
        self._is_retired = False
        self._lifelines: dict[int, socket.socket] = {}
        self._signals, self._signal_writer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(server, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> bool:
        """Until the server is gone, which gives True, or it is retired and has no worker left."""
        while True:
            if self._is_retired and not self._lifelines:
                return False
            (key, _), *_ = self._selector.select()
            if key.fileobj is self._signals:
                self._signals.recv(4096)
                self._reap()
            elif key.fileobj is not self._server:
                self._selector.unregister(key.fileobj)
                os.kill(key.data, signal.SIGKILL)
            elif not self._fork_on_request():
                break
        for pid in self._lifelines:
            os.kill(pid, signal.SIGKILL)
        for pid in self._lifelines:
            os.waitpid(pid, 0)
        return True

    def _fork_on_request(self) -> bool:
        try:
            request, received, _, _ = socket.recv_fds(self._server, 1, _MAX_DESCRIPTORS)
            if request == b"r":
                self._is_retired = True
                return True
            lifeline, *descriptors = received
        except (ValueError, ConnectionError):
            return False
        parent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            log.error("No worker could be started: %s.", error.strerror)
            os.close(lifeline)
        else:
            if pid == 0:
                os.close(lifeline)
                self._become_worker(parent, descriptors)
            self._lifelines[pid] = socket.socket(fileno=lifeline)
            self._selector.register(self._lifelines[pid], selectors.EVENT_READ, pid)
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def _reap(self) -> None:
        while self._lifelines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if lifeline := self._lifelines.pop(ended[0], None):
                with lifeline, contextlib.suppress(KeyError, OSError):
                    if lifeline in self._selector.get_map():
                        self._selector.unregister(lifeline)
                    lifeline.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))

    def _become_worker(self, parent: int, descriptors: list[int]) -> NoReturn:
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._selector.close()
            for inherited in (self._server, self._signals, self._signal_writer, *self._lifelines.values()):
                inherited.close()
            if os.getppid() == parent:
                work(descriptors)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            log.exception("A worker failed.")
        finally:
            os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
    os._exit(0)  # the runtime's teardown takes long and has nothing to save
