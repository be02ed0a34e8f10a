"""Which PyTorch module a node was exported from. Each of the two exporters has its own way to tell."""

from __future__ import annotations

import itertools
import re

from onnx import NodeProto

SCOPES = "pkg.torch.onnx.name_scopes"
"""Holds the paths of the modules round a node, and then its own name: `['', 'mlp', 'mlp.0', 'linear']`."""


def torch_module_of(node: NodeProto) -> str:
    for entry in node.metadata_props:
        if entry.key == SCOPES and isinstance(entry.value, str):
            scopes = re.findall("'([^']*)'", entry.value)
            return str(scopes[-2]) if len(scopes) > 1 else ""
    # A damaged name arrives as bytes.
    if not isinstance(node.name, str) or not node.name.startswith("/"):
        return ""
    # A numbered child repeats its parent's name: /mlp/mlp.0/MatMul.
    pairs = itertools.pairwise(node.name.split("/")[1:])
    return ".".join(part for part, following in pairs if not following.startswith(f"{part}."))
