"""`dunnock exec`"""

from __future__ import annotations

from typing import Annotated

import typer

from dunnock.cli.launching import become
from dunnock.cli.printing import errors_reported


def exec(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)]) -> None:
    """Run a Python program with Dunnock in the place of ONNX Runtime and LiteRT."""
    with errors_reported(False):
        become(command)
