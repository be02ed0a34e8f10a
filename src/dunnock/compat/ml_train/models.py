"""The functions of models."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from dunnock.api.loading import is_ini
from dunnock.compat.codes import as_path, failure, member
from dunnock.compat.ml_train.datasets import PathName, source_of
from dunnock.compat.ml_train.enums import Error, ModelFormat, SummaryType
from dunnock.compat.ml_train.errors import c_function, coded
from dunnock.compat.ml_train.handles import DataPart, Dataset, Layer, Model, Optimizer, Scheduler, alive, free, taken
from dunnock.compat.ml_train.parts import entries
from dunnock.formats.nntrainer.description import RUN_KEYS
from dunnock.formats.nntrainer.properties import Properties, nearest
from dunnock.formats.nntrainer.reader import read_description
from dunnock.formats.nntrainer.summary import summary_table
from dunnock.formats.nntrainer.wiring import unused_name
from dunnock.formats.nntrainer.writer import write_description
from dunnock.ir.errors import Problem, error
from dunnock.ir.info import TensorInfo
from dunnock.ir.types import FLOAT32, Array
from dunnock.ir.values import Value
from dunnock.train.nntrainer.data import check_is_file
from dunnock.train.nntrainer.learner import Learner

_LAST_FIGURES = (101, 102, 103)
"""The verbosities that ask for the last training loss, validation loss and accuracy."""


def _compiled(model: Model, code: Error = Error.INVALID_PARAMETER) -> Learner:
    if (learner := alive(model, Model).learner) is None:
        raise failure(code, Problem(cause="the model is not compiled", remedy="call model_compile first"))
    return learner


def _check_not_compiled(model: Model, code: Error) -> None:
    if alive(model, Model).learner is not None:
        raise failure(code, Problem(cause="the model is already compiled", remedy="do this before model_compile"))


def _check_unused(model: Model, name: str) -> None:
    if any(layer.part.name == name for layer in model.layers):
        raise error(f"the model already has a layer called {name!r}", "give each layer its own name")


@c_function
def model_construct() -> Model:
    return Model()


def model_construct_with_conf(path: PathName) -> Model:
    model_load(model := Model(), path, ModelFormat.INI)
    return model


@c_function
def model_destroy(model: Model) -> None:
    alive(model, Model).destroy()


@c_function
def model_add_layer(model: Model, layer: Layer) -> None:
    part = free(layer, Layer).part
    _check_not_compiled(model, Error.NOT_SUPPORTED)
    _check_unused(model, part.name)
    part.properties.update([("name", part.name or unused_name(part.type, (each.part.name for each in model.layers)))])
    model.layers.append(taken(layer))


@c_function
def model_get_layer(model: Model, name: str) -> Layer:
    layers = {layer.part.name: layer for layer in alive(model, Model).layers}
    if not isinstance(name, str) or name.lower() not in layers:
        raise error(f"the model has no layer {name!r}", f"the nearest names are {nearest(str(name), layers)}")
    return layers[name.lower()]


@c_function
def model_set_optimizer(model: Model, optimizer: Optimizer) -> None:
    free(optimizer, Optimizer)
    _check_not_compiled(model, Error.NOT_SUPPORTED)
    model.optimizer = taken(optimizer, model.optimizer)


@c_function
def model_set_dataset(model: Model, dataset: Dataset) -> None:
    replaced = alive(model, Model).dataset
    if "train" not in free(dataset, Dataset).parts:
        raise error("the dataset has no train part", "add a file or a generator for it first")
    model.dataset = taken(dataset, replaced)


@c_function
def model_compile(model: Model, *properties: str | None) -> None:
    """A failure leaves the model as it was."""
    _check_not_compiled(model, Error.INVALID_PARAMETER)
    description = replace(model.described(), settings=model.description.settings.copy())
    description.settings.update(entries(properties))
    learner = Learner(description)
    if model.first_weights is not None:
        with coded(Error.UNKNOWN):
            learner.load(model.first_weights)
    model.description, model.learner = description, learner


@c_function
def model_run(model: Model, *properties: str | None) -> None:
    """Trains, and prints a line for each epoch."""
    learner = _compiled(model)
    model.described().settings.update(Properties(RUN_KEYS, entries(properties)).texts.items())
    sources = {name: source_of(part) for name, part in model.dataset.parts.items()} if model.dataset else {}
    learner.prepare(sources)
    with coded(Error.UNKNOWN):
        score = learner.run(sources, lambda epoch: print(epoch, flush=True))
    if score is not None:
        print(score.as_test())


@c_function
def model_get_summary(model: Model, verbosity: int = SummaryType.MODEL) -> str:
    learner = alive(model, Model).learner
    if isinstance(verbosity, numbers.Integral) and verbosity in _LAST_FIGURES:
        last = learner.last if learner else None
        score = (last.validation.loss, last.validation.accuracy) if last and last.validation else (0.0, 0.0)
        return f"{(last.loss if last else 0.0, *score)[_LAST_FIGURES.index(verbosity)]:.9g}"
    with_weights = member(SummaryType, verbosity) != SummaryType.MODEL
    return summary_table(model.described(), learner.network if learner else None, with_weights=with_weights)


def _infos(learner: Learner, values: Mapping[str, Value]) -> tuple[TensorInfo, ...]:
    shape_of = learner.network.sizes.shape
    return tuple(TensorInfo(name=name, dtype=FLOAT32, shape=shape_of(value.shape)) for name, value in values.items())


@c_function
def model_get_input_tensors_info(model: Model) -> tuple[TensorInfo, ...]:
    learner = _compiled(model)
    return _infos(learner, learner.network.inputs)


@c_function
def model_get_output_tensors_info(model: Model) -> tuple[TensorInfo, ...]:
    """One for each label."""
    if not (heads := (learner := _compiled(model)).network.heads):
        raise error("the model has no loss, and so no labels", "give it 'loss = mse' or 'loss = cross'")
    return _infos(learner, {name: head.prediction for name, head in heads.items()})


@c_function
def model_get_weight(model: Model, name: str) -> tuple[list[Array], tuple[TensorInfo, ...]]:
    """Copies of one layer's weights, and their names and shapes."""
    learner, layer = _compiled(model), model_get_layer(model, name).part
    by_name = {weight.name: weight for weight in learner.network.weights}
    weights = [by_name[own] for own in learner.network.layer_weights[layer.name]]
    return (
        [weight.as_stored(learner.arrays[weight.name]).copy() for weight in weights],
        tuple(TensorInfo(name=weight.name, dtype=FLOAT32, shape=weight.shape) for weight in weights),
    )


def _file_and_format(path: PathName, format: int) -> tuple[Path, ModelFormat]:
    file, kind = as_path(path), member(ModelFormat, format)
    if kind > ModelFormat.INI_WITH_BIN:
        raise error(f"the format {kind.name} is not supported", "choose BIN, INI or INI_WITH_BIN")
    if kind != ModelFormat.BIN and not is_ini(file):
        raise error(f"{str(file)!r} does not end in .ini", "give the path of an INI file")
    return file, kind


@c_function
def model_save(model: Model, path: PathName, format: int = ModelFormat.BIN) -> None:
    (file, kind), learner = _file_and_format(path, format), _compiled(model, Error.UNKNOWN)
    if kind == ModelFormat.BIN:
        learner.save(file)
        return
    if os.path.lexists(file):
        raise error(f"{str(file)!r} exists already", "remove it, or choose another name")
    description = replace(model.described(), settings=model.description.settings.copy())
    if kind == ModelFormat.INI_WITH_BIN:
        description.settings.update([("save_path", str(file.with_suffix(".bin")))])
        learner.save(file.with_suffix(".bin"))
    write_description(description, file)


@c_function
def model_load(model: Model, path: PathName, format: int = ModelFormat.BIN) -> None:
    file, kind = _file_and_format(path, format)
    if kind == ModelFormat.BIN:
        learner = _compiled(model, Error.UNKNOWN)
        with coded(Error.UNKNOWN):
            learner.load(file)
        return
    _check_not_compiled(model, Error.INVALID_PARAMETER)
    if model.has_ini:
        raise error("the model has read an INI file already", "construct another model")
    read = read_description(file)
    if kind == ModelFormat.INI_WITH_BIN and "save_path" not in read.settings:
        raise error(f"{file.name!r} has no save_path to name its weights", "add one, or load it as INI")
    for data in read.data.values():
        check_is_file(data["path"])
    for layer in read.layers:
        _check_unused(model, layer.name)
    model.description, model.has_ini = read, True
    model.first_weights = read.settings["save_path"] if kind == ModelFormat.INI_WITH_BIN else None
    model.layers.extend(taken(Layer(part)) for part in read.layers)
    if read.optimizer is not None:
        scheduler = taken(Scheduler(read.schedule)) if read.schedule else None
        model.optimizer = taken(Optimizer(read.optimizer, scheduler), model.optimizer)
    if read.data:
        model.dataset = taken(Dataset({name: DataPart(data) for name, data in read.data.items()}), model.dataset)
