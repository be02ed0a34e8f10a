"""SmolLM2-135M's logits against transformers', and its perplexity against llama.cpp's for each type of GGUF file."""

from __future__ import annotations

import llama_cpp
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.language_models import folder_of, genai_of, gguf_of
from benchmarks.report import print_header, print_row
from dunnock import generate

SIZE = "135M"
KINDS = ("F16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "usual Q4_0")
SCRIPTS = "Hello, it's 12345.67!\n\n  Grüße, Привет мир, 你好世界, こんにちは, مرحبا, नमस्ते, 🐦\ttabs  <|im_end|> "
# The Gettysburg Address, and the opening of Pride and Prejudice. Both are in the public domain.
TEXT = """Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in \
Liberty, and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, \
testing whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great \
battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those who \
here gave their lives that that nation might live. It is altogether fitting and proper that we should do this. But, in \
a larger sense, we can not dedicate, we can not consecrate, we can not hallow this ground. The brave men, living and \
dead, who struggled here, have consecrated it, far above our poor power to add or detract. The world will little note, \
nor long remember what we say here, but it can never forget what they did here. It is for us the living, rather, to be \
dedicated here to the unfinished work which they who fought here have thus far so nobly advanced. It is rather for us \
to be here dedicated to the great task remaining before us, that from these honored dead we take increased devotion to \
that cause for which they gave the last full measure of devotion, that we here highly resolve that these dead shall \
not have died in vain, that this nation, under God, shall have a new birth of freedom, and that government of the \
people, by the people, for the people, shall not perish from the earth.

It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a wife. \
However little known the feelings or views of such a man may be on his first entering a neighbourhood, this truth is \
so well fixed in the minds of the surrounding families, that he is considered as the rightful property of some one or \
other of their daughters."""


def _perplexity(logits: np.ndarray, tokens: list[int]) -> float:
    return float(torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(tokens[1:])).exp())


def _ours(model: generate.LanguageModel, tokens: list[int]) -> float:
    return _perplexity(np.array([model.feed([token]) for token in tokens[:-1]]), tokens)


def _error_over_greedy_tokens(model: generate.LanguageModel, count: int) -> float:
    tokens = model.encode("The dunnock is a small")
    ours = [model.feed(tokens)]
    while len(ours) < count:
        tokens.append(int(ours[-1].argmax()))
        ours.append(model.feed(tokens[-1:]))
    with torch.no_grad():
        peer = AutoModelForCausalLM.from_pretrained(folder_of(SIZE), dtype=torch.float32)
        theirs = peer(torch.tensor([tokens])).logits[0, -count:].numpy()
    return float((np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max())


def main() -> None:
    whole = generate.load(folder_of(SIZE))
    print(f"The worst error of 64 greedy tokens' logits, in float32: {_error_over_greedy_tokens(whole, 64):.1e}\n")
    tokens = whole.encode(TEXT)
    print_header("Weights", "Dunnock's perplexity", "llama.cpp's", "Difference")
    for kind in KINDS:
        model = generate.load(path := gguf_of(SIZE, kind))
        if model.encode(SCRIPTS + TEXT) != whole.encode(SCRIPTS + TEXT):
            raise SystemExit("The GGUF file's tokenizer differs from the folder's.")
        peer = llama_cpp.Llama(str(path), logits_all=True, n_threads=2, n_threads_batch=2, verbose=False)
        peer.eval(tokens[:-1])
        ours, theirs = _ours(model, tokens), _perplexity(peer.scores[: len(tokens) - 1], tokens)
        print_row(kind, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.1%}")
    for weights in ("int8", "int4"):
        print_row(
            f'`weights="{weights}"`', f"{_ours(generate.load(folder_of(SIZE), weights=weights), tokens):.3f}", "", ""
        )
    print_row("onnxruntime-genai's int4", f"{_ours(generate.load(genai_of(SIZE)), tokens):.3f}", "", "")


if __name__ == "__main__":
    main()
