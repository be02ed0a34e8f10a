"""Shows how far a long job has come, on standard error."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from types import TracebackType
from typing import TypeVar

T = TypeVar("T")


class ProgressBar:
    """A bar in a terminal, and a line for each finished epoch. `shown=None` shows them only in a terminal."""

    def __init__(self, shown: bool | None) -> None:
        from rich import progress  # Only those who wait pay for the import.
        from rich.console import Console

        self._console, self._title = Console(stderr=True, highlight=False, markup=False), ""
        self._is_shown = self._console.is_terminal if shown is None else shown
        self._is_silent = shown is False
        counts = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
        self._bar = progress.Progress(
            "{task.description}",
            *counts,
            "{task.fields[status]}",
            console=self._console,
            transient=True,
            disable=not (self._is_shown and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=None, status="")

    def __enter__(self) -> ProgressBar:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, failure: BaseException | None, trace: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def announce(self, line: str) -> None:
        """Even outside a terminal, since a log is where this is looked for."""
        if not self._is_silent:
            self._console.print(line, soft_wrap=True, emoji=False)

    def start(self, title: str, total: int | None, done: int) -> None:
        self._title = title
        self._bar.remove_task(self._task)  # A task that is reset keeps its old total.
        self._task = self._bar.add_task(title, total=total, completed=done, status="")

    def advance(self, count: int, status: str) -> None:
        self._bar.update(self._task, advance=count, status=status)

    def counting(self, title: str, items: Iterable[T]) -> Iterator[T]:
        self.start(title, len(items) if isinstance(items, Sized) else None, 0)
        for item in items:
            yield item
            self.advance(1, "")

    def finish(self, summary: str) -> None:
        if self._is_shown:
            self._console.print(f"{self._title}: {summary}")
