"""Reads inputs from NumPy's files and writes outputs to them. Nothing is ever unpickled."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.lib import format as npy

from dunnock import Model
from dunnock.cli.data.pictures import is_picture
from dunnock.formats.atomic import write_atomically
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array


def read_inputs(
    arguments: Sequence[str] | None,
    input_names: Sequence[str],
    read_picture: Callable[[str, str], Array] | None = None,
) -> dict[str, Array]:
    """`read_picture` takes an input's name and a file."""
    inputs: dict[str, Array] = {}
    for argument in arguments or ():
        for name, source in _named_sources(argument, input_names, read_picture is not None):
            if name not in input_names:
                raise error(
                    f"{argument!r} gives an input {name!r}, but the model's inputs are {quoted(input_names)}",
                    "use the model's names, as in name=file.npy or numpy.savez(file, name=array)",
                )
            if name in inputs:
                raise error(f"the input {name!r} is given twice, the second time by {argument!r}", "give it once")
            if isinstance(source, str):
                assert read_picture is not None
                source = read_picture(name, source)
            inputs[name] = source
    return inputs


def _named_sources(
    argument: str, input_names: Sequence[str], takes_pictures: bool
) -> Iterator[tuple[str, Array | str]]:
    """An array for each name, or the file of a picture."""
    name, file = split_argument(argument, input_names)
    contents = file if takes_pictures and is_picture(file) else read_arrays(file)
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


def split_argument(argument: str, input_names: Sequence[str]) -> tuple[str | None, str]:
    """The input's name, if there is one, and the file. Either may itself hold an equals sign."""
    if known := [name for name in input_names if argument.startswith(f"{name}=")]:
        name = max(known, key=len)
        return name, argument[len(name) + 1 :]
    name, equals, file = argument.partition("=")
    return (name, file) if equals and not os.path.exists(argument) else (None, argument)


def input_files(arguments: Sequence[str] | None, model: Model) -> list[str]:
    return [split_argument(argument, [info.name for info in model.inputs])[1] for argument in arguments or ()]


def read_arrays(file: str) -> Array | dict[str, Array]:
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


def as_arrays(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A sequence gives `name[0]` and so on, an empty optional nothing, and text an array that needs no pickling."""
    arrays: dict[str, Array] = {}
    for name, output in outputs.items():
        if isinstance(output, list):
            arrays |= as_arrays({f"{name}[{place}]": part for place, part in enumerate(output)})
        elif output is not None:
            arrays[name] = output.astype(str) if output.dtype == object else output
    return arrays


def check_format(path: Path, output_names: Sequence[str]) -> None:
    file = str(path)
    if path.suffix not in (".npy", ".npz"):
        raise error(f"-o takes an .npz or .npy file, but got {file!r}", "end the name in .npz")
    if path.suffix == ".npy" and len(output_names) != 1:
        raise error(f"an .npy file holds one array, but the outputs are {quoted(output_names)}", "end the name in .npz")


def save_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    check_format(path, list(outputs))  # Only the run tells how many arrays a sequence has.
    contents = io.BytesIO()
    if path.suffix == ".npy":
        npy.write_array(contents, next(iter(outputs.values())), allow_pickle=False)
    else:
        # Not numpy.savez, which takes outputs named "file" or "allow_pickle" for its own arguments.
        with zipfile.ZipFile(contents, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)
    write_atomically(path, contents.getvalue())
