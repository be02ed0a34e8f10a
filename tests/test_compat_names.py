"""Every public name of ONNX Runtime and of LiteRT's interpreter works, is accepted, or is refused."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import onnxruntime
import pytest
from ai_edge_litert import interpreter

from dunnock import DunnockError
from dunnock.compat import litert
from dunnock.compat import onnxruntime as ours
from dunnock.compat.ort import refused

MANUAL = (Path(__file__).parents[1] / "docs" / "porting.md").read_text()
STATE = "onnxruntime.capi.onnxruntime_pybind11_state"
MODULES = {
    "onnxruntime": (onnxruntime, ours),
    "capi": (import_module(STATE), import_module(f"dunnock.compat.{STATE}")),
    "litert": (interpreter, litert),
}
ENUMS = [name for name in ours.__all__ if hasattr(getattr(onnxruntime, name), "__members__")]


def public(thing):
    """Less what a module merely imports for its own use."""

    def is_imported(value):
        return isinstance(value, ModuleType) and not value.__name__.startswith("onnxruntime.")

    hidden = ("name", "value") if hasattr(thing, "__members__") else ()
    return {n for n in dir(thing) if n[0] != "_" and n not in hidden and not is_imported(getattr(thing, n, None))}


def is_refusal(value):
    return "compat.refusals" in (type(value).__module__ + str(getattr(value, "__module__", "")))


@pytest.mark.parametrize("module", MODULES)
def test_no_name_is_missing(module):
    real, own = MODULES[module]
    # Other tests import its tools, which adds their names.
    tools = {name for name in public(real) if f"onnxruntime.{name}" in sys.modules and name != "capi"}
    assert not {name for name in public(real) - tools if not hasattr(own, name)}


@pytest.mark.parametrize("module", ["onnxruntime", "litert"])
def test_no_member_of_a_class_is_missing(module):
    real, own = MODULES[module]
    made = {"SessionOptions": ours.SessionOptions(), "RunOptions": ours.RunOptions()}
    missing = []
    for name in (name for name in public(real) if isinstance(getattr(real, name), type)):
        kind = made.get(name, getattr(own, name))
        known = {*dir(kind), *getattr(kind, "__annotations__", ()), "experimental_compress_quantization_zero_points"}
        missing += [f"{name}.{n}" for n in public(getattr(real, name)) if n not in known and not hasattr(kind, n)]
    assert not missing


def test_we_add_no_name():
    assert public(ours) - {"backend", "datasets", "quantization", "transformers"} <= set(dir(onnxruntime))
    assert not hasattr(ours, "TrainingSession") and not hasattr(ours.InferenceSession, "predict")


@pytest.mark.parametrize("name", ENUMS)
def test_enumerations(name):
    real, own = ({key: int(x) for key, x in getattr(each, name).__members__.items()} for each in (onnxruntime, ours))
    assert own == real


def test_refused_names_are_listed_and_raise():
    classes = (
        ours.InferenceSession,
        ours.SessionOptions,
        ours.RunOptions,
        ours.IOBinding,
        ours.OrtValue,
        ours.OrtMemoryInfo,
    )
    members = {
        name: getattr(kind, name) for kind in classes for name in public(kind) if is_refusal(getattr(kind, name))
    }
    assert "register_custom_ops_library" in members
    for name, refusal in (members | refused.AT_THE_TOP | refused.IN_CAPI).items():
        assert f"`{name}`" in MANUAL
        with pytest.raises(DunnockError, match="does not offer"):
            refusal()
    with pytest.raises(DunnockError, match="dense"):
        ours.SparseTensor.sparse_coo_from_numpy()
