"""From a description to an INI file."""

from __future__ import annotations

import os
from pathlib import Path

from dunnock.formats.atomic import write_atomically
from dunnock.formats.nntrainer.description import Description, Part
from dunnock.formats.nntrainer.ini import section_text
from dunnock.formats.nntrainer.reader import RESERVED
from dunnock.ir.errors import error


def _entries(part: Part) -> dict[str, str]:
    return {"type": part.type} | part.properties.texts


def _seen_from(folder: Path, entries: dict[str, str]) -> dict[str, str]:
    """With those paths that a reader takes to start at the INI's folder."""
    paths = {key: os.path.relpath(entries[key], folder) for key in ("save_path", "model_path") if key in entries}
    return entries | paths


def write_description(description: Description, path: Path) -> None:
    """Values are written as they were given, so no number is rounded."""
    sections = {"Model": {"type": "NeuralNetwork"} | description.settings.texts}
    for name, part in (("Optimizer", description.optimizer), ("LearningRateScheduler", description.schedule)):
        if part is not None:
            sections[name] = _entries(part)
    for name, data in description.data.items():
        sections[f"{name}_set"] = {"type": "file"} | data.texts | {"path": os.path.abspath(data["path"])}
    for layer in description.layers:
        if layer.name in RESERVED:
            raise error(f"an INI file keeps the name {layer.name!r} for itself", "rename the layer")
        sections[layer.name] = _entries(layer)
    folder = Path(os.path.realpath(path.absolute().parent))
    text = "\n".join(section_text(name, _seen_from(folder, entries)) for name, entries in sections.items())
    write_atomically(path, text.encode("utf-8", "surrogateescape"))
