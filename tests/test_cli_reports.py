"""What `profile`, `verify` and `--help` show first."""

import dataclasses

import onnx
import pytest
from typer.testing import CliRunner

import dunnock
from dunnock.cli.app import app
from tests.onnx_import.models import from_text

LONG = "layer" * 40


@pytest.fixture
def path(tmp_path):
    model = from_text(f"(float[8, 8] x) => (float[8, 8] y) {{ {LONG} = MatMul(x, x) y = Softmax({LONG}) }}")
    model.graph.node[0].name = LONG
    onnx.save(model, tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


def lines_of(*arguments):
    return CliRunner().invoke(app, arguments).stdout.splitlines()


@pytest.mark.parametrize("spread", [0.05, 0.5])
def test_a_profile_has_totals_by_operator_and_tells_of_noise(spread, path, monkeypatch):
    measure = dunnock.profile
    monkeypatch.setattr(dunnock, "profile", lambda *a, **k: dataclasses.replace(measure(*a, **k), spread=spread))
    lines = lines_of("profile", path, "--seconds", "0")
    assert ("too noisy" in lines[1]) == (spread == 0.5)
    totals = [line.split() for line in lines[lines.index("By operator:") + 2 :]]
    assert {row[0] for row in totals} == {"MatMul", "Softmax"}
    assert float(totals[0][2]) >= float(totals[1][2])


def test_verify_leads_with_its_verdict_and_fits_120_columns(path):
    lines = lines_of("verify", path)
    assert lines[0].startswith("They agree") and any("layerlayer" in line for line in lines)
    assert max(map(len, lines)) <= 120


def test_a_flag_shows_no_type():
    (line,) = (line for line in lines_of("check", "--help") if "--json" in line)
    assert "bool" not in line.lower()
