"""A small, seeded share of what `trials` and `fuzz` do at length."""

import os
import sys
import time

import pytest

from tests.robustness import trials
from tests.robustness.subjects import READERS

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory reads /proc"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.slow
def test_damaged_files_run_or_are_refused(reader, tmp_path):
    found = trials.outcomes(trials.small_files(reader, tmp_path), range(300), tmp_path)
    assert found.keys() == {"ran", "refused"}, found


def test_the_trials_notice_exceptions_crashes_and_hangs(tmp_path, monkeypatch):
    faults = iter([lambda: 1 / 0, lambda: os._exit(3), lambda: time.sleep(60)])
    monkeypatch.setattr(trials, "exercise", lambda reader, fault, folder: fault())
    monkeypatch.setattr(trials, "MOST_SECONDS", 2)
    found = [list(trials.outcomes(lambda rng, fault=fault: ("", fault), [0], tmp_path)) for fault in faults]
    assert found == [["ZeroDivisionError in "], ["crash 3"], ["hang"]]
