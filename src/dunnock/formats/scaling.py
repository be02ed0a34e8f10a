"""How a model wants its pictures scaled, and the entry of its metadata that says so."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

SCALING_KEY = "dunnock.input_scaling"
WHITE = 255


@dataclass(frozen=True)
class Scaling:
    """(pixel - mean) / std for pixels of 0 to 255, with one number for all channels or for each of R, G and B."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool = False
    """Whether the channels are then reversed."""
    source: str | None = None
    """The kind of file that states it. None for a scaling that was applied to the model's own samples."""

    def __post_init__(self) -> None:
        if not {len(self.mean), len(self.std)} <= {1, 3}:
            raise ValueError("mean and std must each be one number or three")
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise ValueError("mean and std must be finite, and std above 0")

    def __str__(self) -> str:
        mean, std = (", ".join(f"{number:.6g}" for number in numbers) for numbers in (self.mean, self.std))
        mean, std = (f"[{text}]" if "," in text else text for text in (mean, std))
        return f"(pixel - {mean}) / {std}"


@dataclass(frozen=True)
class Unusable:
    """A statement of the scaling that cannot be followed. Only pictures are refused for it: arrays need none."""

    cause: str


def as_numbers(stated: Any) -> tuple[float, ...]:
    """Of a number or a list of them, as JSON gives it."""
    items = stated if isinstance(stated, list) else [stated]
    if not all(type(item) in (int, float) for item in items):
        raise ValueError(f"{json.dumps(stated)} is not a number or a list of numbers")
    return tuple(map(float, items))


def scaling_entry(scalings: Mapping[str, Scaling | Unusable]) -> dict[str, str]:
    """The metadata that records a scaling for each of these inputs."""
    records = {name: _as_record(scaling) for name, scaling in scalings.items()}
    return {SCALING_KEY: json.dumps(records)} if records else {}


def recorded_scaling(metadata: Mapping[str, str], name: str) -> Scaling | Unusable | None:
    try:
        record = json.loads(metadata.get(SCALING_KEY, "{}")).get(name)
        if record is None:
            return None
        if "unusable" in record:
            return Unusable(str(record["unusable"]))
        is_bgr = {"RGB": False, "BGR": True}[record.get("channels", "RGB")]
        return Scaling(as_numbers(record["mean"]), as_numbers(record["std"]), is_bgr, record.get("source"))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return Unusable(f"the entry {SCALING_KEY!r} of its metadata is damaged")


def _as_record(scaling: Scaling | Unusable) -> dict[str, Any]:
    if isinstance(scaling, Unusable):
        return {"unusable": scaling.cause}
    record = {"mean": scaling.mean, "std": scaling.std, "channels": "BGR" if scaling.is_bgr else "RGB"}
    return record | ({"source": scaling.source} if scaling.source else {})
