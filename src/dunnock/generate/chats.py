"""Reads a JSON Lines file of chats, as tokens and the labels that teach the assistant's answers alone."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.generate.text import Text
from dunnock.ir.errors import DunnockError, Problem, error, raise_any
from dunnock.ir.types import INT64, Array

_IGNORED = -100
_MOST_PROBLEMS = 10
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'
_FORM = f"write each line as {_EXAMPLE}"
_ROLES = ("system", "developer", "user", "assistant", "tool")


def chat_samples(path: Path, text: Text, context: int) -> list[tuple[Array, Array]]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise error(f"{str(path)!r} is not UTF-8 text", "save it as UTF-8") from None
    except OSError as failure:
        raise error(f"{str(path)!r} cannot be read ({failure.strerror})", "check the path") from None
    samples: list[tuple[Array, Array]] = []
    problems: list[Problem] = []
    for number, line in enumerate(lines, 1):
        try:
            samples += _samples(line, text, context) if line.strip() and len(problems) < _MOST_PROBLEMS else []
        except DunnockError as failure:
            place = f"line {number} of {str(path)!r}"
            problems += [Problem(cause=f"{place}: {each.cause}", remedy=each.remedy) for each in failure.problems]
    raise_any(problems)
    if not samples:
        raise error(f"{str(path)!r} holds no chat", _FORM)
    return samples


def _samples(line: str, text: Text, context: int) -> list[tuple[Array, Array]]:
    """A chat is one sample, unless its template rewrites earlier turns. Each answer then starts another."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as failure:
        raise error(f"it is not one whole JSON value ({failure})", _FORM) from None
    sequences: list[tuple[list[int], list[int]]] = []
    for prompt, answer in _turns(record, text):
        if not sequences or prompt[: len(sequences[-1][0])] != sequences[-1][0]:
            sequences.append(([], []))
        tokens, labels = sequences[-1]
        labels += [_IGNORED] * (len(prompt) - len(tokens)) + answer
        tokens[:] = prompt + answer
    if (longest := max(len(tokens) for tokens, _ in sequences) - 1) > context:
        raise error(f"it has {longest} tokens, and the context holds {context}", "shorten it, or give a larger context")
    return [(np.array(tokens[:-1], INT64), np.array(labels[1:], INT64)) for tokens, labels in sequences]


def _turns(record: Any, text: Text) -> Iterator[tuple[list[int], list[int]]]:
    """The tokens of each prompt, just as generating reads it, and those of its answer."""
    match record:
        case {"messages": list(messages)} | list(messages):
            yield from _answers(messages, text)
        case {"prompt": list(asked), "completion": list(answered)}:
            yield from _answers([*asked, *answered], text, len(asked))
        case {"prompt": str(asked), "completion": str(answered)} if text.has_template:
            yield from _answers([{"role": "user", "content": asked}, {"role": "assistant", "content": answered}], text)
        case {"prompt": str(asked), "completion": str(answered)} if asked:
            yield text.encode(asked), text.answer(answered)
        case _:
            raise error('it has neither "messages" nor a "prompt" and a "completion"', _FORM)


def _answers(
    messages: Sequence[Mapping[str, Any]], text: Text, first: int = 0
) -> Iterator[tuple[list[int], list[int]]]:
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("content"), str):
            raise error("one of its messages has no text as its content", _FORM)
        if message.get("role") not in _ROLES:
            raise error(f"one of its messages has the role {message.get('role')!r}", f"use {', '.join(_ROLES)}")
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant" and at >= max(first, 1)]
    if not places:
        raise error("it has no answer to learn: no message of the assistant follows another", _FORM)
    for at in places:
        asked, whole = text.rendered(messages[:at]), text.rendered(messages[: at + 1], is_prompt=False)
        if not whole.startswith(asked):
            raise error("the chat template writes an answer after another text than its prompt", "choose another model")
        yield text.encode(messages[:at]), text.answer(whole[len(asked) :])
