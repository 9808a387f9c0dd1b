"""The DecodeImage op, which turns JPEG and PNG files into pixels. Runs in a worker."""

import base64
import io
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from opserve_ops.declarations import OPSERVE_DOMAIN, OpError
from opserve_ops.extras import import_extra
from opserve_ops.python_ops import op

_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")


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
    ) -> None:
        self._pillow = import_extra("PIL.Image", "image", "DecodeImage")
        self._turn_upright = import_extra("PIL.ImageOps", "image", "DecodeImage").exif_transpose
        if min(height, width) < 1 or height * width > max_pixels:
            raise OpError(f"height and width must be at least 1, and within max_pixels ({max_pixels:,})")
        if resize and resize < max(height, width):
            raise OpError(f"resize must be 0, or at least height and width, but is {resize}")
        if interpolation not in _FILTERS:
            raise OpError(f"interpolation must be one of {', '.join(_FILTERS)}")
        self._size = width, height
        self._least_size = (resize, resize) if resize else self._size
        self._filter = self._pillow.Resampling[interpolation.upper()]
        self._max_pixels = max_pixels

    def __call__(self, images: NDArray[Any]) -> NDArray[np.uint8]:
        pixels = np.empty((len(images), *reversed(self._size), 3), np.uint8)
        for index, text in enumerate(images):
            try:
                pixels[index] = self._fit(self._to_rgb(self._decode(text)))
            except OpError as error:
                raise OpError(f"image {index} {error}") from None
        return pixels

    def _decode(self, text: str) -> Any:
        too_large = OpError(f"has more than {self._max_pixels:,} pixels; scale it down")
        try:
            image = self._pillow.open(io.BytesIO(_from_base64(text)), formats=("JPEG", "PNG"))
            if image.width * image.height > self._max_pixels:
                raise too_large
            self._turn_upright(image, in_place=True)
        except self._pillow.DecompressionBombError:
            raise too_large from None
        except self._pillow.UnidentifiedImageError:
            raise OpError("is not a JPEG or PNG file; send the bytes of one, in base64") from None
        except (OSError, SyntaxError, ValueError) as error:  # Pillow's words for a damaged file
            raise OpError(f"is damaged: {error}") from None
        return image

    def _to_rgb(self, image: Any) -> Any:
        if image.mode == "I;16":  # converting would clip it at 255
            image = self._pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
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
        left, top = round((full_width - width) / 2), round((full_height - height) / 2)
        box = (
            left * image.width / full_width,
            top * image.height / full_height,
            (left + width) * image.width / full_width,
            (top + height) * image.height / full_height,
        )
        return image.resize(self._size, self._filter, box)


def _from_base64(text: str) -> bytes:
    """Line breaks, missing padding and the URL-safe alphabet are all accepted."""
    data = "".join((text.partition(",")[2] if text.startswith("data:") else text).split()).rstrip("=")
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise OpError("is not base64; send the file's bytes in base64, not its name or address") from None
