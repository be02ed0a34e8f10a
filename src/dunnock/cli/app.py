"""Gathers the commands."""

from __future__ import annotations

from typing import Annotated

import typer

from dunnock.cli.bench import bench
from dunnock.cli.devices import devices
from dunnock.cli.inspect import inspect
from dunnock.cli.run import run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

# In an epilog, since typer 0.20 loses an argument's own help under click 8.5.
_MODEL_HELP = "MODEL is a file, or hf://owner/repo/file."
_INPUT_HELP = "INPUT is name=file.npy, an .npz of inputs, or a one-input model's .npy."

app.command(epilog=f"{_MODEL_HELP} {_INPUT_HELP}")(run)
app.command(epilog=_MODEL_HELP)(inspect)
app.command(epilog=f"{_MODEL_HELP} {_INPUT_HELP}")(bench)
app.command()(devices)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"dunnock {version('dunnock')}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run neural networks on this device."""


def main() -> None:
    app(prog_name="dunnock")
