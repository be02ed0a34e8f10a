"""A Hugging Face folder: its configuration, its safetensors, and its tokenizer's files."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from dunnock.generate.description import Description, check_family, damaged, rotary_frequencies, unknown
from dunnock.generate.text import TextSettings
from dunnock.ir.errors import error
from dunnock.ir.types import FLOAT32, Array, dtype_named

TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja")
_INDEX = "model.safetensors.index.json"
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_FLOAT_TYPES = ("F32", "F16", "BF16")


def read_text(folder: str, name: str) -> str | None:
    try:
        with open(path := os.path.join(folder, name), encoding="utf-8-sig") as file:
            return file.read()
    except FileNotFoundError:
        return None
    except (OSError, UnicodeDecodeError) as failure:
        raise damaged(path, failure) from None


def read_json(folder: str, name: str) -> dict[str, Any]:
    """Empty where the file is absent."""
    try:
        settings = {} if (text := read_text(folder, name)) is None else json.loads(text)
        if not isinstance(settings, dict):
            raise ValueError("it holds no JSON object")
    except (ValueError, RecursionError) as failure:
        raise damaged(os.path.join(folder, name), failure) from None
    return {key: value for key, value in settings.items() if value is not None}


def weight_files(folder: str) -> list[str]:
    shards = read_json(folder, _INDEX).get("weight_map", {}).values()
    return sorted({os.path.basename(shard) for shard in shards}) or ["model.safetensors"]


def _own_name(name: str) -> str:
    """The name that a GGUF file gives the same weight."""
    layer, part, kind = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)", name, re.DOTALL).groups()  # type: ignore[union-attr]
    return name if part not in _NAMES else f"{'' if layer is None else f'blk.{layer}.'}{_NAMES[part]}{kind}"


def _tensors(path: str) -> dict[str, Callable[[], Array]]:
    import safetensors

    dtype_named("bfloat16")  # NumPy knows the name once its package is imported.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            types = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise error(
            f"the model's weights, {path!r}, do not exist", "download the whole folder, with safetensors"
        ) from None
    except (OSError, safetensors.SafetensorError) as failure:
        raise damaged(path, failure) from None
    if others := sorted(set(types.values()) - {*_FLOAT_TYPES}):
        raise unknown(f"a weight of the type {others[0]}", "choose the model's unquantised weights, or a GGUF file")

    def read(name: str) -> Array:
        with safetensors.safe_open(path, "numpy") as file:  # Opened for each, so that its pages are let go.
            return np.asarray(file.get_tensor(name), FLOAT32)

    return {_own_name(name): partial(read, name) for name in types if not name.endswith("rotary_emb.inv_freq")}


def _frequencies(config: Mapping[str, Any], head_size: int) -> Array:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise unknown("partial_rotary_factor")
    frequencies = rotary_frequencies(rope.get("rope_theta", config.get("rope_theta", 10000)), head_size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return frequencies
        case "linear":
            return np.asarray(frequencies / rope["factor"])
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clip(0, 1)
            return np.asarray(frequencies * kept + frequencies * (1 - kept) / rope["factor"])
        case other:
            raise unknown(f"the rope scaling {other!r}")


def check_config(config: Mapping[str, Any]) -> str:
    """Gives the family."""
    family = check_family(config.get("model_type"))
    if (kinds := config.get("architectures")) and not all(kind.endswith("ForCausalLM") for kind in kinds):
        raise unknown(f"the architecture {kinds[0]!r}", "choose a model for generating text")
    if "quantization_config" in config:
        raise unknown("quantization_config", "choose the model's unquantised weights, or a GGUF file")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise unknown(f"the activation {activation!r}")
    if config.get("use_sliding_window") or set(config.get("layer_types", ())) - {"full_attention"}:
        raise unknown("attention in a sliding window")
    _frequencies(config, 2)
    return family


def describe_folder(folder: str) -> Description:
    family = check_config(config := read_json(folder, "config.json"))
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim", 128 if family == "qwen3" else config["hidden_size"] // heads)
    tensors = {
        name: read for file in weight_files(folder) for name, read in _tensors(os.path.join(folder, file)).items()
    }
    if not config.get("tie_word_embeddings") and "output.weight" not in tensors:
        raise error("the model lacks the weight 'lm_head.weight', and does not tie it", "download it again")
    return Description(
        family=family,
        layers=config["num_hidden_layers"],
        heads=heads,
        key_heads=config.get("num_key_value_heads", heads),
        head_size=head_size,
        epsilon=config.get("rms_norm_eps", 1e-6),
        frequencies=_frequencies(config, head_size),
        is_interleaved=False,
        longest_context=config["max_position_embeddings"],
        tensors=tensors,
    )


def folder_text(folder: str, model_settings: Mapping[str, Any]) -> TextSettings:
    """`model_settings` is the model's own configuration, which may name stop tokens too."""
    config = read_json(folder, "tokenizer_config.json")
    template = read_text(folder, "chat_template.jinja") or config.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    stated = (each.get("eos_token_id", []) for each in (model_settings, read_json(folder, "generation_config.json")))
    stops = frozenset(int(token) for tokens in stated for token in np.ravel(tokens))
    names = {key: token for key, token in config.items() if key in ("bos_token", "eos_token", "pad_token", "unk_token")}
    names = {key: token["content"] if isinstance(token, dict) else token for key, token in names.items()}
    return TextSettings(read_text(folder, "tokenizer.json"), template, names, stops)
