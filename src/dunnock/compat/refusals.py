"""Stands for a name of another runtime that has no meaning here: it can be imported, and raises when it is called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from dunnock.ir.errors import DunnockError, Problem


class Refused(DunnockError, NotImplementedError):
    """Also a RuntimeError, which programs catch in order to carry on without a feature."""


def refusal(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise Refused(Problem(cause=f"Dunnock does not offer {name}", remedy=remedy))

    return refuse


class _RefusedType(type):
    """A class, so that `isinstance` and annotations work."""

    _remedy: str

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        refusal(cls.__name__, cls._remedy)()

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return refusal(f"{cls.__name__}.{name}", cls._remedy)


def refusals(table: Mapping[str, str]) -> dict[str, Any]:
    """`table` has a remedy for each run of names. Those with a capital are classes."""
    return {
        name: _RefusedType(name, (), {"_remedy": remedy}) if name[0].isupper() else refusal(name, remedy)
        for names, remedy in table.items()
        for name in names.split()
    }
