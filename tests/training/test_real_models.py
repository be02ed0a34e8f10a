"""Fine-tuning real files."""

import numpy as np
import onnxruntime
import pytest

import dunnock
from benchmarks.digits import DIGITS, read_digits
from benchmarks.folders import write_pattern_folders
from benchmarks.models import STORED_MODELS, model_path
from benchmarks.training_jobs import PYTORCH_LOSSES, minilm_job
from dunnock import train
from tests.test_cli import report_of

pytestmark = pytest.mark.slow

NEEDS_SHARED = pytest.mark.skipif(not DIGITS.is_dir(), reason="../shared/data is absent")


@NEEDS_SHARED
@pytest.mark.parametrize(
    ("file", "rate", "least"), [("mnist_cntk.onnx", 0.003, 0.95), ("mnist_lstm_float.tflite", 0.01, 0.93)]
)
def test_digit_readers_learn_inverted_digits(file, rate, least, tmp_path):
    model, (digits, labels) = dunnock.load(STORED_MODELS / file), read_digits()
    (info,) = model.inputs
    data = [(1 - digit["Input3"].reshape(info.shape), label) for digit, label in zip(digits, labels)]
    schedule = train.CosineDecay(initial=rate, steps=8 * 250)
    trainer = train.Trainer(
        model, optimizer=train.Adam(learning_rate=schedule), batch_size=32, backends=["cpu"], threads=1
    )
    before = trainer.evaluate(data[8000:]).accuracy
    accuracy = trainer.fit(data[:8000], epochs=8, validation=data[8000:])[-1].validation.accuracy
    print(f"{file}: from {before:.2%} to {accuracy:.2%}")
    assert before < 0.6 and accuracy >= least
    trainer.model.save(tmp_path / "tuned.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "tuned.onnx")
    theirs = np.mean([session.run(None, {info.name: x})[0].argmax() == label for x, label in data[8000:]])
    assert theirs == pytest.approx(accuracy, abs=0.001)


def test_minilm_follows_the_losses_recorded_from_pytorch():
    model, batches, optimizer = minilm_job()
    trainer = train.Trainer(model, optimizer=optimizer, batch_size=4, backends=["cpu"], threads=1)
    assert [trainer.step(*batch) for batch in batches] == pytest.approx(PYTORCH_LOSSES, rel=0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("mobilenetv2_int8", "", marks=NEEDS_SHARED),
        ("resnet18", "--scaling imagenet --adapters 4 --adapt layer4.*"),
    ],
)
def test_the_command_learns_a_folder_of_pictures(name, options, tmp_path):
    write_pattern_folders(tmp_path / "data", 16, 128)
    files = f"{model_path(name)} {tmp_path / 'data'} -o {tmp_path / 'tuned.onnx'}"
    report = report_of(f"train {files} {options} --hold-out 0.25 --epochs 4 --batch-size 6 --backend cpu --threads 1")
    assert report["epochs"][report["kept_epoch"] - 1]["validation"]["accuracy"] > 0.9
    picture = f"{tmp_path / 'data/dots/0.png'} --labels {report['labels']}"
    assert "dots" in str(report_of(f"run {report['saved']} {picture} --top 1"))
