"""`dunnock.compat.ml_train`: life cycle, ownership and codes."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import dunnock
from dunnock.compat import ml_train as ml
from tests.nntrainer.files import samples, write_small

INVALID, NOT_SUPPORTED, UNKNOWN = -22, -1073741822, -1073741824


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_small(tmp_path)


def code_of(function, *arguments):
    with pytest.raises(dunnock.DunnockError) as caught:
        function(*arguments)
    return caught.value.code


def layer(type, *properties):
    ml.layer_set_property(made := ml.layer_create(type), *properties)
    return made


def compiled(*properties):
    ml.model_compile(model := ml.model_construct_with_conf("model.ini"), *properties)
    return model


def generated(rows):
    numbers = itertools.cycle(range(len(rows)))

    def fill(inputs, labels, user_data):
        row = rows[number := next(numbers)]
        inputs[0][:], labels[0][:] = row[: inputs[0].size], row[inputs[0].size :]
        return number == len(rows) - 1

    return ml.dataset_create_with_generator(fill)


def built(optimizer, *layers):
    model = ml.model_construct()
    for each in (layer(ml.LayerType.INPUT, "input_shape=1:1:5"), *layers):
        ml.model_add_layer(model, each)
    ml.model_set_optimizer(model, optimizer)
    ml.model_set_dataset(model, generated(samples(9)))
    return model


def test_a_model_built_by_calls_follows_gradient_descent_in_numpy():
    optimizer, schedule = ml.optimizer_create(1), ml.lr_scheduler_create(ml.LrSchedulerType.EXPONENTIAL)
    ml.lr_scheduler_set_property(schedule, "learning_rate=0.5|Decay_Rate = 0.5", "decay_steps=2", None)
    ml.optimizer_set_lr_scheduler(optimizer, schedule)
    model = built(optimizer, layer(ml.LayerType.FC, "name=fc", "unit=3", "weight_decay=0.1"))
    ml.model_compile(model, "loss=mse", "batch_size=4")
    (weight, bias), infos = ml.model_get_weight(model, "fc")
    assert [(info.name, info.shape) for info in infos] == [("fc:weight", (1, 1, 5, 3)), ("fc:bias", (1, 1, 1, 3))]
    ml.model_run(model, "epochs=2")
    losses = []
    for step, rows in enumerate([*np.split(samples(9)[:8], 2)] * 2):  # The ninth sample fills no batch.
        gap, rate = (rows[:, :5] @ weight + bias)[0, 0] - rows[:, 5:], 0.5 * 0.5 ** (step / 2)
        losses.append(np.mean(gap**2))
        weight, bias = weight - rate * (rows[:, :5].T @ gap / 6 + 0.1 * weight), bias - rate * gap.sum(0) / 6
    for found, expected in zip(ml.model_get_weight(model, "fc")[0], (weight, bias)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert float(ml.model_get_summary(model, 101)) == pytest.approx(np.mean(losses[2:]), rel=1e-5)


def test_centroids_are_the_means_of_their_classes():
    model = built(ml.optimizer_create(1), layer(ml.LayerType.CENTROID_KNN, "name=knn", "num_class=3"))
    ml.model_compile(model)
    ml.model_run(model)
    rows = samples(9)
    means = [rows[rows[:, 5 + label] == 1, :5].mean(0) for label in range(3)]
    np.testing.assert_allclose(ml.model_get_weight(model, "knn")[0][0][0, 0], means, atol=1e-6)


def test_an_owned_object_is_neither_destroyed_nor_given_again_and_dies_with_its_owner():
    first, second, dense = ml.optimizer_create(0), ml.optimizer_create(2), layer(1, "unit=1")
    model, other = built(first, dense), ml.model_construct()
    assert code_of(ml.layer_destroy, dense) == code_of(ml.model_add_layer, other, dense) == INVALID
    assert code_of(ml.optimizer_destroy, first) == code_of(ml.model_set_optimizer, other, first) == INVALID
    ml.model_set_optimizer(model, second)
    ml.model_destroy(model)
    ml.optimizer_destroy(first)
    assert code_of(ml.optimizer_destroy, first) == code_of(ml.optimizer_set_property, second, "beta1=0.5") == INVALID
    assert code_of(ml.layer_set_property, dense, "unit=2") == code_of(ml.model_destroy, model) == INVALID


def test_calls_in_the_wrong_state():
    fresh, ready = ml.model_construct_with_conf("model.ini"), compiled()
    assert code_of(ml.model_run, fresh) == code_of(ml.model_get_input_tensors_info, fresh) == INVALID
    assert code_of(ml.model_save, fresh, "m.bin", 0) == UNKNOWN
    assert code_of(ml.model_load, fresh, "model.ini", 1) == code_of(ml.model_compile, ready) == INVALID
    assert code_of(ml.model_add_layer, ready, layer(1)) == NOT_SUPPORTED
    assert code_of(ml.model_set_optimizer, ready, ml.optimizer_create(0)) == NOT_SUPPORTED


def test_bad_arguments():
    model = ml.model_construct_with_conf("model.ini")
    assert code_of(ml.model_compile, model, "epochs=1", "colour=red") == INVALID
    assert (
        code_of(ml.model_add_layer, model, layer(1, "name=OUT")) == code_of(ml.model_get_layer, model, "x") == INVALID
    )
    ml.model_compile(model)
    assert code_of(ml.model_run, model, "loss=mse") == code_of(ml.model_load, model, "absent.bin", 0) == INVALID
    assert code_of(ml.layer_create, 999) == code_of(ml.optimizer_create, 999) == INVALID
    assert code_of(ml.model_construct_with_conf, "absent.ini") == code_of(ml.model_get_summary, None) == INVALID
    assert code_of(ml.model_set_dataset, model, empty := ml.dataset_create()) == INVALID
    assert code_of(ml.dataset_add_file, empty, 0, "absent.dat") == INVALID
    assert code_of(ml.dataset_set_property_for_mode, empty, 1, "buffer_size=2") == INVALID
    assert code_of(ml.model_load, model, "train.dat", 0) == code_of(ml.model_run, model, "batch_size=17") == UNKNOWN
    ml.model_set_dataset(model, ml.dataset_create_with_generator(lambda *_: 1 / 0))
    assert code_of(ml.model_run, model, "batch_size=1") == UNKNOWN


def test_a_saved_model_comes_back_whole_and_trains_on_alike():
    model = compiled("continue_train=true")
    ml.model_run(model)
    ml.model_save(model, "saved.ini", ml.ModelFormat.INI_WITH_BIN)
    assert code_of(ml.model_save, model, "saved.ini", ml.ModelFormat.INI) == INVALID
    ml.model_load(again := ml.model_construct(), "saved.ini", ml.ModelFormat.INI_WITH_BIN)
    ml.model_compile(again)
    assert ml.model_get_summary(again) == ml.model_get_summary(model)
    for each, file in ((model, "a.bin"), (again, "b.bin")):
        ml.model_run(each, "epochs=5", f"save_path={file}")
    assert Path("a.bin").read_bytes() == Path("b.bin").read_bytes() != Path("saved.bin").read_bytes()
    assert np.fromfile("a.bin", "<u4")[-2:].tolist() == [5, 20]
