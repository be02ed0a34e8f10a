"""Attention."""

from __future__ import annotations

import math
from typing import Unpack

from dunnock.api.builder.call import Call
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Operand, Result, Tensor
from dunnock.ir import dims
from dunnock.ir.types import BOOL
from dunnock.ir.values import Value, apply, as_value
from dunnock.ops.composites.attention import attention, causal_mask


def _group_size(call: Call, query: Value, key: Value, value: Value) -> int:
    """One key head simply broadcasts, but as a group its keys are packed once for all the query heads."""
    if min(query.rank, key.rank, value.rank) < 3:
        return 1
    heads, key_heads, value_heads = (x.shape[-3] for x in (query, key, value))
    if not (isinstance(heads, int) and isinstance(key_heads, int) and 0 < key_heads < heads):
        return 1
    if heads % key_heads:
        call.refuse(f"query has {heads} heads, which is no multiple of the key's {key_heads}", spoils_shapes=True)
    return heads // key_heads if key_heads == value_heads else 1


class ScaledDotProduct(Core):
    def attention(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        /,
        *,
        mask: Operand | None = None,
        causal: bool = False,
        scale: float | None = None,
        soft_cap: float | None = None,
        **result: Unpack[Result],
    ) -> Tensor:
        """`softmax(query @ key.T * scale + mask) @ value`, each of the three being [..., heads, length, size].

        `scale` is `1 / sqrt(size)` unless given. With fewer key and value heads, neighbouring query heads share one.
        A boolean `mask` is true where a query sees a key, and a float one is added. With `causal`, the queries are the
        last of the keys' positions, and see none after their own. A query that sees no key gives zeros. `soft_cap`
        bounds the scores before the mask, as `soft_cap * tanh(scores / soft_cap)`.
        """
        with self._call("attention", result) as call:
            queries = call.floating(query, "query", min_rank=2)
            keys = call.floating(key, "key", min_rank=2)
            values = call.floating(value, "value", min_rank=2)
            *_, length, size = queries.shape
            total = keys.shape[-2]
            gain: float | Value
            if scale is not None:
                gain = call.number("scale", scale)
            elif isinstance(size, int):
                gain = 1 / math.sqrt(max(size, 1))
            else:
                gain = 1 / apply("sqrt", as_value(dims.maximum(size, 1), queries.dtype))
            cap = 0 if soft_cap is None else call.number("soft_cap", soft_cap, 0)
            masks = []
            if mask is not None:
                is_boolean = call.stored(mask, "mask").value.dtype == BOOL
                masks.append(call.real(mask, "mask") if is_boolean else call.parameter(mask, "mask", queries))
            if call.flag("causal", causal):
                masks.append(causal_mask(length, total, total - length))
            mixed = attention(
                queries,
                keys,
                values,
                scale=gain,
                soft_cap=cap,
                masks=masks,
                zeroes_masked_rows=mask is not None or dims.at_least(total, length) != 1,
                group_size=_group_size(call, queries, keys, values),
            )
            return call.finish(call.shaped(mixed, (*mixed.shape[:-2], length, values.shape[-1]), "the masked result"))
