"""Real sentences and photos, for the figures that made-up input would falsify."""

import functools
import io
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import sklearn.datasets
from huggingface_hub import hf_hub_download
from PIL import Image

from opserve_ops.tokenizing import TextEncoder

_PHOTOS = "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg camera.png coins.png brick.png"
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@functools.cache
def sentences() -> list[str]:
    """From Python's language reference and scikit-learn's descriptions of its data sets, shuffled."""
    descriptions = Path(sklearn.datasets.__file__).with_name("descr").glob("*.rst")
    texts = (
        " ".join(text.split()) for text in (*topics.values(), *(file.read_text() for file in descriptions))
    )
    pieces = {piece for text in texts for piece in re.split(r"(?<=[.?!]) ", text)}
    found = sorted(piece for piece in pieces if re.fullmatch(r"[A-Z][\w ,;:'\"*()-]{20,400}\.", piece))
    random.Random(0).shuffle(found)
    return found


@functools.cache
def token_ids() -> list[np.ndarray]:
    """Of each sentence as one row, in BERT's vocabulary."""
    file = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    return [np.array([row.ids], np.int64) for row in TextEncoder(file.read_text(), 512).encode(sentences())]


@functools.cache
def photos(home: Path) -> list[Image.Image]:
    """Those that ship with scikit-image and scikit-learn."""
    folder = home / "photos"
    if not any(folder.glob("*.whl")):
        download = ["download", "-q", "--no-deps", "--only-binary", ":all:", "--dest", folder, "scikit-image"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        shipped = [Image.open(io.BytesIO(wheel.read(f"skimage/data/{name}"))) for name in _PHOTOS.split()]
    others = map(Image.fromarray, sklearn.datasets.load_sample_images().images)
    return [photo.convert("RGB") for photo in (*shipped, *others)]


def crop(home: Path, seed: int) -> np.ndarray:
    """A random part of a photo, as one row for an ImageNet model."""
    choose, photo = random.Random(seed), photos(home)[seed % len(photos(home))]
    side = choose.uniform(0.6, 1) * min(photo.size)
    left, top = (choose.uniform(0, size - side) for size in photo.size)
    pixels = np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side)), np.float32)
    return np.ascontiguousarray(((pixels / 255 - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None])
