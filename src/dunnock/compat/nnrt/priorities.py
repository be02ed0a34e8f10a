"""Lets the runs of a higher priority go first."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from dunnock.compat.nnrt.enums import Priority, ReturnCode
from dunnock.compat.nnrt.errors import refusal


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed, self._present = threading.Condition(), list[Priority]()

    @contextlib.contextmanager
    def turn(self, priority: Priority, seconds: float | None) -> Iterator[None]:
        with self._changed:
            self._present.append(priority)
        try:
            with self._changed:
                if not self._changed.wait_for(lambda: priority in (Priority.NONE, max(self._present)), seconds):
                    raise refusal(ReturnCode.TIMEOUT, "other runs went first until its time was up", "give it longer")
            yield
        finally:
            with self._changed:
                self._present.remove(priority)
                self._changed.notify_all()


GATE = _Gate()
os.register_at_fork(after_in_child=GATE.reset)
