"""The DecodeImage op, which turns JPEG and PNG files into pixels. Runs in a worker."""

import base64
import functools
import io
import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from opserve_ops.declarations import OPSERVE_DOMAIN, OpError
from opserve_ops.extras import import_extra
from opserve_ops.python_ops import op

_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
_CENTERINGS: dict[str, Callable[[float], int]] = {"torchvision": round, "transformers": math.floor}
_MOST_WHOLE = 16  # times the result's area
_JPEG_START = b"\xff\xd8\xff"
_ORIENTATION_TAG = 0x0112
_TURNS: dict[Any, str] = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# By Pillow's name for the samples of a PNG: what it multiplies them by.
_KEY_SCALES = {"L;2": 85, "L;4": 17, "I;16B": 1, "RGB;16B": 1}


@op(
    domain=OPSERVE_DOMAIN,
    inputs=[{"datatype": "BYTES", "shape": ["images"], "doc": "[images], in base64 or as data: URLs"}],
    outputs=[
        {
            "name": "pixels",
            "datatype": "UINT8",
            "shape": ["images", "height", "width", 3],
            "doc": "[images, height, width, 3], RGB",
        }
    ],
    rowwise=True,
)
class DecodeImage:
    """Decodes JPEG or PNG files, turns them upright, resizes them and crops the centre.

    Grey becomes RGB, and transparency is laid over white. Needs the `image` extra.
    """

    def __init__(
        self,
        *,
        height: Annotated[int, "Of the result."] = 224,
        width: Annotated[int, "Of the result."] = 224,
        resize: Annotated[int, "The shorter side before the crop, such as 256. 0 crops the least."] = 0,
        interpolation: Annotated[str, "nearest, bilinear, bicubic or lanczos."] = "bilinear",
        max_pixels: Annotated[int, "A larger image is refused before it is decoded."] = 64_000_000,
        stretch: Annotated[int, "1 gives up the proportions: `resize` is then both sides."] = 0,
        convention: Annotated[
            str, "Whose rounding the crop follows: torchvision or transformers."
        ] = "torchvision",
    ) -> None:
        self._pillow = import_extra("PIL.Image", "image", "DecodeImage")
        if min(height, width) < 1 or height * width > max_pixels:
            raise OpError(f"height and width must be at least 1, and within max_pixels ({max_pixels:,})")
        if resize and resize < max(height, width):
            raise OpError(f"resize must be 0, or at least height and width, but is {resize}")
        if interpolation not in _FILTERS:
            raise OpError(f"interpolation must be one of {', '.join(_FILTERS)}")
        if convention not in _CENTERINGS:
            raise OpError(f"convention must be one of {', '.join(_CENTERINGS)}")
        self._stretches, self._centre = bool(stretch), _CENTERINGS[convention]
        self._resizes_whole = convention == "transformers"
        self._size = width, height
        self._least_size = (resize, resize) if resize else self._size
        self._filter = self._pillow.Resampling[interpolation.upper()]
        self._max_pixels = max_pixels

    def __call__(self, images: NDArray[Any]) -> NDArray[np.uint8]:
        pixels = np.empty((len(images), *reversed(self._size), 3), np.uint8)
        for index, text in enumerate(images):
            try:
                pixels[index] = self._fit(self._decode(_from_base64(text)))
            except OpError as error:
                raise OpError(f"image {index} {error}") from None
        return pixels

    def _decode(self, data: bytes) -> Any:
        """Upright, and in RGB."""
        too_large = OpError(f"has more than {self._max_pixels:,} pixels; scale it down")
        try:
            image = self._open(data)
            if image.width * image.height > self._max_pixels:
                raise too_large
            key_alpha = self._key_alpha(image, data)
            image.load()
        except self._pillow.DecompressionBombError:
            raise too_large from None
        except self._pillow.UnidentifiedImageError:
            raise OpError("is not a JPEG or PNG file; send the bytes of one, in base64") from None
        except (OSError, SyntaxError, ValueError) as error:  # Pillow's words for a damaged file
            raise OpError(f"is damaged: {error}") from None
        turn, image = _turn_of(image), self._to_rgb(image, key_alpha)
        return image.transpose(self._pillow.Transpose[turn]) if turn else image

    def _open(self, data: bytes) -> Any:
        if data.startswith(_JPEG_START):
            return _jpeg_reader()(io.BytesIO(data))
        return self._pillow.open(io.BytesIO(data), formats=("PNG",))

    def _key_alpha(self, image: Any, data: bytes) -> Any:
        """The alpha of a PNG in which one colour is transparent, if its samples are not of 8 bits.

        Pillow would compare that colour with samples that it has already scaled to 8.
        """
        key, layout = image.info.get("transparency"), image.tile[0][3] if image.tile else None
        if key is None or layout not in _KEY_SCALES:
            return None
        samples = np.atleast_3d(image)
        if layout == "RGB;16B":  # Pillow keeps the high bytes, and so the low ones if told the other order
            low = self._open(data)
            low.tile = [low.tile[0]._replace(args="RGB;16L")]
            samples = samples.astype(np.uint16) << 8 | np.asarray(low)
        is_opaque = (samples != np.multiply(key, _KEY_SCALES[layout])).any(axis=2)
        return self._pillow.fromarray(is_opaque * np.uint8(255))

    def _to_rgb(self, image: Any, key_alpha: Any) -> Any:
        if image.mode == "I;16":  # converting would clip it at 255
            image = self._pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if key_alpha is not None:
            image.putalpha(key_alpha)
        if image.has_transparency_data:
            image = self._pillow.alpha_composite(
                self._pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image if image.mode == "RGB" else image.convert("RGB")

    def _fit(self, image: Any) -> Any:
        """As a resize and then a crop, without making the part that is cropped: a thin image's is huge."""
        (width, height), (least_width, least_height) = self._size, self._least_size
        full_width = max(least_width, image.width * least_height // image.height)
        full_height = max(least_height, image.height * least_width // image.width)
        if self._stretches:
            full_width, full_height = self._least_size
        left, top = self._centre((full_width - width) / 2), self._centre((full_height - height) / 2)
        if self._resizes_whole and full_width * full_height <= _MOST_WHOLE * width * height:
            # Resizing a part rounds some pixels differently, which can move a probability by 0.01.
            whole = image.resize((full_width, full_height), self._filter)
            return whole.crop((left, top, left + width, top + height))
        box = (
            left * image.width / full_width,
            top * image.height / full_height,
            (left + width) * image.width / full_width,
            (top + height) * image.height / full_height,
        )
        return image.resize(self._size, self._filter, box)


@functools.cache
def _jpeg_reader() -> Any:
    """Pillow's own takes a photo whose EXIF resolution has the wrong type for no JPEG at all."""
    usual = import_extra("PIL.JpegImagePlugin", "image", "DecodeImage").JpegImageFile
    return type("JpegReader", (usual,), {"_read_dpi_from_exif": lambda _: None})


def _turn_of(image: Any) -> str | None:
    """Only the orientation is read. Pillow's exif_transpose also writes every tag back, and fails on some."""
    try:
        value = image.getexif().get(_ORIENTATION_TAG, 1)  # some programs write it as a byte, or as text
        return _TURNS.get(value[0] if isinstance(value, bytes) else int(value))
    except Exception:  # damaged EXIF raises many kinds, and a viewer would show the pixels as they are
        return None


def _from_base64(text: str) -> bytes:
    """Line breaks, missing padding and the URL-safe alphabet are all accepted."""
    data = "".join((text.partition(",")[2] if text.startswith("data:") else text).split()).rstrip("=")
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise OpError("is not base64; send the file's bytes in base64, not its name or address") from None
