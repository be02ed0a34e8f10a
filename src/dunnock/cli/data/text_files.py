"""Opens the text files that the commands read."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dunnock.ir.errors import error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as stream:
            yield stream
    except OSError as failure:
        raise error(f"cannot read {str(path)!r}: {failure.strerror or failure}", "check its path") from None
    except (UnicodeError, csv.Error):
        raise error(f"{str(path)!r} is not lines of UTF-8 text", "save it as UTF-8") from None
