"""Ranks sentences by how close their meaning is to a query. The first run downloads MiniLM (90 MB)."""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import dunnock

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "What should I feed the birds in my garden?"
SENTENCES = [
    "The garden centre closes at five on Sundays.",
    "The printer's paper feed is jammed again.",
    "Robins and sparrows love mealworms and sunflower seeds.",
    "Interest rates are expected to fall next spring.",
    "Swallows fly south before the winter.",
]


def embed(session: dunnock.Session, tokens: dict[str, np.ndarray]) -> np.ndarray:
    """A unit vector for each text: the mean of its tokens' vectors, leaving out the padding."""
    vectors = session.run(tokens)["last_hidden_state"]
    mask = tokens["attention_mask"][..., None]
    means = (vectors * mask).sum(axis=1) / mask.sum(axis=1)
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def tokenize(texts: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(texts, padding=Padding())  # To the longest text, not the file's fixed 128.
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    options = parser.parse_args()

    session = dunnock.load(f"hf://{REPOSITORY}/onnx/model.onnx").compile()
    tokens = tokenize([options.query, *options.sentences])
    start = time.perf_counter()
    vectors = embed(session, tokens)
    milliseconds = (time.perf_counter() - start) * 1e3

    print(f"Query: {options.query}\n")
    for cosine, sentence in sorted(zip(vectors[1:] @ vectors[0], options.sentences), reverse=True):
        print(f"{cosine:6.3f}  {sentence}")
    print(f"\nEmbedded {len(vectors)} texts in {milliseconds:.1f} ms.")


if __name__ == "__main__":
    main()
