"""The one description of a decoder that the Llama, Qwen2 and Qwen3 families share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from dunnock.ir.errors import DunnockError, error, quoted
from dunnock.ir.types import Array

FAMILIES = ("llama", "qwen2", "qwen3")


class Blocks(NamedTuple):
    """A matrix of [outputs, inputs] as `BlockMatMul` takes it."""

    block: int
    bits: int
    adds_shifts: bool
    packed: Array
    scales: Array
    shifts: Array


Matrix: TypeAlias = "Array | Blocks"


class Description(NamedTuple):
    """`tensors` gives each weight by its name in a GGUF file, and reads it only when it is called."""

    family: str
    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    frequencies: Array
    """Of the rotary embedding, in radians for each position."""
    is_interleaved: bool
    """Whether it turns neighbouring pairs, and not a number with its like in the head's other half."""
    longest_context: int
    tensors: Mapping[str, Callable[[], Matrix]]


def rotary_frequencies(base: float, head_size: int) -> Array:
    """In float32, as the models were trained."""
    return np.asarray(1 / np.float32(base) ** (np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)))


def check_family(name: object) -> str:
    if name not in FAMILIES:
        raise unknown(f"the architecture {name!r}", f"choose a model of the families {quoted(FAMILIES)}")
    return str(name)


def unknown(feature: str, remedy: str = "choose a model without it") -> DunnockError:
    return error(f"{feature} is not supported", remedy)


def damaged(path: str, detail: object) -> DunnockError:
    return error(f"{path!r} is truncated or damaged ({detail})", "download it again")
