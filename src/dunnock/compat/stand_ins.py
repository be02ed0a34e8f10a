"""Puts our modules in the place of other runtimes', for a whole program. They are in the folder `site`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder

FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_TOOLS = {
    "onnxruntime": ("datasets", "quantization", "tools", "transformers"),
    "ai_edge_litert": ("schema_py_generated", "tools"),
}
"""Parts that work on files, and run no model by themselves."""


def with_stand_ins(environment: Mapping[str, str]) -> dict[str, str]:
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, [FOLDER, environment.get("PYTHONPATH")]))}


class InstalledTools:
    """An import hook that leaves a program the tools of the real package, if it has that."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, part = name.partition(".")
        if part not in _TOOLS.get(package, ()):
            return None
        return PathFinder.find_spec(name, [os.path.join(each, package) for each in sys.path if each != FOLDER])

    @classmethod
    def install(cls) -> None:
        if cls not in sys.meta_path:
            sys.meta_path.insert(0, cls)
