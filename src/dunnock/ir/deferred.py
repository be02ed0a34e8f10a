"""A value that a pickle carries along unopened, so that its classes are imported only if it is used."""

from __future__ import annotations

import pickle
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Deferred(Generic[T]):
    _pickled: bytes | None = None

    def __init__(self, value: T) -> None:
        self._value = value

    def get(self) -> T:
        if self._pickled is not None:
            self._value, self._pickled = pickle.loads(self._pickled), None
        return self._value

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled or pickle.dumps(self._value)}
