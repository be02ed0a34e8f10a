"""ONNX Runtime's exceptions. Each is a `DunnockError` too."""

from __future__ import annotations

from dunnock.ir.errors import DunnockError, Problem


class Fail(DunnockError):
    pass


class InvalidArgument(DunnockError):
    pass


class InvalidGraph(DunnockError):
    pass


class InvalidProtobuf(DunnockError):
    pass


class NoSuchFile(DunnockError):
    pass


class NotImplemented(DunnockError):
    pass


class RuntimeException(DunnockError):
    pass


_NEVER_RAISED = "DeviceReset EPFail EngineError ModelLoadCanceled ModelLoaded ModelRequiresCompilation NoModel NotFound"
EXCEPTIONS: dict[str, type] = {
    **{name: type(name, (DunnockError,), {"__module__": __name__}) for name in _NEVER_RAISED.split()},
    **{
        kind.__name__: kind
        for kind in (Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, NotImplemented, RuntimeException)
    },
}


# ONNX Runtime chooses among these by the operator, so a program may expect any of them.
class ModelRefused(Fail, InvalidGraph, NotImplemented):
    pass


class RunFailed(Fail, InvalidArgument, RuntimeException):
    pass


class UnreadableModel(Fail, InvalidProtobuf):
    pass


class BadCall(InvalidArgument, ValueError, RuntimeError):
    """Where ONNX Runtime's Python side checks first, and raises a built-in exception."""


def bad_call(cause: str, remedy: str) -> BadCall:
    return BadCall(Problem(cause=cause, remedy=remedy))


def is_of_a_node(failure: DunnockError) -> bool:
    return any(problem.node is not None for problem in failure.problems)
