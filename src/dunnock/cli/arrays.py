"""Reads inputs from NumPy's files and writes outputs to them. Nothing is ever unpickled."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from numpy.lib import format as npy

from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array


def read_inputs(arguments: Sequence[str] | None, input_names: Sequence[str]) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    for argument in arguments or ():
        for name, array in _named_arrays(argument, input_names):
            if name not in input_names:
                raise error(
                    f"{argument!r} gives an input {name!r}, but the model's inputs are {quoted(input_names)}",
                    "use the model's names, as in name=file.npy or numpy.savez(file, name=array)",
                )
            if name in inputs:
                raise error(f"the input {name!r} is given twice, the second time by {argument!r}", "give it once")
            inputs[name] = array
    return inputs


def _named_arrays(argument: str, input_names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    name, file = _split(argument, input_names)
    contents = _read(file)
    if isinstance(contents, dict):
        if name is not None:
            raise error(
                f"{file!r} is an .npz, which names its own arrays", f"leave out {name + '='!r}, or give an .npy"
            )
        yield from contents.items()
    elif name is not None:
        yield name, contents
    elif len(input_names) == 1:
        yield input_names[0], contents
    else:
        raise error(
            f"{file!r} does not say which input it is, and the model's inputs are {quoted(input_names)}",
            f"write it as name={file}",
        )


def _split(argument: str, input_names: Sequence[str]) -> tuple[str | None, str]:
    """The input's name, if there is one, and the file. Either may itself hold an equals sign."""
    if known := [name for name in input_names if argument.startswith(f"{name}=")]:
        name = max(known, key=len)
        return name, argument[len(name) + 1 :]
    name, equals, file = argument.partition("=")
    return (name, file) if equals and not os.path.exists(argument) else (None, argument)


def _read(file: str) -> Array | dict[str, Array]:
    try:
        # The shell leaves the ~ in name=~/file.npy alone.
        with open(os.path.expanduser(file), "rb") as stream:
            if stream.peek(len(npy.MAGIC_PREFIX)).startswith(npy.MAGIC_PREFIX):
                return npy.read_array(stream, allow_pickle=False)
            with zipfile.ZipFile(stream) as archive:
                return {
                    member.removesuffix(".npy"): npy.read_array(archive.open(member), allow_pickle=False)
                    for member in archive.namelist()
                }
    except OSError as failure:
        raise error(f"cannot read {file!r}: {failure.strerror or failure}", "check the path of the file") from None
    except Exception as failure:  # Damaged headers and archives fail in many ways, from TokenError to MemoryError.
        raise error(
            f"{file!r} is not a sound .npy or .npz file of numbers ({failure})",
            "write it with numpy.save or numpy.savez, from arrays of a numeric type",
        ) from None


def check_destination(path: Path, output_names: Sequence[str]) -> None:
    """Called ahead, so that a long run is not lost to a mistyped path."""
    file = str(path)
    if path.suffix not in (".npy", ".npz"):
        raise error(f"-o takes an .npz or .npy file, but got {file!r}", "end the name in .npz")
    if path.suffix == ".npy" and len(output_names) != 1:
        raise error(f"an .npy file holds one array, but the outputs are {quoted(output_names)}", "end the name in .npz")
    if not os.path.isdir(path.parent):
        raise error(f"cannot write {file!r}: its folder does not exist", "create the folder, or give -o another path")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise error(f"cannot write {file!r}: it is a folder, or is write-protected", "give -o another path")


def save_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    try:
        with path.open("wb") as stream:
            if path.suffix == ".npy":
                npy.write_array(stream, next(iter(outputs.values())), allow_pickle=False)
                return
            # Not numpy.savez, which takes outputs named "file" or "allow_pickle" for its own arguments.
            with zipfile.ZipFile(stream, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        npy.write_array(member, array, allow_pickle=False)
    except OSError as failure:
        raise error(f"cannot write {str(path)!r}: {failure.strerror or failure}", "give -o another path") from None
