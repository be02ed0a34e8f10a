"""Collecting all that is wrong with a file, so that one error can list it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dunnock.ir.errors import DunnockError, Origin, Problem, error


def unsupported(subject: str, remedy: str = "export the model without it") -> DunnockError:
    return error(f"{subject} is not supported", remedy)


@contextmanager
def gathering(problems: list[Problem], origin: Origin | None = None) -> Iterator[None]:
    """Add a failure's problems to the list, and carry on."""
    try:
        yield
    except DunnockError as failure:
        problems.extend(problem.at(origin) for problem in failure.problems)


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Word the failures of reading a model's file."""
    subject = repr(str(path))
    try:
        if path.is_dir():
            raise error(f"{subject} is a directory", "give the path of the .onnx or .tflite file inside it")
        yield
    except FileNotFoundError:
        raise error(f"the file {subject} does not exist", "check the path") from None
    except OSError as failure:
        raise error(f"{subject} cannot be read ({failure.strerror})", "check the path and permissions") from None
