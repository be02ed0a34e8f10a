"""NNTrainer's table of layers."""

from __future__ import annotations

from dunnock.formats.nntrainer.description import Description
from dunnock.formats.nntrainer.network import Network

_COLUMN = 20
_WIDTH = 4 * _COLUMN


def _row(*cells: str) -> str:
    return "".join(cell[: _COLUMN - 1].rjust(_COLUMN) for cell in cells)


def _spelled(shape: tuple[int, ...]) -> str:
    return ":".join(map(str, shape))


def summary_table(description: Description, network: Network | None, *, with_weights: bool = False) -> str:
    """With no `network`, only the names and types are known."""
    blocks = [[_row(layer.name, layer.type, "", "")] for layer in description.layers if network is None]
    if network is not None:
        shapes = {weight.name: weight.shape for weight in network.weights}
        for node in network.nodes:
            first, *others = [port.layer for port in node.inputs] or [""]
            shape = _spelled(network.sizes.shape(network.results[node.name][0].shape))
            blocks.append([_row(node.name, node.layer.type, shape, first), *(_row("", "", "", n) for n in others)])
            for name in network.layer_weights[node.name] if with_weights else ():
                blocks[-1].append(_row("", name.partition(":")[2], _spelled(shapes[name]), ""))
    heading, rule = _row("Layer name", "Layer type", "Output dimension", "Input layer"), "=" * _WIDTH
    body = f"\n{'-' * _WIDTH}\n".join("\n".join(block) for block in blocks)
    return "\n".join([rule, heading, rule, *([body, rule] if blocks else []), ""])
