"""The check on a folder that is said to hold Triton's native ONNX back end."""

import argparse
import ctypes
import os
from importlib.metadata import version
from pathlib import Path

LIBRARY = "libtriton_onnxruntime.so"


class ApiBase(ctypes.Structure):
    """ONNX Runtime's OrtApiBase."""

    _fields_ = (("get_api", ctypes.c_void_p), ("get_version", ctypes.CFUNCTYPE(ctypes.c_char_p)))


def add_backend_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--triton-backend",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("RACE_TRITON_BACKEND") or None,
        metavar="FOLDER",
        help=f"holds {LIBRARY}, Triton's native ONNX back end (default: $RACE_TRITON_BACKEND)",
    )


def release_of(runtime: Path) -> str:
    entry = ctypes.CDLL(str(runtime)).OrtGetApiBase
    entry.restype = ctypes.POINTER(ApiBase)
    return str(entry().contents.get_version().decode())


def fault_in(folder: Path) -> str | None:
    """On another release of the runtime, the race would compare runtimes and not servers."""
    if not (folder / LIBRARY).exists():
        return f"{folder} holds no {LIBRARY}."
    if not (runtimes := {file.resolve() for file in folder.glob("libonnxruntime.so*")}):
        return f"{folder} holds no libonnxruntime.so for the back end to load."
    ours = version("onnxruntime")
    for runtime in runtimes:
        try:
            theirs = release_of(runtime)
        except OSError as error:
            return str(error)
        if theirs != ours:
            return f"{runtime} is ONNX Runtime {theirs}, but opserve has {ours}."
    return None
