"""Seeded pictures and sentences, scaled and tokenised as the models expect."""

from __future__ import annotations

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]
SENTENCES = (
    "The dunnock is a small brown bird that feeds on the ground under hedges.",
    "Trains to the coast leave every twenty minutes from platform four.",
    "Let the dough rest overnight, then bake it in a very hot oven.",
    "The committee postponed its vote until the auditors had finished.",
    "A cache miss costs about as much as a few hundred multiplications.",
    "Heavy rain is expected in the north, clearing by Thursday afternoon.",
    "How do I reset the password on my router?",
    "She scored twice in the second half, and the visitors never recovered.",
)


def pictures(batch: int, seed: int, channels: int, height: int, width: int) -> np.ndarray:
    """Pixels from 0 to 1, channels first. Like photographs, they have most of their contrast at coarse scales."""
    random = np.random.default_rng(seed)

    def smooth_noise(cells: int) -> np.ndarray:
        coarse = Image.fromarray(random.standard_normal((cells, cells), np.float32))
        return np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))

    planes = [sum(smooth_noise(cells) / cells**0.5 for cells in (3, 8, 24, 96)) for _ in range(batch * channels)]
    return (0.5 + 0.35 * np.stack(planes)).clip(0, 1).reshape(batch, channels, height, width)


def imagenet_images(batch: int, seed: int) -> np.ndarray:
    return (pictures(batch, seed, 3, 224, 224) - IMAGENET_MEAN) / IMAGENET_DEVIATION


def tokenized_passages(batch: int, seed: int) -> dict[str, np.ndarray]:
    """Passages of differing lengths. MiniLM's tokenizer pads each to 128 tokens."""
    random = np.random.default_rng(seed)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM_REPOSITORY, "tokenizer.json")).compile()
    passages = [" ".join(random.choice(SENTENCES, random.integers(2, 8), replace=False)) for _ in range(batch)]
    encodings = tokenizer.encode_batch(passages)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }
