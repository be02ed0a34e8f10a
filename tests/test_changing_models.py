"""Real ONNX models whose shapes or graphs change from run to run, on the CPU back end alone, against ONNX Runtime."""

import csv
import hashlib
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import dunnock
from benchmarks import changing
from benchmarks.agreement import TOLERANCE, output_error
from benchmarks.inputs import tokenized_passages
from benchmarks.models import STORED_MODELS, model_path
from benchmarks.oracles import judge, open_oracle
from benchmarks.published import LINES, page
from benchmarks.runtimes import open_dunnock
from dunnock.api.model import module_of
from dunnock.backends.cpu.backend import CpuBackend

pytestmark = pytest.mark.slow

NEEDS_SHARED = pytest.mark.skipif(not STORED_MODELS.is_dir(), reason="../shared/data/models is absent")
NEEDS_RAPIDOCR = pytest.mark.skipif(
    changing.ocr_path("det") is None, reason="rapidocr-onnxruntime is absent; .ci/run shows how to install it"
)


def on_cpu(path):
    return open_dunnock(path, 1, "cpu")


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(CpuBackend, "compile", lambda *_: pytest.fail("it compiled again"))


@NEEDS_SHARED
def test_every_onnx_row_of_the_manifest_has_a_test():
    """UltraFace and MNIST are among the models of fixed shapes."""
    with (STORED_MODELS / "manifest.tsv").open() as file:
        rows = {row["name"]: row["sha256"] for row in csv.DictReader(file, delimiter="\t")}
    stored = [changing.SILERO, *map(model_path, ("ultraface", "mnist", "shufflenet_int8"))]
    tested = {path.name: path for path in stored} | {f"ppocr_v4_{p}.onnx": changing.ocr_path(p) for p in ("det", "rec")}
    assert tested.keys() == {name for name in rows if name.endswith(".onnx")}
    assert all(hashlib.sha256(path.read_bytes()).hexdigest() == rows[name] for name, path in tested.items() if path)


@NEEDS_SHARED
def test_shufflenet():
    assert judge("shufflenet_int8", on_cpu(model_path("shufflenet_int8"))).holds


@NEEDS_SHARED
def test_silero_streams_with_its_state_fed_back():
    ours, theirs, peaks = on_cpu(changing.SILERO), open_oracle(changing.SILERO), []
    for sound in ("yes_1000ms.wav", "noise_1000ms.wav"):
        actual, expected = (list(changing.stream_silero(run, sound)) for run in (ours, theirs))
        assert max(map(output_error, actual, expected)) <= TOLERANCE
        peaks.append(max(outputs["output"].item() for outputs in actual))
    assert peaks[0] > 0.99 and peaks[1] < 0.05
    # The other arm of its outer If.
    sound = np.random.default_rng(0).uniform(-1, 1, (3, 288)).astype(np.float32)
    inputs = {"input": sound, "state": np.zeros((2, 3, 128), np.float32), "sr": np.array(8000)}
    assert output_error(ours(inputs), theirs(inputs)) <= TOLERANCE


@NEEDS_RAPIDOCR
@pytest.mark.parametrize(
    ("part", "box", "sizes"),
    [
        ("det", None, [(1, 320, 320), (2, 96, 224), (1, 160, 480)]),
        ("rec", (0, 15, 400, 70), [(1, 48, 320), (3, 48, 173), (1, 48, 640)]),
    ],
)
def test_ocr_at_several_sizes_in_one_session(part, box, sizes, monkeypatch):
    ours, theirs = on_cpu(changing.ocr_path(part)), open_oracle(changing.ocr_path(part))
    for batch, height, width in sizes:
        pixels = np.float32(page().crop(box).resize((width, height))).transpose(2, 0, 1) / 127.5 - 1
        inputs = {"x": np.stack([np.roll(pixels, 7 * sample, 2) for sample in range(batch)])}
        expected = theirs(inputs)
        assert max(array.max() for array in expected.values()) > 0.9
        assert output_error(ours(inputs), expected) <= TOLERANCE, (batch, height, width)
        forbid_compiling(monkeypatch)


READER = """
import json, sys
if sys.argv[2] == "dunnock":
    from dunnock.compat import onnxruntime
    sys.modules["onnxruntime"] = onnxruntime
from rapidocr_onnxruntime import RapidOCR
reader = RapidOCR(intra_op_num_threads=1, det_limit_side_len=320)
found, _ = reader(sys.argv[1])
print(json.dumps([type(reader.text_rec.session.session).__module__, [text for _, text, _ in found]]))
"""


@NEEDS_RAPIDOCR
def test_rapidocr_reads_the_same_text_with_our_module_standing_in(tmp_path):
    page().save(tmp_path / "page.png")
    texts = []
    for runtime in ("dunnock", "onnxruntime"):
        command = [sys.executable, "-c", READER, tmp_path / "page.png", runtime]
        module, lines = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        assert module.startswith(runtime)
        texts.append(lines)
    assert texts[0] == texts[1]
    assert "".join(texts[0]).replace(" ", "") == "".join(LINES).replace(" ", "")


def test_minilm_at_a_hundred_lengths(monkeypatch):
    ours, theirs = on_cpu(model_path("minilm")), open_oracle(model_path("minilm"))
    forbid_compiling(monkeypatch)
    for length in np.random.default_rng(0).permutation(100) + 1:
        inputs = changing.random_tokens(length)
        assert output_error(ours(inputs), theirs(inputs)) <= TOLERANCE, length


def test_piper_without_noise_gives_the_same_waveform():
    ours, theirs = on_cpu(changing.piper_path()), open_oracle(changing.piper_path())
    assert module_of(dunnock.load(changing.piper_path())).is_whole
    for count in (12, 7):
        assert output_error(ours(changing.phonemes(count)), theirs(changing.phonemes(count))) <= 1e-3
    first, second = (ours(changing.phonemes(7, noise=0.5))["output"] for _ in range(2))
    assert np.isfinite(first).all() and first.std() > 0.005 and not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("find", "operator"),
    [(changing.fused_minilm_path, "Attention"), (changing.four_bit_minilm_path, "MatMulNBits")],
    ids=["fused", "4 bits"],
)
def test_minilm_as_onnx_runtime_rewrites_it(find, operator):
    ours, theirs = on_cpu(find()), open_oracle(find())
    assert operator in {node.op_type for node in onnx.load(find()).graph.node}
    for inputs in (tokenized_passages(2, seed=0), changing.random_tokens(9)):
        assert output_error(ours(inputs), theirs(inputs)) <= TOLERANCE


def test_four_bit_weights_take_under_a_fifth_of_their_float_size():
    nodes = onnx.load(changing.four_bit_minilm_path()).graph.node
    sizes = [{a.name: a.i for a in node.attribute} for node in nodes if node.op_type == "MatMulNBits"]
    as_floats = sum(4 * size["K"] * size["N"] for size in sizes)
    shapes = {name: array.shape for name, array in changing.random_tokens(16).items()}
    fused, narrow = (
        dunnock.load(path).compile(backends=["cpu"], threads=1, shapes=shapes).memory
        for path in (changing.fused_minilm_path(), changing.four_bit_minilm_path())
    )
    assert 1 / 8 < (narrow.total - (fused.total - as_floats)) / as_floats < 1 / 5
