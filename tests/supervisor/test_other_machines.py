"""A Python whose `os` lacks the newer functions, and a machine on which no worker can start."""

import os

import pytest

from opserve.system.libc import allowed_cpus
from support.servers import ROOT, wait_for
from support.stores import write_tree
from support.versions import ask, times

# What a Python lacks if it was built on glibc 2.17, as those of conda-forge and uv are, and a few more.
OLD_BUILD = """
import fcntl, os, posix, signal

NEWER = ("memfd_", "MFD_", "pidfd_", "P_PIDFD", "eventfd", "EFD_", "timerfd_", "copy_file_range", "getrandom",
         "preadv", "pwritev", "splice", "sched_getaffinity", "sched_setaffinity", "F_ADD_SEALS", "F_SEAL_")
for module in (fcntl, os, posix, signal):
    for name in [name for name in vars(module) if name.startswith(NEWER)]:
        delattr(module, name)
open("adapted", "w").close()
"""

# While the file `broken` exists, the call fails as it does on a machine at its limits.
BREAKS = """
import errno, os, socket

def fails(*arguments, real={0}):
    if os.path.exists("broken"):
        raise {1}
    return real(*arguments)

{0} = fails
"""
FAULTS = {
    "no processes": BREAKS.format("os.fork", "OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))"),
    "no shared memory": BREAKS.format("os.ftruncate", "OSError(errno.EPERM, os.strerror(errno.EPERM))"),
    "a missing function": BREAKS.format("socket.send_fds", "AttributeError('send_fds')"),
}


def python_with(folder, code):
    return {"PYTHONPATH": str(write_tree(folder / "site", {"sitecustomize.py": code}))}


def test_a_python_built_on_an_old_system_serves(start_server, tmp_path):
    server = start_server("--models", ROOT / "models", env=python_with(tmp_path, OLD_BUILD))
    assert (tmp_path / "adapted").exists()
    assert server.infer("add_vectors", {"a": [[1, 2, 3]], "b": [[1, 1, 1]]}) == {"c": [[2, 3, 4]]}
    server.upload("m", times(3))
    assert server.infer("m", {"x": [[1, 2]] * 100_000}) == {"y": [[3, 6]] * 100_000}


def test_the_count_of_cpus_is_the_kernels():
    assert allowed_cpus() == len(os.sched_getaffinity(0))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_server_that_can_start_no_worker_says_so_and_is_unready(start_server, tmp_path, fault):
    (tmp_path / "broken").touch()
    server = start_server(env=python_with(tmp_path, FAULTS[fault]), wait=False)
    wait_for(lambda: "No worker could be started" in server.http.get("/v2/health/ready").text)
    assert server.http.get("/v2/health/ready").status_code == 503
    assert server.http.get("/v2/health/live").status_code == 200
    assert "No worker could be started" in server.log
    assert "Ready." not in server.log
    assert server.http.put("/models/m", content=times(3).SerializeToString()).status_code == 503


def test_readiness_goes_only_with_the_last_worker_and_comes_back(start_server, tmp_path):
    server = start_server(env=python_with(tmp_path, FAULTS["no shared memory"]))
    server.upload("m", times(3))
    (tmp_path / "broken").touch()
    assert server.http.put("/models/other", content=times(4).SerializeToString()).status_code == 503
    wait_for(lambda: "ERROR   No worker could be started" in server.log)
    assert server.http.get("/v2/health/ready").status_code == 200
    server.workers()[0].kill()
    wait_for(lambda: server.http.get("/v2/health/ready").status_code == 503)
    (tmp_path / "broken").unlink()
    wait_for(lambda: server.http.get("/v2/health/ready").status_code == 200)
    wait_for(lambda: ask(server, "m") == (1, 3))


def test_a_total_too_small_for_any_worker_is_said(start_server):
    server = start_server("--max-memory-mb", 20, wait=False)
    wait_for(lambda: "--max-memory-mb is 20" in server.http.get("/v2/health/ready").text)
    assert "--max-memory-mb is 20" in server.log
