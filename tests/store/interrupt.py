"""Run by test_durability.py: repeats one write on copies of a store, failing one step later each time.

Usage: interrupt.py kill|full ACTION FOLDER. FOLDER/before is the store; FOLDER/0, 1, ... are the results,
each with what the caller was told in a file beside it. The last one was not interrupted.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from opserve.errors import OpserveError
from opserve.store.store import Store
from support.stores import add

ACTIONS = {
    "add": lambda store: add(store, "m", {"model.onnx": b"new", "w/data": b"weights"}),
    "set": lambda store: store.change_settings("m", {"default_version": 1}),
    "delete": lambda store: store.delete("m", 2),
}
NEED_SPACE = {"open", "os.mkdir", "os.link", "os.rename", "fsync"}
STEPS = {"kill": NEED_SPACE | {"os.remove", "os.rmdir"}, "full": NEED_SPACE}


def attempt(fault, action, root, step):
    """Returns whether the fault came to pass. A full disk stays full."""
    steps = 0

    def interfere(event, arguments):
        nonlocal steps
        reading = event == "open" and not arguments[2] & os.O_CREAT
        if event not in STEPS[fault] or (fault == "full" and reading):
            return
        steps += 1
        if steps > step and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if steps > step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = lambda _: sys.audit("fsync")
    with root.with_suffix(".told").open("w") as told:
        sys.addaudithook(interfere)
        try:
            ACTIONS[action](Store(str(root), root.with_name("cache")))
            told.write("done")
        except OpserveError as error:
            told.write(error.code)
    return steps > step


def main(fault, action, folder):
    for step in itertools.count():
        root = Path(folder, str(step))
        if Path(folder, "before").exists():
            shutil.copytree(Path(folder, "before"), root)
        if (child := os.fork()) == 0:
            os._exit(3 if attempt(fault, action, root, step) else 0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (3, -signal.SIGKILL):
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
