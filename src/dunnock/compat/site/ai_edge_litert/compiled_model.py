from dunnock.compat.refusals import refusals as _refusals

globals().update(_refusals({"CompiledModel": "use ai_edge_litert.interpreter.Interpreter"}))
