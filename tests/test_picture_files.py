"""Forms of picture that Pillow alone would give black, inverted or scrambled."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dunnock
from dunnock.cli.data.pictures import open_picture

GREY = (np.arange(24).reshape(4, 6) % 16 * 17).astype(np.uint8)
WIDE = GREY.astype("<u2") * 257
TWELVE = GREY.astype("<u2") // 17 * 273
COLOR = np.dstack([GREY, 255 - GREY, GREY // 2])
TAGS = {"bits": 258, "photometric": 262, "orientation": 274, "samples": 277, "white": 281, "planar": 284}
TAGS |= {"width": 256, "height": 257, "offsets": 273, "counts": 279, "palette": 320, "kind": 339}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tiff(*planes, **fields):
    """Uncompressed and little-endian, with a strip for each plane."""
    body = b"".join(plane.tobytes() for plane in planes)
    size = planes[0].nbytes
    fields = {"width": 6, "height": 4, "bits": 8 * planes[0].itemsize, "photometric": 1} | fields
    fields |= {"offsets": range(8, 8 + len(body), size), "counts": [size] * len(planes)}
    entries = []
    for tag, values in sorted((TAGS[name], values) for name, values in fields.items() if values is not None):
        shorts = np.array(values, "<u2").tobytes()
        place = shorts if len(shorts) <= 4 else struct.pack("<I", 8 + len(body))
        entries.append(struct.pack("<HHI4s", tag, 3, len(shorts) // 2, place))
        body += shorts
    return (
        b"II*\0"
        + struct.pack("<I", 8 + len(body))
        + body
        + struct.pack("<H", len(entries))
        + b"".join(entries)
        + bytes(4)
    )


def packed(levels, bits):
    places = np.arange(bits)[::-1]
    return np.packbits((levels[..., None] >> places & 1).reshape(len(levels), -1), axis=1)


def png(levels, bits, transparent=None):
    color_type = 2 if levels.ndim == 3 else 0
    chunks = {b"IHDR": struct.pack(">IIBB3x", 6, 4, bits, color_type)}
    if transparent is not None:
        chunks[b"tRNS"] = np.array(transparent, ">u2").tobytes()
    chunks[b"IDAT"] = zlib.compress(b"".join(b"\0" + row.tobytes() for row in packed(levels, bits)))
    chunks[b"IEND"] = b""
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


def opened(contents):
    Path("picture").write_bytes(contents)
    return np.asarray(open_picture("picture"))


RIGHT = {
    "white is 0": (tiff(255 - GREY, photometric=0), GREY),
    "white is 0 in 16 bits": (tiff(65535 - WIDE, photometric=0), GREY),
    "12 bits": (tiff(packed(TWELVE, 12), bits=12), GREY),
    "12 bits in 16, with a stated white": (tiff(TWELVE, white=4095), GREY),
    "the brightest pixel is not white": (tiff(WIDE // 17 * 8, white=30840), GREY // 17 * 8),
    "16 bits of black": (tiff(WIDE * 0), GREY * 0),
    "on its side": (tiff(np.rot90(GREY), width=4, height=6, orientation=6), GREY),
    "8-bit palette": (tiff(GREY, photometric=3, palette=list(range(255, -1, -1)) * 3), 255 - GREY),
    "8-bit planes": (tiff(*COLOR.transpose(2, 0, 1), photometric=2, samples=3, planar=2), COLOR),
    "transparent 4-bit grey": (png(GREY // 17, 4, transparent=2), np.where(GREY == 34, 255, GREY)),
    "transparent 16-bit grey": (png(WIDE, 16, transparent=34 * 257), np.where(GREY == 34, 255, GREY)),
    "16-bit colour": (png(COLOR.astype(int) * 257, 16), COLOR),
}


@pytest.mark.parametrize(("contents", "expected"), RIGHT.values(), ids=list(RIGHT))
def test_pictures_that_open(contents, expected):
    np.testing.assert_array_equal(opened(contents), np.broadcast_to(np.atleast_3d(expected), COLOR.shape))


def test_a_thumbnail_is_passed_over():
    page = Image.fromarray(COLOR)
    page.encoderinfo = {"tiffinfo": {254: 0}}
    page.resize((3, 2)).save("pages.tif", save_all=True, append_images=[page], tiffinfo={254: 1})
    np.testing.assert_array_equal(open_picture("pages.tif"), COLOR)


REFUSED = {
    "signed 8 bits": (tiff(GREY.view(np.int8), kind=2), "which value is white"),
    "signed 16 bits": (tiff(WIDE // 2, kind=2), "which value is white"),
    "small 32-bit values": (tiff(GREY.astype("<u4")), "which value is white"),
    "12 bits in 16": (tiff(TWELVE), "never scaled"),
    "8-bit colour in 16": (png(COLOR.astype(int), 16), "never scaled"),
    "no photometric tag": (tiff(GREY, photometric=None), "black or white"),
    "16-bit planes": (tiff(WIDE, WIDE, WIDE, photometric=2, samples=3, planar=2), "separate planes"),
    "Lab planes": (tiff(GREY, GREY, GREY, photometric=8, samples=3, planar=2), "separate planes"),
    "transparent 16-bit colour": (png(COLOR.astype(int) * 257, 16, transparent=[0, 65535, 0]), "transparent"),
}


@pytest.mark.parametrize(("contents", "message"), REFUSED.values(), ids=list(REFUSED))
def test_pictures_that_are_refused(contents, message):
    with pytest.raises(dunnock.DunnockError, match=message):
        opened(contents)


def test_colour_jpeg_2000_opens_only_in_8_bits():
    Image.fromarray(COLOR).save("color.j2k")
    contents = Path("color.j2k").read_bytes()
    np.testing.assert_array_equal(opened(contents), COLOR)
    with pytest.raises(dunnock.DunnockError, match="only if it is grey"):
        opened(contents.replace(b"\x07\x01\x01" * 3, b"\x0b\x01\x01" * 3))
