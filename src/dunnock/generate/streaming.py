"""An answer on its way."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Literal

from dunnock.generate.sampling import Sampler
from dunnock.generate.text import Detokenizer, Text
from dunnock.ir.types import Array

_TOKENS_BEFORE = 4


class Stream(Iterator[str]):
    """Made by `LanguageModel.stream`. It gives the answer's text piece by piece, and afterwards says how it went."""

    def __init__(
        self,
        score: Callable[[list[int]], tuple[Array, int]],
        text: Text,
        sampler: Sampler,
        prompt: list[int],
        most: tuple[int, Literal["max_tokens", "context"]],
    ) -> None:
        """`score` gives the logits after a whole sequence, and how many of its tokens it had to read."""
        self.tokens: list[int] = []
        """Of the answer so far, without a stop token."""
        self.ending: Literal["stop", "max_tokens", "context"] | None = None
        """Why it ended: the model stopped, or a limit stopped it."""
        self.prompt_tokens = 0
        """How many had to be read. Those that the cache held are not among them."""
        self.prompt_seconds = 0.0
        self.answer_seconds = 0.0
        """Of choosing every token after the first."""
        self._pieces = self._generate(score, text, sampler, prompt, most)

    def __next__(self) -> str:
        return next(self._pieces)

    def _generate(
        self,
        score: Callable[[list[int]], tuple[Array, int]],
        text: Text,
        sampler: Sampler,
        prompt: list[int],
        most: tuple[int, Literal["max_tokens", "context"]],
    ) -> Iterator[str]:
        detokenizer = Detokenizer(text, prompt[-_TOKENS_BEFORE:])
        while self.ending is None:
            start = time.perf_counter()
            logits, count = score(prompt + self.tokens)
            token = sampler(logits)
            if not self.tokens:
                self.prompt_tokens, self.prompt_seconds = count, time.perf_counter() - start
            if token in text.stops:
                self.ending = "stop"
                break
            self.answer_seconds += time.perf_counter() - start if self.tokens else 0
            self.tokens.append(token)
            self.ending = most[1] if len(self.tokens) >= most[0] else None
            if piece := detokenizer.add(token):
                yield piece
        # A character that a limit cut short is left out.
        if piece := detokenizer.rest().rstrip("\N{REPLACEMENT CHARACTER}" * (self.ending != "stop")):
            yield piece
