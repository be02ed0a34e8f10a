"""Markdown tables, printed a row at a time, and the line that says where they were measured."""

from __future__ import annotations

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{4 if seconds < 1e-3 else 2}f}"


def print_setting(setting: str, *packages: str) -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in ("dunnock", "llvmlite", *packages))
    print(f"{_cpu_name()}, {os.cpu_count()} logical cores; Python {platform.python_version()}, {versions}.")
    print(f"{setting}\n")


def _cpu_name() -> str:
    source = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", source.read_text(), re.MULTILINE)) if source.exists() else {}
    if {"model name", "cpu family", "model"} <= fields.keys():
        # A virtual machine often hides the product's name, but not these numbers.
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()
