"""Runs the Python code of the README and the docs, on small stand-ins for the files that it names."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import dunnock
import dunnock.plugin
from benchmarks.loss_jobs import unet
from dunnock import generate, train
from dunnock.backends import registry
from dunnock.backends.reference import ReferenceBackend
from tests.generate.models import write_folder
from tests.nntrainer.files import SMALL_INI, write_small
from tests.onnx_import.models import from_text
from tests.tflite_import.files import Operator, Tensor, around, fed, write

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def classifier():
    model = from_text("""(float[batch,3,224,224] image) => (float[batch,10] logits) {
        stem = Conv<strides=[8,8]>(image, w) active = Relu(stem) pooled = GlobalAveragePool(active)
        flat = Flatten(pooled) logits = Gemm(flat, fc) }""")
    model.graph.node[0].input[1] = "layer4.weight"
    weights = {"layer4.weight": floats(8, 3, 3, 3), "fc": floats(8, 10)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def setting_of(page):
    """Writes the files, and gives the names that a page takes for granted."""
    onnx.save(classifier(), "resnet18.onnx")
    onnx.save(from_text("(float[3] x) => (float[3] y) { y = Relu(x) }"), "model.onnx")
    inputs = ", ".join(f"int64[b,n] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    onnx.save(from_text(f"({inputs}) => (int64[b,n] y) {{ y = Add(input_ids, attention_mask) }}"), "minilm.onnx")
    vad = """(float[b,n] input, float[2,b,128] state, int64 sr) => (float[b,n] output, float[2,b,128] stateN) {
        output = Sigmoid(input) stateN = Neg(state) }"""
    onnx.save(from_text(vad), "silero_vad.onnx")
    graph = around(Operator("RELU", [fed(floats(1, 3, 3, 1), name="input")], [Tensor((1, 3, 3, 1))]))
    Path("model.tflite").write_bytes(
        write(graph, signatures={"encode": (0, {"input": graph.inputs[0]}, {"y": graph.outputs[0]})})
    )
    write_folder(Path("smollm2"))
    Path("chats.jsonl").write_text('{"prompt": "Who keeps the bees?", "completion": "Odile"}')
    unet().save("unet.onnx")
    shutil.copy(write_small(Path(), SMALL_INI), "mnist.ini")
    np.tile(np.fromfile("train.dat", "<f4"), 2).tofile("train.dat")
    floats(5 * 6 + 6 * 3 + 3).tofile("mnist.bin")
    samples = [(floats(3, 224, 224), number % 3) for number in range(6)]
    names = {"dunnock": dunnock, "train": train, "np": np, "onnx": onnx, "sys": sys, "pytest": pytest, "Path": Path}
    return names | {
        "image": floats(1, 3, 3, 1) if page.stem in ("tflite", "coming-from") else floats(1, 3, 224, 224),
        "images": [floats(1, 3, 224, 224)],
        "model": dunnock.load("resnet18.onnx"),
        "samples": samples,
        "chunks": [floats(1, 576)],
        "held_out": samples,
        "pictures": floats(4, 3, 32, 32),
        "masks": floats(4, 32, 32) > 0,
        "batches": [np.ones((1, length), np.int64) for length in (3, 5)],
        "x": floats(3),
        "filters": floats(4, 3, 3, 1),
        "weights": floats(4, 4),
    }


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.stem)
def test_its_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry._FACTORIES, "toy", type("Toy", (ReferenceBackend,), {"name": "toy"}))
    names = setting_of(page)
    for block in blocks_of(page):
        if excerpt := re.match(r"# (src/\S+)\n", block):
            assert block[excerpt.end() :] in (ROOT / excerpt[1]).read_text()
        else:
            exec(block, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page_and_one_page_every_public_name():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
    text = (ROOT / "docs" / "api.md").read_text()
    assert not [
        name
        for module in (dunnock, train, generate, dunnock.plugin)
        for name in module.__all__
        if f"`{name}`" not in text
    ]


def test_optimisers_take_their_settings_in_the_documented_order():
    assert train.Adam(1e-3, 0.8) == train.Adam(learning_rate=1e-3, beta1=0.8)
    assert train.SGD(0.1, 0.9) == train.SGD(learning_rate=0.1, momentum=0.9)
    assert train.AdamW(1e-3).weight_decay == 0.01
