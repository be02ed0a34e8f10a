"""From an INI file, and its backbones, to a description."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.description import (
    DATA_KEYS,
    DATA_PARTS,
    OPTIMIZERS,
    SCHEDULES,
    Description,
    Part,
    new_layer,
    new_part,
)
from dunnock.formats.nntrainer.ini import Sections, read_sections
from dunnock.formats.nntrainer.properties import Properties
from dunnock.ir.errors import Origin, Problem, error, raise_any
from dunnock.ir.limits import DEEPEST_NESTING
from dunnock.ir.problems import gathering, unsupported

RESERVED = ("model", "optimizer", "learningratescheduler", "dataset", *(f"{part}_set" for part in DATA_PARTS))
_OLD_OPTIMIZER_KEYS = ("learning_rate", "decay_rate", "decay_steps", "beta1", "beta2", "epsilon")


def _entries(section: dict[str, str], *left_out: str) -> Iterator[tuple[str, str]]:
    return p.entries_of(f"{key}={value}" for key, value in section.items() if key not in left_out)


def _beside(folder: Path, section: dict[str, str], key: str) -> dict[str, str]:
    return section | {key: str(folder / section[key])} if section.get(key) else section


def _type_of(section: dict[str, str], default: str | None = None) -> str:
    if (type := section.get("type", default)) is None:
        raise error("it has no type", "add 'type = ...'")
    return p.anything(type)


def _section(name: str) -> Origin:
    return Origin(name, "section")


class _Reader:
    def __init__(self, path: Path) -> None:
        self.description, self._folder = Description(), path.absolute().parent
        self.problems: list[Problem] = []
        self._files = {os.path.realpath(path)}

    def read_model(self, sections: Sections) -> None:
        if "model" not in sections:
            cause = "the file has no [Model] section"
            raise error(cause, "add one, or name this file as the backbone of a model that has")
        model = _beside(self._folder, sections["model"], "save_path")
        old = {key: model[key] for key in _OLD_OPTIMIZER_KEYS if key in model}
        with gathering(self.problems, _section("model")):
            skipped = "type", "tensor_type", "optimizer", *old
            self.description.settings.update(_entries(model, *skipped))
        with gathering(self.problems, _section("model")):
            if "optimizer" not in model:
                self.description.ignored = tuple(old)
            elif "optimizer" in sections:
                raise error("it names an optimizer, and the file has an [Optimizer] too", "keep only the section")
            else:
                self.description.optimizer = new_part(OPTIMIZERS, p.anything(model["optimizer"]), _entries(old))

    def read_optimizer(self, sections: Sections) -> None:
        if (optimizer := sections.get("optimizer")) is not None:
            with gathering(self.problems, _section("optimizer")):
                type = _type_of(optimizer, "adam")
                self.description.optimizer = new_part(OPTIMIZERS, type, _entries(optimizer, "type"))
        if (schedule := sections.get("learningratescheduler")) is not None:
            with gathering(self.problems, _section("learningratescheduler")):
                part = new_part(SCHEDULES, _type_of(schedule), _entries(schedule, "type"))
                if optimizer is None:
                    self.description.ignored += ("[LearningRateScheduler]",)
                else:
                    self.description.schedule = part

    def read_data(self, sections: Sections) -> None:
        if (old := sections.get("dataset")) is not None:
            with gathering(self.problems, _section("dataset")):
                if "traindata" not in old:
                    raise error("it needs the key 'TrainData'", "add it")
                size = old.get("buffer_size", old.get("buffersize", "1"))
                for part in (part for part in DATA_PARTS if f"{part}data" in old):
                    file = _beside(self._folder, old, f"{part}data")[f"{part}data"]
                    self.description.data[part] = Properties(DATA_KEYS, [("path", file), ("buffer_size", size)])
        for part in DATA_PARTS:
            if (section := sections.get(f"{part}_set")) is not None:
                with gathering(self.problems, _section(f"{part}_set")):
                    if _type_of(section) != "file":
                        raise error(f"its type is {section['type']!r}", "write 'type = file'")
                    # NNTrainer looks only in the working directory.
                    folder = Path.cwd() if os.path.exists(section.get("path", "")) else self._folder
                    data = Properties(DATA_KEYS, _entries(_beside(folder, section, "path"), "type"))
                    data.check_complete()
                    self.description.data[part] = data

    def layers(self, sections: Sections, folder: Path, depth: int = 0) -> list[Part]:
        layers: list[Part] = []
        for name, section in sections.items():
            if name not in RESERVED:
                with gathering(self.problems, _section(name)):
                    layers.extend(self._layers_of(name, section, folder, depth))
        return layers

    def _layers_of(self, name: str, section: dict[str, str], folder: Path, depth: int) -> list[Part]:
        if "backbone" in section:
            given = Properties({"backbone": (p.path, None)}, [("backbone", section["backbone"])])["backbone"]
            if given.suffix.lower() == ".ini":
                return self._spliced(folder / given, section.get("trainable", "true"), depth)
            if given.suffix.lower() != ".tflite":
                raise unsupported(f"the backbone {str(given)!r}", "give an .ini or a .tflite file")
            section = section | {"type": "backbone_tflite", "model_path": str(given)}
        entries = _entries(_beside(folder, section, "model_path"), "type", "name", "backbone")
        return [new_layer(_type_of(section), [*entries, ("name", name)])]

    def _spliced(self, file: Path, trainable: str, depth: int) -> list[Part]:
        if (real := os.path.realpath(file)) in self._files:
            raise error(f"its backbone {file.name!r} is already part of the model", "include each file only once")
        if depth >= DEEPEST_NESTING:
            raise error(f"backbones are nested more than {DEEPEST_NESTING} deep", "join some of the files")
        self._files.add(real)
        self.description.backbones.append(file)
        before = len(self.problems)
        layers = self.layers(read_sections(file), file.parent, depth + 1)
        if not layers and len(self.problems) == before:
            raise error(f"its backbone {file.name!r} has no layers", "name a file that has")
        for layer in layers:
            layer.properties.update([("trainable", trainable)])
        return layers


def read_description(path: Path) -> Description:
    """Raises one `DunnockError` for the faults of all sections. Data files are not looked at."""
    sections, reader = read_sections(path), _Reader(path)
    with gathering(reader.problems):
        reader.read_model(sections)
    reader.read_optimizer(sections)
    reader.read_data(sections)
    reader.description.layers = reader.layers(sections, path.absolute().parent)
    raise_any(reader.problems)
    return reader.description
