"""One call of a builder: reads its operands as the numbers that they stand for, and stores its results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any

import numpy as np

from dunnock.api.builder.rules import CHANGE_CALL, Rules, as_list
from dunnock.api.builder.tensor import Draft, Result, Tensor, draft_of, value_of
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import DunnockError, Origin, Problem, quoted
from dunnock.ir.graph import ancestry
from dunnock.ir.problems import gathering
from dunnock.ir.rules import MEND_FILE, MEND_SIZES, NUMERIC, check_kind
from dunnock.ir.types import BOOL, FLOAT32, INT64, UINT8, Array, DType, Quantization, TensorType, is_half, kind_of
from dunnock.ir.values import Value, as_value, cast, constant, data_of
from dunnock.ops.composites.quantization import Dequantize, Quantize, after_moves
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.primitives.indexing import index_error
from dunnock.ops.primitives.sources import Input

ANY = NUMERIC + "b"


@dataclass(frozen=True)
class Stored:
    """Values as they lie in memory, with what they mean."""

    value: Value
    quantization: Quantization | None = None

    @property
    def real(self) -> Value:
        return self.value if self.quantization is None else Dequantize(self.quantization)(self.value)

    def __str__(self) -> str:
        return f"{'' if self.quantization is None else 'quantised '}{self.value.type}"


class RefusedCall(DunnockError):
    """`results` are what the call would have given, if that is known. Their shapes count only if `has_shapes`."""

    results: Sequence[Stored] = ()
    has_shapes = False


def own_copy(data: Array) -> Array:
    """Any byte but 0 is true, and becomes 1."""
    if data.dtype == BOOL:
        return np.array(data.view(UINT8) != 0, order="C")
    return np.array(data, data.dtype.newbyteorder("="), order="C")


def _is_number(given: object) -> bool:
    return isinstance(given, int | float) and not isinstance(given, np.generic)


class Call(Rules):
    """A context manager, which raises all that was noted in it as one error that names the node."""

    def __init__(self, draft: Draft, operator: str, options: Result) -> None:
        super().__init__(draft.extents)
        self._draft, self._options = draft, options
        self._formats: list[tuple[DType, Quantization]] = []
        """Those of the quantised operands, from which the result takes its own."""
        self._half: DType | None = None
        self._results: list[Stored] = []
        self.origin = Origin(self._name(operator, options.get("name")), operator)
        self.asked_dtype = None if options.get("dtype") is None else self.dtype(options["dtype"])
        self.asked_quantization = options.get("quantization")
        if unknown := options.keys() - Result.__annotations__.keys():
            self.refuse(f"it has no option {quoted(sorted(unknown))}", f"see help(dunnock.GraphBuilder.{operator})")

    def _name(self, operator: str, given: object) -> str:
        taken = self._draft.node_names
        if given is None:
            return next(name for n in itertools.count(len(taken)) if (name := f"{operator}_{n}") not in taken)
        if not isinstance(given, str) or not given:
            self.refuse(f"a name must be text, and not empty, but is {given!r}")
        elif given in taken:
            self.refuse(f"another node is already called {given!r}", "give each its own name")
        return str(given)

    def __enter__(self) -> Call:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(failure, DunnockError):
            self.problems.extend(() if self.is_guessing else failure.problems)
        elif failure is not None and not (self.problems and isinstance(failure, Exception)):
            return
        if self.problems:  # Any other failure came of a stand-in.
            refusal = RefusedCall(*dict.fromkeys(map(self._worded, self.problems)))
            refusal.results, refusal.has_shapes = self._results, not self.is_guessing
            raise refusal from None

    def _worded(self, problem: Problem) -> Problem:
        if problem.remedy in (MEND_FILE, MEND_SIZES):
            problem = replace(problem, remedy=CHANGE_CALL)
        return problem if problem.node is not None else problem.at(self.origin)

    # Operands.

    def stored(self, given: object, role: str = "x", *, rank: int | None = None, min_rank: int = 0) -> Stored:
        """An operand as it is, quantised or not."""
        if isinstance(given, Tensor):
            if draft_of(given) is not self._draft:
                self.refuse(f"{role} belongs to another builder", "make all tensors of a model with one builder")
            x = Stored(value_of(given), given.quantization)
        elif isinstance(given, np.ndarray | np.generic):
            dtype = self.dtype(given.dtype)
            x = Stored(constant(own_copy(np.asarray(given)), dtype))
        elif _is_number(given):
            x = Stored(self.scalar(role, given, FLOAT32 if isinstance(given, float) else np.dtype(type(given))))
        else:
            cause = f"{role} must be a tensor, an array or a number, but is a {type(given).__name__}"
            self.refuse(cause, "make it with the builder's input or constant", spoils_shapes=True)
            return Stored(self._of_any_size(FLOAT32, rank or min_rank or 1))
        if x.value.rank < min_rank or rank not in (None, x.value.rank):
            wanted = f"at least {min_rank}" if rank is None else rank
            self.refuse(f"{role} must have {wanted} axes, but is {x}", spoils_shapes=True)
            return Stored(self._of_any_size(x.real.dtype, min_rank if rank is None else rank))
        return x

    def stand_in(self, dtype: DType, shape: Sequence[Dim]) -> Value:
        return Input("", TensorType(dtype, tuple(shape)))()

    def _of_any_size(self, dtype: DType, rank: int) -> Value:
        return self.stand_in(dtype, [dims.symbol(f"?{len(self.problems)}.{axis}") for axis in range(rank)])

    def scalar(self, role: str, number: Any, dtype: DType) -> Value:
        kind = kind_of(dtype)
        if kind in "iu":
            fits = np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number)
        else:
            fits = isinstance(number, bool) if kind == "b" else isinstance(number, float) or abs(number) < 2**1023
        if not fits:
            self.refuse(f"{role} is {number!r}, which {dtype} cannot hold", "convert the tensors with astype")
            number = 0
        return as_value(float(number), dtype) if kind == "f" else constant(int(number), dtype)

    def meaning(self, x: Stored, role: str = "x", kinds: str = ANY) -> Value:
        """The numbers that `x` stands for. Its quantisation becomes a candidate for the result's."""
        if x.quantization is not None:
            if "f" not in kinds:
                self.refuse(f"{role} must not be quantised, but is {x}", "dequantize it, and convert it with astype")
                return cast(x.value, BOOL if kinds == "b" else x.value.dtype)
            self._formats.append((x.value.dtype, x.quantization))
        with gathering(self.problems):
            check_kind(kinds, **{role: x.real.type})
            return x.real
        return cast(x.value, FLOAT32 if "f" in kinds else BOOL if "b" in kinds else INT64)

    def real(
        self, given: object, role: str = "x", kinds: str = ANY, *, rank: int | None = None, min_rank: int = 0
    ) -> Value:
        return self.meaning(self.stored(given, role, rank=rank, min_rank=min_rank), role, kinds)

    def floating(self, given: object, role: str = "x", *, rank: int | None = None, min_rank: int = 0) -> Value:
        """Halves are computed in float32, where an epsilon keeps its value, and the result is narrowed again."""
        x = self.real(given, role, "f", rank=rank, min_rank=min_rank)
        if is_half(x.dtype):
            self._half, x = x.dtype, cast(x, FLOAT32)
        return x

    def parameter(self, given: object, role: str, x: Value, *, rank: int | None = None) -> Value:
        """Real numbers of the type of `x`. They may be quantised whether `x` is or not, and float32 beside halves."""
        if _is_number(given):
            return self.scalar(role, given, x.dtype)
        held = self.stored(given, role, rank=rank)
        if held.real.dtype not in (x.dtype, self._half or x.dtype):
            self.refuse(f"{role} must be {self._half or x.dtype} or quantised, but is {held}", "convert it with astype")
        return cast(held.real, x.dtype)

    def weights(self, given: object, x: Value, *, rank: int | None = None, role: str = "weights") -> Value:
        """A factor, which leaves the range of a quantised result open unless it is quantised as `x` is."""
        if self._formats and isinstance(given, Tensor) and given.quantization is not None:
            self._formats.append((given.dtype, given.quantization))
        return self.parameter(given, role, x, rank=rank)

    def alike(self, kinds: str = ANY, **operands: object) -> list[Value]:
        """Operands that must have one type. There is no promotion."""
        held = {role: self.stored(given, role) for role, given in operands.items() if not _is_number(given)}
        if not held:
            widest = max(operands, key=lambda role: isinstance(operands[role], float))
            held = {widest: self.stored(operands[widest], widest)}
        if len({(x.real.dtype, x.quantization is None) for x in held.values()}) > 1:
            listed = " and ".join(f"{role} is {x}" for role, x in held.items())
            self.refuse(f"its operands must have one type, but {listed}", "convert with astype, quantize or dequantize")
        values = {role: self.meaning(x, role, kinds) for role, x in held.items()}
        dtype = next(iter(values.values())).dtype
        return [
            cast(values[role], dtype) if role in values else self.scalar(role, given, dtype)
            for role, given in operands.items()
        ]

    def several(self, given: object, role: str) -> dict[str, object]:
        if not (entries := None if isinstance(given, np.ndarray) else as_list(given)):
            self.refuse(f"{role} must be a list of one or more tensors, but is {given!r}", spoils_shapes=True)
        return {f"{role}[{place}]": entry for place, entry in enumerate(entries or [0.0])}

    def indices(self, given: object, role: str = "indices", *, rank: int | None = None, min_rank: int = 0) -> Value:
        x = self.meaning(self.stored(given, role, rank=rank, min_rank=min_rank), role, "iu")
        if x.dtype == np.uint64:
            self.refuse(f"{role} cannot be uint64, whose largest values would count from the end", "use int64")
        return x if x.dtype.kind == "i" else cast(x, INT64)

    def check_within(self, indices: Value, extent: Dim) -> None:
        """Constant indices are checked now, and others in each run."""
        if (data := data_of(indices)) is not None and isinstance(extent, int) and not self.is_guessing:
            for index in data[(data < -extent) | (data >= extent)][:1]:
                self.problems.extend(index_error(int(index), extent).problems)

    def shaped(self, x: Value, shape: Sequence[Dim], role: str) -> Value:
        with gathering([] if self.is_guessing else self.problems):
            return expect_shape(x, shape, role)
        return self.stand_in(x.dtype, shape)

    # Results.

    def keeps(self, *operands: Stored) -> bool:
        """Whether the result can hold the very bytes of these operands."""
        dtype, quantization = operands[0].value.dtype, operands[0].quantization
        return (
            all((x.value.dtype, x.quantization) == (dtype, quantization) for x in operands)
            and (self.asked_dtype is None or self.asked_dtype == dtype)
            and self.asked_quantization in (None, quantization)
        )

    def moved(self, x: Stored, result: Value) -> Stored:
        """`result` was made from `x.value` by moves alone."""
        if x.quantization is None:
            return self.store(result)
        quantization = after_moves(x.quantization, x.value, result)
        if quantization is None:
            cause = f"it mixes or repeats the channels of {x}, which each have their own scale"
            self.refuse(cause, "quantize it with one scale first, or dequantize it")
        held = Stored(result, quantization)
        return held if quantization is None or self.keeps(held) else self.store(self.meaning(held))

    def move(self, x: Stored, change: Callable[[Value], Value]) -> Tensor:
        return self.give(self.moved(x, change(x.value)))[0]

    def store(self, value: Value, usual: Callable[[DType], Quantization] | None = None) -> Stored:
        """`usual` gives the quantisation of a result whose range is fixed, such as a probability."""
        dtype, quantization = self.asked_dtype, self.asked_quantization
        is_real = kind_of(value.dtype) == "f"
        if is_real and self._formats and dtype is not None and kind_of(dtype) == "f" and quantization is None:
            return Stored(cast(value, dtype))
        if is_real and (self._formats or quantization is not None):
            return self._quantized(value, usual)
        if quantization is not None:
            self.refuse(f"its result is {value.dtype}, which cannot be quantised", "leave quantization= out")
        value = cast(value, self._half) if is_real and self._half is not None else value
        if dtype is not None and dtype != value.dtype:
            self.refuse(f"its result is {value.dtype}, not {dtype}", "leave dtype= out, and convert with astype")
        return Stored(value)

    def _quantized(self, value: Value, usual: Callable[[DType], Quantization] | None) -> Stored:
        dtype, given = self.asked_dtype, self.asked_quantization
        if dtype is None and not self._formats:
            self.refuse("a quantised result of float operands needs a type", "give dtype=, such as np.int8")
            return Stored(value)
        dtype = self._formats[0][0] if dtype is None else dtype
        if given is None and usual is not None and dtype.kind in "iu":
            given = usual(dtype)
        elif given is None:
            given = self._formats[0][1]
            if set(self._formats) != {(dtype, given)} or given.axis is not None:
                cause = "its result has no quantisation, since its operands do not share one type, scale and zero point"
                self.refuse(cause, "give quantization=, or dtype=np.float32 for a real result")
                return Stored(cast(value, dtype))
        quantization = self.quantization(given, dtype, value.shape)
        if quantization is None:
            return Stored(cast(value, dtype))
        return Stored(Quantize(dtype, quantization)(cast(value, FLOAT32)), quantization)

    def positions(self, value: Value) -> Stored:
        """Indices or sizes: int64, unless int32 is asked for."""
        dtype = INT64 if self.asked_dtype is None else self.asked_dtype
        if dtype.name not in ("int32", "int64") or self.asked_quantization is not None:
            self.refuse("its indices are plain int64 or int32", "give one of those as dtype=, and no quantization=")
        return Stored(cast(value, dtype))

    def give(self, *results: Stored) -> tuple[Tensor, ...]:
        self._results = list(results)
        if not self.problems:
            self._draft.node_names.add(self.origin.name)
            for node in ancestry([x.value for x in results], stop=self._draft.made):
                node.origins = node.origins or (self.origin,)
                self._draft.made.add(node)
        draft = Draft() if self.problems else self._draft
        return tuple(Tensor(draft, x.value, x.quantization, self.origin.name) for x in results)

    def finish(self, value: Value, usual: Callable[[DType], Quantization] | None = None) -> Tensor:
        return self.give(self.store(value, usual))[0]
