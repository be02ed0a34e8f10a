"""Gathers the commands."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from dunnock.cli.commands.bench import bench
from dunnock.cli.commands.check import check
from dunnock.cli.commands.devices import devices
from dunnock.cli.commands.export import export
from dunnock.cli.commands.inspect import inspect
from dunnock.cli.commands.profile import profile
from dunnock.cli.commands.quantize import quantize
from dunnock.cli.commands.run import run
from dunnock.cli.commands.train import train
from dunnock.cli.commands.verify import verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

# In an epilog, since typer 0.20 loses an argument's own help under click 8.5.
_MODEL_HELP = "MODEL is a file, or hf://owner/repo/file."
_INPUT_HELP = "INPUT is name=file.npy, an .npz of inputs, or a one-input model's .npy."
_PICTURE_HELP = "A picture can stand for an .npy, and is resized to fit."
_SAMPLES_HELP = "SAMPLES are .npy or .npz files of one or many samples, pictures, or folders of those."
_DATA_HELP = "DATA is a folder with a folder of pictures for each class, an .npz, or a CSV. An INI takes raw data."

app.command(epilog=f"{_MODEL_HELP} {_INPUT_HELP} {_PICTURE_HELP}")(run)
app.command(epilog=_MODEL_HELP)(inspect)
app.command(epilog=f"{_MODEL_HELP} {_INPUT_HELP}")(bench)
app.command(epilog=_MODEL_HELP)(check)
app.command(epilog=f"{_MODEL_HELP} {_INPUT_HELP}")(profile)
app.command(epilog=f"{_MODEL_HELP} {_INPUT_HELP}")(verify)
app.command(epilog=_MODEL_HELP)(export)
app.command(epilog=f"{_MODEL_HELP} {_SAMPLES_HELP}")(quantize)
app.command(epilog=f"{_MODEL_HELP} {_DATA_HELP}")(train)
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Labels and node names may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="dunnock")
