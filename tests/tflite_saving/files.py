"""Saving a model as TFLite, and looking into the file with LiteRT's own schema."""

from collections import Counter
from dataclasses import replace

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType

import dunnock
from dunnock.api.model import module_of
from dunnock.formats.tflite.writer.drafting import drafted
from dunnock.ir.module import Description

KERNELS = (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.AUTO)
NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def as_tflite(model: dunnock.Model) -> bytes:
    return drafted(module_of(model)).to_bytes()


def without_source(model: dunnock.Model) -> dunnock.Model:
    """So that no operator of its file is kept."""
    return dunnock.Model(replace(module_of(model), description=Description()))


def tables(contents: bytes) -> schema.ModelT:
    return schema.ModelT.InitFromPackedBuf(contents)


def operators(contents: bytes) -> Counter:
    model = tables(contents)
    codes = (model.operatorCodes[each.opcodeIndex] for each in model.subgraphs[0].operators)
    return Counter(NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in codes)


def float_tensors(contents: bytes) -> list[str]:
    tensors = tables(contents).subgraphs[0].tensors
    return [tensor.name.decode() for tensor in tensors if tensor.type == schema.TensorType.FLOAT32]
