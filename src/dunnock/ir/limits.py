"""What no real model comes near. Within these, no size, offset or stride can overflow 64 bits in a kernel."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dunnock.ir.errors import DunnockError, error

MOST_AXES = 32
MOST_ELEMENTS = 2**40
MOST_NODES = 200_000
"""Of a file, with its functions expanded and its loops unrolled."""
DEEPEST_NESTING = 32
LONGEST_WINDOW = 2**20
"""For each of its span, stride and padding; and for the count of its taps."""
MOST_FOLDED_BYTES = 2**28
MOST_FOLDED_FLOPS = 2**34


def beyond(what: str, limit: int) -> DunnockError:
    return error(
        f"{what} than the limit of {limit:,}",
        "check that the file is not damaged and the inputs' sizes are right; docs/limits.md lists the limits",
    )


def check_shape(shape: Sequence[object]) -> None:
    """Of the extents that are numbers. An empty axis does not excuse the others, whose product is still a stride."""
    if len(shape) > MOST_AXES:
        raise beyond(f"a tensor of rank {len(shape)} has more axes", MOST_AXES)
    count = 1
    for extent in shape:
        if isinstance(extent, int) and extent:
            count *= extent
    if abs(count) > MOST_ELEMENTS:
        raise beyond(f"a tensor of the shape {list(shape)} spans more elements", MOST_ELEMENTS)


def check_numbers(numbers: Sequence[object]) -> None:
    """Of what is about to become a tensor. Python's arithmetic on a file's sizes can outgrow every element type."""
    for number in numbers:
        if isinstance(number, int) and not -(2**63) <= number < 2**64:
            raise beyond(f"its sizes give the number {number:,}, which has more bits", 64)


def check_fits(subject: str, size: int) -> None:
    """Before allocating: a system that overcommits would grant the memory, and later kill the process."""
    if size > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        cause = f"{subject} would take {size:,} bytes, and this machine has {memory:,}"
        raise error(cause, "check the sizes in the model, or use a smaller batch_size")
