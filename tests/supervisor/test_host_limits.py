"""What a host does to a server that runs for long, or with many workers."""

import fcntl
import os

import pytest

from support.versions import ask, times


def test_workers_are_not_held_to_the_soft_limit_on_open_files(start_server):
    server = start_server(prefix=["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh"])
    server.upload("m", times(10), instances=40)  # each takes two descriptors
    assert server.describe("m")["worker"]["instances"] == 40
    assert ask(server, "m") == (1, 10)


def test_the_temporary_folder_is_locked_against_cleaners(start_server, tmp_path):
    start_server(env={"TMPDIR": str(tmp_path)})
    (folder,) = tmp_path.glob("opserve-*")
    descriptor = os.open(folder, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # as systemd-tmpfiles asks
    os.close(descriptor)
