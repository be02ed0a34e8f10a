"""A file of LoRA adapters, which are kept apart from their model. docs/training.md describes the format."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from dunnock.ir.errors import error
from dunnock.ir.types import FLOAT32, Array

FORMAT, VERSION = "dunnock-adapters", 1
SUFFIX = ".safetensors"
DOWN, UP = ".lora_A", ".lora_B"


class Adapters(NamedTuple):
    """A layer's weight gains `down @ up * scale`. `weights` are those that trained whole beside them."""

    pairs: dict[str, tuple[Array, Array]]
    """`down` of [*window, inputs, rank] and `up` of [rank, outputs], by the name of the layer's weight."""
    scale: float
    weights: dict[str, Array]

    def contents(self) -> bytes:
        tensors = dict(self.weights)
        for name, (down, up) in self.pairs.items():
            tensors |= {name + DOWN: np.moveaxis(down, -1, 0), name + UP: up.T}
        if not all(np.isfinite(array).all() for array in tensors.values()):
            raise error("the adapters turned NaN or infinite", "lower the learning rate, or clip the gradients")
        metadata = {"format": FORMAT, "version": str(VERSION), "scale": repr(float(self.scale))}
        return safetensors.numpy.save({name: np.array(x, FLOAT32, order="C") for name, x in tensors.items()}, metadata)


def adapters_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise error(f"the adapters' file is a {type(path).__name__}", f"give a path, such as 'adapters{SUFFIX}'")
    return Path(path).expanduser()


def read_adapters(path: Path) -> Adapters:
    remedy = "give a file that `dunnock train` or trainer.save_adapters wrote"
    if not path.is_file():
        raise error(f"there is no file of adapters at {str(path)!r}", remedy)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise error(f"{str(path)!r} holds tensors, but no adapters of Dunnock's", remedy)
            if (version := int(metadata["version"])) > VERSION:
                cause = f"{str(path)!r} holds adapters of version {version}, and the newest known is {VERSION}"
                raise error(cause, "upgrade dunnock")
            tensors = {name: np.asarray(file.get_tensor(name), FLOAT32) for name in file.keys()}  # noqa: SIM118
        scale = float(metadata["scale"])
        if not math.isfinite(scale) or not all(np.isfinite(array).all() for array in tensors.values()):
            raise ValueError("it holds NaN or infinity")
        names = [name.removesuffix(DOWN) for name in tensors if name.endswith(DOWN)]
        pairs = {name: (np.moveaxis(tensors.pop(name + DOWN), 0, -1), tensors.pop(name + UP).T) for name in names}
        if not pairs or any(up.ndim != 2 or down.shape[-1] != len(up) for down, up in pairs.values()):
            raise ValueError("its matrices make no pairs")
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as failure:
        raise error(f"{str(path)!r} is not a sound file of adapters ({failure})", remedy) from None
    return Adapters(pairs, scale, tensors)
