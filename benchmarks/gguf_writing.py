"""Writes a folder of safetensors as a GGUF file, in the layout that llama.cpp's converter gives."""

from __future__ import annotations

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  NumPy then knows bfloat16.
import numpy as np
from safetensors.numpy import load_file


def _interleaved(weights: np.ndarray, heads: int) -> np.ndarray:
    return weights.reshape(heads, 2, -1, *weights.shape[1:]).swapaxes(1, 2).reshape(weights.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, pre: str, config: dict) -> None:
    tokenizer, settings = (json.loads((folder / f"{x}.json").read_text()) for x in ("tokenizer", "tokenizer_config"))
    added = {each["id"]: each for each in tokenizer["added_tokens"]}
    known = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    known |= {number: each["content"] for number, each in added.items()}
    kinds = dict.fromkeys(known, gguf.TokenType.NORMAL)
    kinds |= {n: gguf.TokenType.CONTROL if x["special"] else gguf.TokenType.USER_DEFINED for n, x in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([known.get(number, f"[PAD{number}]") for number in range(config["vocab_size"])])
    writer.add_token_types([kinds.get(number, gguf.TokenType.UNUSED) for number in range(config["vocab_size"])])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def write_gguf(folder: Path, path: Path, kind: str = "F32", pre: str = "smollm", **settings: object) -> Path:
    """`kind` is the type of its matrices. `settings` are added to the architecture's."""
    config = json.loads((folder / "config.json").read_text())
    family, heads, key_heads = (config[key] for key in ("model_type", "num_attention_heads", "num_key_value_heads"))
    writer, head_size = gguf.GGUFWriter(path, family), config.get("head_dim", config["hidden_size"] // heads)
    stated = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head_size),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config["rope_theta"]),
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (stated | settings).items():
        adders[type(value)](f"{family}.{key}", value)
    _add_tokenizer(writer, folder, pre, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, stored in load_file(folder / "model.safetensors").items():
        weights, own = stored.astype(np.float32), names.get_name(name, (".weight", ".bias"))
        if family == "llama" and (count := {"attn_q": heads, "attn_k": key_heads}.get(own.split(".")[-2])):
            weights = _interleaved(weights, count)
        stored = gguf.GGMLQuantizationType[kind if weights.ndim == 2 else "F32"]
        writer.add_tensor(own, gguf.quantize(weights, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
