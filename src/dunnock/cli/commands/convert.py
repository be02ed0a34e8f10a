"""`dunnock convert`."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from dunnock import Model
from dunnock.api.contents import own_format
from dunnock.api.model import module_of, with_metadata
from dunnock.api.summary import find_detector
from dunnock.cli.data.image_preprocessing import PictureFitter
from dunnock.cli.data.labels import Labels, read_labels
from dunnock.cli.data.scaling import parse_scaling
from dunnock.cli.destinations import check_destinations, check_model_suffix
from dunnock.cli.opening import files_read, open_model
from dunnock.cli.options import (
    JsonOption,
    MeanOption,
    ModelArgument,
    ScalingOption,
    ShapeOption,
    SignatureOption,
    StateOption,
    StdOption,
    ValueOption,
    WeightsOption,
)
from dunnock.cli.printing import errors_reported, format_amount, print_json, print_line
from dunnock.formats.atomic import target_of
from dunnock.formats.labels import labels_entry
from dunnock.ir.errors import DunnockError


def convert(
    source: ModelArgument,
    destination: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="An .onnx or .tflite file. By default, the other format."),
    ] = None,
    labels_file: Annotated[
        Path | None, typer.Option("--labels", metavar="FILE", help="Record these names of the classes in the model.")
    ] = None,
    adapters: Annotated[Path | None, typer.Option(metavar="FILE", help="Put these adapters into the model.")] = None,
    scaling: ScalingOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    shapes: ShapeOption = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    weights: WeightsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Save a model as ONNX or TFLite."""
    with errors_reported(as_json):
        check_model_suffix(destination)
        labels = None if labels_file is None else read_labels(labels_file)
        model, given = open_model(
            source, signature=signature, weights=weights, shapes=shapes, values=values, states=states
        )
        other = "onnx" if own_format(module_of(model)) == "tflite" else "tflite"
        destination = destination or Path(f"{Path(source).stem}.{other}")
        check_destinations({"-o": destination}, chain([labels_file, adapters], files_read(source, weights, values)))
        model = model.specialize(shapes=given)
        if adapters is not None:
            from dunnock.train import with_adapters

            model = with_adapters(model, adapters)
        model = PictureFitter(model, {}, parse_scaling(mean, std, scaling)).with_given_scaling(model)
        (model if labels is None else _with_labels(model, labels)).save(destination)
    file_bytes = target_of(destination).stat().st_size
    if as_json:
        print_json({"saved": str(destination), "file_bytes": file_bytes})
    else:
        print_line(f"Saved to {destination} ({format_amount(file_bytes, 'B')})")


def _with_labels(model: Model, labels: Labels) -> Model:
    """For a detector's classes, or else the first output that has an axis which they fit."""
    if (detector := find_detector(model)) is not None:
        candidates = [(detector.classes, detector.class_count)]
    else:
        extents = ((info.name, extent) for info in model.outputs for extent in (info.shape or ())[::-1])
        candidates = [(name, extent) for name, extent in extents if isinstance(extent, int)]
    failure = DunnockError()
    for name, count in sorted(candidates or [("", 0)], key=lambda pair: pair[1] != max(labels.names) + 1):
        try:
            names, _ = labels.for_classes(count)
        except DunnockError as refusal:
            failure = failure if failure.problems else refusal
        else:
            return with_metadata(model, labels_entry({name: [names.get(index, "") for index in range(count)]}))
    raise failure
