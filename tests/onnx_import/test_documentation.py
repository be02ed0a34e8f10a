import re
from pathlib import Path

from dunnock.formats.onnx.converters import CONVERTERS
from dunnock.formats.onnx.importer import OPSETS
from tests.onnx_import.test_conformance import LIMITS

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()


def operators_under(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"`([A-Z][A-Za-z0-9]+)`", section)


def test_the_page_lists_exactly_the_operators_that_open():
    assert sorted(operators_under("Supported operators")) == sorted(CONVERTERS)
    assert not set(operators_under("Not supported")) & set(CONVERTERS)
    assert set(LIMITS) <= set(operators_under("Limits"))
    assert f"opsets {OPSETS[0]} to {OPSETS[-1]}" in PAGE
