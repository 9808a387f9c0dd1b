"""Reads a repository's preprocessor_config.json as attributes of DecodeImage and ImageNormalize."""

from typing import Any, NamedTuple

from opserve.hub.pipeline import Pipeline
from opserve.hub.repository import Repository, unfit

_FILE = "preprocessor_config.json"
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
# A file may give its size as one number, whose meaning is in the code of the processor that it names.
_SQUARE = ("Beit", "DeiT", "ViT")
_SHORTER_SIDE = ("Bit", "CLIP", "ConvNext", "MobileNetV1", "MobileNetV2")
_LEAST_STRETCHED = 384  # from which ConvNext's processor no longer crops
_OTHER_STEPS = ("do_flip_channel_order", "do_pad", "include_top", "rescale_offset", "do_color_quantize")


class Preprocessing(NamedTuple):
    decoding: dict[str, Any]
    normalizing: dict[str, Any]


def read_preprocessing(repository: Repository) -> Preprocessing:
    config = repository.json(_FILE)
    named = config.get("image_processor_type") or config.get("feature_extractor_type")
    kind = str(named or repository.json("config.json").get("model_type")).lower()
    kind = (
        kind.removesuffix("fast")
        .removesuffix("imageprocessor")
        .removesuffix("featureextractor")
        .replace("_", "")
    )
    known = next((each for each in (*_SQUARE, *_SHORTER_SIDE) if each.lower() == kind), None)
    decoding = _geometry(config, known) if config.get("do_resize", True) else None
    resample = config.get("resample", {"ViT": 2, "ConvNext": 3}.get(known or ""))
    mean, deviation = (
        (config.get(key) for key in ("image_mean", "image_std"))
        if config.get("do_normalize", True)
        else (0, 1)
    )
    if (
        decoding is None
        or resample not in _FILTERS
        or None in (mean, deviation)
        or any(map(config.get, _OTHER_STEPS))
    ):
        fault = (
            f"Its {_FILE} is missing"
            if not config
            else f"Its {_FILE} leaves out a step, or has one that is not supported"
        )
        raise unfit(
            f"It is not known how {repository.name} prepares an image. {fault}; "
            "give `opserve pull` --task raw with an ONNX file."
        )
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    return Preprocessing(
        decoding | {"interpolation": _FILTERS[resample], "convention": "transformers"},
        {"mean": _by_channel(mean), "std": _by_channel(deviation), "scale": float(scale)},
    )


def add_preprocessing(pipeline: Pipeline, preprocessing: Preprocessing) -> dict[str, str]:
    pixels = pipeline.add("DecodeImage", pipeline.text_input("image"), **preprocessing.decoding)
    return {"pixel_values": pipeline.add("ImageNormalize", pixels, **preprocessing.normalizing)}


def _geometry(config: dict[str, Any], known: str | None) -> dict[str, Any] | None:
    size, crop = config.get("size"), config.get("crop_size")
    if isinstance(size, int) and known:
        size = {"shortest_edge": size} if known in _SHORTER_SIDE else _square(size)
    crop = _square(crop) if isinstance(crop, int) else crop
    if not config.get("do_center_crop", known != "ViT"):
        crop = None
    if not isinstance(size, dict):
        return None
    size = {key: value for key, value in size.items() if value}
    if size.keys() == {"height", "width"}:
        if not crop or crop == size:
            return {**size, "stretch": 1}
        return {**crop, "resize": size["height"], "stretch": 1} if size["height"] == size["width"] else None
    if size.keys() != {"shortest_edge"}:
        return None
    side = size["shortest_edge"]
    if known == "ConvNext":
        is_cropped = side < _LEAST_STRETCHED
        return _square(side) | (
            {"resize": int(side / (config.get("crop_pct") or 0.875))} if is_cropped else {"stretch": 1}
        )
    return {**crop, "resize": side} if crop and "crop_pct" not in config and known else None


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def _by_channel(values: Any) -> list[float]:
    return [float(value) for value in (values if isinstance(values, list) else [values] * 3)]
