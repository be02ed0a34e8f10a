"""The part of ONNX Runtime's tools that optimum needs in order to run a model."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def _name(ort_type: str) -> str:
    element = ort_type.removeprefix("tensor(").removesuffix(")")
    return _NUMPY_NAMES.get(element, element)


class TypeHelper:
    """Whoever asks about PyTorch's types has imported it."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        try:
            return np.dtype(_name(ort_type)).type
        except TypeError:
            raise ValueError(f"NumPy has no type for {ort_type}") from None

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(sys.modules["torch"], _name(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return getattr(sys.modules["torch"], np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return np.dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_numpy_type_map(ort_session: Any) -> dict[str, Any]:
        ends = (*ort_session.get_inputs(), *ort_session.get_outputs())
        return {end.name: TypeHelper.ort_type_to_numpy_type(end.type) for end in ends}
