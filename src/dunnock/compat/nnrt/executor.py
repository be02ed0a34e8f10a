"""Runs a built compilation."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from dunnock.compat.codes import Failure
from dunnock.compat.nnrt.compilation import Compilation
from dunnock.compat.nnrt.enums import Format, ReturnCode
from dunnock.compat.nnrt.errors import Handle, c_function, coded, forbidden, refusal
from dunnock.compat.nnrt.priorities import GATE
from dunnock.compat.nnrt.tensors import Entry, TensorDesc
from dunnock.ir.counts import is_whole
from dunnock.ir.dims import LARGEST_SYMBOL
from dunnock.ir.errors import DunnockError, Origin, error
from dunnock.ir.types import Array

OnRunDone: TypeAlias = Callable[[Any, ReturnCode, list[Array]], object]


def _at(entries: Sequence[Entry], index: Any, role: str) -> Entry:
    if not is_whole(index) or not 0 <= index < len(entries):
        raise error(f"there is no {role} {index!r}", f"give an index below {len(entries)}")
    return entries[int(index)]


def _check_input(place: int, entry: Entry, array: Any) -> None:
    fits = isinstance(array, np.ndarray | np.generic) and (array.dtype, array.ndim) == (entry.dtype, len(entry.shape))
    if not fits or not all(size > 0 and declared in (-1, size) for size, declared in zip(array.shape, entry.shape)):
        found = f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
        raise error(f"input {place} is {found}", f"give a NumPy array of {entry}")


def _check_output(place: int, entry: Entry, array: Any) -> None:
    if not (isinstance(array, np.ndarray) and array.dtype == entry.dtype and array.flags.carray):
        raise error(f"output {place} is no writable, contiguous array of {entry.dtype}", "make it with np.empty")


class Executor(Handle):
    @c_function
    def __init__(self, compilation: Compilation) -> None:
        if not isinstance(compilation, Compilation):
            raise error(f"{compilation!r} is no Compilation", "give one that is built")
        if compilation._program is None:
            raise forbidden("the compilation is not built", "call build first")
        self._program, self._priority = compilation._program, compilation._priority
        self._shapes = [entry.shape for entry in self._program.outputs]
        self._inputs: list[Any] = [None] * len(self._program.inputs)
        self._outputs: list[Any] = [None] * len(self._program.outputs)
        self._on_done: OnRunDone | None = None
        self._worker = ThreadPoolExecutor(1, "nnrt")

    def destroy(self) -> None:
        if self._is_alive:
            self._worker.shutdown(wait=False)
        self._is_alive = False  # Runs that have begun still need the rest.

    @c_function
    def get_input_count(self) -> int:
        return len(self._program.inputs)

    @c_function
    def get_output_count(self) -> int:
        return len(self._program.outputs)

    @c_function
    def create_input_tensor_desc(self, index: int) -> TensorDesc:
        entry = _at(self._program.inputs, index, "input")
        return TensorDesc(entry.data_type, entry.shape, format=Format.NHWC)

    @c_function
    def create_output_tensor_desc(self, index: int) -> TensorDesc:
        return TensorDesc(
            _at(self._program.outputs, index, "output").data_type, self._shapes[index], format=Format.NHWC
        )

    @c_function
    def get_input_dim_range(self, index: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The least and the largest extents."""
        shape = _at(self._program.inputs, index, "input").shape
        return tuple(map(abs, shape)), tuple(LARGEST_SYMBOL if extent == -1 else extent for extent in shape)

    @c_function
    def get_output_shape(self, index: int) -> tuple[int, ...]:
        """As declared before a run, and as it was after one."""
        return tuple(self.create_output_tensor_desc(index).shape)

    @c_function
    def run_sync(self, inputs: Sequence[Array], outputs: Sequence[Array] | None = None) -> list[Array]:
        """`outputs` need only be large enough. Each result is then the start of its own, in its shape."""
        self._check(inputs, outputs)
        return self._run(inputs, outputs, None)

    @c_function
    def set_on_run_done(self, callback: OnRunDone) -> None:
        """It is given the user's data, a `ReturnCode`, and the outputs, of which a failed run has none."""
        if not callable(callback):
            raise error(f"{callback!r} is no callback", "give a function")
        self._on_done = callback

    @c_function
    def set_on_service_died(self, callback: Callable[[Any], object]) -> None:
        """Models run in this process, which has no service to outlive, so it is never called."""
        if not callable(callback):
            raise error(f"{callback!r} is no callback", "give a function")

    @c_function
    def run_async(
        self, inputs: Sequence[Array], outputs: Sequence[Array] | None, timeout: int, user_data: Any
    ) -> Future[list[Array]]:
        """`timeout` is in milliseconds. Besides calling back, it gives a future of the outputs."""
        self._check(inputs, outputs)
        if user_data is None or not is_whole(timeout) or not 0 <= timeout < 2**31:
            raise error("its user data is None, or its timeout no number of milliseconds", "give both")
        copies, callback, deadline = list(map(np.array, inputs)), self._on_done, time.monotonic() + timeout / 1000

        def work() -> list[Array]:
            code, results = ReturnCode.FAILED, list[Array]()
            try:
                results, code = self._run(copies, outputs, deadline), ReturnCode.SUCCESS
            except Failure as failure:
                code = ReturnCode(failure.code)
                raise
            finally:
                if callback is not None:
                    callback(user_data, code, results)
            return results

        return self._worker.submit(work)

    @c_function
    def set_input(self, index: int, array: Array) -> None:
        _check_input(index, _at(self._program.inputs, index, "input"), array)
        self._inputs[index] = np.array(array)

    @c_function
    def set_output(self, index: int, array: Array) -> None:
        _check_output(index, _at(self._program.outputs, index, "output"), array)
        self._outputs[index] = array

    @c_function
    def run(self) -> list[Array]:
        """On what `set_input` and `set_output` gave."""
        return self.run_sync(self._inputs, self._outputs)

    def _check(self, inputs: Any, outputs: Any) -> None:
        ends = [("inputs", inputs, self._program.inputs, _check_input)]
        ends += [] if outputs is None else [("outputs", outputs, self._program.outputs, _check_output)]
        for role, arrays, entries, check in ends:
            if not isinstance(arrays, list | tuple) or len(arrays) != len(entries):
                raise error(f"the model has {len(entries)} {role}", "give a list of that many arrays")
            for place, (entry, array) in enumerate(zip(entries, arrays)):
                check(place, entry, array)

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array] | None, deadline: float | None) -> list[Array]:
        def left() -> float | None:
            return None if deadline is None else max(deadline - time.monotonic(), 0)

        with coded(ReturnCode.INVALID_PARAMETER):
            session, feed = self._program.session, dict(zip(self._program.names, inputs))
            with GATE.turn(self._priority, left()):
                try:
                    named = session.run(feed) if deadline is None else session.run_async(feed, timeout=left()).result()
                except DunnockError as failure:
                    if (problem := failure.problems[0]).operator != "ASSERT":
                        raise
                    cause = f"{Origin(str(problem.node), 'ASSERT')} found its condition false"
                    raise refusal(ReturnCode.FAILED, cause, "check the inputs") from None
            results = list(named.values())
            self._shapes = [result.shape for result in results]
            if outputs is None:
                return results
            for place, (array, result) in enumerate(zip(outputs, results)):
                if array.size < result.size:
                    raise error(f"output {place} has the shape {list(result.shape)}", "give an array that holds that")
        views = [array.reshape(-1)[: result.size].reshape(result.shape) for array, result in zip(outputs, results)]
        for view, result in zip(views, results):
            view[...] = result
        return views
