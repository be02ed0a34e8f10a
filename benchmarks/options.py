"""The command-line options that every benchmark takes."""

from __future__ import annotations

import argparse
import sys

from benchmarks.models import NAMES, why_unavailable


def common_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", type=_model_name, help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--backend", default="cpu", help="the one back end that Dunnock may use (default: cpu)")
    parser.add_argument("--batch", type=positive, default=1)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def _model_name(text: str) -> str:
    if text not in NAMES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(NAMES)}")
    return text


def chosen_models(options: argparse.Namespace) -> list[str]:
    """The models asked for, less those that cannot run here. Says which those are."""
    chosen = []
    for name in options.models or NAMES:
        if reason := why_unavailable(name, options.batch):
            print(f"Leaving out {name}: {reason}.", file=sys.stderr)
        else:
            chosen.append(name)
    return chosen
