"""What quantising gained and cost."""

from __future__ import annotations

from dataclasses import dataclass

_TITLES = ("Layer", "Operator", "Float kB", "8-bit kB", "Float ms", "8-bit ms", "Error", "Result")
_NUMBER_COLUMNS = range(2, 7)
_NOTABLE_SHARE = 0.05
# TFLite's converter joins the names of all that it fused. The layer's own comes last.
_LONGEST_NAME = 56


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One convolution or matrix product, tried by itself. A figure that was not measured is None."""

    node: str
    operator: str
    float_bytes: int
    quantized_bytes: int | None
    float_ms: float | None
    quantized_ms: float | None
    error: float | None
    reason: str | None
    """Why it stays in float. None where it was quantised."""


@dataclass(frozen=True, kw_only=True)
class QuantizationReport:
    """The whole model before and after, and each of its layers. `str` gives it as a table."""

    layers: tuple[LayerReport, ...]
    batches: int
    other_bytes: int
    """Weights that belong to no layer, such as embedding tables. They stay in float."""
    float_bytes: int
    quantized_bytes: int
    float_ms: float | None
    quantized_ms: float | None
    error: float
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        rows = [_TITLES, *map(_cells, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        aligns = [str.rjust if column in _NUMBER_COLUMNS else str.ljust for column in range(len(_TITLES))]
        table = [
            "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths)).rstrip() for row in rows
        ]
        quantized = sum(layer.reason is None for layer in self.layers)
        speed = "not measured"
        if self.float_ms is not None and self.quantized_ms is not None:
            ratio = self.float_ms / self.quantized_ms
            speed = f"{self.float_ms:.3f} ms -> {self.quantized_ms:.3f} ms on one thread ({ratio:.2f}x the speed)"
        others = f", of which {_kilobytes(self.other_bytes)} kB belong to no layer above and stay in float"
        others = others if self.other_bytes > _NOTABLE_SHARE * self.quantized_bytes else ""
        summary = [
            f"Layers: {quantized} of {len(self.layers)} in 8 bits, calibrated on {self.batches} batch(es)",
            f"Size:   {_kilobytes(self.float_bytes)} kB -> {_kilobytes(self.quantized_bytes)} kB "
            f"({self.quantized_bytes / self.float_bytes:.1%}){others}",
            f"Time:   {speed}",
            f"Error:  {self.error:.2%} in the worst output, on calibration samples",
        ]
        return "\n".join([*table, "", *summary, *(f"Warning: {warning}." for warning in self.warnings)])


def _cells(layer: LayerReport) -> tuple[str, ...]:
    return (
        layer.node if len(layer.node) <= _LONGEST_NAME else f"...{layer.node[3 - _LONGEST_NAME :]}",
        layer.operator,
        *map(_kilobytes, (layer.float_bytes, layer.quantized_bytes)),
        *("-" if time is None else f"{time:.3f}" for time in (layer.float_ms, layer.quantized_ms)),
        "-" if layer.error is None else f"{layer.error:.2%}",
        "8 bits" if layer.reason is None else f"float: {layer.reason}",
    )


def _kilobytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e3:,.1f}"
