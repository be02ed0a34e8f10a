"""The arguments and options that commands share."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dunnock.ir.errors import error

if TYPE_CHECKING:
    from dunnock import Model, Session

# Not a Path, which would turn hf:// into hf:/.
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL")]
InputsArgument = Annotated[list[str] | None, typer.Argument(metavar="[INPUT]...")]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=SIZES", help="An input's shape, as in image=1,3,224,224. Repeatable."),
]
ValueOption = Annotated[
    list[str] | None,
    typer.Option("--value", metavar="NAME=VALUE", help="Fix an input, as in sr=16000 or mask=file.npy. Repeatable."),
]
StateOption = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="INPUT=OUTPUT", help="Keep this output as the input of the next run. Repeatable."),
]
BackendOption = Annotated[
    list[str] | None,
    typer.Option("--backend", metavar="NAME", help="A back end to use. Repeat it, in order of preference."),
]
ThreadsOption = Annotated[int | None, typer.Option("--threads", metavar="N", help="How many threads to compute on.")]
SignatureOption = Annotated[
    str | None, typer.Option("--signature", metavar="NAME", help="Which of a TFLite file's signatures to use.")
]
WeightsOption = Annotated[
    str | None, typer.Option("--weights", metavar="FILE", help="The .bin file of an NNTrainer INI model, or random.")
]
MeanOption = Annotated[
    str | None,
    typer.Option("--mean", metavar="M[,M,M]", help="A picture becomes (pixel - mean) / std, for pixels of 0 to 255."),
]
StdOption = Annotated[
    str | None,
    typer.Option("--std", metavar="S[,S,S]", help="See --mean. If both are fractions, pixels are taken as 0 to 1."),
]
ScalingOption = Annotated[
    str | None,
    typer.Option(
        "--scaling",
        metavar="NAME",
        help="How to scale pictures, if the model does not tell: imagenet, 0..1, -1..1, 0..255, clip or caffe.",
    ),
]
TensorOption = Annotated[
    list[str] | None,
    typer.Option("--tensor", metavar="NAME", help="A middle tensor to give in place of the outputs. Repeatable."),
]
PrecisionOption = Annotated[str, typer.Option("--precision", metavar="TYPE", help="float32, bfloat16 or float16.")]


class Ends(StrEnum):
    INT8, UINT8 = "int8", "uint8"


EndsOption = Annotated[Ends | None, typer.Option(help="Make it full-integer, with inputs and outputs of this type.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object, for an error too.")]


DEFAULT_BACKENDS = ("cpu", "reference")


def parse_shapes(texts: Sequence[str] | None, option: str = "--shape") -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts or ():
        match = re.fullmatch(r"(.+)=((?: *[0-9]{1,18} *,)* *[0-9]{1,18} *)?", text)
        if match is None:
            raise error(
                f"{option} takes an input's name and whole numbers, but got {text!r}",
                f"write it as in {option} image=1,3,224,224",
            )
        name, sizes = match.groups()
        if name in shapes:
            raise error(f"{option} is given twice for {name!r}", "give one shape for each input")
        shapes[name] = tuple(map(int, sizes.split(","))) if sizes else ()
    return shapes


def compile_model(
    model: Model, backends: Sequence[str] | None, threads: int | None, shapes: Mapping[str, tuple[int, ...]]
) -> Session:
    """Options that were left out are not passed on, so the defaults are the API's."""
    from dunnock.api.model import with_matrices

    options: dict[str, Any] = {"backends": backends or None, "threads": threads, "shapes": shapes or None}
    return with_matrices(model).compile(**{name: value for name, value in options.items() if value is not None})
