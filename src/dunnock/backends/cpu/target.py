"""The processor that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Dot(Enum):
    """How 8-bit numbers are multiplied and summed."""

    VNNI = "VNNI"
    SDOT = "NEON dot product"
    MAGNITUDES = "bytes by the weights' magnitudes"
    SIGNS = "the bytes' magnitudes by weights above -128"
    SMALL_WEIGHTS = "bytes by weights too small to saturate"
    PAIRS = "16-bit pairs"
    PORTABLE = "portable"


@dataclass(frozen=True)
class VectorUnit:
    """All that a kernel knows of the processor."""

    name: str
    lanes: int
    """Of float32."""
    registers: int
    has_masks: bool
    """Whether a masked load or store costs no more than a plain one."""
    cache_bytes: int
    """The second-level cache that cores with this unit can be expected to have."""
    dot: Dot = Dot.PAIRS
    has_bfloat_dot: bool = False


AVX512 = VectorUnit("AVX-512", lanes=16, registers=32, has_masks=True, cache_bytes=1 << 20)
AVX2 = VectorUnit("AVX2", lanes=8, registers=16, has_masks=False, cache_bytes=512 << 10, dot=Dot.MAGNITUDES)
SSE = VectorUnit("SSE", lanes=4, registers=16, has_masks=False, cache_bytes=256 << 10)
NEON = VectorUnit("NEON", lanes=4, registers=32, has_masks=False, cache_bytes=256 << 10, dot=Dot.PORTABLE)


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    unit: VectorUnit


def is_aarch64(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))
