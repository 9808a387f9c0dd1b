"""Linux namespaces for programs that listen on fixed ports, call home or leave daemons. Needs root."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

from support.servers import ROOT, require_program

_PRIVATE_FOLDERS = ("/run", "/dev/shm", "/mnt")


class Namespaces:
    """Processes, mounts and, unless `online`, a network that has only loopback.

    Within `with`, this thread and the threads that it starts are on that network too. Everything inside ends
    with the first process, which ends when its input closes: on leaving `with`, or if the tests are killed.
    """

    def __init__(self, env, *, online=False):
        self.env = {"PATH": os.environ["PATH"], **env}
        self._online = online
        self._kinds = ["--mount", "--pid"] if online else ["--mount", "--pid", "--net"]

    def __enter__(self):
        mounts = "".join(f"mount -t tmpfs tmpfs {folder}; " for folder in _PRIVATE_FOLDERS)
        command = [require_program("unshare"), *self._kinds, "--fork", "--mount-proc", "sh", "-ec"]
        with contextlib.ExitStack() as stack:
            first = subprocess.Popen(
                [*command, f"{mounts}echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            stack.enter_context(first)
            assert first.stdout.readline(), "namespaces need root"
            (self._pid,) = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
            if not self._online:
                own = stack.enter_context(Path("/proc/thread-self/ns/net").open())
                with Path(f"/proc/{self._pid}/ns/net").open() as theirs:
                    _join(theirs)
                stack.callback(_join, own)
                self.run(require_program("ip"), "link", "set", "lo", "up")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def path(self, inside):
        """Where a path of theirs is seen from outside."""
        return Path(f"/proc/{self._pid}/root{inside}")

    def run(self, *command, **options):
        """Its output. It must succeed."""
        done = subprocess.run(self._inside(command), env=self.env, capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
        return done.stdout

    def start(self, *command, log, **options):
        with log.open("ab") as file:
            return subprocess.Popen(
                self._inside(command), env=self.env, **{"stdout": file, "stderr": file, **options}
            )

    def _inside(self, command):
        return ["nsenter", "--target", self._pid, *self._kinds, f"--wdns={ROOT}", *map(str, command)]


def _join(namespace):
    """os.setns arrives in Python 3.12."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")
