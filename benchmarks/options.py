"""The command-line options that every benchmark takes."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from benchmarks.models import NAMES, why_unavailable
from benchmarks.published import path_of


def common_parser(description: str | None, names: Sequence[str] = NAMES) -> argparse.ArgumentParser:
    def model_name(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(names)}")
        return text

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "models", nargs="*", type=model_name, default=names, help=f"any of {', '.join(names)} (default: all)"
    )
    parser.add_argument("--backend", default="cpu", help="the one back end that Dunnock may use (default: cpu)")
    parser.add_argument("--batch", type=positive, default=1)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def chosen_models(options: argparse.Namespace) -> list[str]:
    """The models asked for, less those that cannot run here. Says which those are."""
    chosen = []
    for name in options.models:
        if reason := why_unavailable(name, options.batch) or (path_of(name) is None and "its file is absent"):
            print(f"Leaving out {name}: {reason}.", file=sys.stderr)
        else:
            chosen.append(name)
    return chosen
