"""LiteRT's Python interpreter, on Dunnock: `from dunnock.compat.litert import Interpreter`."""

from dunnock.compat.litert.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
