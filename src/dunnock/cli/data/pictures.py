"""Opens pictures of any mode as the 8-bit RGB that a viewer would show."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from dunnock.ir.errors import error
from dunnock.ir.types import Array

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's own list also holds video and data formats. It cannot open the last two, and says so.
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|webp|tiff?|p[bgpn]m|tga|jp2|avif|heic|heif)", re.IGNORECASE)
_UNREADABLE_SUFFIXES = (".jxl", ".exr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "JPEG2000", "PPM", "ICO", "PCX", "PSD", "QOI", "SGI")
_LARGEST_16_BITS = 65535
_LARGEST_12_BITS = 4095
_NO_WHITE = "it has signed, float or 32-bit pixels, and does not say which value is white"
# TIFF's tags.
_SUBFILE_TYPE = 254
_BITS_PER_SAMPLE = 258
_PHOTOMETRIC = 262
_MAX_SAMPLE_VALUE = 281
_PLANAR_CONFIGURATION = 284
_COLOR_MAP = 320
_SAMPLE_FORMAT = 339
_S_MAX_SAMPLE_VALUE = 341


def is_picture(file: str) -> bool:
    return _SUFFIX.fullmatch(os.path.splitext(file)[1]) is not None


def holds_picture(path: Path) -> bool:
    """By its name, or else by its contents: downloads often have no suffix."""
    from PIL import Image

    if path.suffix.lower() in _UNREADABLE_SUFFIXES:  # Cameras keep a raw file beside the JPEG of the same picture.
        return not any(path.with_suffix(suffix).exists() for suffix in (".jpg", ".JPG"))
    if is_picture(path.name) or not path.is_file():
        return is_picture(path.name)
    try:
        Image.open(path, formats=_FORMATS).close()
    except Exception:  # Other files fail in many ways.
        return False
    return True


def check_picture(file: str) -> None:
    """Raises what `open_picture` would."""
    open_picture(file, is_draft=True)


def open_picture(file: str, is_draft: bool = False) -> Image:
    """Turned as its EXIF data says, and on white where it is transparent. A draft may be smaller, and is quicker."""
    try:
        # Given a name, Pillow maps the file, and then scrambles a grey TIFF that is stored on its side.
        with open(os.path.expanduser(file), "rb") as stream:
            return _decode(stream, is_draft)
    except Exception as failure:  # Damaged pictures fail in many ways, from SyntaxError to MemoryError.
        reason = failure.strerror if isinstance(failure, OSError) and failure.strerror else failure
        remedy = "check its path, or save it again as PNG or JPEG, with pixels from 0 to 255"
        raise error(f"cannot read the picture {file!r}: {reason}", remedy) from None


def _decode(stream: BinaryIO, is_draft: bool) -> Image:
    from PIL import Image, ImageOps, UnidentifiedImageError  # Only the users of pictures pay for the import.

    try:
        stored: Any = Image.open(stream)
    except UnidentifiedImageError:
        raise ValueError("it is damaged, or its format or kind of pixel is not one that opens") from None
    if is_draft:
        stored.draft(None, (1, 1))
    mend = {"TIFF": _mend_tiff, "PNG": _mend_png, "JPEG2000": _check_jpeg_2000}.get(stored.format)
    bits = mend(stored) if mend else 8
    tags = dict(getattr(stored, "tag_v2", {}))
    picture = ImageOps.exif_transpose(stored)
    assert picture is not None
    if picture.mode.startswith(("I", "F")):
        picture = Image.fromarray(_narrowed(picture, tags))
    elif bits == 16 and picture.mode.startswith("RGB"):
        _check_brightness(int(np.asarray(picture)[..., :3].max()) * 256 + 255)  # Pillow kept only the high bytes.
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    colors = (picture.convert("LA") if picture.mode == "La" else picture).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", colors.size, "white"), colors).convert("RGB")


def _narrowed(picture: Image, tags: dict[int, Any]) -> Array:
    """Grey of more than 8 bits, which Pillow's own conversion would clip at 255."""
    levels = np.asarray(picture)
    if levels.dtype.kind == "f" or levels.min() < 0 or levels.max() > _LARGEST_16_BITS:
        raise ValueError(_NO_WHITE)
    white = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    stated = np.max(tags.get(_MAX_SAMPLE_VALUE, tags.get(_S_MAX_SAMPLE_VALUE, 0)))
    # Some writers state the brightest pixel instead of the sensor's range.
    if stated in [2**bits - 1 for bits in range(8, 17)] and stated >= levels.max():
        white = stated
    elif white == _LARGEST_16_BITS and levels.any():
        _check_brightness(levels.max())
    grey = np.rint(levels * (255 / white)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == 0:  # Pillow inverts only up to 8 bits.
        grey = 255 - grey
    return np.where(levels == picture.info.get("transparency"), np.uint8(255), grey)


def _check_brightness(brightest: int) -> None:
    if brightest <= _LARGEST_12_BITS:
        raise ValueError("its 16-bit pixels use at most 12 bits, so it is either almost black or was never scaled")


def _mend_tiff(stored: Any) -> int:
    """Goes to the first page that is no thumbnail, and refuses what Pillow would misread. Gives a sample's bits."""
    while stored.tag_v2.get(_SUBFILE_TYPE, 0) & 1 and stored.tell() + 1 < stored.n_frames:
        stored.seek(stored.tell() + 1)
    tags = stored.tag_v2
    bits = int(tags.get(_BITS_PER_SAMPLE, (1,))[0])
    if bits > 16 or set(tags.get(_SAMPLE_FORMAT, (1,))) != {1}:
        raise ValueError(_NO_WHITE)
    if _PHOTOMETRIC not in tags and bits > 1 and len(stored.getbands()) == 1:
        raise ValueError("it does not say whether 0 is black or white")
    if tags.get(_PLANAR_CONFIGURATION) == 2:
        is_plain = bits in (1, 8) and tags.get(_PHOTOMETRIC) != 0
        if stored.mode in ("LA", "La", "PA", "LAB") or (stored.info["compression"] == "raw" and not is_plain):
            raise ValueError("its channels are stored as separate planes, which do not open for its kind of pixel")
    if stored.mode == "P" and max(tags[_COLOR_MAP]) < 256:  # Old writers' palettes, which libtiff also allows.
        stored.putpalette(bytes(np.uint8(tags[_COLOR_MAP]).reshape(3, -1).T.flat))
    return bits


def _mend_png(stored: Any) -> int:
    """Pillow scales pixels to 8 bits, but not the colour that stands for transparent. Gives a sample's bits."""
    stored.fp.seek(24)  # In the header, which comes first.
    bits = int(stored.fp.read(1)[0])
    key = stored.info.get("transparency")
    if key is not None and stored.mode == "L" and key < 2**bits:
        stored.info["transparency"] = key * 255 // (2**bits - 1)
    if key is not None and stored.mode == "RGB" and bits == 16:
        raise ValueError("it marks one 16-bit colour as transparent, which cannot be told from its neighbours")
    return bits


def _check_jpeg_2000(stored: Any) -> int:
    """Pillow rounds the brightest colours of more than 8 bits over to black. Gives a sample's bits."""
    stored.fp.seek(0)
    _, _, size_segment = stored.fp.read().partition(b"\xff\x4f\xff\x51")
    bits = int(size_segment[38] & 0x7F) + 1
    if bits > 8 and not stored.mode.startswith("I"):
        raise ValueError("JPEG 2000 opens with more than 8 bits only if it is grey")
    return bits
