"""From pixels of 0 to 255 to the numbers that a model takes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dunnock import TensorInfo
from dunnock.formats.scaling import WHITE, Scaling, Unusable
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.types import INT8, UINT8, Array

# Each with the models that usually want it.
USUAL_SCALINGS = {
    "imagenet": (Scaling((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)), "torchvision and timm"),
    "0..1": (Scaling((0,), (WHITE,)), "YOLO, MNIST and TensorFlow Hub"),
    "-1..1": (Scaling((127.5,), (127.5,)), "TensorFlow's MobileNet and Inception"),
    "0..255": (Scaling((0,), (1,)), "models that scale their own input"),
    "clip": (Scaling((122.771, 116.746, 104.094), (68.5005, 66.6322, 70.3232)), "CLIP"),
    "caffe": (Scaling((123.68, 116.779, 103.939), (1,), is_bgr=True), "Caffe, and Keras's ResNet and VGG"),
}
# The factors that OpenCV and ncnn multiply by, such as 1/255 and 0.017, lie below this. No data's std does.
_LEAST_FRACTION = 0.02


@dataclass(frozen=True)
class Choice:
    """A scaling, and where it comes from."""

    scaling: Scaling
    origin: str
    left_out: str | None = None
    """Of "mean" and "std", the one that the user did not give."""


def parse_scaling(mean: str | None, std: str | None, name: str | None = None) -> Choice | None:
    if name is not None:
        if mean is not None or std is not None:
            raise error("--scaling cannot go with --mean or --std", "give the name, or the numbers")
        if name.lower() not in USUAL_SCALINGS:
            raise error(f"there is no scaling called {name!r}", _offer())
        return Choice(USUAL_SCALINGS[name.lower()][0], f"from --scaling {name}")
    if mean is None and std is None:
        return None
    means = _numbers("--mean", "0" if mean is None else mean)
    stds = _numbers("--std", "1" if std is None else std)
    if min(stds) <= 0:
        raise error(f"--std must be above 0, but is {std!r}", "give one such as --std 127.5")
    origin = "from --mean and --std"
    if _are_fractions(means, stds):
        means, stds = (tuple(number * WHITE for number in group) for group in (means, stds))
        origin += ", read as fractions of 255"
    return Choice(Scaling(means, stds), origin, "mean" if mean is None else "std" if std is None else None)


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


def _are_fractions(means: tuple[float, ...], stds: tuple[float, ...]) -> bool:
    """PyTorch's recipes give both for pixels of 0 to 1. On pixels up to 255 such numbers would be of no use."""
    if min(stds) < _LEAST_FRACTION:
        raise error(
            f"--std divides the pixels, but {min(stds):g} looks like a factor to multiply them by",
            f"give its inverse, as in --std {1 / min(stds):.6g}",
        )
    has_fraction = min(stds) < 1 or 0 < max(map(abs, means)) < 1
    if has_fraction and max(map(abs, means + stds)) > 1:
        raise error(
            "--mean and --std mix numbers for pixels of 0 to 1 with numbers for pixels of 0 to 255",
            "give both for one range, as in --mean 0.5 --std 0.5 or --mean 127.5 --std 127.5",
        )
    return has_fraction


def choose_scaling(info: TensorInfo, asked: Choice | None, stated: Scaling | Unusable | None) -> Choice:
    """What the user `asked` for, else what the model's files have `stated`, else what the input's type tells."""
    if asked is not None:
        return _beside_stated(asked, stated) if isinstance(stated, Scaling) else asked
    if isinstance(stated, Unusable):
        raise _untold(info, stated.cause)
    if stated is not None and (stated.source is None or _outweighs_type(stated, info)):
        return Choice(stated, f"from the model's {stated.source or 'own record'}")
    if info.dtype in (UINT8, INT8):
        return _from_8_bits(info)
    if info.dtype.kind == "f" or info.quantization is not None:
        raise _untold(info, f"it takes {info.dtype}, and its files state no scaling")
    return Choice(Scaling((0,), (1,)), f"as {info.dtype} holds pixels")


def _beside_stated(asked: Choice, stated: Scaling) -> Choice:
    """The options give numbers, so the file still gives the order of the channels."""
    if part := asked.left_out:
        theirs = getattr(stated, part)
        if not np.allclose(getattr(asked.scaling, part), theirs):
            raise error(
                f"--{part} is left out, which could mean none, or that of the model's own scaling, {stated}",
                "give both --mean and --std, or neither",
            )
    return replace(asked, scaling=replace(asked.scaling, is_bgr=asked.scaling.is_bgr or stated.is_bgr))


def _outweighs_type(stated: Scaling, info: TensorInfo) -> bool:
    """A float model's statement is often copied to an integer one that takes plain pixels, or that it does not fit."""
    if info.quantization is None:
        return bool(info.dtype.kind == "f")
    if info.dtype not in (UINT8, INT8):
        return True
    black, white = _levels(stated, info)
    is_plain = np.abs([black, white - WHITE]).max() <= 1.5 and not stated.is_bgr
    kept = min(white.max(), WHITE) - max(black.min(), 0)
    return not is_plain and bool(kept >= max(0.75 * (white.max() - black.min()), WHITE / 3))


def _from_8_bits(info: TensorInfo) -> Choice:
    """Calibration sets an input's range to that of the scaled pictures, which reach from black to white.

    So the 256 levels are the pixels, unless each channel has its own mean, or the range was made symmetric.
    """
    lowest = int(np.iinfo(info.dtype).min)
    if info.quantization is None:
        return Choice(Scaling((-lowest,), (1,)), f"as {info.dtype} holds pixels")
    scale, zero_point = np.ravel(info.quantization.scale), np.ravel(info.quantization.zero_point)
    if scale.size == 1:
        names = [name for name, (usual, _) in USUAL_SCALINGS.items() if _was_calibrated_for(usual, info)]
        # Pixels from 0 to 1 and from -1 to 1 then give one range. Any other scale for it is the asymmetric one.
        if len(names) > 1 and math.isclose(scale[0], 1 / 127, rel_tol=1e-3):
            raise _untold(info, f"its symmetric range suits both {' and '.join(names)}")
        if len(names) == 1 and _outweighs_type(usual := USUAL_SCALINGS[names[0]][0], info):
            return Choice(usual, f"since the input's range is that of {names[0]}")
    if not {scale.size, zero_point.size} <= {1, 3}:
        raise _untold(info, "its scale differs from pixel to pixel")
    spanning = Scaling(tuple((zero_point.astype(float) - lowest).tolist()), tuple((1 / scale.astype(float)).tolist()))
    return Choice(spanning, "which spans the input's range")


def _was_calibrated_for(scaling: Scaling, info: TensorInfo) -> bool:
    black, white = _levels(scaling, info)
    if max(abs(black.min()), abs(white.max() - WHITE)) <= 1.5:
        return True
    # A symmetric quantiser puts zero in the middle, and the largest magnitude 127 or 127.5 levels from it.
    zero = _stored(np.zeros(1), info)[0] - np.iinfo(info.dtype).min
    return bool(zero == 128 and 126.9 < max(zero - black.min(), white.max() - zero) < 127.6)


def _levels(scaling: Scaling, info: TensorInfo) -> tuple[Array, Array]:
    """Where each channel's black and white fall among the input's levels, counted from its lowest."""
    ends = (np.array([[0.0] * 3, [WHITE] * 3]) - scaling.mean) / scaling.std
    black, white = _stored(ends, info) - np.iinfo(info.dtype).min
    return black, white


def _stored(values: Array, info: TensorInfo) -> Array:
    if info.quantization is None:
        return values
    return np.asarray(values / np.ravel(info.quantization.scale) + np.ravel(info.quantization.zero_point))


def _untold(info: TensorInfo, reason: str) -> DunnockError:
    return error(f"the model does not tell how to scale a picture for its input {info.name!r}: {reason}", _offer())


def _offer() -> str:
    lines = ["add the scaling that the model was trained with, by its name or by its numbers"]
    for name, (scaling, users) in USUAL_SCALINGS.items():
        mean, std = (",".join(f"{number:g}" for number in numbers) for numbers in (scaling.mean, scaling.std))
        numbers = "which also puts blue first" if scaling.is_bgr else f"or  --mean {mean} --std {std}"
        lines.append(f"    --scaling {name:<9} {numbers}  ({users})")
    return "\n".join(lines)


def scale_pixels(pixels: Array, scaling: Scaling, info: TensorInfo) -> tuple[Array, float]:
    """`pixels` has its channels last. Gives the input's values, and the share of them that its type had to clip."""
    mean, std = (
        np.array(numbers[:1] if len(set(numbers)) == 1 else numbers) for numbers in (scaling.mean, scaling.std)
    )
    if max(len(mean), len(std)) > pixels.shape[-1]:
        raise error(
            f"the scaling {scaling} is for three channels, but input {info.name!r} is grey",
            "give --mean and --std one number each",
        )
    values = (pixels.astype(np.float64) - mean) / std
    if scaling.is_bgr:
        values = values[..., ::-1]
    if info.dtype.kind == "f":
        return values.astype(info.dtype), 0.0
    values = _stored(values, info)
    limits = np.iinfo(info.dtype)
    stored = np.rint(values).clip(limits.min, limits.max)
    return stored.astype(info.dtype), float(np.mean(np.abs(stored - values) > 1))
