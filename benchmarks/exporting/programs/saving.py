"""What the exporters' programs share. Each is given the folder to write to."""

import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

ROWS = 8
rng = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return rng.normal(size=(ROWS, *shape)).astype(np.float32)


def token_ids(length: int = 12) -> np.ndarray:
    """Of a vocabulary of 128. Rows end in different numbers of zeros."""
    return rng.integers(3, 128, (ROWS, length)) * (np.arange(length) < length - np.arange(ROWS)[:, None])


def save_all(exports: Iterable[tuple[str, Callable[[Path], dict[str, np.ndarray]]]]) -> None:
    """Each function writes a model, and gives rows of input. These are saved last, to mark it as done."""
    failed = False
    for name, export in exports:
        file = Path(sys.argv[1], f"{name}.onnx")
        if not file.with_suffix(".npz").exists():
            try:
                np.savez(file.with_suffix(".npz"), **export(file))
            except Exception:
                print(f"Could not export {name}:", traceback.format_exc(), flush=True)
                failed = True
    sys.exit(failed)
