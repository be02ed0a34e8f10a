"""The doors for programs written against ONNX Runtime and `onnx.backend`. ONNX Runtime itself is the oracle."""

import numpy as np
import onnx
import onnxruntime as real
import pytest

import dunnock
from dunnock.compat import onnx_backend
from dunnock.compat import onnxruntime as ours
from tests.onnx_import.models import floats, from_text, ints

PLAIN = """(float[n, 2] x, int64[?] k, double d) => (float[n, 2] y, int64[?] twice, double e) {
    y = Relu(x) twice = Add(k, k) e = Neg(d)
}"""
STAGED = """(seq(float[2]) items, optional(float[3]) maybe, bool[] any)
=> (seq(float[2]) same, bool has, bool[] other) {
    same = Identity(items) has = OptionalHasElement(maybe) other = Not(any)
}"""
FEEDS = {
    PLAIN: {"x": floats([-1, 2]), "k": ints(1, 2, 3), "d": np.array(0.5)},
    STAGED: {"items": [floats(1, 2), floats(3, 4)], "any": np.array([[True]])},
}
EACH_MODEL = pytest.mark.parametrize("text", FEEDS, ids=["plain", "staged"])


def contents(text):
    model = from_text(text)
    model.producer_name, model.doc_string, model.model_version, model.domain = "loom", "Weaves.", 3, "org.example"
    model.graph.doc_string = "One graph."
    onnx.helper.set_model_props(model, {"character": "a\nb\n字"})
    return model.SerializeToString()


def both(text):
    return [module.InferenceSession(contents(text)) for module in (ours, real)]


@EACH_MODEL
def test_descriptions(text):
    def described(session):
        ends = [(arg.name, arg.type, arg.shape) for arg in (*session.get_inputs(), *session.get_outputs())]
        meta = session.get_modelmeta()
        fields = "custom_metadata_map producer_name domain description version graph_name graph_description"
        return *ends, session.get_providers(), *(getattr(meta, field) for field in fields.split())

    actual, expected = map(described, both(text))
    assert actual == expected


@EACH_MODEL
@pytest.mark.parametrize("places", [None, [], [2, 0], [1, 1]])
def test_outputs_by_name(text, places):
    sessions = both(text)
    names = places and [sessions[1].get_outputs()[place].name for place in places]
    actual, expected = (session.run(names, FEEDS[text]) for session in sessions)
    assert list(map(type, actual)) == list(map(type, expected))
    for pair in zip(actual, expected):
        np.testing.assert_array_equal(*pair, strict=True)


def test_dimensions_of_one_name_may_differ():
    sessions = both("(float[n, 2] a, float[n, 2] b) => (float[] y) { c = Transpose(b) y = MatMul(a, c) }")
    for rows in (3, 1, 2):
        feed = {"a": floats([1, 2]), "b": floats(*[[3, row] for row in range(rows)])}
        np.testing.assert_array_equal(*(session.run(None, feed)[0] for session in sessions), strict=True)


def test_lists_stand_for_tensors():
    actual, expected = (session.run(None, FEEDS[PLAIN] | {"x": [[1, -2.5]], "k": [4]}) for session in both(PLAIN))
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize(
    ("names", "change"),
    [
        (["z"], {}),
        (None, {"z": ints(1)}),
        (None, {"x": ints([1, 2])}),
        (None, {"x": floats(1, 2)}),
        (None, {"x": [["a"]]}),
    ],
)
def test_what_one_refuses_so_does_the_other(names, change):
    ours_session, real_session = both(PLAIN)
    with pytest.raises(Exception, match=r"(?i)invalid|could not"):
        real_session.run(names, FEEDS[PLAIN] | change)
    with pytest.raises(dunnock.DunnockError, match=r"'[xz]'"):
        ours_session.run(names, FEEDS[PLAIN] | change)


@pytest.mark.parametrize("module", [ours, real], ids=["ours", "real"])
def test_a_typical_program(module, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(contents(PLAIN))
    options = module.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    assert module.get_device() == "CPU" and "CPUExecutionProvider" in module.get_available_providers()
    for source in (path, str(path)):
        session = module.InferenceSession(source, sess_options=options, providers=providers)
        assert session.get_session_options().intra_op_num_threads == 1
        assert session.run(output_names=["y"], input_feed=FEEDS[PLAIN])[0].tolist() == [[0, 2]]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = module.InferenceSession(path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode"])
def test_enumerations(name):
    assert {key: int(member) for key, member in getattr(real, name).__members__.items()} == getattr(
        ours, name
    ).__members__


def test_the_backend_takes_a_list_a_dict_or_one_array():
    prepared = onnx_backend.prepare(from_text(PLAIN), backends=["cpu"], rtol=1e-3)
    for inputs in (FEEDS[PLAIN], list(FEEDS[PLAIN].values())):
        outputs = prepared.run(inputs)
        assert outputs[1].tolist() == outputs["twice"].tolist() == [2, 4, 6]
    negation = from_text("(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert onnx_backend.run_model(negation, floats(1, 2))[0].tolist() == [-1, -2]


def test_the_backend_refuses_other_devices_and_extra_inputs():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:0")
    with pytest.raises(dunnock.DunnockError, match="'CUDA'"):
        onnx_backend.prepare(from_text(PLAIN), "CUDA")
    with pytest.raises(dunnock.DunnockError, match="4 inputs"):
        onnx_backend.run_model(from_text(PLAIN), [*FEEDS[PLAIN].values(), ints(1)])
