"""Between text and tokens: a model's own tokenizer, chat template and stop tokens."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from dunnock.ir.errors import error
from dunnock.ir.lazy import cached_property

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextSettings(NamedTuple):
    tokenizer: str | None
    """In the form of a tokenizer.json."""
    template: str | None
    named_tokens: dict[str, str]
    stops: frozenset[int]
    starts: tuple[int, ...] = ()
    """What plain text begins with, where the tokenizer does not add that itself."""


class Text:
    def __init__(self, settings: TextSettings) -> None:
        self._settings = settings

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        if self._settings.tokenizer is None:
            raise error("the model has no tokenizer", "put its tokenizer.json in its folder, or give tokens to feed")
        try:
            tokenizer: Any = Tokenizer.from_str(self._settings.tokenizer)
        except Exception as failure:  # The library has no class of its own.
            raise error(f"the model's tokenizer is damaged ({failure})", "download it again") from None
        if not hasattr(tokenizer, "compile"):  # transformers holds tokenizers below 1.0.
            tokenizer.no_truncation()
            tokenizer.no_padding()
            return tokenizer
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()

    @property
    def has_template(self) -> bool:
        return self._settings.template is not None

    @cached_property
    def stops(self) -> frozenset[int]:
        ending = self._settings.named_tokens.get("eos_token")
        named = None if ending is None else self._tokenizer.token_to_id(ending)
        return self._settings.stops if named is None else self._settings.stops | {named}

    def encode(self, prompt: Prompt) -> list[int]:
        is_plain = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self.rendered(prompt)
        # A template writes its own special tokens.
        return [*(self._settings.starts if is_plain else ()), *self._tokens(text, adds_special=is_plain)]

    def answer(self, text: str) -> list[int]:
        """The tokens that would generate this text and then stop."""
        tokens = self._tokens(text, adds_special=False)
        ends = [place for place, token in enumerate(tokens) if token in self.stops]
        return tokens[: ends[-1] + 1] if ends else [*tokens, *sorted(self.stops)[-1:]]

    def _tokens(self, text: str, *, adds_special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise error("the prompt holds bytes that are not UTF-8 text", "convert it to UTF-8") from None
        return list(self._tokenizer.encode(text, add_special_tokens=adds_special).ids)

    def rendered(self, messages: Sequence[Mapping[str, Any]], *, is_prompt: bool = True) -> str:
        is_chat = isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))
        if not is_chat:
            remedy = "give a str, or a list such as [{'role': 'user', 'content': 'Hello'}]"
            raise error("the prompt is neither text nor messages that each have a role and a content", remedy)
        if self._settings.template is None:
            raise error(
                "the model has no chat template", "give the prompt as a str, or choose an instruction-tuned model"
            )
        return render_chat(self._settings.template, list(messages), self._settings.named_tokens, is_prompt)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> Any:
    """A template comes from a stranger's file, so it runs in Jinja's sandbox. Its setting is that of transformers."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    return sandbox.from_string(template, {"raise_exception": _refuse, "strftime_now": time.strftime})


def render_chat(
    template: str, messages: list[Mapping[str, Any]], named_tokens: Mapping[str, str], is_prompt: bool = True
) -> str:
    try:
        return str(_compiled(template).render(messages=messages, add_generation_prompt=is_prompt, **named_tokens))
    except Exception as failure:  # A template can raise anything.
        cause = f"the model's chat template failed: {failure}"
        raise error(cause, "give messages in the roles and order that it expects, or the prompt as a str") from None


class Detokenizer:
    """Gives text as tokens come, and holds back a character until all its bytes have."""

    def __init__(self, text: Text, before: Sequence[int]) -> None:
        """The tokens `before` decide whether the first word keeps its space."""
        self._text = text
        self._pending = list(before) if not text.decode(before).endswith(_INCOMPLETE) else []
        self._shown_count = len(self._pending)

    def add(self, token: int) -> str:
        self._pending.append(token)
        return "" if self._text.decode(self._pending).endswith(_INCOMPLETE) else self.rest()

    def rest(self) -> str:
        shown, whole = self._text.decode(self._pending[: self._shown_count]), self._text.decode(self._pending)
        if len(whole) > len(shown):
            del self._pending[: self._shown_count]
            self._shown_count = len(self._pending)
        return whole[len(shown) :]
