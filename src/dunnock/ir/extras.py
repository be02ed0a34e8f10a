"""Libraries that only one feature needs."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from dunnock.ir.errors import error


def import_extra(module: str, extra: str, feature: str) -> Any:
    try:
        return import_module(module)
    except ImportError as failure:
        package = (failure.name or module).partition(".")[0]
        raise error(f"{feature} needs {package}, which is not installed", f"pip install 'dunnock[{extra}]'") from None
