"""The processor that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from dunnock.ir.types import FLOAT32, DType


class Dot(Enum):
    """How 8-bit numbers are multiplied and summed."""

    VNNI = "VNNI"
    I8MM = "NEON i8mm"
    SDOT = "NEON dot product"
    WIDENING = "NEON widening multiply"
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
    """The second-level cache that one core can expect to have."""
    dot: Dot = Dot.PAIRS
    has_bfloat_dot: bool = False
    has_half_arithmetic: bool = False
    multiplies_by_lane: bool = False
    """Whether a multiply-add takes one lane of a register as a factor, while it cannot take one from memory."""
    converts_quickly: bool = False
    """Whether rounding to an integer by the instruction for it beats rounding by an addition."""
    first_cache_bytes: int = 32 << 10
    memory_rate: float = 6
    """The bytes that main memory delivers to a core in the time of two vector multiply-adds."""

    def lanes_of(self, dtype: DType) -> int:
        """How many fill a register."""
        return self.lanes * FLOAT32.itemsize // dtype.itemsize

    @property
    def converts_halves(self) -> bool:
        return self.name != SSE.name and self.dot is not Dot.PORTABLE

    @property
    def is_neon(self) -> bool:
        """Whether NEON's own instructions may be named. With `Dot.PORTABLE` its tiles run on any processor."""
        return self.dot in (Dot.WIDENING, Dot.SDOT, Dot.I8MM)


AVX512 = VectorUnit("AVX-512", lanes=16, registers=32, has_masks=True, cache_bytes=1 << 20)
AVX2 = VectorUnit("AVX2", lanes=8, registers=16, has_masks=False, cache_bytes=512 << 10, dot=Dot.MAGNITUDES)
SSE = VectorUnit("SSE", lanes=4, registers=16, has_masks=False, cache_bytes=256 << 10)
NEON = VectorUnit(
    "NEON",
    lanes=4,
    registers=32,
    has_masks=False,
    cache_bytes=256 << 10,
    dot=Dot.WIDENING,
    multiplies_by_lane=True,
    memory_rate=3,
)


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    unit: VectorUnit

    @property
    def features_in_use(self) -> list[str]:
        """The instruction sets that kernels are written for, by the names that /proc/cpuinfo gives them."""
        unit = self.unit
        uses = {
            {"NEON": "asimd", "AVX-512": "avx512f", "AVX2": "avx2", "SSE": "sse2"}[unit.name]: True,
            "avx512_vnni" if unit.name == AVX512.name else "avx_vnni": unit.dot is Dot.VNNI,
            "avx512_bf16": unit.has_bfloat_dot,
            "asimddp": unit.dot in (Dot.SDOT, Dot.I8MM),
            "i8mm": unit.dot is Dot.I8MM,
            "asimdhp": unit.has_half_arithmetic,
        }
        return [name for name, is_used in uses.items() if is_used]


def is_aarch64(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))
