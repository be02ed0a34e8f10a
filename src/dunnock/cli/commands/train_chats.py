"""`dunnock train` for a language model, which learns adapters from a JSON Lines file of chats."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from dunnock import Model, generate
from dunnock.cli.destinations import check_destinations
from dunnock.formats.adapters import SUFFIX
from dunnock.generate.loading import source_files
from dunnock.ir.errors import error
from dunnock.ir.types import Array

Chats: TypeAlias = list[tuple[Array, Array]]
OPTIONS = {
    *("source", "data_path", "destination", "weights", "length", "adapters", "adapt", "trainable"),
    *(
        "epochs",
        "batch_size",
        "optimizer",
        "learning_rate",
        "schedule",
        "momentum",
        "weight_decay",
        "clip_norm",
        "seed",
    ),
    *("validation", "hold_out", "patience", "checkpoint", "checkpoint_seconds", "plot"),
    *("memory_budget", "swap", "backends", "threads", "as_json"),
}


def open_chats(
    source: str,
    weights: str | None,
    path: Path,
    validation: Path | None,
    hold_out: float,
    seed: int,
    context: int | None,
    written: Mapping[str, Path | None],
) -> tuple[Model, Chats, Chats | None, dict[str, tuple[int, ...]]]:
    """The model, the chats to train and to validate on, and the shape of the longest."""
    if (destination := written["-o"]) is not None and destination.suffix != SUFFIX:
        raise error(f"-o takes a {SUFFIX} file for adapters, but got {str(destination)!r}", f"end the name in {SUFFIX}")
    check_destinations(written, [path, validation])
    chats = generate.read_chats(path, source, context=context)
    check_destinations(written, source_files(source))
    held_out = None if validation is None else generate.read_chats(validation, source, context=context)
    if hold_out:
        held = set(np.random.default_rng(seed).permutation(len(chats))[: math.ceil(hold_out * len(chats))].tolist())
        held_out, chats = [chats[at] for at in sorted(held)], [x for at, x in enumerate(chats) if at not in held]
    if not chats:
        raise error("no chats are left to train on", "give more, or hold out less")
    longest = max(len(tokens) for tokens, _ in (*chats, *(held_out or ())))
    return generate.load_trainable(source, weights=weights), chats, held_out, {"tokens": (1, longest)}
