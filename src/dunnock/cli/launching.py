"""Replaces this process with a program that finds us in the place of other runtimes."""

from __future__ import annotations

import os
import re
import shutil
import signal
from itertools import takewhile

from dunnock.compat.stand_ins import with_stand_ins
from dunnock.ir.errors import error

_LONGEST_SHEBANG = 256


def _check_reads_the_environment(path: str, arguments: list[str]) -> None:
    """Python's -I and -E would leave the program on its usual runtime, with no sign of it."""
    words = [path, *arguments]
    if os.access(path, os.R_OK):
        with open(path, "rb") as file:
            if file.read(2) == b"#!":
                words = os.fsdecode(file.readline(_LONGEST_SHEBANG)).split() or words
    flags = takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), words[1:])
    if "python" in os.path.basename(words[0]) and any(re.fullmatch(r"-[a-zA-V]*[IE][a-zA-Z]*", each) for each in flags):
        raise error(
            f"{path!r} runs Python with -I or -E, which hides Dunnock's modules from it",
            "run it as `dunnock exec -- python PROGRAM`, without those flags",
        )


def become(command: list[str]) -> None:
    if (path := shutil.which(command[0])) is None:
        remedy = f"run it as `dunnock exec -- python {command[0]}`" if os.path.isfile(command[0]) else "check its name"
        raise error(f"{command[0]!r} is not a program that can be run", remedy)
    _check_reads_the_environment(path, command[1:])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(path, command, with_stand_ins(os.environ))
    except OSError as failure:
        raise error(f"{path!r} could not be started: {failure.strerror}", "name its interpreter before it") from None
