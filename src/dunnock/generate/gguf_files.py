"""A GGUF file: its settings, its weights, and its tokenizer."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import gguf
import numpy as np

from dunnock.generate.description import Description, Matrix, check_family, damaged, rotary_frequencies, unknown
from dunnock.generate.matrices import BLOCK_FORMATS, from_gguf
from dunnock.generate.text import TextSettings
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import FLOAT32, dtype_named

_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}


def _split(pattern: str) -> list[dict[str, Any]]:
    words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [words, _BYTES | {"use_regex": False}]


_PRE_TOKENIZERS = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": _split(_WORDS % "{1,3}"),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _split(_WORDS % "")),
}
"""A file only names how its text is split into words."""
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>")
"""Control tokens that end an answer, whichever one the file calls its end."""


class GgufFile:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            if file.read(4) != b"GGUF":
                raise error(f"{path!r} is no GGUF file", "give a .gguf file, or a model's folder")
        try:
            self._reader = reader = gguf.GGUFReader(path)
            self._fields = {name: field.contents() for name, field in reader.fields.items()}
        except (ValueError, IndexError, KeyError, OverflowError, MemoryError) as failure:
            raise damaged(path, failure) from None
        if reader.byte_order != "I":
            raise unknown("a big-endian GGUF file", "choose the little-endian one")
        if self._fields.get("split.count", 1) > 1:
            raise unknown("a GGUF file in several parts", "join them with llama-gguf-split --merge")

    def description(self) -> Description:
        family = check_family(self._fields.get("general.architecture"))
        settings = {key.partition(".")[2]: x for key, x in self._fields.items() if key.startswith(f"{family}.")}
        known = (*_FLOAT_TYPES, *BLOCK_FORMATS)
        if others := sorted({tensor.tensor_type.name for tensor in self._reader.tensors} - {*known}):
            raise unknown(f"the block format {quoted(others)}", f"choose a file whose weights are {quoted(known)}")
        for key in ("expert_count", "attention.sliding_window"):
            if settings.get(key):
                raise unknown(f"{family}.{key}")
        heads = settings["attention.head_count"]
        head_size = settings.get("attention.key_length", settings["embedding_length"] // heads)
        if settings.get("rope.dimension_count", head_size) != head_size:
            raise unknown("a rotary embedding of part of each head")
        factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear")) or 1
        if (scaling := settings.get("rope.scaling.type", "linear")) not in ("none", "linear"):
            raise unknown(f"the rope scaling {scaling!r}")
        frequencies = rotary_frequencies(settings.get("rope.freq_base", 10000), head_size)
        tensors = {tensor.name: partial(_matrix, tensor) for tensor in self._reader.tensors}
        if (divisors := tensors.pop("rope_freqs.weight", None)) is not None:  # Llama 3's scaling.
            frequencies = frequencies / np.asarray(divisors())
        return Description(
            family=family,
            layers=settings["block_count"],
            heads=heads,
            key_heads=settings.get("attention.head_count_kv", heads),
            head_size=head_size,
            epsilon=settings["attention.layer_norm_rms_epsilon"],
            frequencies=frequencies / factor if scaling == "linear" else frequencies,
            is_interleaved=family == "llama",
            longest_context=settings["context_length"],
            tensors=tensors,
        )

    def text(self) -> TextSettings:
        settings = {key.rpartition(".")[2]: x for key, x in self._fields.items() if key.startswith("tokenizer.")}
        if (kind := settings.get("model", "none")) in ("none", "no_vocab"):
            return TextSettings(None, None, {}, frozenset())
        remedy = "use the model's folder of safetensors, which has its tokenizer.json"
        if kind != "gpt2":
            raise unknown(f"the GGUF tokenizer {kind!r}", remedy)
        if (pre := settings.get("pre")) not in _PRE_TOKENIZERS:
            raise unknown(f"the GGUF pre-tokenizer {pre!r}", remedy)
        tokens = settings["tokens"]
        kinds = settings.get("token_type", [gguf.TokenType.NORMAL] * len(tokens))
        ids = {key.removesuffix("_id"): number for key, number in settings.items() if key.endswith("_token_id")}
        stops = {ids[name] for name in ("eos_token", "eot_token", "eom_token") if name in ids}
        stops |= {at for at, token in enumerate(tokens) if token in _ENDINGS and kinds[at] == gguf.TokenType.CONTROL}
        starts = [ids["bos_token"]] if settings.get("add_bos_token", pre == "llama-bpe") else []
        return TextSettings(
            json.dumps(_tokenizer(tokens, kinds, settings["merges"], pre)),
            settings.get("chat_template"),
            {name: tokens[number] for name, number in ids.items()},
            frozenset(stops),
            tuple(starts),
        )


def _matrix(tensor: gguf.ReaderTensor) -> Matrix:
    if (name := tensor.tensor_type.name) in _FLOAT_TYPES:
        return np.array(tensor.data.view(dtype_named(_FLOAT_TYPES[name])), FLOAT32)
    return from_gguf(name, np.array(tensor.data, ndmin=2))


def _tokenizer(tokens: list[str], kinds: list[int], merges: list[str], pre: str) -> dict[str, Any]:
    """In the form of a tokenizer.json."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": token, "special": kind == gguf.TokenType.CONTROL, **plain}
        for number, (token, kind) in enumerate(zip(tokens, kinds))
        if kind in (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    ]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "NFC"} if "qwen" in pre else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[pre]},
        "decoder": _BYTES,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": pre == "llama-bpe"},
    }
