"""A language model, ready to run."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from dunnock.generate.decoders import CHUNK, Decoder
from dunnock.generate.sampling import Sampler
from dunnock.generate.streaming import Stream
from dunnock.generate.text import Prompt, Text
from dunnock.ir.counts import is_count
from dunnock.ir.errors import error
from dunnock.ir.types import Array
from dunnock.runtime.compiled_graph import MemoryUse


class LanguageModel:
    """Made by `generate.load`. It holds one sequence of tokens, with their keys and values. Threads take turns."""

    def __init__(self, decoder: Decoder, text: Text, context: int) -> None:
        self._decoder = decoder
        self._text = text
        self._context = context
        self._held: list[int] = []
        self._turn = threading.RLock()

    @property
    def context(self) -> int:
        """The most tokens that it can hold."""
        return self._context

    @property
    def memory(self) -> MemoryUse:
        """With the context full. The key-value cache is among the activations."""
        return self._decoder.memory

    @property
    def has_chat_template(self) -> bool:
        return self._text.has_template

    def encode(self, prompt: Prompt) -> list[int]:
        """The tokens of a text, or of messages in the model's chat template."""
        return self._text.encode(prompt)

    def decode(self, tokens: Sequence[int]) -> str:
        """Their text, without control tokens."""
        return self._text.decode(self._checked(tokens))

    def reset(self) -> None:
        """Forget all tokens."""
        with self._turn:
            self._held = []

    def feed(self, tokens: Sequence[int]) -> Array:
        """Append tokens. Gives the last one's float32 logits, of shape [vocabulary]."""
        with self._turn:
            if not (given := self._checked(tokens)):
                raise error("there is no token to feed", "give one or more")
            self._check_fits(len(self._held) + len(given), "the tokens so far and these")
            before = len(self._held)
            try:
                return self._append(given)
            except BaseException:
                del self._held[before:]
                raise

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Stream:
        """Continue a text, or answer a chat: a list of messages, each a dict with a `role` and a `content`.

        The prompt stands alone, but as far as it begins like the tokens that are held, they are not read again.
        """
        if max_tokens is not None and not is_count(max_tokens):
            raise error(f"max_tokens is {max_tokens!r}", "give a whole number from 1, or leave it out")
        sampler = Sampler(temperature, top_k, top_p, seed)
        if not (tokens := self._checked(self.encode(prompt))):
            raise error("the prompt is empty", "give some text")
        self._check_fits(len(tokens) + 1, "the prompt and one token of its answer")
        room = self._context - len(tokens)
        if max_tokens is not None and max_tokens <= room:
            return Stream(self._score, self._text, sampler, tokens, (max_tokens, "max_tokens"))
        return Stream(self._score, self._text, sampler, tokens, (room, "context"))

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        if not isinstance(tokens, list | tuple | range | np.ndarray) or getattr(tokens, "ndim", 1) != 1:
            raise error("tokens must be a flat list of whole numbers", "get them from encode(text)")
        for token in tokens:
            if not is_count(token, 0) or token >= self._decoder.vocabulary:
                raise error(f"{token!r} is no token", f"give whole numbers from 0 to {self._decoder.vocabulary - 1}")
        return list(map(int, tokens))

    def _check_fits(self, count: int, subject: str) -> None:
        if count > self._context:
            raise error(
                f"{subject} are {count} tokens, and the context holds {self._context}",
                "shorten the text, or load the model with a larger context= (--context)",
            )

    def _append(self, tokens: list[int]) -> Array:
        for start in range(0, len(tokens), CHUNK):
            logits = self._decoder.run(chunk := tokens[start : start + CHUNK], len(self._held))
            self._held += chunk
        return logits

    def _score(self, tokens: list[int]) -> tuple[Array, int]:
        """Each step names its whole sequence, so that a stream is right whatever was fed between its steps."""
        with self._turn:
            shared = len(tokens) - 1
            if self._held[:shared] != tokens[:shared]:
                pairs = enumerate(zip(self._held, tokens))
                shared = next((place for place, (old, new) in pairs if old != new), len(self._held))
            del self._held[shared:]
            return self._append(tokens[shared:]), len(tokens) - shared
