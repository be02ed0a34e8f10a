"""From pixels of 0 to 255 to the numbers that a model takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dunnock import TensorInfo
from dunnock.ir.errors import error
from dunnock.ir.types import INT8, UINT8, Array

_WHITE = 255


@dataclass(frozen=True)
class Scaling:
    """(pixel - mean) / std, with one number for all channels or one for each of red, green and blue."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    origin: str
    is_quantized: bool = True
    """Whether the result is a real number, which the input's scale and zero point then store."""

    def __str__(self) -> str:
        mean, std = (", ".join(f"{number:.6g}" for number in numbers) for numbers in (self.mean, self.std))
        mean, std = (f"[{text}]" if "," in text else text for text in (mean, std))
        return f"(pixel - {mean}) / {std}"


def parse_scaling(mean: str | None, std: str | None) -> Scaling | None:
    if mean is None and std is None:
        return None
    means, stds = _numbers("--mean", "0" if mean is None else mean), _numbers("--std", "1" if std is None else std)
    if min(stds) <= 0:
        raise error(f"--std must be above 0, but is {std!r}", "give one such as --std 127.5")
    numbers = (*means, *stds)
    # PyTorch's recipes give both for pixels from 0 to 1. On pixels up to 255 such fractions would be of no use.
    if all(abs(number) <= 1 for number in numbers) and not all(number.is_integer() for number in numbers):
        means, stds = (tuple(number * _WHITE for number in group) for group in (means, stds))
        return Scaling(means, stds, "from --mean and --std, read as fractions of 255")
    return Scaling(means, stds, "from --mean and --std")


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise error(
            f"{option} takes one number, or three for red, green and blue, but got {text!r}",
            f"write it as in {option} 127.5 or {option} 0.5,0.4,0.3",
        )
    return numbers


def default_scaling(info: TensorInfo, channels: int, channels_first: bool) -> Scaling:
    """The custom of the tools that usually make such an input. A model file does not record its own."""
    if info.dtype in (UINT8, INT8):
        return Scaling((-int(np.iinfo(info.dtype).min),), (1,), f"the default for {info.dtype}", is_quantized=False)
    if info.dtype.kind != "f" and info.quantization is None:
        return Scaling((0,), (1,), "the default for integers")
    if channels == 1:
        return Scaling((0,), (_WHITE,), "the default for grey")
    if channels_first:
        return Scaling((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), "ImageNet's, the default for channels first")
    return Scaling((127.5,), (127.5,), "the default for channels last")


def scale_pixels(pixels: Array, scaling: Scaling, info: TensorInfo) -> tuple[Array, float]:
    """`pixels` has its channels last. Gives the input's values, and the share of them that its type had to clip."""
    if max(len(scaling.mean), len(scaling.std)) > pixels.shape[-1]:
        raise error(f"--mean or --std has three numbers, but input {info.name!r} is grey", "give one number each")
    values = (pixels - np.array(scaling.mean, np.float64)) / scaling.std
    if info.dtype.kind == "f":
        return values.astype(info.dtype), 0.0
    if scaling.is_quantized and info.quantization is not None:
        values = values / info.quantization.scale + info.quantization.zero_point
    limits = np.iinfo(info.dtype)
    stored = np.rint(values).clip(limits.min, limits.max)
    return stored.astype(info.dtype), float(np.mean(np.abs(stored - values) > 1))
