"""Image preprocessing: fits pictures to a model's inputs in size, layout and type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock import Model, TensorInfo
from dunnock.api.model import recipe_of, with_metadata
from dunnock.cli.data.pictures import open_picture
from dunnock.cli.data.scaling import Choice, choose_scaling, scale_pixels
from dunnock.cli.printing import format_shape
from dunnock.formats.scaling import Scaling, recorded_scaling, scaling_entry
from dunnock.ir.errors import Problem, error, raise_any
from dunnock.ir.problems import gathering
from dunnock.ir.types import Array

# In order of preference: batch, channels, height and width.
_LAYOUTS = ("NCHW", "NHWC", "CHW", "HWC", "NHW", "HW")


@dataclass(frozen=True)
class Fitted:
    """What was done to a picture."""

    input: TensorInfo
    file: str
    layout: str
    extents: dict[str, int]
    scaling: Scaling
    origin: str
    clipped: float

    def describe(self) -> dict[str, Any]:
        return {
            "input": self.input.name,
            "file": self.file,
            "layout": self.layout,
            "width": self.extents["W"],
            "height": self.extents["H"],
            "channels": self.extents["C"],
            "mean": self.scaling.mean,
            "std": self.scaling.std,
            "clipped": self.clipped,
            "summary": str(self),
        }

    def __str__(self) -> str:
        colors = "grey" if self.extents["C"] == 1 else "BGR" if self.scaling.is_bgr else "RGB"
        size = f"{self.extents['W']}x{self.extents['H']} {colors}"
        text = f"Resized to {size} ({self.layout}), and scaled as {self.scaling}, {self.origin}"
        if self.input.quantization is not None:
            text += f", then quantised to {self.input.dtype}"
        if self.clipped:
            return f"{text}. {self.clipped:.1%} of the values did not fit and were clipped: check --mean and --std."
        return f"{text}."


class PictureFitter:
    """Reads a picture as a model's input. `fitted` keeps the latest for each input."""

    def __init__(self, model: Model, shapes: Mapping[str, tuple[int, ...]], scaling: Choice | None) -> None:
        self._inputs = {info.name: info for info in model.inputs}
        self._shapes, self._defaults, self._scaling = shapes, recipe_of(model).outline.default_sizes, scaling
        self._metadata = recipe_of(model).outline.metadata
        self.fitted: dict[str, Fitted] = {}

    def __call__(self, name: str, file: str) -> Array:
        from PIL.Image import Resampling

        info = self._inputs[name]
        shape = self._shapes.get(name, info.shape)
        if shape is None:
            raise error(f"input {name!r} may have any rank, so a picture cannot be fitted to it", "give its --shape")
        layout = _layout_of(info, shape)
        picture = open_picture(file)
        choice = choose_scaling(info, self._scaling, recorded_scaling(self._metadata, name))
        extents = {"N": 1, "C": 1, "H": picture.height, "W": picture.width}
        for axis, extent in zip(layout, shape):
            # TFLite stores 1 for a height or width that it does not know.
            default = self._defaults.get(extent, 1) if isinstance(extent, str) else extent
            extents[axis] = default if default != 1 or isinstance(extent, int) else extents[axis]
        try:
            picture = picture.convert("L" if extents["C"] == 1 else "RGB")
            pixels = np.atleast_3d(np.asarray(picture.resize((extents["W"], extents["H"]), Resampling.BILINEAR)))
            values, clipped = scale_pixels(pixels, choice.scaling, info)
            values = np.repeat((values.transpose(2, 0, 1) if "CH" in layout else values)[None], extents["N"], axis=0)
        except (MemoryError, OverflowError, ValueError):
            raise error(
                f"a picture cannot be made of the shape {format_shape(shape)}", "give another --shape"
            ) from None
        self.fitted[name] = Fitted(info, file, layout, extents, choice.scaling, choice.origin, clipped)
        return values.reshape([extents[axis] for axis in layout])

    def follows_pictures(self, name: str) -> bool:
        """Whether nothing but each picture tells the input's height or width."""
        shape = self._shapes.get(name, self._inputs[name].shape) or ()
        extents = dict(zip(_layout_of(self._inputs[name], shape), shape))
        return any(isinstance(extent := extents[axis], str) and self._defaults.get(extent, 1) == 1 for axis in "HW")

    def recorded(self, model: Model) -> Model:
        """`model`, with a record of the scalings that were applied, so that it needs no option when it is run."""
        applied = {name: replace(fitted.scaling, source=None) for name, fitted in self.fitted.items()}
        return self._with_scalings(model, applied) if applied else model

    def with_given_scaling(self, model: Model) -> Model:
        """`model`, with a record of the scaling that the options give, for each input that could be a picture."""
        if self._scaling is None:
            return model
        problems: list[Problem] = []
        applied = {}
        for name, info in self._inputs.items():
            with gathering(problems):
                _layout_of(info, info.shape or ())
                applied[name] = replace(self._scaling.scaling, source=None)
        raise_any(() if applied else problems)
        return self._with_scalings(model, applied)

    def _with_scalings(self, model: Model, applied: dict[str, Scaling]) -> Model:
        stated = {name: scaling for name in self._inputs if (scaling := recorded_scaling(self._metadata, name))}
        return with_metadata(model, scaling_entry(stated | applied))

    def check_scaling_was_used(self) -> None:
        if self._scaling is not None and not self.fitted:
            raise error(
                "--scaling, --mean and --std are for pictures, but no picture is given", "leave them out for arrays"
            )


def _layout_of(info: TensorInfo, shape: tuple[int | str, ...]) -> str:
    def fits(layout: str) -> bool:
        extents = dict(zip(layout, shape))
        is_flat = any(extents.get(axis) in (0, 1) for axis in "HW")
        return len(layout) == len(shape) and extents.get("C", 1) in (1, 3) and not is_flat

    layouts = [layout for layout in _LAYOUTS if fits(layout)]
    if not layouts or info.dtype.kind not in "fiu":
        is_open = any(isinstance(extent, str) for extent in shape[1:])
        raise error(
            f"input {info.name!r} is {info.dtype}{format_shape(shape)}, which is not a picture of 1 or 3 channels",
            "give its sizes with --shape, or give an .npy file" if is_open else "give it as an .npy file",
        )
    if sum("C" in layout for layout in layouts) > 1:
        raise error(
            f"input {info.name!r} has the shape {format_shape(shape)}, whose channels could be first or last",
            "give it as an .npy file",
        )
    return layouts[0]
