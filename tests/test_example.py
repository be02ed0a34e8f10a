"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import dunnock
from benchmarks.speech import speech_path
from tests.debugging.nets import network
from tests.needs import needs

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[1] / "examples" / "rank_sentences.py"


def ranking(folder: Path, *arguments: str) -> dict[str, float]:
    printed = subprocess.check_output([sys.executable, EXAMPLE, *arguments], cwd=folder, text=True)
    return {sentence: float(cosine) for cosine, sentence in re.findall(r"^ ?(-?\d\.\d{3})  (.+)$", printed, re.M)}


def test_meaning_outranks_shared_words(tmp_path: Path) -> None:
    cosines = ranking(tmp_path)
    assert "mealworms" in next(iter(cosines))
    assert list(cosines.values()) == sorted(cosines.values(), reverse=True)


def test_given_sentences_are_ranked_and_padding_does_not_change_a_score(tmp_path: Path) -> None:
    query, close, long_and_far = "A man plays the guitar.", "Someone is making music.", "Taxes are due in April. " * 40
    alone = ranking(tmp_path, query, close)
    padded = ranking(tmp_path, query, long_and_far, close, query)
    assert list(padded) == [query, close, long_and_far]
    assert padded[query] == pytest.approx(1, abs=1e-3)
    assert padded[close] == pytest.approx(alone[close], abs=2e-3)


def test_fine_tuning_learns_the_new_classes(tmp_path: Path) -> None:
    printed = subprocess.check_output([sys.executable, EXAMPLE.with_name("fine_tune.py")], cwd=tmp_path, text=True)
    before, after, saved = map(float, re.findall(r"(\d+)%", printed))
    assert before < 60 < 90 < after == saved


def test_whisper_hears_what_was_said(tmp_path: Path) -> None:
    command = [sys.executable, EXAMPLE.with_name("transcribe.py"), speech_path()]
    assert "a chicken leg is a rare dish" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_ray_gives_a_single_sessions_outputs(tmp_path: Path) -> None:
    needs("ray")
    samples = np.random.default_rng(0).standard_normal((100, 3, 12, 12), np.float32)
    onnx.save(network(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", samples)
    command = [sys.executable, EXAMPLE.with_name("ray_batch.py"), "m.onnx", "x.npy", "y.npz"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    expected = dunnock.load(tmp_path / "m.onnx").compile().run({"image": samples})
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["pooled"], expected["pooled"], strict=True)


def test_flowers_clients_do_better_together_than_any_alone(tmp_path: Path) -> None:
    needs("flwr")
    command = [sys.executable, EXAMPLE.with_name("flower_digits.py")]
    *alone, together = map(
        float, re.findall(r"([\d.]+)%", subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600))
    )
    assert len(alone) == 3 and 20 < max(alone) < 50 < 80 < together
