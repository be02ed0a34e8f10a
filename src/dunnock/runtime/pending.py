"""Runs that go on in the background, and that can be stopped between their steps."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dunnock.backends.protocol import Stop, Stopped
from dunnock.ir.errors import DunnockError, Problem, error


class RunTimeout(DunnockError, TimeoutError):
    def __init__(self, *problems: Problem) -> None:
        TimeoutError.__init__(self, *problems)
        self.problems = problems


class PendingRun(Future[dict[str, Any]]):
    """It stays pending while it runs, since only a pending future can be cancelled."""

    def __init__(self, stop: Stop) -> None:
        super().__init__()
        self._stop, self._changed = stop, threading.Condition()
        self._is_working = self._is_decided = False

    def running(self) -> bool:
        return self._is_working

    def cancel(self) -> bool:
        """When it returns true, the run writes to no array any more."""
        if self._halt():
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def expire(self, seconds: float) -> None:
        if self._halt():
            problem = Problem(cause=f"the run did not end within {seconds:g} s", remedy="give it a longer timeout")
            self.set_exception(RunTimeout(problem))

    def _halt(self) -> bool:
        """Whether the outcome is now the caller's to set. A run that completes meanwhile keeps its result."""
        with self._changed:
            if self._is_working:
                self._stop.word[0] = 1
                self._changed.wait_for(lambda: not self._is_working)
            is_mine, self._is_decided = not self._is_decided, True
        return is_mine

    def work(self, run: Callable[[], dict[str, Any]], turn: threading.Lock) -> None:
        outcome: dict[str, Any] | BaseException
        with turn:
            with self._changed:
                if self._is_decided:
                    return
                self._is_working = True
            try:
                outcome = run()
            except BaseException as failure:
                outcome = failure
            with self._changed:
                self._is_working, self._stop.word[0] = False, 0
                self._is_decided = not isinstance(outcome, Stopped)
                self._changed.notify_all()
        # Outside the turn, since a callback may use the session.
        if not isinstance(outcome, BaseException):
            self.set_result(outcome)
        elif not isinstance(outcome, Stopped):
            self.set_exception(outcome)


class RunQueue:
    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "dunnock")  # Its thread starts with the first run.

    def submit(
        self, run: Callable[[], dict[str, Any]], turn: threading.Lock, stop: Stop, timeout: float | None
    ) -> Future[dict[str, Any]]:
        pending = PendingRun(stop)
        if timeout is not None:
            if not isinstance(timeout, numbers.Real) or not 0 <= timeout <= threading.TIMEOUT_MAX:
                raise error(f"timeout is {timeout!r}", "give a number of seconds, or leave it out")
            timer = threading.Timer(timeout, pending.expire, [timeout])
            timer.daemon = True
            pending.add_done_callback(lambda _: timer.cancel())
            timer.start()
        self._worker.submit(pending.work, run, turn)
        return pending
