"""Reports the nodes that the preferred back end did not take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dunnock.cli.printing import print_line

if TYPE_CHECKING:
    from dunnock import Session

FALLBACK_FIELDS = ("node", "operator", "backend", "reason")


def describe_fallbacks(session: Session) -> list[dict[str, Any]]:
    return [{field: getattr(fallback, field) for field in FALLBACK_FIELDS} for fallback in session.fallbacks]


def mention_fallbacks(fallbacks: Sequence[Mapping[str, Any]]) -> None:
    if fallbacks:
        print_line(f"Nodes that fell back to another back end: {len(fallbacks)}. `dunnock inspect` says which and why.")
