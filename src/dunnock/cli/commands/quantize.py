"""`dunnock quantize`."""

from __future__ import annotations

import warnings
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

import dunnock
from dunnock.api.contents import check_saveable, format_named_by, own_format
from dunnock.api.model import module_of
from dunnock.api.summary import input_shapes
from dunnock.cli.data.image_preprocessing import PictureFitter
from dunnock.cli.data.samples import Samples
from dunnock.cli.data.scaling import parse_scaling
from dunnock.cli.destinations import check_destinations, check_model_suffix
from dunnock.cli.opening import files_read, open_model
from dunnock.cli.options import (
    EndsOption,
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
from dunnock.quantization.quantizer import DEFAULT_MAX_ERROR, check_quantizable


def quantize(
    source: ModelArgument,
    files: Annotated[list[str], typer.Argument(metavar="SAMPLES...")],
    destination: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="An .onnx or .tflite file. By default MODEL_int8, in its format."
        ),
    ] = None,
    ends: EndsOption = None,
    max_error: Annotated[
        float, typer.Option(metavar="E", help="Keep a layer in float if it causes a larger relative error.")
    ] = DEFAULT_MAX_ERROR,
    measure_speed: Annotated[
        bool, typer.Option(help="Keep a layer in float if it is slower here. Turn it off for a reproducible file.")
    ] = True,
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
    """Quantise a float model to 8 bits, and report the size, speed and error of each layer."""
    with errors_reported(as_json):
        check_model_suffix(destination)
        model, given = open_model(
            source, signature=signature, weights=weights, shapes=shapes, values=values, states=states
        )
        destination = destination or Path(f"{Path(source).stem}_int8.{own_format(module_of(model))}")
        if given:
            given = input_shapes(model, given)
        fitter = PictureFitter(model, given, parse_scaling(mean, std, scaling))
        samples = Samples(files, {info.name: given.get(info.name, info.shape) for info in model.inputs}, fitter)
        check_destinations({"-o": destination}, chain(samples.files, files_read(source, weights, values)))
        samples.check_pictures()
        model = fitter.recorded(model)
        check_quantizable(model, is_full=ends is not None)
        check_saveable(module_of(model), format_named_by(destination), changed=True)
        reports: list[dunnock.QuantizationReport] = []
        try:
            small = dunnock.quantize(
                model,
                samples,
                ends=ends and ends.value,
                max_error=max_error,
                measure_speed=measure_speed,
                report=reports.append,
                progress=False if as_json else None,
            )
        except dunnock.DunnockError as failure:
            place = f" (from {' and '.join(samples.current)})" if samples.current else ""
            raise dunnock.DunnockError(*(replace(one, cause=one.cause + place) for one in failure.problems)) from None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            fitter.recorded(small).save(destination)

    report = replace(reports[0], warnings=(*reports[0].warnings, *(str(each.message).rstrip(".") for each in caught)))
    file_bytes = target_of(destination).stat().st_size
    if as_json:
        pictures = [fitted.describe() for fitted in fitter.fitted.values()]
        print_json({**asdict(report), "pictures": pictures, "saved": str(destination), "file_bytes": file_bytes})
        return
    for line in (*map(str, fitter.fitted.values()), *str(report).split("\n")):
        print_line(line)
    print_line(f"Saved to {destination} ({format_amount(file_bytes, 'B')})")
