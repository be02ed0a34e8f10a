"""Each script runs under LiteRT's import and under ours, and must give equal results."""

import ai_edge_litert.interpreter
import numpy as np
import pytest

import dunnock
import dunnock.compat.litert
from tests.tflite_import.cases import CASES
from tests.tflite_import.files import Operator, Subgraph, Tensor, options, resource, weight, write
from tests.tflite_import.test_control import accumulation, call_once, handle, initializer
from tests.tflite_import.test_files import WEIGHTS, X, dense_layer, signed_file


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)
    else:
        assert ours == theirs


def case_file(name: str) -> tuple[bytes, np.ndarray]:
    subgraph = next(case for case in CASES if str(case) == name).subgraph()
    return write(subgraph), subgraph.inputs[0].sample


def run_once(interpreter, x):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def describe(litert, folder):
    interpreter = litert.Interpreter(model_content=case_file("CONV_2D-int8-0")[0])
    interpreter.allocate_tensors()
    yield interpreter.get_tensor_details()[:4]  # LiteRT lists its own temporaries after these.
    yield interpreter.get_tensor(1)


def run_from_a_path(litert, folder):
    content, image = case_file("MAX_POOL_2D-int8-0")
    (path := folder / "model.tflite").write_bytes(content)
    interpreter = litert.Interpreter(model_path=str(path), num_threads=2)
    yield interpreter.get_input_details()
    interpreter.allocate_tensors()
    yield interpreter.get_output_details()
    yield run_once(interpreter, image)
    interpreter.tensor(interpreter.get_input_details()[0]["index"])()[0] = 7
    interpreter.invoke()
    yield interpreter.tensor(interpreter.get_output_details()[0]["index"])().copy()


def resize(litert, folder):
    content, image = case_file("AVERAGE_POOL_2D-float32-0")
    fixed, free = (litert.Interpreter(model_content=file) for file in (content, write(dense_layer(weight(WEIGHTS)))))
    for interpreter, x in ((fixed, image[:1, :5]), (fixed, image), (free, WEIGHTS), (free, X), (free, X.reshape(2, 2))):
        interpreter.resize_tensor_input(0, x.shape)
        interpreter.allocate_tensors()
        yield interpreter.get_input_details(), interpreter.get_output_details(), run_once(interpreter, x)


def stream(litert, folder):
    content, x = case_file("UNIDIRECTIONAL_SEQUENCE_LSTM-float32-0")
    interpreter = litert.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    yield run_once(interpreter, x), run_once(interpreter, x)
    interpreter.allocate_tensors()
    yield run_once(interpreter, x)
    interpreter.reset_all_variables()
    yield run_once(interpreter, x)


def use_signatures(litert, folder):
    interpreter = litert.Interpreter(model_content=signed_file())
    yield interpreter.get_signature_list()
    combine = interpreter.get_signature_runner("combine")
    yield combine(left=WEIGHTS[0], right=WEIGHTS[2])
    yield combine.get_input_details(), combine.get_output_details()
    yield interpreter.get_signature_runner("project")(features=WEIGHTS)


def share_a_variable(litert, folder):
    x, total, unused, value, variable = *(Tensor((3,)) for _ in range(4)), resource()
    content = write(
        Subgraph([x], [call_once(2), *accumulation(resource(), x, total)], [total]),
        Subgraph([unused], [call_once(2), handle(variable), Operator("READ_VARIABLE", [variable], [value])], [value]),
        initializer(),
        signatures={"add": (0, {"x": x}, {"total": total}), "read": (1, {"x": unused}, {"value": value})},
    )
    interpreter, ones = litert.Interpreter(model_content=content), np.ones(3, np.float32)
    add, read = map(interpreter.get_signature_runner, ("add", "read"))
    yield add(x=ones), read(x=ones), add(x=ones)
    interpreter.reset_all_variables()
    yield read(x=ones)


def look_inside(litert, folder):
    x, inner, y = Tensor((1, 4)), Tensor((1, 4)), Tensor((1, 4))
    operators = [Operator("TANH", [x], [inner]), Operator("MUL", [inner, x], [y], options("Mul"))]
    interpreter = litert.Interpreter(
        model_content=write(Subgraph([x], operators, [y])),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    yield run_once(interpreter, X), interpreter.get_tensor(1)


@pytest.mark.parametrize(
    "script", [describe, run_from_a_path, resize, stream, use_signatures, share_a_variable, look_inside]
)
def test_one_script_under_both_imports(script, tmp_path):
    assert_same(*(list(script(module, tmp_path)) for module in (dunnock.compat.litert, ai_edge_litert.interpreter)))


def opened(litert, *, allocated=True):
    interpreter = litert.Interpreter(model_content=signed_file())
    if allocated:
        interpreter.allocate_tensors()
    return interpreter


def allocate_custom_operator(litert):
    x, y = Tensor((1,)), Tensor((1,))
    litert.Interpreter(model_content=write(Subgraph([x], [Operator("Mine", [x], [y])], [y]))).allocate_tensors()


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda litert: litert.Interpreter(), ValueError),
        (lambda litert: litert.Interpreter(model_path="absent.tflite"), ValueError),
        (lambda litert: litert.Interpreter(model_content=b"these are only words"), ValueError),
        (lambda litert: litert.Interpreter(model_content=signed_file(), num_threads=0), ValueError),
        (lambda litert: opened(litert, allocated=False).invoke(), RuntimeError),
        (lambda litert: opened(litert, allocated=False).set_tensor(0, X), ValueError),
        (lambda litert: opened(litert).set_tensor(0, X.astype(np.float64)), ValueError),
        (lambda litert: opened(litert).set_tensor(0, WEIGHTS), ValueError),
        (lambda litert: opened(litert).get_tensor(99), ValueError),
        (lambda litert: opened(litert).resize_tensor_input(0, (1, 8), strict=True), RuntimeError),
        (lambda litert: opened(litert).get_signature_runner(), ValueError),
        (lambda litert: opened(litert).get_signature_runner("other"), ValueError),
        (lambda litert: opened(litert).get_signature_runner("project")(other=X), ValueError),
        (allocate_custom_operator, RuntimeError),
    ],
)
def test_a_mistake_raises_litert_s_kind_of_error(mistake, kind):
    with pytest.raises(kind):
        mistake(ai_edge_litert.interpreter)
    with pytest.raises(kind) as raised:
        mistake(dunnock.compat.litert)
    assert isinstance(raised.value, dunnock.DunnockError)


def test_delegates_are_refused():
    with pytest.raises(ValueError, match="takes no delegates"):
        dunnock.compat.litert.load_delegate("libedgetpu.so.1")
