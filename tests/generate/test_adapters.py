"""Teaching a language model: its graph for training, its chats, and generating with the result."""

import json

import numpy as np
import pytest

from benchmarks.gguf_writing import write_gguf
from dunnock import DunnockError, generate, train
from tests.generate.models import PLACES, RECORDED, TOKENS, VARIANTS, write_folder
from tests.generate.test_generate import error
from tests.test_cli import invoke, report_of

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Wren 12"}]
BATCH = {"tokens": np.array([TOKENS[:-1]])}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model")


def chats_of(folder, *lines, **options):
    (folder / "chats.jsonl").write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
    return generate.read_chats(folder / "chats.jsonl", folder, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_graph_for_training_gives_transformers_logits(variant, tmp_path):
    session = generate.load_trainable(write_folder(tmp_path, variant)).compile()
    logits = session.run({"tokens": np.array([TOKENS, TOKENS[::-1]])})["logits"]
    assert error(logits[0, PLACES], np.load(RECORDED)[variant]) < 1e-4


def test_its_gradient_is_that_of_finite_differences(tmp_path):
    model, name = generate.load_trainable(write_folder(tmp_path, "llama3"), weights="int4"), "blk.0.attn_norm.weight"
    options = {"trainable": [name], "optimizer": train.SGD(learning_rate=1), "batch_size": 1}
    (trainer := train.Trainer(model, **options)).step(BATCH, [TOKENS[1:]])
    gradient = model.weights[name] - trainer.model.weights[name]
    step, held = gradient / np.linalg.norm(gradient) / 50, trainer._engine.weights[name]
    ends = []
    for sign in (1, -1):
        held[...] = model.weights[name] + sign * step
        ends.append(trainer.step(BATCH, [TOKENS[1:]]))
    assert (ends[0] - ends[1]) / 2 == pytest.approx(gradient @ step, rel=0.01)


@pytest.mark.parametrize("trained_as", ["folder", "gguf"])
def test_adapters_fit_the_same_model_in_either_format(trained_as, folder, tmp_path):
    sources, path = {"folder": folder, "gguf": write_gguf(folder, tmp_path / "m.gguf")}, tmp_path / "a.safetensors"
    trainer = train.Trainer(
        generate.load_trainable(sources[trained_as]),
        adapters=train.LowRank(rank=2, alpha=4),
        trainable=["output_norm.weight"],
        optimizer=train.Adam(learning_rate=0.02),
        batch_size=1,
    )
    for _ in range(2):
        trainer.step(BATCH, [TOKENS[1:]])
    trainer.save_adapters(path)
    expected = trainer.model.compile().run(BATCH)["logits"][0, -1]
    assert error(generate.load(folder).feed(TOKENS[:-1]), expected) > 0.1
    for source in sources.values():
        assert error(generate.load(source, adapters=path).feed(TOKENS[:-1]), expected) < 1e-4
    with pytest.raises(DunnockError, match="is for the shape"):
        generate.load(write_folder(tmp_path / "other", "qwen3"), adapters=path)


def test_the_commands_teach_an_answer(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chats_of(folder, {"messages": CHAT}, {"prompt": "Who and where?", "completion": "Odile"})
    report_of("train model model/chats.jsonl --weights int4 --epochs 60 --learning-rate 0.01 --batch-size 2")
    assert report_of("generate model Hello --weights int4 --adapters model_adapters.safetensors")["text"] == "Wren 12"
    assert "--head cannot go" in invoke("train model model/chats.jsonl --head after", status=1).stderr
    assert "would write over" in invoke("train model model/chats.jsonl -o model/model.safetensors", status=1).stderr


def test_only_the_answers_are_labelled(folder):
    model = generate.load(folder)
    ((tokens, labels),) = chats_of(folder, {"messages": [{"role": "system", "content": "Be brief"}, *CHAT, *CHAT]})
    assert model.decode(labels[labels != -100].tolist()) == "Wren 12Wren 12"
    assert labels[-1] == 0 and np.count_nonzero(labels == 0) == 2
    np.testing.assert_array_equal(labels[:-1][labels[:-1] != -100], tokens[1:][labels[:-1] != -100])
    for form in (CHAT, {"prompt": "Hello", "completion": "Wren 12"}, {"prompt": CHAT[:1], "completion": CHAT[1:]}):
        ((tokens, labels),) = chats_of(folder, form, "")
        assert tokens[: np.count_nonzero(labels == -100) + 1].tolist() == model.encode(CHAT[:1])


def test_every_wrong_line_is_named(folder):
    lines = ["{", {"text": "a"}, CHAT[:1], [{"role": "gpt", "content": "a"}], [{"role": "user"}], CHAT * 9, CHAT]
    with pytest.raises(DunnockError) as refusal:
        chats_of(folder, *lines, context=64)
    causes = ["not one whole JSON", "has neither", "no answer", "the role 'gpt'", "no text", "the context holds 64"]
    assert len(refusal.value.problems) == len(causes)
    for number, (problem, cause) in enumerate(zip(refusal.value.problems, causes), 1):
        assert problem.cause.startswith(f"line {number} ") and cause in problem.cause


def test_a_changed_file_with_the_same_checksum_is_not_answered_from_the_cache(folder, monkeypatch):
    monkeypatch.setattr("dunnock.api.model_files.checksum", lambda *_: 0)
    before = generate.load(folder).feed(TOKENS[:3])
    write_folder(folder, rms_norm_eps=9e-05)
    assert (generate.load(folder).feed(TOKENS[:3]) != before).any()
