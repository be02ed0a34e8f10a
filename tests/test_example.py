"""The README's first command, run as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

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
