"""`dunnock train`."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import replace
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from dunnock.api.loading import is_ini
from dunnock.api.model import module_of
from dunnock.api.summary import input_shapes
from dunnock.cli.data.datasets import LabelledData, read_data
from dunnock.cli.data.image_preprocessing import PictureFitter
from dunnock.cli.data.labels import labels_text
from dunnock.cli.data.scaling import parse_scaling
from dunnock.cli.destinations import check_destinations, check_model_suffix
from dunnock.cli.opening import files_read, open_model
from dunnock.cli.options import (
    DEFAULT_BACKENDS,
    BackendOption,
    EndsOption,
    JsonOption,
    MeanOption,
    ModelArgument,
    ScalingOption,
    ShapeOption,
    SignatureOption,
    StateOption,
    StdOption,
    ThreadsOption,
    ValueOption,
)
from dunnock.cli.plots import check_plot
from dunnock.cli.printing import errors_reported, format_amount, print_line
from dunnock.ir.errors import error

if TYPE_CHECKING:
    from dunnock.cli.commands.train_chats import Chats
    from dunnock.train.optimizers import Optimizer


_CHAT_SUFFIXES = (".jsonl", ".ndjson")
_USUAL_RANK = 8


class Head(StrEnum):
    AUTO, REPLACE, AFTER, PER_PIXEL, NONE = "auto", "replace", "after", "per-pixel", "none"


class Rule(StrEnum):
    SGD, ADAM, ADAMW = "sgd", "adam", "adamw"


class Decay(StrEnum):
    CONSTANT, STEP, EXPONENTIAL, LINEAR, COSINE = "constant", "step", "exponential", "linear", "cosine"


def _optimizer(
    rule: Rule, rate: float | None, decay: Decay, steps: int, momentum: float | None, weight_decay: float | None
) -> Optimizer:
    from dunnock import train

    if momentum is not None and rule != Rule.SGD:
        raise error(f"--momentum is not an option of {rule.value}", "add --optimizer sgd, or leave it out")
    plain = {Rule.SGD: train.SGD(momentum=momentum or 0), Rule.ADAM: train.Adam(), Rule.ADAMW: train.AdamW()}[rule]
    first = plain._rate(0) if rate is None else rate
    schedules: dict[Decay, Callable[[int], float]] = {
        Decay.STEP: train.StepDecay(initial=first, steps=math.ceil(steps / 3)),
        Decay.EXPONENTIAL: train.ExponentialDecay(initial=first, steps=steps),
        Decay.LINEAR: train.LinearDecay(initial=first, steps=steps),
        Decay.COSINE: train.CosineDecay(initial=first, steps=steps),
    }
    shrinking = plain.weight_decay if weight_decay is None else weight_decay
    return replace(plain, learning_rate=schedules.get(decay, first), weight_decay=shrinking)


def _typed_options(context: typer.Context, fit: Container[str], refusal: str, remedy: str) -> set[str]:
    """The names of those that the user typed, which must be among those that `fit`."""
    typed = {
        str(option.name): option.opts[0]
        for option in context.command.params
        if getattr(context.get_parameter_source(str(option.name)), "name", "DEFAULT") != "DEFAULT"
    }
    if unfit := [flag for name, flag in typed.items() if name not in fit]:
        raise error(f"{refusal}, so {', '.join(unfit)} cannot go with it", remedy)
    return set(typed)


def _head_size(data: LabelledData, loss: str, *, per_pixel: bool) -> int:
    from dunnock.train.losses import IGNORED

    labels = data.labels.reshape(len(data.labels), -1)
    if per_pixel and loss != "cross_entropy":
        return 1
    if loss != "cross_entropy" or (labels.shape[1] > 1 and not per_pixel):
        return int(labels.shape[1])
    labels = np.where(labels == IGNORED, 0, labels.astype(np.float32))
    if not np.array_equal(labels, np.abs(np.rint(labels))) or not np.isfinite(labels).all():
        raise error(
            "the labels are not whole numbers from 0, so they are no classes", "to predict them, add --loss mse"
        )
    return int(labels.max()) + 1


def train(
    context: typer.Context,
    source: ModelArgument,
    data_path: Annotated[Path | None, typer.Argument(metavar="[DATA]")] = None,
    destination: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="An .onnx or .tflite file, or .safetensors for adapters alone. By default MODEL_tuned, in its format.",
        ),
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, metavar="N", help="How often to go through the data.")] = 5,
    batch_size: Annotated[
        int, typer.Option(min=1, metavar="N", help="Samples for each step. For chats, 1 by default.")
    ] = 16,
    loss: Annotated[
        str, typer.Option(metavar="NAME", help="cross_entropy, binary_cross_entropy or mse.")
    ] = "cross_entropy",
    optimizer: Annotated[Rule, typer.Option(help="How a gradient changes a weight.")] = Rule.ADAM,
    learning_rate: Annotated[float | None, typer.Option(metavar="R", help="By default 0.001, or 0.01 for sgd.")] = None,
    schedule: Annotated[Decay, typer.Option(help="How the learning rate falls over the run.")] = Decay.CONSTANT,
    momentum: Annotated[float | None, typer.Option(metavar="M", help="For sgd.")] = None,
    weight_decay: Annotated[float | None, typer.Option(metavar="D", help="By default 0, or 0.01 for adamw.")] = None,
    clip_norm: Annotated[float | None, typer.Option(metavar="N", help="Limit the joint norm of all gradients.")] = None,
    head: Annotated[
        Head, typer.Option(help="A new head. auto replaces the last layer if the data names its classes.")
    ] = Head.AUTO,
    dropout: Annotated[float, typer.Option(metavar="P", help="Dropout before a new head.")] = 0,
    mask: Annotated[
        str | None, typer.Option(metavar="INPUT", help="Is 0 for tokens that a new head leaves out.")
    ] = None,
    trainable: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Weights to train, besides a new head. Repeatable.")
    ] = None,
    adapters: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Give frozen layers low-rank adapters.")
    ] = None,
    adapt: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Only these get adapters. Repeatable.")
    ] = None,
    trained_output: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of several outputs to train on.")
    ] = None,
    memory_budget: Annotated[str | None, typer.Option(metavar="SIZE", help="The most for a step, as in 200MB.")] = None,
    swap: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep weights and the optimiser's state in a file here.")
    ] = None,
    ends: EndsOption = None,
    length: Annotated[
        int | None, typer.Option("--context", metavar="N", help="The most tokens of a chat. 2048 by default.")
    ] = None,
    validation: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Judge each epoch on this, and keep the best.")
    ] = None,
    hold_out: Annotated[
        float, typer.Option(min=0, max=0.9, metavar="SHARE", help="Validate on this share of DATA.")
    ] = 0,
    patience: Annotated[int | None, typer.Option(metavar="N", help="Stop after N epochs that are no better.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the run here, and resume from it.")
    ] = None,
    checkpoint_seconds: Annotated[float, typer.Option(metavar="S", help="How often, besides after each epoch.")] = 60,
    label_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A CSV's label column, by title or number from 1, or an .npz's array."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the curves, as .png, .svg or .pdf.")] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For shuffling, dropout and new weights.")] = 0,
    scaling: ScalingOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    shapes: ShapeOption = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    weights: Annotated[
        str | None,
        typer.Option(
            "--weights", metavar="FILE", help="An INI's .bin file, or random. For a language model, int8 or int4."
        ),
    ] = None,
    backends: BackendOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fine-tune a model on your own data, a language model on chats, or an NNTrainer INI as it says."""
    from dunnock import train
    from dunnock.api.contents import own_format
    from dunnock.cli.commands.train_run import LABELS_SUFFIX, TrainingRun, describe_trained
    from dunnock.cli.commands.train_saving import Saver, own_ends
    from dunnock.formats.adapters import SUFFIX

    with errors_reported(as_json):
        if is_ini(Path(source)):
            from dunnock.cli.commands.train_ini import OPTIONS, train_ini

            given_options = _typed_options(context, OPTIONS, "an INI file says how it trains", "edit the file instead")
            train_ini(
                source,
                epochs=epochs if "epochs" in given_options else None,
                batch_size=batch_size if "batch_size" in given_options else None,
                data={"train": data_path, "valid": validation},
                destination=destination,
                weights=weights,
                memory_budget=memory_budget,
                swap=swap,
                plot=plot,
                backends=backends or DEFAULT_BACKENDS,
                threads=threads,
                as_json=as_json,
            )
            return
        if data_path is None:
            raise error("there is no data to train on", "name it after the model: dunnock train MODEL DATA")
        if plot is not None:
            check_plot(plot)
        is_chat = data_path.suffix.lower() in _CHAT_SUFFIXES
        if (validation and hold_out) or (adapt and not (adapters or is_chat)):
            raise error("--hold-out cannot go with --validation, nor --adapt without --adapters", "leave it out")
        written = {"--checkpoint": checkpoint, "--plot": plot}
        data: LabelledData | Chats
        held_out: LabelledData | Chats | None = None
        if is_chat:
            from dunnock.cli.commands.train_chats import OPTIONS, open_chats

            typed = _typed_options(context, OPTIONS, "a language model trains adapters on chats", "leave it out")
            destination = destination or Path(f"{Path(source).name.removesuffix('.gguf')}_adapters{SUFFIX}")
            model, data, held_out, given = open_chats(
                source, weights, data_path, validation, hold_out, seed, length, {"-o": destination} | written
            )
            batch_size = batch_size if "batch_size" in typed else 1
            adapters, adapt, saver = adapters or _USUAL_RANK, adapt or ["blk.*"], Saver(destination=destination)
            labels, notes, counts = None, [], f"{len(data)} chats of up to {given['tokens'][1]} tokens"
        else:
            if length is not None:
                raise error("--context is for chats, in a .jsonl file", "leave it out")
            if destination is not None and destination.suffix == SUFFIX and (not adapters or ends):
                raise error(f"a {SUFFIX} file holds adapters alone", "add --adapters, and leave out --ends")
            check_model_suffix(None if destination and destination.suffix == SUFFIX else destination)
            model, given = open_model(
                source, signature=signature, weights=weights, shapes=shapes, values=values, states=states
            )
            destination = destination or Path(f"{Path(source).stem}_tuned.{own_format(module_of(model))}")
            written = {"-o": destination} | written
            check_destinations(written, chain([data_path, validation], files_read(source, weights, values)))
            given = input_shapes(model, given) if given else given
            inputs = [replace(info, shape=given.get(info.name, info.shape)) for info in model.inputs]
            fitter = PictureFitter(
                model, {name: (1, *shape[1:]) for name, shape in given.items()}, parse_scaling(mean, std, scaling)
            )
            data = read_data(data_path, inputs, fitter, label_column)
            classes = data.class_names()
            if classes and loss != "cross_entropy":
                raise error(f"the data names classes, but the loss {loss!r} predicts numbers", "leave out --loss")
            labels = None if classes is None else labels_text(classes)
            if labels is not None:
                written["-o (its labels)"] = destination.with_suffix(LABELS_SUFFIX)
                check_destinations(written, [data_path, validation])
            if validation is not None:
                held_out = read_data(validation, inputs, fitter, label_column, like=data).numbered(classes)
            data = data.numbered(classes)
            if hold_out:
                data, held_out = data.split(hold_out, seed)
            if not len(data):
                raise error("no samples are left to train on", "give more data, or hold out less")
            sample, _ = data[0]
            fitter.check_scaling_was_used()
            saver = Saver(
                destination=destination, classes=classes, ends=ends.value if ends else own_ends(model), data=data
            )
            if head in (Head.REPLACE, Head.AFTER, Head.PER_PIXEL) or (head == Head.AUTO and classes):
                per_pixel = head == Head.PER_PIXEL
                model = train.with_head(
                    model,
                    classes=_head_size(data, loss, per_pixel=per_pixel),
                    replace=head != Head.AFTER,
                    output=trained_output,
                    mask=mask,
                    dropout=dropout,
                    seed=seed,
                    per_pixel=per_pixel,
                )
                trainable, trained_output = ["head.*", *(trainable or [])], None
            elif dropout or mask:
                raise error("--dropout and --mask are for a new head, but there is none", "add --head replace")
            model = fitter.recorded(model)
            saver.check(model)
            given = {i.name: (1, *sample[i.name].shape[bool(fitter.fitted) :]) for i in inputs}
            notes = list(map(str, fitter.fitted.values()))
            counts = f"{len(data)} samples" + (f" of {len(classes)} classes" if classes else "")
        steps = epochs * math.ceil(len(data) / batch_size)
        trainer = train.Trainer(
            model,
            loss=loss,
            optimizer=_optimizer(optimizer, learning_rate, schedule, steps, momentum, weight_decay),
            batch_size=batch_size,
            trainable=trainable or None,
            adapters=None if adapters is None else train.LowRank(rank=adapters, weights=adapt or ["*"]),
            memory_budget=memory_budget,
            swap=swap,
            clip_norm=clip_norm,
            output=trained_output,
            backends=backends or DEFAULT_BACKENDS,
            threads=threads,
            shapes={name: (batch_size, *shape[1:]) for name, shape in given.items()},
            seed=seed,
        )
        if not as_json:
            summary = f"Training on {counts}, in {format_amount(trainer.memory.total, 'B')}."
            for line in (*notes, *describe_trained(trainer), summary):
                print_line(line)
        del model
        with trainer._fitting(
            data,
            held_out,
            checkpoint,
            checkpoint_seconds,
            epochs=epochs,
            shuffle=True,
            keep_best=held_out is not None,
            patience=patience,
            may_be_saved=True,
        ) as fit:
            TrainingRun(trainer=trainer, fit=fit, saver=saver, labels=labels, plot=plot, as_json=as_json)()
