"""What a file says of itself outlasts a change to the model, as far as it is still true."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

import dunnock
from dunnock import train
from dunnock.api.model import with_metadata
from dunnock.compat import onnxruntime as compatible
from tests.onnx_import.models import load, weights
from tests.saving.files import open_session, saved_bytes
from tests.saving.test_changed import with_initializers
from tests.test_staged_everywhere import branching, recurrent

OF_THE_REST = {
    "author": "Ada, Bea, Cy",
    "license": "AGPL-3.0",
    "description": "Birds, été",
    "model_name": "finch",
    "imgsz": "[224, 224]",
    "mean": "[0.485, 0.456, 0.406]",
    "input_names": "x",
    "Image.BitmapPixelFormat": "Rgb8",
    "dunnock.scaling": '{"head": {"offset": [0, 1, 2]}}',
    "trained_by": "us",
}
OF_THE_OUTPUTS = {
    "names": "{0: 'cat', 1: 'dog'}",
    "task": "pose",
    "kpt_shape": "[17, 3]",
    "id2label": '{"0": "cat"}',
    "ClassLabels": "cat dog",
    "num_classes": "3",
    "character": "a\nb\n",
    "species": "cat,dog,owl",
    "tiere": '["Katze", "Hund", "Eule"]',
    "index": '{"cat": 0, "dog": 1, "owl": 2}',
}


def classifier():
    text = """(float[n, 4] x) => (float[n, 3] logits) {
        [first] a = MatMul(x, w)  hidden = Relu(a)  raw = MatMul(hidden, v)  logits = Softmax(raw)
    }"""
    file = with_initializers(text, w=weights(4, 8), v=weights(8, 3))
    file.doc_string, file.domain, file.model_version = "Tells birds apart", "org.example", 7
    file.graph.name, file.graph.doc_string = "birds", "Two layers"
    helper.set_model_props(file, OF_THE_REST | OF_THE_OUTPUTS)
    for part in (file.graph, *described_parts(file), file.graph.output[0]):
        part.doc_string = part.doc_string or f"About {part.name}"
        part.metadata_props.add(key="of", value=part.name)
    file.graph.input[0].type.denotation = "TENSOR"
    file.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return file


def described_parts(file):
    parts = (*file.graph.input, *file.graph.node, *file.graph.initializer)
    return [part for part in parts if part.name in ("x", "first", "w")]


def metadata_of(contents):
    return open_session(contents).get_modelmeta().custom_metadata_map


def trained(model):
    trainer = train.Trainer(model, optimizer=train.Adam(learning_rate=0.01))
    trainer.step({"x": weights(1, 4)}, np.array([1]))
    return trainer.model


CHANGES = {
    "none": lambda model: model,
    "trained": trained,
    "quantised": lambda model: dunnock.quantize(model, [{"x": weights(9, 4)}], max_error=1, measure_speed=False),
    "weights": lambda model: train.with_weights(model, {"w": weights(8, 4).T}),
    "head": lambda model: train.with_head(model, classes=5),
    "features": lambda model: model.with_outputs(["hidden"]),
    "before the softmax": lambda model: model.with_outputs(["raw"]),
    "one more output": lambda model: model.with_outputs(["logits", "hidden"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_descriptions_outlast_a_change(change, tmp_path):
    file = classifier()
    contents = saved_bytes(CHANGES[change](load(file)), tmp_path)
    has_other_outputs = change in ("head", "features")
    for session in (open_session(contents), compatible.InferenceSession(contents)):
        told = session.get_modelmeta()
        assert (told.description, told.domain, told.version) == ("Tells birds apart", "org.example", 7)
        assert (told.graph_name, told.graph_description) == ("birds", "Two layers")
        assert told.custom_metadata_map == OF_THE_REST | ({} if has_other_outputs else OF_THE_OUTPUTS)
    saved = onnx.load_from_string(contents)
    assert (saved.graph.input, saved.graph.metadata_props) == (file.graph.input, file.graph.metadata_props)
    for part in described_parts(saved):
        assert (part.doc_string, part.metadata_props[0].value) == (f"About {part.name}", part.name)
    if change != "before the softmax":
        assert saved.graph.output[0].doc_string == ("" if has_other_outputs else "About logits")


def test_a_new_head_drops_labels_that_the_graph_holds(tmp_path):
    file = classifier()
    file.graph.metadata_props.add(key="labels", value="cat dog owl")
    saved = onnx.load_from_string(saved_bytes(train.with_head(load(file), classes=2), tmp_path))
    assert [entry.key for entry in saved.graph.metadata_props] == ["of"]


def test_a_new_head_takes_the_labels_out_of_a_whole_configuration(tmp_path):
    configuration = {"label_names": ["cat"], "pretrained_cfg": {"mean": [1, 2, 3], "num_classes": 3}}
    model = with_metadata(load(classifier()), {"config": json.dumps(configuration)})
    kept = metadata_of(saved_bytes(train.with_head(model, classes=2), tmp_path))["config"]
    assert json.loads(kept) == {"pretrained_cfg": {"mean": [1, 2, 3]}}


@pytest.mark.parametrize("make", [classifier, branching, recurrent])
def test_added_entries_are_written_however_the_model_is(make, tmp_path):
    file = make()
    helper.set_model_props(file, {"a": "old", "b": "old"})
    with_metadata(load(file), {"b": "new", "c": "new"}).save(tmp_path / "saved.onnx")
    assert metadata_of((tmp_path / "saved.onnx").read_bytes()) == {"a": "old", "b": "new", "c": "new"}


def test_text_that_is_not_utf8_is_kept_as_it_was(tmp_path):
    contents = classifier().SerializeToString().replace(b"Tells", b"T\xe9lls").replace(b"finch", b"f\xefnch")
    train.with_head(dunnock.load(contents), classes=2).save(tmp_path / "saved.onnx")
    saved = (tmp_path / "saved.onnx").read_bytes()
    assert b"T\xe9lls" in saved
    assert b"f\xefnch" in saved
