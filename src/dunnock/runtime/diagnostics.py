"""Looks inside a session, for profiles, tests and benchmarks."""

from __future__ import annotations

from dunnock.runtime.program import Watcher
from dunnock.runtime.session import Session
from dunnock.runtime.static_execution import StaticExecution


def largest_live_bytes(session: Session) -> int:
    """The most bytes of activations alive at one step. A tensor that overwrites another counts once."""
    assert isinstance(session._engine, StaticExecution)
    return session._engine.declared_plan().layout.largest_live


def watch(session: Session, watcher: Watcher | None) -> None:
    """From now on, `watcher` says what the runs of each plan report."""
    with session._turn:
        session._engine.watch(watcher)
