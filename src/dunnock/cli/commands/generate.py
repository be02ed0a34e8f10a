"""`dunnock generate`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from dunnock.cli.options import JsonOption, ModelArgument, ThreadsOption
from dunnock.cli.printing import errors_reported, format_amount, plain, print_json
from dunnock.generate import LanguageModel, Stream, load
from dunnock.generate.sampling import Sampler
from dunnock.ir.errors import DunnockError, error

_LIMITS = {"max_tokens": "--max-tokens", "context": "the end of the context; --context sets a larger one"}
_INTERRUPTED = 130


def generate(
    source: ModelArgument,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]")] = None,
    weights: Annotated[
        str | None, typer.Option("--weights", metavar="TYPE", help="Quantise wider weights: int8 or int4.")
    ] = None,
    adapters: Annotated[Path | None, typer.Option(metavar="FILE", help="Adapters that `dunnock train` wrote.")] = None,
    context: Annotated[int | None, typer.Option(metavar="N", help="The most tokens to hold. 2048 by default.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The most tokens of an answer.")] = None,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 always takes the likeliest token.")] = 0,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Draw from the K likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(metavar="P", help="Draw from the likeliest that add up to P.")] = 1,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Draw the same tokens each time.")] = None,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="The chat's system message.")] = None,
    is_raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stream a language model's answer. With no prompt, chat: each line of input is a message."""
    with errors_reported(as_json):
        Sampler(temperature, top_k, top_p, seed)  # Wrong ones are refused before any download.
        if as_json and prompt is None:
            raise error("--json needs a prompt", "give one, or leave out --json to chat")
        model = load(source, weights=weights, context=context, threads=threads, adapters=adapters)
        is_raw = is_raw or not model.has_chat_template
        if is_raw and system is not None:
            raise error("--system needs a chat template", "leave it out, or choose an instruction-tuned model")
        messages = [] if system is None else [{"role": "system", "content": system}]
        for line in _lines() if prompt is None else [prompt]:
            asked = [*messages, {"role": "user", "content": line}]
            options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
            try:
                stream = model.stream(line if is_raw else asked, max_tokens=max_tokens, **options)
            except DunnockError as failure:
                if prompt is not None or not sys.stdin.isatty():
                    raise
                print(failure, file=sys.stderr)  # The chat so far is kept.
                continue
            if as_json:
                print_json({"text": "".join(stream), **_figures(model, stream)})
                return
            answer = _show(stream)
            _print_figures(_figures(model, stream))
            if stream.ending is None and (prompt is not None or not sys.stdin.isatty()):
                raise typer.Exit(_INTERRUPTED)
            messages = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _show(stream: Stream) -> str:
    """Ctrl-C ends the answer, and keeps what has come."""
    pieces = []
    try:
        for piece in stream:
            pieces.append(piece)
            lines = ("\t".join(map(plain, line.split("\t"))) for line in piece.split("\n"))
            print("\n".join(lines) if sys.stdout.isatty() else piece, end="", flush=True)
    except KeyboardInterrupt:
        pass
    print(flush=True)
    return "".join(pieces)


def _figures(model: LanguageModel, stream: Stream) -> dict[str, Any]:
    def rate(count: int, seconds: float) -> float | None:
        return count / seconds if seconds else None

    return {
        "ending": stream.ending,
        "prompt_tokens": stream.prompt_tokens,
        "prompt_tokens_per_second": rate(stream.prompt_tokens, stream.prompt_seconds),
        "tokens": len(stream.tokens),
        "tokens_per_second": rate(len(stream.tokens) - 1, stream.answer_seconds),
        "memory_bytes": model.memory.total,
    }


def _print_figures(figures: dict[str, Any]) -> None:
    def described(key: str) -> str:
        rate = figures[f"{key}_per_second"]
        return f"{figures[key]} tokens{'' if rate is None else f' at {rate:.0f} a second'}"

    if (limit := _LIMITS.get(figures["ending"])) is not None:
        print(f"The answer was cut short at {limit}.", file=sys.stderr)
    memory = format_amount(figures["memory_bytes"], "B")
    print(f"Read {described('prompt_tokens')}, and wrote {described('tokens')}. Memory: {memory}.", file=sys.stderr)
