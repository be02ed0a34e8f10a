"""Shipping a model without Python."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, runtime_checkable

from dunnock.api.model import Model, check_has_weights, checked_options, module_of
from dunnock.backends.protocol import Options
from dunnock.formats.atomic import target_of, write_together
from dunnock.ir.errors import error
from dunnock.runtime.binding import ShapesByName


@dataclass(frozen=True, kw_only=True)
class Export:
    """The files that were written. `weight_bytes` are within the object file, as its kernels read them."""

    object_file: Path
    header: Path
    example: Path
    arena_bytes: int
    weight_bytes: int
    object_bytes: int


@runtime_checkable
class _Trainer(Protocol):
    def _c_files(
        self, name: str, target: str, options: Options, shapes: ShapesByName | None, capacity: ShapesByName | None
    ) -> tuple[dict[str, bytes], int, int]: ...


def export_c(
    model: Model | _Trainer,
    folder: str | os.PathLike[str],
    *,
    target: str = "host",
    name: str = "model",
    shapes: Mapping[str, Sequence[int]] | None = None,
    capacity: Mapping[str, Sequence[int]] | None = None,
    threads: int = 1,
    precision: str = "float32",
) -> Export:
    """Write an object file with the model's kernels, plan and weights, its C header, and an example program.

    `target` is "host", "x86-64-avx2", "aarch64" or "aarch64-dotprod". `name` begins each file and each C name.
    `shapes` fixes dynamic dimensions. `capacity` gives the largest shapes, and each run then chooses sizes within them.
    Given a `Trainer`, the C program can take steps too, from where that stands.
    """
    from dunnock.export.files import exported_files  # LLVM costs 40 MB, so only its users import it.

    if not isinstance(model, Model | _Trainer) or not isinstance(folder, str | os.PathLike):
        raise error(
            "exporting takes a Model or a Trainer, and a folder", "write it as export_c(dunnock.load(path), 'out')"
        )
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise error(f"{name!r} cannot begin a name in C", "use ASCII letters, digits and _, and begin with a letter")
    if isinstance(model, Model):
        check_has_weights(model)
    place = Path(os.path.expanduser(folder))
    paths = exported_paths(place, name)
    _check_folder(place, paths)
    make = partial(exported_files, module_of(model, "exporting")) if isinstance(model, Model) else model._c_files
    files, arena_bytes, weight_bytes = make(name, target, checked_options(threads, precision), shapes, capacity)
    try:
        place.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as failure:
        raise error(f"the folder {str(place)!r} cannot be made ({failure})", "give another folder") from None
    write_together({path: files[path.name] for path in paths})
    object_file, header, example = paths
    return Export(
        object_file=object_file,
        header=header,
        example=example,
        arena_bytes=arena_bytes,
        weight_bytes=weight_bytes,
        object_bytes=len(files[object_file.name]),
    )


def exported_paths(folder: Path, name: str) -> tuple[Path, Path, Path]:
    """Of the object file, the header and the example."""
    return folder / f"{name}.o", folder / f"{name}.h", folder / f"{name}_main.c"


def _check_folder(folder: Path, files: Sequence[Path]) -> None:
    """Ahead of compiling. The folder itself is made only once there is something to put in it."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
        raise error(
            f"the folder {str(folder)!r} cannot be made or written: {str(nearest)!r} is no folder, or is protected",
            "give another folder",
        )
    for file in files:
        target_of(file)
