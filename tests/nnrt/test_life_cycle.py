"""States, options, the cache, dynamic shapes and asynchronous runs."""

import queue
import threading

import numpy as np
import pytest

from dunnock import GraphBuilder
from dunnock.compat import nnrt
from dunnock.compat.nnrt import Compilation, DataType, Executor, OperationType, Priority, ReturnCode
from dunnock.compat.nnrt.priorities import GATE
from tests.nnrt.models import Fixed, add, executor_of, finished, ints, outcome

FAILED, INVALID, FORBIDDEN = 1, 2, 4
X = np.float32([[1, 2, 3]])


def code(function, *arguments):
    return outcome(function, *arguments)[0]


def adder(amount=1):
    return finished("ADD", {}, [X, Fixed(np.float32([amount]))], [X])


def test_a_model_s_states_and_arguments():
    model = nnrt.Model()
    for shape in [(0,), (-2,), (1,) * 11, (2**30,), 3]:
        assert code(model.add_tensor, DataType.FLOAT32, shape) == INVALID
    x, y = model.add_tensor(11, (2,)), model.add_tensor_to_model(nnrt.TensorDesc(DataType.FLOAT32, (-1,)))
    assert code(model.add_tensor, 13, ()) == code(model.set_tensor_type, x, 163) == INVALID
    for data in (b"short", np.int32([1, 2]), [1, 2, 3], None):
        assert code(model.set_tensor_data, x, data) == INVALID
    assert (
        code(model.set_tensor_data, y, [1]) == code(model.finish) == code(model.get_available_operations) == FORBIDDEN
    )
    assert [code(model.set_tensor_data, x, bytes(8)) for _ in range(2)] == [0, INVALID]
    assert (
        code(model.set_tensor_quant_params, x, [1.0], [0, 0])
        == code(model.set_tensor_quant_params, x, [1.0], [0], [4])
        == INVALID
    )
    assert code(model.add_operation, 109, [], [x], [y]) == code(Compilation(model).build) == INVALID
    assert [code(model.specify_inputs_and_outputs, [x], [y]) for _ in range(2)] == [0, FORBIDDEN]
    done = adder()
    assert code(done.add_tensor, 11, ()) == code(done.set_tensor_type, 0, 1) == code(done.finish) == FORBIDDEN
    done.destroy()
    assert code(done.finish) == code(Compilation, done) == code(Compilation, None) == INVALID
    assert code(nnrt.TensorDesc(11, (-1, 2)).get_element_count) == ReturnCode.DYNAMIC_SHAPE


def test_options_and_devices():
    ids = nnrt.get_all_devices_id()
    assert nnrt.get_type(ids[0]) == nnrt.DeviceType.CPU and nnrt.get_name(ids[1]).startswith("reference_dunnock_")
    assert (code(nnrt.get_name, 7), code(nnrt.get_type, 7)) == (FAILED, INVALID)
    compilation = Compilation(model := adder())
    assert code(compilation.set_priority, 4) == code(compilation.set_performance_mode, 5) == INVALID
    assert code(compilation.add_extension_config, "", b"x") == code(compilation.export_cache_to_buffer) == INVALID
    compilation.set_device(ids[1])
    compilation.set_performance_mode(nnrt.PerformanceMode.LOW)
    compilation.enable_float16(True)
    compilation.build()
    assert (code(compilation.build), code(compilation.set_device, 0)) == (INVALID, FORBIDDEN)
    (unknown := Compilation(model)).set_device(7)
    assert [code(unknown.build), code(unknown.build)] == [FAILED, INVALID]
    model.destroy()
    assert Executor(compilation).run_sync([X])[0].tolist() == [[2, 3, 4]]


def test_every_inconsistency_is_reported_at_once():
    model = nnrt.Model()
    x, y, z, unmade = (add(model, X, shape) for shape in [(1, 3), (1, 4), (1, 3), (1, 3)])
    model.add_operation(OperationType.ABS, [], [x], [y])
    model.add_operation(OperationType.NEG, [], [unmade], [z])
    model.specify_inputs_and_outputs([x], [y, z])
    model.finish()
    message = outcome(Compilation(model).build)[1]
    assert "ABS 'operation 0'" in message and "NEG 'operation 1': tensor 3 has no data" in message


def test_the_cache_follows_versions_and_never_serves_a_changed_graph(tmp_path):
    def answer(model, version, folder=tmp_path):
        compilation = Compilation.construct_for_cache() if model is None else Compilation(model)
        compilation.add_extension_config("ModelName", "net")
        compilation.set_cache(folder, version)
        return code(compilation.build) or Executor(compilation).run_sync([X])[0][0, 0] - 1

    assert [answer(None, 1), answer(adder(10), 1), answer(None, 1)] == [INVALID, 10, 10]
    assert [answer(adder(20), 1), answer(None, 1)] == [20, 20]
    assert [answer(None, 2), answer(adder(30), 2), answer(adder(40), 1), answer(None, 2)] == [
        INVALID,
        30,
        FORBIDDEN,
        30,
    ]
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes().replace(np.float32(30).tobytes(), np.float32(31).tobytes()))
    assert [answer(None, 2), answer(adder(50), 2), answer(None, 2)] == [INVALID, 50, 50]
    assert answer(adder(), 1, tmp_path / "absent") == INVALID


def test_a_cache_in_a_buffer_and_an_offline_model(tmp_path):
    (first := Compilation(adder(5))).build()
    second, damaged = Compilation.construct_for_cache(), Compilation.construct_for_cache()
    second.import_cache_from_buffer(first.export_cache_to_buffer())
    damaged.import_cache_from_buffer(first.export_cache_to_buffer()[:-1])
    assert code(damaged.build) == ReturnCode.INVALID_FILE
    g = GraphBuilder()
    g.build({"y": g.add(g.input("x", np.float32, (1, 3)), 5)}).save(tmp_path / "m.onnx")
    for compilation in (second, Compilation.construct_with_offline_model_file(tmp_path / "m.onnx")):
        compilation.build()
        assert Executor(compilation).run_sync([X])[0].tolist() == [[6, 7, 8]]
    assert code(Compilation.construct_with_offline_model_buffer(b"vendor").build) == FAILED


def test_dynamic_shapes_and_shapes_that_are_computed():
    model = nnrt.Model()
    x, turned, size, y = (
        add(model, X, (-1, 3)),
        add(model, X, (3, -1)),
        add(model, np.int32([0, 0])),
        add(model, X, (-1, -1)),
    )
    model.add_operation(OperationType.RESHAPE, [], [x, size], [y])
    model.add_operation(OperationType.TRANSPOSE, [], [x, add(model, ints(1, 0))], [turned])
    model.add_operation(OperationType.SHAPE, [], [turned], [size])
    model.specify_inputs_and_outputs([x], [y])
    model.finish()
    executor, room = executor_of(model), np.zeros(20, np.float32)
    assert (executor.get_output_shape(0), executor.get_input_dim_range(0)[0]) == ((-1, -1), (1, 3))
    for rows in (2, 5):
        executor.run_sync([data := np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)], [room])
        assert executor.get_output_shape(0) == (3, rows) and np.array_equal(room[: data.size], data.ravel())
    for inputs, outputs in [([], None), ([X.T], None), ([np.float64(X)], None), ([X[:0]], None), ([X], [room[:2]])]:
        assert code(executor.run_sync, inputs, outputs) == INVALID
    assert code(executor.run) == code(executor.get_output_shape, 1) == INVALID
    executor.set_input(0, X)
    executor.set_output(0, room)
    assert executor.run()[0].tolist() == [[1], [2], [3]]


def test_an_axis_that_is_an_input_may_change_between_runs():
    square = np.float32([[1, 2], [3, 4]])
    executor = executor_of(finished("REDUCE_SUM", {}, [square, np.int32([0])], [square[0]]))
    assert [executor.run_sync([square, np.int32([axis])])[0].tolist() for axis in (0, 1, 0)] == [[4, 6], [3, 7], [4, 6]]
    assert code(executor.run_sync, [square, np.int32([2])]) == INVALID


def test_asynchronous_runs_call_back_and_yield_to_a_higher_priority():
    (compilation := Compilation(adder())).set_priority(Priority.LOW)
    compilation.build()
    executor, calls = Executor(compilation), queue.Queue()
    executor.set_on_run_done(lambda *arguments: calls.put((*arguments, threading.current_thread())))
    assert code(executor.run_async, [X], None, 1000, None) == INVALID
    with GATE.turn(Priority.HIGH, None):
        executor.run_async([X], None, 20, "late")
        assert calls.get(timeout=60)[:3] == ("late", ReturnCode.TIMEOUT, [])
        executor.run_async([X], [mine := np.empty_like(X)], 60_000, "patient")
    data, result, outputs, thread = calls.get(timeout=60)
    assert (data, result, outputs[0].tolist(), mine.tolist()) == ("patient", 0, [[2, 3, 4]], [[2, 3, 4]])
    assert thread is not threading.current_thread()


@pytest.mark.parametrize("name", ["SCALE", "QUANT_DTYPE_CAST"])
def test_a_parameter_that_is_needed_is_asked_for_at_once(name):
    found = outcome(finished, name, {}, [X] * (3 if name == "SCALE" else 1), [X])
    assert found[0] == INVALID and "needs the parameter" in found[1]
