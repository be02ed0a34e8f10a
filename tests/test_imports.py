"""No module imports itself by way of others, even from inside a function."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import dunnock

ROOT = Path(dunnock.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_there_is_no_import_cycle():
    imports = {name: MODULES.keys() & imported_by(path) for name, path in MODULES.items()}
    assert "dunnock.ir.values" in imports["dunnock.ir.graph"]
    TopologicalSorter(imports).prepare()  # Its error lists the cycle.
