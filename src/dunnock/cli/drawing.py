"""Draws labelled boxes on a picture."""

from __future__ import annotations

import colorsys
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dunnock.cli.data.pictures import open_picture
from dunnock.cli.printing import plain
from dunnock.formats.atomic import write_atomically
from dunnock.ir.errors import error

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
# Steps of this much round the colour wheel keep neighbouring classes far apart.
_GOLDEN_TURN = 0.618


def check_drawing(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise error(f"--draw takes the name of a picture, but got {str(path)!r}", "end the name in .png or .jpg")


def draw_detections(path: Path, file: str, detections: Sequence[Mapping[str, Any]]) -> None:
    from PIL import Image, ImageDraw, ImageFont

    picture = open_picture(file)
    canvas = ImageDraw.Draw(picture)
    thickness = max(2, min(picture.size) // 150)
    font = ImageFont.load_default(max(12, 6 * thickness))
    for found in reversed(detections):  # The strongest ends on top.
        box = found["box"]
        left, right = sorted(min(max(box[side], 0), 1) * (picture.width - 1) for side in ("left", "right"))
        top, bottom = sorted(min(max(box[side], 0), 1) * (picture.height - 1) for side in ("top", "bottom"))
        hue = (0.33 + found["index"] * _GOLDEN_TURN) % 1
        color = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.65, 1))
        canvas.rectangle((left, top, right, bottom), outline=color, width=thickness)

        text = f"{plain(found['label'] or found['index'])} {found['score']:.2f}"
        width, height = (extent + 2 * thickness for extent in font.getbbox(text)[2:])
        x, y = max(0, min(left, picture.width - width)), top - height if top >= height else top
        canvas.rectangle((x, y, x + width, y + height), fill=color)
        canvas.text((x + thickness, y + thickness / 2), text, fill="black", font=font)
    contents = io.BytesIO()
    try:
        picture.save(contents, Image.registered_extensions()[path.suffix.lower()])
    except (OSError, ValueError, KeyError) as failure:
        raise error(f"cannot write {str(path)!r}: {failure}", "give --draw another path") from None
    write_atomically(path, contents.getvalue())
