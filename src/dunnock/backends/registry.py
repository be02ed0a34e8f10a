"""Back ends by name."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial

from dunnock.backends.cores import usable_cores
from dunnock.backends.protocol import Backend, Options, Program
from dunnock.backends.reference import ReferenceBackend
from dunnock.ir.errors import DunnockError, error, quoted
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value


def _cpu(options: Options) -> Backend:
    from dunnock.backends.cpu.backend import CpuBackend  # LLVM costs 40 MB, so only its users import it.

    return CpuBackend(options)


def _opencl(options: Options, name: str = "opencl") -> Backend:
    try:
        import pyopencl  # noqa: F401
    except ImportError as failure:
        raise error(f"pyopencl cannot be imported ({failure})", "pip install 'dunnock[opencl]'") from None
    from dunnock.backends.opencl.backend import OpenclBackend

    return OpenclBackend(name, options)


_FACTORIES: dict[str, Callable[[Options], Backend]] = {"cpu": _cpu, "reference": ReferenceBackend, "opencl": _opencl}


def _factories(*, with_plugins: bool) -> dict[str, Callable[[Options], Backend]]:
    if not with_plugins:  # Reading the metadata of every installed package takes tens of milliseconds.
        return _FACTORIES
    from dunnock.backends.plugins import installed_plugins

    return _FACTORIES | {name: factory for name, factory in installed_plugins().items() if name not in _FACTORIES}


class _Unavailable:
    """Stands for a back end that could not start, so that the placement says why it has no nodes."""

    def __init__(self, name: str, reason: str) -> None:
        self.name, self._reason = name, reason

    def refusal(self, node: Value) -> str:
        return self._reason

    def compile(self, graph: Graph) -> Program:
        raise AssertionError("it accepts no node")

    def devices(self) -> list[dict[str, str | int]]:
        return [{"name": "none", "reason": self._reason}]


def create_backends(names: Sequence[str], options: Options) -> list[Backend]:
    """One that cannot start is passed over with a warning, unless it is the last."""
    is_list = isinstance(names, Sequence) and not isinstance(names, str) and all(isinstance(n, str) for n in names)
    chosen = {name: partial(_opencl, name=name) for name in (names if is_list else ()) if name.startswith("opencl:")}
    factories = _factories(with_plugins=not (is_list and names and set(names) <= {*_FACTORIES, *chosen})) | chosen
    remedy = f"give a list of one or more of {quoted(factories)}, such as backends=['cpu', 'reference']"
    if not is_list or not names:
        raise error(f"backends must be a list of names, but is {names!r}", remedy)
    if unknown := [name for name in names if name not in factories]:
        raise error(f"there is no back end called {quoted(unknown)}", remedy)
    *earlier, last = dict.fromkeys(names)
    backends = [_started(name, factories[name], options) for name in earlier]
    for backend in backends:
        if isinstance(backend, _Unavailable):
            warnings.warn(f"going on without the {backend.name!r} back end: {backend._reason}", stacklevel=4)
    return [*backends, factories[last](options)]


def _started(name: str, factory: Callable[[Options], Backend], options: Options) -> Backend:
    try:
        return factory(options)
    except DunnockError as failure:
        if name == "cpu":  # It needs no driver, so the fault is in a setting, which NumPy's pace would only hide.
            raise
        return _Unavailable(name, "; ".join(f"{each.cause} (to fix: {each.remedy})" for each in failure.problems))


def describe_devices() -> list[dict[str, str | int]]:
    options = Options(threads=usable_cores())
    backends = [_started(name, factory, options) for name, factory in _factories(with_plugins=True).items()]
    return [{"backend": backend.name, **device} for backend in backends for device in backend.devices()]
