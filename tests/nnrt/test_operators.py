"""All 108 operators: their results, and the faults of their operands and parameters."""

import json
from pathlib import Path

import numpy as np
import pytest

from dunnock.compat import nnrt
from dunnock.compat.nnrt import OperationType, TensorType
from dunnock.compat.nnrt.table import REQUIRED, TABLE
from tests.builder import oracles
from tests.nnrt.cases import CASES, IMAGE, expected_of
from tests.nnrt.models import Fixed, add, add_parameter, executor_of, finished, outcome, parameter_arrays

INVALID, FORBIDDEN = 2, 4
SPEC = Path(__file__).parents[3] / "shared" / "specs" / "nnrt-operators.json"
FIRST_CASES = {name: rest for name, *rest in reversed(CASES)}


@pytest.mark.parametrize(("name", "parameters", "inputs", "meaning"), CASES, ids=[case[0] for case in CASES])
def test_an_operator_agrees_with_its_meaning(name, parameters, inputs, meaning):
    expected = expected_of(inputs, meaning)
    model = finished(name, parameters, inputs, expected)
    assert model.get_available_operations(0) == [True]
    found = executor_of(model).run_sync([each for each in inputs if not isinstance(each, Fixed)])
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        oracles.assert_close(ours, theirs)


WITH_SETTINGS = [case for case in CASES if any(isinstance(x, Fixed) and x.data.dtype.kind == "i" for x in case[2])]
WITH_SETTINGS = [case for case in WITH_SETTINGS if case[0] != "CAST"]  # Its type must be in the model.


@pytest.mark.parametrize(("name", "parameters", "inputs", "meaning"), WITH_SETTINGS, ids=[c[0] for c in WITH_SETTINGS])
def test_its_settings_may_be_inputs(name, parameters, inputs, meaning):
    expected = expected_of(inputs, meaning)
    arrays = [np.asarray(each.data if isinstance(each, Fixed) else each) for each in inputs]
    for ours, theirs in zip(executor_of(finished(name, parameters, arrays, expected)).run_sync(arrays), expected):
        oracles.assert_close(ours, theirs)


@pytest.mark.skipif(not SPEC.exists(), reason="../shared/specs is absent")
def test_the_table_is_the_specification_s():
    for each in json.loads(SPEC.read_text())["operators"]:
        assert OperationType(each["id"]).name == each["name"]
        for ours, theirs in zip(TABLE[each["id"]].parameters.values(), each["params"], strict=True):
            assert (ours.tag, ours.data_type.name.lower()) == (theirs["tag_value"], theirs["dtype"])
            assert (ours.default is REQUIRED) == theirs["required"]
            assert theirs["required"] or theirs["shape"] or ours.default == theirs["default"]


@pytest.mark.parametrize("type", OperationType, ids=lambda type: type.name)
def test_every_kind_of_fault_is_refused(type):
    (parameters, arrays, meaning), row, model = FIRST_CASES[type.name], TABLE[type], nnrt.Model()
    inputs, outputs = ([add(model, each) for each in end] for end in (arrays, expected_of(arrays, meaning)))
    sound = [add_parameter(model, *each) for each in parameter_arrays(type.name, parameters).items()]
    foreign = TensorType.CONCAT_AXIS if type != OperationType.CONCAT else TensorType.STACK_AXIS
    faults = [
        (sound, inputs[: row.inputs[0] - 1], outputs, "inputs"),
        (sound, inputs, outputs[: row.outputs[0] - 1], "outputs"),
        (sound, inputs * 201, outputs, "inputs"),
        (sound, [9999, *inputs[1:]], outputs, "no tensor 9999"),
        (sound, inputs, [-1, *outputs[1:]], "no tensor -1"),
        ([9999], inputs, outputs, "no tensor 9999"),
        (sound, inputs, [inputs[0], *outputs[1:]], "both an input and an output"),
        (
            [stray := add_parameter(model, foreign, np.int64(0))],
            inputs,
            outputs,
            "tag" if row.parameters else "at most",
        ),
        (sound, [stray, *inputs[1:]], outputs, "is a parameter"),
    ]
    for each in row.parameters.values():
        good = np.zeros(() if each.count == 1 else each.count or 1, each.data_type.name.lower())
        wrong = [(good.astype(np.float64), True, "has the type"), (good, False, "has no data")]
        wrong += [(np.resize(good, each.count + 1), True, "length|has the type")] if each.count else []
        wrong += [(good + each.most + 1, True, "a value from 0")] if each.most is not None else []
        faults += [([add_parameter(model, each.tag, data, has)], inputs, outputs, text) for data, has, text in wrong]
    for *lists, text in faults:
        code, message = outcome(model.add_operation, type, *lists)
        assert code == INVALID and any(part in message for part in text.split("|")), (lists, message)
    model.add_operation(type, sound, inputs, outputs)
    model.specify_inputs_and_outputs(inputs, outputs)
    model.finish()
    assert outcome(model.add_operation, type, sound, inputs, outputs)[0] == FORBIDDEN


BASELINE = {
    TensorType.MAX_POOL_KERNEL_SIZE: np.int64([1, 1]),
    TensorType.MAX_POOL_STRIDE: np.int64([1, 1]),
    TensorType.MAX_POOL_PAD: np.int64([0, 0, 0, 0]),
    TensorType.MAX_POOL_ACTIVATION_TYPE: np.int8(0),
    TensorType.MAX_POOL_ROUND_MODE: np.int32(0),
    TensorType.MAX_POOL_GLOBAL: np.bool_(False),
}
KERNEL, STRIDE, PAD, ACTIVATION, ROUND_MODE, GLOBAL = BASELINE


def upstream_pool(changes=(), empty=None, count=6, ends=2):
    model = nnrt.Model()
    for shape in [(1, 3, 3, 1), (1, 2, 2, 1)][:ends]:
        model.add_tensor(nnrt.DataType.FLOAT32, shape)
    for tag, data in list((BASELINE | dict(changes)).items())[:count]:
        add_parameter(model, tag, data, tag != empty)
    return model


MAX_POOL_CASES = {
    "001": ({}, None, 0, ""),
    "003": ({"ends": 1}, (range(1, 7), [], [0]), INVALID, "0 inputs"),
    "004": ({"ends": 1}, (range(1, 7), [0], []), INVALID, "0 outputs"),
    "005": ({}, (range(2, 8), [8], [1]), INVALID, "no tensor 8"),
    "006": ({}, (range(2, 8), [0], [8]), INVALID, "no tensor 8"),
    **{
        f"{number:03}": (
            {"changes": {tag: BASELINE[tag].astype("i8" if tag == ROUND_MODE else "i4")}},
            None,
            INVALID,
            "has the type",
        )
        for number, tag in enumerate(BASELINE, 7)
    },
    "013": ({"changes": {ACTIVATION: np.int8([1, 2])}, "count": 4}, None, INVALID, "no tensor 6"),
    "013-as-meant": ({"changes": {ACTIVATION: np.int8([1, 2])}}, None, INVALID, "the length 2"),
    **{f"{number:03}": ({"empty": tag}, None, INVALID, "no data") for number, tag in zip(range(14, 19), BASELINE)},
    "019": ({"changes": {GLOBAL: np.int8(0)}, "empty": GLOBAL}, None, INVALID, "has the type"),
    "019-as-meant": ({"empty": GLOBAL}, None, INVALID, "no data"),
}


@pytest.mark.parametrize("name", MAX_POOL_CASES)
def test_upstream_s_max_pool_cases(name):
    options, lists, code, text = MAX_POOL_CASES[name]
    found = outcome(upstream_pool(**options).add_operation, OperationType.MAX_POOL, *(lists or (range(2, 8), [0], [1])))
    assert found[0] == code and text in found[1]


def _closed(model):
    model.add_operation(OperationType.MAX_POOL, range(2, 8), [0], [1])
    model.specify_inputs_and_outputs([0], [1])
    model.finish()
    return model


def test_upstream_s_three_cases_of_its_internal_builder():
    model = _closed(upstream_pool({KERNEL: np.int64([2, 2])}))
    assert outcome(model.add_operation, OperationType.MAX_POOL, range(2, 8), [0], [1])[0] == FORBIDDEN
    (found,) = executor_of(model).run_sync([np.float32([1, 9, 3, 4, 5, 6, 7, 2, 8]).reshape(1, 3, 3, 1)])
    assert found.ravel().tolist() == [9, 9, 7, 8]
    assert outcome(nnrt.Executor, nnrt.Compilation(model))[0] == FORBIDDEN


def test_the_baseline_s_shapes_are_refused_at_build():
    code, message = outcome(nnrt.Compilation(_closed(upstream_pool())).build)
    assert code == INVALID and "gives FLOAT32[1, 3, 3, 1], but its output, tensor 1, is FLOAT32[1, 2, 2, 1]" in message


def test_a_quantised_convolution_takes_its_bias_s_scale_from_its_operands():
    x, scales, bias = oracles.stored(IMAGE, 1 / 32, 5), np.float32([1, 2, 4, 8]) / 256, np.int32([900, -40, 0, 7])
    w = np.random.default_rng(0).integers(-20, 20, (4, 3, 3, 4), np.int8)
    sums = oracles.ort_last("Conv", np.float32(x) - 5, oracles.first(np.float32(w)), np.float32(bias))
    expected = oracles.stored((sums * scales / 32).clip(0), 1 / 16, -100)
    quantized = {0: ([1 / 32], [5]), 1: (scales, [0] * 4), 3: ([1 / 16], [-100])}
    model = finished("CONV2D", {"activation": 1}, [x, Fixed(w), Fixed(bias)], [expected], quantized)
    np.testing.assert_array_equal(executor_of(model).run_sync([x])[0], expected, strict=True)


def test_a_cast_quantises_by_its_output_s_parameters():
    expected = oracles.stored(IMAGE, 0.02, 128, np.uint8)
    model = finished("QUANT_DTYPE_CAST", {"src_t": 43, "dst_t": 37}, [IMAGE], [expected], {1: ([0.02], [128])})
    np.testing.assert_array_equal(executor_of(model).run_sync([IMAGE])[0], expected, strict=True)


def test_a_false_assertion_fails_the_run():
    executor = executor_of(finished("ASSERT", {}, [np.array([True]), IMAGE], [IMAGE]))
    code, message = outcome(executor.run_sync, [np.array([False]), IMAGE])
    assert code == nnrt.ReturnCode.FAILED and "condition false" in message
