"""Installs a peer in an environment of its own, and runs its program from peers/."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import httpx
import psutil

from harness.models import model_file
from harness.processes import family
from harness.requests import Request
from racing.answers import ContestantError
from racing.workloads import Configuration, Workload

PROGRAMS = Path(__file__).with_name("peers")
HOST = "127.0.0.1"
START_SECONDS = 120
STOP_SECONDS = 10


def install(home: Path, name: str, requirements: Sequence[str]) -> None:
    """Does nothing if all is there. Every peer gets the runtime that opserve has."""
    tools, environment = home / "tools", home / "venvs" / name
    uv = tools / "bin" / "uv"
    if not uv.exists():
        subprocess.run([sys.executable, "-m", "venv", tools], check=True)
        subprocess.run(
            [tools / "bin" / "pip", "install", "-q", "--disable-pip-version-check", "uv"], check=True
        )
    if not environment.exists():
        subprocess.run([uv, "venv", "-q", "-p", sys.executable, environment], check=True)
    packages = [f"onnxruntime=={version('onnxruntime')}", *requirements]
    subprocess.run([uv, "pip", "install", "-q", "-p", environment, *packages], check=True)


def install_with_pytorch(home: Path, name: str, requirements: Sequence[str]) -> Path:
    """Gives the environment's Python. pip follows a local choice of PyTorch's build, which uv does not."""
    python = home / "venvs" / name / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    packages = [f"onnxruntime=={version('onnxruntime')}", "torch==2.13.0", *requirements]
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *packages], check=True
    )
    return python


def free_ports() -> tuple[int, int]:
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def check_loopback(name: str, pid: int) -> None:
    for process in family(pid):
        for opened in process.net_connections("tcp"):
            if opened.laddr.ip not in (HOST, f"::ffff:{HOST}"):
                raise ContestantError(f"{name} has a socket on {opened.laddr.ip}, which is not loopback.")


def comes_up(process: subprocess.Popen[bytes], url: str, request: Request) -> bool:
    """Peers differ in their health routes, and some listen before the model is loaded."""
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(base_url=url, trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                return request.send(client).is_success
            time.sleep(0.1)
    return False


def kill(pid: int) -> None:
    """Spares multiprocessing's resource tracker, which removes the others' semaphores and then ends."""
    trackers = []
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            if "multiprocessing.resource_tracker" in " ".join(process.cmdline()):
                trackers.append(process)
            else:
                process.kill()
    deadline = time.monotonic() + STOP_SECONDS
    for tracker in trackers:
        with suppress(psutil.NoSuchProcess):
            while tracker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def stop(process: subprocess.Popen[bytes], gently: bool) -> None:
    """The peer leads a process group of its own, which holds any workers that outlive it."""
    if gently:
        process.terminate()
    elif process.poll() is None:
        kill(process.pid)
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def launched(
    home: Path,
    name: str,
    workload: Workload,
    configuration: Configuration,
    first_request: Request,
    *,
    backend: Path | None,
    stop_gently: bool,
) -> AbstractContextManager[tuple[str, int]]:
    files = {model: model_file(home, model) for model in workload.models}
    job = {"files": files, "backend": backend, **configuration._asdict()}
    return started(home, name, job, first_request, stop_gently=stop_gently)


@contextmanager
def started(
    home: Path, name: str, job: dict[str, object], first_request: Request, *, stop_gently: bool = False
) -> Iterator[tuple[str, int]]:
    """Yields the peer's URL and process id, once it answers."""
    port, spare_port = free_ports()
    job = {"host": HOST, "port": port, "spare_port": spare_port} | job
    environment = {**os.environ, "PEER_JOB": json.dumps(job, default=str), "PYTHONPATH": str(PROGRAMS)}
    command = [home / "venvs" / name / "bin" / "python", PROGRAMS / f"run_{name}.py"]
    url, log_file = f"http://{HOST}:{port}", home / f"{name}.log"
    with tempfile.TemporaryDirectory() as folder, log_file.open("wb") as log:
        environment["TMPDIR"] = folder  # so that a killed peer leaves no files
        # Not a new session: Linux would give that a share of the CPU of its own, which opserve does not get.
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            if not comes_up(process, url, first_request):
                raise ContestantError(f"{name} did not start; see {log_file}.")
            check_loopback(name, process.pid)
            yield url, process.pid
        finally:
            stop(process, stop_gently)
