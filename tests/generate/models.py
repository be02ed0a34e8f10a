"""Tiny seeded language models. Run as a module, it records transformers' logits for them."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDED = Path(__file__).with_name("transformers_logits.npz")
VOCABULARY, WIDTH, CONTEXT = 320, 64, 300
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 150).tolist()
PLACES = [0, 1, 16, 17, 128, 149]
"""Those whose logits are recorded: on both sides of a chunk's end."""
SCRIPTS = "Hello, it's 12345.67!\n\n  Grüße, Привет мир, 你好世界, مرحبا, नमस्ते, 🐦‍⬛\ttabs  and <|end|> marks "
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: "
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama": {"model_type": "llama"},
    "llama3": {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "linear": {"model_type": "llama", "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
}


def _shapes(config):
    size = config.get("head_dim", WIDTH // 4)
    layer = {f"self_attn.{part}_proj.weight": (heads * size, WIDTH) for part, heads in zip("qkv", (4, 2, 2))}
    if config["model_type"] == "qwen2":
        layer |= {name.replace("weight", "bias"): shape[:1] for name, shape in layer.items()}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{part}_norm.weight": (size,) for part in "qk"}
    layer |= {"self_attn.o_proj.weight": (WIDTH, 4 * size), "mlp.down_proj.weight": (WIDTH, 96)}
    layer |= {f"mlp.{part}_proj.weight": (96, WIDTH) for part in ("gate", "up")}
    layer |= {f"{part}_layernorm.weight": (WIDTH,) for part in ("input", "post_attention")}
    shapes = {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    return shapes if config["tie_word_embeddings"] else shapes | {"lm_head.weight": (VOCABULARY, WIDTH)}


def _tokenizer():
    """Byte-level BPE. As in Qwen, the model has more tokens than it names. Its truncation must be ignored."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    merges = [pair.split() for pair in ("l l", "H e", "He ll", "Hell o", "Ġ a", "n d", "Ġa nd", "1 2", "Ġ Ġ", "Ã ¼")]
    tokens = ["<|end|>", *map(chr, [*printable, *range(256, 512 - len(printable))]), *map("".join, merges)]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    digits = {"type": "Digits", "individual_digits": True}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 200, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": 0, "content": tokens[0], "special": True, **plain}],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges},
    }


def write_folder(folder, variant="llama", **changes):
    config = {
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
        **VARIANTS[variant],
    }
    random = np.random.default_rng(1)
    weights = {name: random.normal("norm" in name, 0.15, shape) for name, shape in _shapes(config).items()}
    folder.mkdir(exist_ok=True)
    save_file({name: x.astype(np.float32) for name, x in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|end|>"}))
    return folder


def record():
    import torch
    from transformers import AutoModelForCausalLM

    logits = {}
    for variant in VARIANTS:
        with tempfile.TemporaryDirectory() as name, torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(write_folder(Path(name), variant), dtype=torch.float32)
            logits[variant] = model(torch.tensor([TOKENS])).logits[0, PLACES].numpy()
    np.savez(RECORDED, **logits)


if __name__ == "__main__":
    record()
