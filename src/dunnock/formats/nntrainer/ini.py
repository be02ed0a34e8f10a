"""The syntax of an INI file. It is not `configparser`'s: indentation means nothing, and a comment needs no space."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from dunnock.ir.errors import Problem, error, raise_any
from dunnock.ir.problems import opening

Sections = dict[str, dict[str, str]]

_MOST_BYTES = 16 << 20
_MOST_BAD_LINES = 10
_COMMENT = re.compile("[#;]")
_QUOTED = re.compile(r"""(["'])(.*?)\1\s*(?:[#;].*)?""")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that say something, with their numbers. A final backslash joins the next line."""
    pending: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = line.strip()
        if line.endswith("\\") and not _COMMENT.search(line):
            pending.append(line[:-1])
            continue
        whole, pending = "".join([*pending, line]), []
        if whole and not _COMMENT.match(whole):
            yield number, whole


def _bare(text: str) -> str:
    return _COMMENT.split(text, 1)[0].strip()


def read_sections(path: Path) -> Sections:
    """Names and keys are in lower case. A repeated section merges into the first, and a key's last value wins."""
    with opening(path):
        if path.stat().st_size > _MOST_BYTES or not path.is_file():
            raise error(f"{str(path)!r} is not a plain file of at most 16 MiB", "give the model's INI file")
        text = path.read_text("utf-8-sig", "surrogateescape")
    sections: Sections = {}
    section, problems = None, []
    for number, line in _lines(text):
        bare = _bare(line)
        if bare.startswith("[") and bare.endswith("]"):
            section = sections.setdefault(bare[1:-1].strip().lower(), {})
        elif "=" in bare[1:] and section is not None:
            key, value = (part.strip() for part in line.split("=", 1))
            section[key.lower()] = quoted[2] if (quoted := _QUOTED.fullmatch(value)) else _bare(value)
        else:
            cause = f"line {number} of {path.name!r} is {line[:40]!r}"
            remedy = "write '[section]', or 'key = value' under one, or start a comment with '#'"
            if "\0" in line:
                raise error(f"{str(path)!r} is not UTF-8 text", "save it as UTF-8")
            problems.append(Problem(cause=cause, remedy=remedy))
    raise_any(problems[:_MOST_BAD_LINES])
    return sections


def section_text(name: str, entries: dict[str, str]) -> str:
    def spelled(value: str) -> str:
        quote = "'" if '"' in value else '"'
        return quote + value + quote if re.search(r"""[#;"'\\]""", value) else value

    return "".join([f"[{name}]\n", *(f"{key} = {spelled(value)}\n" for key, value in entries.items())])
