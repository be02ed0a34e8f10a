"""A model that keeps tensors between runs does so still once it is saved. LiteRT runs the original."""

import json
import pickle

import numpy as np
import onnx
import pytest

import dunnock
from benchmarks.agreement import TOLERANCE, output_error
from dunnock.api.model import module_of
from dunnock.compat import onnxruntime as compatible
from tests.saving.files import open_session, saved_bytes
from tests.tflite_import.cases import CASES
from tests.tflite_import.files import Operator, Subgraph, Tensor, resource, write
from tests.tflite_import.peers import litert_results
from tests.tflite_import.test_control import IF, ROWS, accumulation, call_once, initializer


def running_total():
    x, total = Tensor((3,), name="x"), Tensor((3,), name="total")
    content = write(Subgraph([x], [call_once(1), *accumulation(resource(), x, total)], [total]), initializer())
    return content, [{"x": row} for row in ROWS]


def total_in_a_branch():
    x, condition, result = Tensor((3,), name="x"), Tensor((1,), np.bool_, name="c"), Tensor((3,), name="y")
    first, total, second, negated = (Tensor((3,)) for _ in range(4))
    content = write(
        Subgraph([x, condition], [call_once(3), Operator("IF", [condition, x], [result], IF)], [result]),
        Subgraph([first], accumulation(resource(), first, total), [total]),
        Subgraph([second], [Operator("NEG", [second], [negated])], [negated]),
        initializer(),
    )
    return content, [{"x": row, "c": np.array([holds])} for row, holds in zip(ROWS, (True, False, True, True))]


def lstm():
    case = next(each for each in CASES if (each.operator, each.form) == ("UNIDIRECTIONAL_SEQUENCE_LSTM", "float32"))
    subgraph = case.subgraph()
    content = write(subgraph)
    (info,) = dunnock.load(content).inputs
    return content, [{info.name: subgraph.inputs[0].sample * gain} for gain in (1, -0.5, 0.25)]


MODELS = pytest.mark.parametrize("make", [running_total, total_in_a_branch, lstm])


def assert_runs_agree(results, expected):
    assert [list(outputs) for outputs in results] == [list(outputs) for outputs in expected]
    assert max(map(output_error, results, expected)) <= TOLERANCE


@MODELS
def test_it_loads_again_with_its_state_and_its_own_ends(make, tmp_path):
    content, runs = make()
    expected = litert_results(content, runs)
    model = again = dunnock.load(content)
    for _ in range(2):
        again = pickle.loads(pickle.dumps(dunnock.load(saved_bytes(again, tmp_path))))
        assert (again.inputs, again.outputs) == (model.inputs, model.outputs)
        session = again.compile(backends=["reference"])
        assert_runs_agree([session.run(inputs) for inputs in runs], expected)
        session.reset()
        assert_runs_agree([session.run(runs[0])], expected[:1])
    assert module_of(again).is_whole
    session = again.with_outputs(list(expected[0])).compile(backends=["reference"])
    assert_runs_agree([session.run(inputs) for inputs in runs], expected)


@pytest.mark.parametrize("open_file", [open_session, compatible.InferenceSession])
@MODELS
def test_a_caller_of_onnx_runtime_can_carry_the_state(make, open_file, tmp_path):
    content, runs = make()
    expected = litert_results(content, runs)
    session = open_file(saved_bytes(dunnock.load(content), tmp_path))
    pairs = json.loads(session.get_modelmeta().custom_metadata_map["dunnock.states"])
    assert [arg.name for arg in session.get_inputs()] == list(runs[0])
    assert [arg.name for arg in session.get_outputs()] == [*expected[0], *pairs.values()]
    results, states = [], {}
    for inputs in runs:
        outputs = session.run(None, inputs | states)
        results.append(dict(zip(expected[0], outputs)))
        states = dict(zip(pairs, outputs[len(expected[0]) :]))
    assert_runs_agree(results, expected)
    assert_runs_agree([dict(zip(expected[0], session.run(None, runs[0])))], expected[:1])


def test_changing_a_result_leaves_the_state_that_a_branch_gives(tmp_path):
    content, runs = total_in_a_branch()
    session = dunnock.load(saved_bytes(dunnock.load(content), tmp_path)).compile(backends=["reference"])
    session.run(runs[0])["y"][:] = 99
    assert_runs_agree([session.run(runs[2])], litert_results(content, runs[::2])[1:])


@pytest.mark.parametrize("entry", ["[", "[1]", '{"absent": "total"}', '{"x": "total"}'])
def test_an_entry_that_no_longer_fits_the_file_is_refused(entry, tmp_path):
    file = onnx.load_from_string(saved_bytes(dunnock.load(running_total()[0]), tmp_path))
    onnx.helper.set_model_props(file, {"dunnock.states": entry})
    with pytest.raises(dunnock.DunnockError, match=r"metadata entry 'dunnock\.states'"):
        dunnock.load(file.SerializeToString())
