"""Regular expressions, from RE2's syntax to Python's. What Python would read otherwise is rewritten or refused."""

from __future__ import annotations

import re
import warnings

from dunnock.ir.problems import unsupported

# RE2's classes hold only ASCII characters. Each ends in a range, so that a hyphen after it starts none.
_NAMED = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r" \t-\t",
    "cntrl": r"\x7f\x00-\x1f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "word": "0-9A-Z_a-z",
    "xdigit": "0-9A-Fa-f",
}
_CLASSES = {
    **{f"[:{name}:]": members for name, members in _NAMED.items()},
    r"\d": _NAMED["digit"],
    r"\D": r"\x00-/:-\U0010ffff",
    r"\s": r" \t\n\f-\r",
    r"\S": r"\x00-\x08\x0b\x0e-\x1f!-\U0010ffff",
    r"\w": _NAMED["word"],
}
_OUTSIDE_SETS = {
    **{name: f"[{members}]" for name, members in _CLASSES.items()},
    r"\W": f"[^{_NAMED['word']}]",
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:(?!\b))",
    r"\z": r"\Z",
    "$": r"(?:\Z|(?=\n^))",  # Python's also matches before a last newline. "^" follows one only in multi-line mode.
    "{,": r"\{,",
    "(?<": "(?P<",
}
_ESCAPE = r"\\x\{[0-9A-Fa-f]+\}|\\."
_SET_MEMBER = re.compile(rf"\[:\^?\w+:\]|{_ESCAPE}|.", re.DOTALL)
_TOKEN = re.compile(rf"\\Q.*?(?:\\E|\Z)|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^]\\])*\]|{_ESCAPE}|\{{,|\(\?<|.", re.DOTALL)


def _character(token: str) -> str:
    return rf"\U{int(token[3:-1], 16):08x}" if token.startswith(r"\x{") else token


def _set_member(token: str) -> str:
    if token in _CLASSES:
        return _CLASSES[token]
    if token == r"\W" or token.startswith("[:"):
        raise re.error(f"{token} within a set")
    return re.escape(token) if token in "[&~|" else _character(token)


def _translated(token: str) -> str:
    if token.startswith("[") and len(token) > 1:
        return f"[{''.join(map(_set_member, _SET_MEMBER.findall(token[1:-1])))}]"
    if token.startswith(r"\Q"):
        return re.escape(token[2:].removesuffix(r"\E"))
    return _OUTSIDE_SETS.get(token) or _character(token)


def python_pattern(pattern: str) -> str:
    try:
        translated = "".join(map(_translated, _TOKEN.findall(pattern)))
        with warnings.catch_warnings(action="error"):
            re.compile(translated)
    except (re.error, OverflowError, RecursionError, Warning) as failure:
        raise unsupported(f"the pattern {pattern!r} ({failure})", "write the pattern without that feature") from None
    return translated
