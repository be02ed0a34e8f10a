"""Gathers the commands."""

from __future__ import annotations

import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from dunnock.backends import progress
from dunnock.cli.compiling import CompileProgress

# In an epilog, since typer 0.20 loses an argument's own help under click 8.5.
_MODEL_HELP = "MODEL is a file, or hf://owner/repo/file."
_INPUT_HELP = "INPUT is name=file.npy, an .npz of inputs, or a one-input model's .npy."
_PICTURE_HELP = "A picture can stand for an .npy, and is resized to fit."
_SAMPLES_HELP = "SAMPLES are .npy or .npz files of one or many samples, pictures, or folders of those."
_DATA_HELP = "DATA is a folder with a folder of pictures for each class, an .npz, or a CSV. An INI takes raw data."

_EPILOGS = {
    "run": f"{_MODEL_HELP} {_INPUT_HELP} {_PICTURE_HELP}",
    "inspect": _MODEL_HELP,
    "bench": f"{_MODEL_HELP} {_INPUT_HELP}",
    "check": _MODEL_HELP,
    "profile": f"{_MODEL_HELP} {_INPUT_HELP}",
    "verify": f"{_MODEL_HELP} {_INPUT_HELP}",
    "compile": _MODEL_HELP,
    "export": _MODEL_HELP,
    "convert": _MODEL_HELP,
    "quantize": f"{_MODEL_HELP} {_SAMPLES_HELP}",
    "train": f"{_MODEL_HELP} {_DATA_HELP}",
    "generate": "MODEL is a .gguf file, a folder of safetensors or of onnxruntime-genai, or hf://owner/repo.",
    "exec": "It and its children import Dunnock as onnxruntime, ai_edge_litert and tflite_runtime.",
    "devices": None,
}


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    """Newer versions of typer would show <bool> beside a flag, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class _Commands(TyperGroup):
    """Each is imported only when it is asked for."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_EPILOGS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for name in [cmd_name] if cmd_name in _EPILOGS else _EPILOGS:  # A wrong name is compared with them all.
            alone = typer.Typer(add_completion=False)
            settings = {"allow_interspersed_args": name != "exec"}  # Its command's options are not ours.
            command = getattr(import_module(f"dunnock.cli.commands.{name}"), name)
            alone.command(name, cls=_Command, epilog=_EPILOGS[name], context_settings=settings)(command)
            self.commands[name] = typer.main.get_command(alone)
        return self.commands.get(cmd_name)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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
    if sys.stderr is not None and sys.stderr.isatty():
        progress.listeners.append(CompileProgress())
    app(prog_name="dunnock")
