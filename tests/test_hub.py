"""`hf://` addresses, against a stand-in for the hub's client."""

import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest

import dunnock
from dunnock.api.hub import parse_address
from tests.onnx_import.models import fed, one_node, weights

COMMIT = "a" * 40


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("me/net/onnx/m.onnx", ("me/net", None, None, "onnx/m.onnx")),
        ("me/net", ("me/net", None, None, "")),
        ("datasets/me/net@v1/m.onnx", ("me/net", "dataset", "v1", "m.onnx")),
        ("spaces/me/net/m@2x.onnx", ("me/net", "space", None, "m@2x.onnx")),
        ("me/net@refs/pr/10/m.onnx", ("me/net", None, "refs/pr/10", "m.onnx")),
        ("me/net@feature%2Fsmall/m.onnx", ("me/net", None, "feature/small", "m.onnx")),
    ],
)
def test_addresses(address, expected):
    assert parse_address(f"hf://{address}") == expected


def test_external_data_comes_from_the_models_own_commit(monkeypatch, tmp_path):
    (remote := tmp_path / "remote" / "onnx").mkdir(parents=True)
    matrix, asked = weights(32, 32), []
    onnx.save(one_node("MatMul", fed(1, 32), matrix), remote / "m.onnx", save_as_external_data=True, location="m.data")

    def download(repository, file, *, repo_type, revision):
        asked.append((file, revision))
        (local := tmp_path / "snapshots" / COMMIT / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(remote.parent / file, local))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    session = dunnock.load("hf://me/net@v1/onnx/m.onnx").compile(backends=["reference"])
    np.testing.assert_allclose(session.run({"x0": np.eye(1, 32, dtype=np.float32)})["y0"], matrix[:1])
    assert asked == [("onnx/m.onnx", "v1"), ("onnx/m.data", COMMIT)]
