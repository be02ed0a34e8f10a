"""The scaling in a Hugging Face `preprocessor_config.json`, as the image processors of `transformers` apply it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.scaling import WHITE, Scaling, Unusable, as_numbers

_NAME = "preprocessor_config.json"
_FLIPS = ("do_flip_channel_order", "do_flip_channels")
_FOLLOWED = {"do_rescale", "do_normalize", *_FLIPS}
# These change a picture's size or its annotations, and leave the meaning of its values alone.
_HARMLESS = {
    *("do_resize", "do_center_crop", "do_pad", "do_thumbnail", "do_align_long_axis", "do_crop_margin"),
    *("do_convert_rgb", "do_convert_annotations", "do_reduce_labels"),
}
# By the start of their class's name: processors that only rescale, and those with steps that no key states.
_NOT_NORMALIZING = ("MobileViT", "Swin2SR", "GLPN", "SuperPoint", "LightGlue")
_WITH_HIDDEN_STEPS = ("LayoutLMv2", "Pix2Struct", "Kosmos2_5", "PPLCNet", "PPOCR", "UVDoc")


def read_config(path: str) -> Scaling | Unusable | None:
    """None if it is for sound."""
    try:
        config = json.loads(Path(path).read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it holds no JSON object")
        if "sampling_rate" in config:
            return None
        return _scaling({key: value for key, value in config.items() if value is not None})
    except (OSError, ValueError, OverflowError, RecursionError) as failure:
        return Unusable(f"its {_NAME} cannot be followed: {getattr(failure, 'strerror', None) or failure}")


def _scaling(config: dict[str, Any]) -> Scaling:
    processor = str(config.get("image_processor_type", config.get("feature_extractor_type", "")))
    _check_steps(config, processor)
    factor = _factor(config) if _flag(config, "do_rescale", True) else 1
    offset = 1 if _flag(config, "rescale_offset", False) or _flag(config, "offset", False) else 0
    mean, std = np.zeros(1), np.ones(1)
    if _normalizes(config, processor):
        mean, std = (np.array(_stated(config, key)) for key in ("image_mean", "image_std"))
    if _flag(config, "include_top", False):  # EfficientNet's processor divides a second time.
        std = std * _stated(config, "image_std")
    is_bgr = any(_flag(config, key, False) for key in _FLIPS)
    if not config.keys() & _FLIPS:
        is_bgr = processor.startswith("MobileViT")
    # (pixel * factor - offset - mean) / std, less the noise of dividing by 1/255.
    means, stds = (tuple(float(f"{x / factor:.12g}") for x in numbers) for numbers in (mean + offset, std))
    return Scaling(means, stds, is_bgr, _NAME)


def _check_steps(config: dict[str, Any], processor: str) -> None:
    if processor.startswith(_WITH_HIDDEN_STEPS):
        raise ValueError(f"{processor} has steps of its own")
    for key, value in config.items():
        is_unknown_step = key.startswith("do_") and key not in _FOLLOWED | _HARMLESS
        if value and (is_unknown_step or "bgr" in f"{key} {value}".lower()):
            raise ValueError(f"it asks for {key!r}")


def _normalizes(config: dict[str, Any], processor: str) -> bool:
    if config.keys() & {"do_normalize", "image_mean", "image_std"}:
        return _flag(config, "do_normalize", True)
    # What the file leaves out is up to the processor's class, and most of those normalise.
    if processor.startswith(_NOT_NORMALIZING) or (not processor and config.keys() & {"do_rescale", "rescale_factor"}):
        return False
    raise ValueError("it does not say whether to normalise")


def _factor(config: dict[str, Any]) -> float:
    factor = as_numbers(config.get("rescale_factor", 1 / WHITE))
    if len(factor) != 1 or not factor[0] > 0:
        raise ValueError("'rescale_factor' is not one number above 0")
    return factor[0]


def _flag(config: dict[str, Any], key: str, default: bool) -> bool:
    if not isinstance(flag := config.get(key, default), bool):
        raise ValueError(f"{key!r} is neither true nor false")
    return flag


def _stated(config: dict[str, Any], key: str) -> tuple[float, ...]:
    if key not in config:
        raise ValueError(f"it normalises, but has no {key!r}")
    return as_numbers(config[key])
