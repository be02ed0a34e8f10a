"""Facts about a session's plan, for tests and benchmarks."""

from __future__ import annotations

from dunnock.runtime.session import Session
from dunnock.runtime.whole import WholeEngine


def largest_live_bytes(session: Session) -> int:
    """The most bytes of activations alive at one step. A tensor that overwrites another counts once."""
    assert isinstance(session._engine, WholeEngine)
    return session._engine.declared_plan().layout.largest_live
