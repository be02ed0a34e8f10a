"""`dunnock run`."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from dunnock.api.model import Model, check_has_weights, recipe_of
from dunnock.cli.classes import print_classes, top_classes
from dunnock.cli.data.arrays import as_arrays, check_format, input_files, read_inputs, save_outputs
from dunnock.cli.data.image_preprocessing import Fitted, PictureFitter
from dunnock.cli.data.labels import Labels, read_labels
from dunnock.cli.data.scaling import parse_scaling
from dunnock.cli.destinations import check_destinations
from dunnock.cli.detections import list_detections, print_detections
from dunnock.cli.drawing import check_drawing, draw_detections
from dunnock.cli.fallbacks import describe_fallbacks, mention_fallbacks
from dunnock.cli.opening import files_read, open_model
from dunnock.cli.options import (
    BackendOption,
    InputsArgument,
    JsonOption,
    MeanOption,
    ModelArgument,
    ScalingOption,
    ShapeOption,
    SignatureOption,
    StateOption,
    StdOption,
    TensorOption,
    ThreadsOption,
    ValueOption,
    WeightsOption,
    compile_model,
)
from dunnock.cli.printing import errors_reported, format_shape, print_json, print_line, print_table
from dunnock.formats.labels import recorded_labels
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array

if TYPE_CHECKING:
    from dunnock.api.summary import Detector

_VALUES_SHOWN = 4
_STATISTICS = ("min", "max", "mean", "argmax")


def run(
    source: ModelArgument,
    files: InputsArgument = None,
    destination: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz, or a single one as .npy."),
    ] = None,
    labels_file: Annotated[
        Path | None, typer.Option("--labels", metavar="FILE", help="The names of the classes, one on each line.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many classes to show.")] = 5,
    min_score: Annotated[float, typer.Option(metavar="S", help="The least score of a detection to show.")] = 0.5,
    drawing: Annotated[
        Path | None, typer.Option("--draw", metavar="FILE", help="Save the picture with a detector's boxes on it.")
    ] = None,
    tensors: TensorOption = None,
    scaling: ScalingOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    shapes: ShapeOption = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    weights: WeightsOption = None,
    backends: BackendOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a model once. Summarise each output, and list the classes or the objects in a picture."""
    with errors_reported(as_json):
        _check_limits(top, min_score)
        labels = None if labels_file is None else read_labels(labels_file)
        model, given = open_model(
            source, signature=signature, weights=weights, shapes=shapes, values=values, states=states, tensors=tensors
        )
        check_has_weights(model)
        fitter = PictureFitter(model, given, parse_scaling(mean, std, scaling))
        inputs = read_inputs(files, [info.name for info in model.inputs], fitter)
        if missing := [info.name for info in model.inputs if info.name not in inputs and not info.is_optional]:
            raise error(f"no array is given for {quoted(missing)}", f"add {missing[0]}=file.npy, or give an .npz")
        fitter.check_scaling_was_used()
        pictures, detector = (
            list(fitter.fitted.values()),
            recipe_of(model).recalled("detector", lambda: _detector(model)),
        )
        if destination is not None:
            check_format(destination, [info.name for info in model.outputs])
        if drawing is not None:
            _check_something_to_draw(pictures, detector)
            check_drawing(drawing)
        read = chain(input_files(files, model), [labels_file], files_read(source, weights, values))
        check_destinations({"-o": destination, "--draw": drawing}, read)

        session = compile_model(model, backends, threads, given)
        outputs = as_arrays(session.run(inputs))
        report: dict[str, Any] = {
            "outputs": [_describe_output(name, array) for name, array in outputs.items()],
            "pictures": [picture.describe() for picture in pictures],
            "classes": None,
            "detections": None,
            "notes": [],
            "saved": destination and str(destination),
            "drawn": drawing and str(drawing),
            "fallbacks": describe_fallbacks(session),
        }
        recorded = recorded_labels(recipe_of(model).outline.metadata)
        if detector is not None:
            labels = labels or _fitting_labels(recorded.get(detector.classes), detector.class_count)
            report["detections"], report["notes"] = list_detections(detector, model.outputs, outputs, labels, min_score)
        elif labels or (pictures and not tensors):
            # A picture is repeated to fill a fixed batch, so only one row is news.
            samples = 1 if any(picture.extents["N"] > 1 for picture in pictures) else None
            report["classes"], report["notes"] = top_classes(model.outputs, outputs, labels, top, samples, recorded)
        if destination is not None:
            save_outputs(destination, outputs)
        if drawing is not None:
            draw_detections(drawing, pictures[0].file, report["detections"])
    (print_json if as_json else _print_report)(report)


def _fitting_labels(names: list[str] | None, count: int) -> Labels | None:
    return Labels("the model", dict(enumerate(names))) if names is not None and len(names) == count else None


def _detector(model: Model) -> Detector | None:
    from dunnock.api.summary import find_detector

    return find_detector(model)


def _check_limits(top: int, min_score: float) -> None:
    if top < 1:
        raise error(f"--top must be 1 or more, but is {top}", "give one such as --top 5")
    if not min_score <= 1:
        raise error(f"--min-score must be at most 1, but is {min_score}", "give one such as --min-score 0.3")


def _check_something_to_draw(pictures: list[Fitted], detector: Detector | None) -> None:
    if detector is None:
        raise error("--draw needs a detector that ends in TFLite_Detection_PostProcess", "leave out --draw")
    if len(pictures) != 1:
        raise error(
            f"--draw needs one picture to draw on, but {len(pictures)} are given", "give a picture as the input"
        )


def _describe_output(name: str, array: Array) -> dict[str, Any]:
    statistics = dict.fromkeys(_STATISTICS)
    if array.size and array.dtype.kind != "U":
        with np.errstate(all="ignore"):
            values = (array.min(), array.max(), array.mean(dtype=np.float64), array.argmax())
        statistics = {statistic: value.item() for statistic, value in zip(_STATISTICS, values)}
    first_values = array.flat[:_VALUES_SHOWN].tolist()
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape, **statistics, "first_values": first_values}


def _print_report(report: dict[str, Any]) -> None:
    """What `--json` holds, for a person: the pictures, the classes or detections, and a table of the outputs."""
    for picture in report["pictures"]:
        print_line(f"{picture['file']}: {picture['summary']}")
        print()
    if report["classes"] or report["detections"] is not None:
        if report["classes"]:
            print_classes(report["classes"])
        else:
            print_detections(report["detections"])
        for note in report["notes"]:
            print_line(note)
        print()
    rows = [
        (
            output["name"],
            output["dtype"],
            format_shape(output["shape"]),
            *(_format_number(output[statistic]) for statistic in _STATISTICS),
            " ".join(map(_format_number, output["first_values"])),
        )
        for output in report["outputs"]
    ]
    print_table(("Output", "Type", "Shape", *map(str.capitalize, _STATISTICS), "First values"), rows)
    mention_fallbacks(report["fallbacks"])
    if report["saved"]:
        print_line(f"Saved to {report['saved']}")
    if report["drawn"]:
        print_line(f"Drawn to {report['drawn']}")


def _format_number(number: float | None) -> str:
    return "-" if number is None else f"{number:.4g}" if isinstance(number, float) else str(number)
