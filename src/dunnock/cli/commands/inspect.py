"""`dunnock inspect`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import dunnock
from dunnock.api.model import module_of
from dunnock.api.summary import state_tensors, summarize, why_uncounted
from dunnock.cli.destinations import check_destinations
from dunnock.cli.fallbacks import FALLBACK_FIELDS, describe_fallbacks
from dunnock.cli.opening import files_read, open_model
from dunnock.cli.options import (
    BackendOption,
    JsonOption,
    ModelArgument,
    ShapeOption,
    SignatureOption,
    StateOption,
    ThreadsOption,
    ValueOption,
    WeightsOption,
    compile_model,
)
from dunnock.cli.printing import errors_reported, format_amount, format_shape, print_json, print_line, print_table
from dunnock.formats.atomic import write_atomically

_MEMORY_PARTS = ("weights", "activations", "scratch")


def inspect(
    source: ModelArgument,
    shapes: ShapeOption = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    weights: WeightsOption = None,
    backends: BackendOption = None,
    threads: ThreadsOption = None,
    dot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the placed graph as Graphviz text.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's inputs, outputs, operators, parameters, FLOPs and planned memory."""
    with errors_reported(as_json):
        check_destinations({"--dot": dot}, files_read(source, weights, values))
        model, given = open_model(
            source, signature=signature, weights=weights, shapes=shapes, values=values, states=states
        )
        summary = summarize(model, given)
        session = compile_model(model, backends, threads, given)
        if dot is not None:
            write_atomically(dot, session.placement.to_dot().encode(errors="backslashreplace"))
        memory = None if summary.flops is None else session.memory
        report = {
            "inputs": [_describe_tensor(info) for info in model.inputs],
            "outputs": [_describe_tensor(info) for info in model.outputs],
            "states": [_describe_tensor(info) for info in state_tensors(model)],
            **asdict(summary),
            "memory": memory and {part: getattr(memory, part) for part in ("total", *_MEMORY_PARTS)},
            "fallbacks": describe_fallbacks(session) if module_of(model).is_whole else None,
        }
    if as_json:
        print_json(report)
    else:
        _print_report(report, why_uncounted(model))


def _describe_tensor(info: dunnock.TensorInfo) -> dict[str, Any]:
    quantization = {"quantization": asdict(info.quantization)} if info.quantization else {}
    kinds = {kind: True for kind in ("is_sequence", "is_optional") if getattr(info, kind)}
    dtype = None if info.dtype is None else info.dtype.name
    return {"name": info.name, "dtype": dtype, "shape": info.shape, **quantization, **kinds}


def _format_type(tensor: dict[str, Any]) -> str:
    wrappers = [word for word, kind in (("optional", "is_optional"), ("sequence of", "is_sequence")) if kind in tensor]
    return " ".join([*wrappers, tensor["dtype"] or "?"])


def _format_quantization(quantization: dict[str, Any] | None) -> str:
    if quantization is None:
        return "-"
    scales, zero_points = np.ravel(quantization["scale"]), np.ravel(quantization["zero_point"])
    if scales.size == zero_points.size == 1:
        return f"scale {scales[0]:.6g}, zero point {zero_points[0]}"
    return f"scales from {scales.min():.6g} to {scales.max():.6g} along axis {quantization['axis']}"


def _print_report(report: dict[str, Any], obstacle: dunnock.Problem | None) -> None:
    for title, tensors in (("Input", report["inputs"]), ("Output", report["outputs"]), ("State", report["states"])):
        if tensors or title != "State":
            _print_tensors(title, tensors)
    if report["default_sizes"]:
        sizes = ", ".join(f"{name} = {size}" for name, size in report["default_sizes"].items())
        print_line(f"Without --shape: {sizes}")
        print()
    print_table(("Operator", "Count"), report["operator_counts"].items())
    print()
    _print_costs(report)
    if obstacle is not None:
        print_line("FLOPs and memory cannot be known ahead. `dunnock bench` tells the memory that a run takes.")
        for line in str(obstacle).split("\n"):
            print_line(line)
    elif not report["memory"]:
        _print_needed_shapes(report["inputs"])
    print()
    if report["fallbacks"] is None:
        print_line("The graph depends on the inputs, so fallbacks are known only from a run.")
    elif report["fallbacks"]:
        fallbacks = [[fallback[field] for field in FALLBACK_FIELDS] for fallback in report["fallbacks"]]
        print_table(("Node", "Operator", "Falls back to", "Why"), fallbacks)
    else:
        print_line("No node falls back to another back end.")


def _print_tensors(title: str, tensors: list[dict[str, Any]]) -> None:
    titles = [title, "Type", "Shape"]
    rows = [[tensor["name"], _format_type(tensor), format_shape(tensor["shape"])] for tensor in tensors]
    if any("quantization" in tensor for tensor in tensors):
        titles.append("Quantisation")
        rows = [[*row, _format_quantization(tensor.get("quantization"))] for row, tensor in zip(rows, tensors)]
    print_table(titles, rows)
    print()


def _print_costs(report: dict[str, Any]) -> None:
    rows = [("Parameters", f"{report['parameters']:,} ({format_amount(report['parameter_bytes'], 'B')})")]
    if memory := report["memory"]:
        parts = ", ".join(f"{part} {format_amount(memory[part], 'B')}" for part in _MEMORY_PARTS)
        rows.append(("FLOPs", format_amount(report["flops"], "FLOP")))
        rows.append(("Planned memory", f"{format_amount(memory['total'], 'B')} ({parts})"))
    print_table(None, rows)


def _print_needed_shapes(inputs: list[dict[str, Any]]) -> None:
    dynamic = [tensor for tensor in inputs if any(isinstance(size, str) for size in tensor["shape"])]
    needed = " ".join(_shape_option(tensor["name"], tensor["shape"]) for tensor in dynamic)
    print_line(f"FLOPs and planned memory need the sizes of the dynamic dimensions: add {needed}")


def _shape_option(name: str, shape: tuple[int | str, ...]) -> str:
    return f"--shape {name}=" + ",".join(f"<{size}>" if isinstance(size, str) else str(size) for size in shape)
