"""A folder of seeded pictures for each of three patterns, in random colours, sizes and angles."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

_PATTERNS = {
    "checks": lambda u, v: np.sin(u) * np.sin(v) > 0,
    "dots": lambda u, v: np.sin(u) + np.sin(v) > 1.2,
    "stripes": lambda u, v: np.sin(u) > 0,
}


def write_pattern_folders(root: Path, each: int, size: int) -> None:
    rng = np.random.default_rng(0)
    places = np.add.outer(np.linspace(0, 1, size), np.linspace(0, 1j, size))
    for name, pattern in _PATTERNS.items():
        (root / name).mkdir(parents=True)
        for number in range(each):
            turned = places * rng.uniform(20, 50) * np.exp(1j * rng.uniform(0, np.pi)) + rng.uniform(0, 6)
            colours = np.array([rng.integers(0, 100, 3), rng.integers(150, 256, 3)], np.uint8)
            Image.fromarray(colours[pattern(turned.real, turned.imag).astype(int)]).save(root / name / f"{number}.png")
