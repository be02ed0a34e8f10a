"""Opens pictures of any mode as the 8-bit RGB that a viewer would show."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

import numpy as np

from dunnock.ir.errors import error

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's own list also holds video and data formats. It cannot open the last two, and says so.
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|webp|tiff?|p[bgpn]m|tga|jp2|avif|heic|heif)", re.IGNORECASE)
_LARGEST_16_BITS = 65535


def is_picture(file: str) -> bool:
    return _SUFFIX.fullmatch(os.path.splitext(file)[1]) is not None


def open_picture(file: str) -> Image:
    """Turned as its EXIF data says, and on white where it is transparent."""
    from PIL import Image, ImageOps  # Only the users of pictures pay for the import.

    try:
        with Image.open(os.path.expanduser(file)) as stored:
            picture = ImageOps.exif_transpose(stored)
        assert picture is not None
        is_wide = picture.mode.startswith(("I", "F"))
        if not is_wide:
            colors = picture.convert("RGBA" if picture.has_transparency_data else "RGB").convert("RGBA")
            return Image.alpha_composite(Image.new("RGBA", colors.size, "white"), colors).convert("RGB")
    except Exception as failure:  # Damaged pictures fail in many ways, from SyntaxError to MemoryError.
        reason = failure.strerror if isinstance(failure, OSError) and failure.strerror else failure
        raise error(
            f"cannot read the picture {file!r}: {reason}", "check its path, or save it again as PNG or JPEG"
        ) from None
    # Pillow's own conversion would clip these at 255.
    levels = np.asarray(picture)
    if levels.dtype.kind == "f" or levels.min() < 0 or levels.max() > _LARGEST_16_BITS:
        raise error(
            f"{file!r} has 32-bit pixels, and does not say which value is white",
            "save it with 8 or 16 bits, or give the model's input as an .npy file",
        )
    return Image.fromarray(np.rint(levels * (255 / _LARGEST_16_BITS)).astype(np.uint8)).convert("RGB")
