import re
from pathlib import Path

from dunnock.formats.tflite.converters import BUILTINS
from tests.tflite_import.test_operators import NEED_SEVERAL_OPERATORS

PAGE = (Path(__file__).parents[2] / "docs" / "tflite.md").read_text()


def operators_under(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"`([A-Z][A-Z0-9_]+)`", section)


def test_the_page_lists_exactly_the_operators_that_open():
    assert sorted(operators_under("Supported operators")) == sorted(BUILTINS)
    assert not set(operators_under("Not supported")) & set(BUILTINS)
    assert f"{len(BUILTINS)} builtins, and" in PAGE
    assert f"{len(BUILTINS) - len(NEED_SEVERAL_OPERATORS)} builtins are each tested alone" in PAGE
