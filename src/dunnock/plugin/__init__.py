"""For the authors of back ends. The names in `__all__` are public; docs/backends.md is the guide."""

from __future__ import annotations

from dunnock.backends.plugins import Node, Plugin
from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.ir.errors import error
from dunnock.runtime.placement import Placement

__all__ = ["Node", "Plugin", "case_names", "check_case"]


def case_names() -> list[str]:
    """The table of cases that our own back ends pass. It grows from release to release."""
    from dunnock.plugin.cases import ALL_CASES

    return list(ALL_CASES)


def check_case(name: str, backend: str) -> Placement:
    """Raises an `AssertionError` unless the results agree with NumPy's. What `backend` refuses runs on "reference"."""
    from dunnock.plugin.cases import ALL_CASES, harness

    if name not in ALL_CASES:
        raise error(f"there is no case {name!r}", "take the names from case_names()")
    options = Options(threads=2)
    return harness.check(
        name, ALL_CASES[name], [*create_backends([backend], options), *create_backends(["reference"], options)]
    )
