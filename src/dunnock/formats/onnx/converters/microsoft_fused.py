"""ONNX Runtime's operators that are another operator with one step before or after it, or none."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnx import helper

from dunnock.formats.onnx.converters.microsoft_layers import plus
from dunnock.formats.onnx.converters.recurrent import ACTIVATIONS, activation
from dunnock.formats.onnx.converters.registry import MICROSOFT, convert, converts
from dunnock.formats.onnx.converters.scales import read_scaling
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value, cast, clip
from dunnock.ops.primitives.movement import move_axis, reshape
from dunnock.passes.staging import Item

_OPSET = 13
_OWN_ATTRIBUTES = ("activation", "activation_params", "activation_alpha", "activation_beta", "activation_gamma")


def _plain(node: Node, operator: str, inputs: Sequence[Item], domain: str = "") -> Sequence[Item]:
    """`operator`, with those attributes of `node` that are not about its activation."""
    proto = helper.make_node(operator, [], node.output_names, domain=domain)
    proto.attribute.extend(attribute for attribute in node.proto.attribute if attribute.name not in _OWN_ATTRIBUTES)
    node.ignore(*(attribute.name for attribute in proto.attribute))
    return convert(node.inner(proto, inputs, _OPSET))


def _activation_name(node: Node, known: Collection[str]) -> str:
    if (name := node.text("activation", "")) and name not in known:
        raise unsupported(f"the activation {name!r}", "export the model before any runtime optimises it")
    return name


@converts("FusedGemm", domain=MICROSOFT)
def _fused_gemm(node: Node) -> Value:
    (product,) = _plain(node, "Gemm", [node.input(0), node.input(1), node.optional(2)])
    assert isinstance(product, Value)
    if not (name := _activation_name(node, ACTIVATIONS)):
        return product
    settings = {key: node.number(f"activation_{key}") for key in ACTIVATIONS[name] if node.has(f"activation_{key}")}
    return activation(node, name, settings)(product)


@converts("FusedConv", domain=MICROSOFT)
def _fused_conv(node: Node) -> Value:
    (result,) = _plain(node, "Conv", [node.input(0), node.input(1), node.optional(2)])
    assert isinstance(result, Value)
    result = plus(result, node.optional(3))
    if not (name := _activation_name(node, {*ACTIVATIONS, "Clip"})):
        return result
    keys = ("min", "max") if name == "Clip" else ACTIVATIONS[name]
    numbers = node.numbers("activation_params") if keys else ()
    if len(numbers) != len(keys):
        raise invalid(f"its activation_params must be {len(keys)} numbers for {name}, but are {list(numbers)}")
    return clip(result, *numbers) if name == "Clip" else activation(node, name, dict(zip(keys, numbers)))(result)


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def _quantized_embed_layer_normalization(node: Node) -> Sequence[Item]:
    def real(index: int) -> Value | None:
        if node.optional(index) is None:
            return None
        return read_scaling(node, index + 6, zero_index=index + 11).dequantize(node.input(index))

    inputs = [node.input(0), node.optional(1), *map(real, range(2, 7)), node.optional(7)]
    return _plain(node, "EmbedLayerNormalization", inputs, MICROSOFT)[:2]


@converts("DynamicQuantizeLSTM", domain=MICROSOFT)
def _dynamic_quantize_lstm(node: Node) -> Sequence[Item]:
    """The weights are made real. ONNX Runtime rounds the activations to bytes too, which only loses digits."""

    def real(index: int, scale_index: int) -> Value:
        stored, scale = node.input(index, min_rank=3), node.floating(scale_index, min_rank=1)
        shape = (scale.shape[0], 1, dims.product(scale.shape[1:]))
        zero_point = reshape(cast(node.input(scale_index + 1), FLOAT32), shape)
        return move_axis((cast(stored, FLOAT32) - zero_point) * reshape(scale, shape), 1, 2)

    return _plain(node, "LSTM", [node.input(0), real(1, 8), real(2, 10), *map(node.optional, range(3, 8))])


_STANDARD_TWINS = {"ExpandDims": "Unsqueeze", "GatherND": "GatherND", "GridSample": "GridSample", "Trilu": "Trilu"}


@converts(*_STANDARD_TWINS, domain=MICROSOFT)
def _adopted(node: Node) -> Sequence[Item]:
    """ONNX has since taken these in."""
    return _plain(node, _STANDARD_TWINS[node.operator], node.items(0))


@converts("TransposeMatMul", domain=MICROSOFT)
def _transpose_matmul(node: Node) -> Sequence[Item]:
    return _plain(node, "FusedMatMul", node.items(0), MICROSOFT)
