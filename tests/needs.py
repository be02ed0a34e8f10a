"""Programs and packages that only some tests need. In CI, to lack one is a failure."""

import os
import shutil
from importlib.util import find_spec

import pytest


def are_tools_required():
    return os.environ.get("DUNNOCK_TEST_TOOLS") == "required"


def needs(*names):
    if absent := [name for name in names if shutil.which(name) is None and find_spec(name) is None]:
        (pytest.fail if are_tools_required() else pytest.skip)(f"{absent[0]} is absent")
