import pytest
from onnx import defs

from dunnock.formats.onnx.converters import CONVERTERS
from dunnock.formats.onnx.opsets import OPSETS
from tests.onnx_import.test_conformance import PASSING, TOTAL
from tests.operators_page import PAGE, current_page


@pytest.mark.slow
def test_the_tables_are_current():
    assert PAGE.read_text() == current_page(), "run `python -m tests.operators_page`"


def test_the_page_states_what_is_so():
    assert {schema.name for schema in defs.get_all_schemas_with_history() if not schema.domain} <= set(CONVERTERS)
    assert f"opsets {OPSETS[0]} to {OPSETS[-1]}" in PAGE.read_text()
    assert f"{PASSING:,} of the {TOTAL:,}" in PAGE.read_text()
