"""Reads what blocks.c counted, and estimates its cycles with llvm-mca."""

from __future__ import annotations

import re
import subprocess
from collections import Counter
from dataclasses import dataclass

_MODELLED_SHARE = 0.99
_ITERATIONS = 30
_HEX_DIGITS = 8
"""Of one instruction."""
_UNMODELLED = re.compile(r"(bl|blr|ret|br|svc|mrs|msr|dmb|dc|(ldadd|ldset|ldclr|swp|cas)\w*)\b")


@dataclass(frozen=True)
class Block:
    executions: int
    assembly: list[str]
    cycles: float
    """Of all its executions."""


@dataclass(frozen=True)
class Cost:
    instructions: int
    cycles: float
    blocks: list[Block]


def _llvm(tool: str, source: str, *options: str) -> str:
    command = [f"llvm-{tool}-19", "-mattr=+v8.2a,+dotprod,+fullfp16,+rcpc,+lse", *options]
    return subprocess.run(command, input=source, text=True, capture_output=True, check=True).stdout


def _disassembled(codes: list[str]) -> list[list[str]]:
    text = _llvm("mc", re.sub("(..)", r"0x\1 ", "".join(codes)), "--disassemble", "-triple=aarch64")
    stripped = (line.split("//")[0].strip() for line in text.splitlines())
    lines = (line for line in stripped if line and not line.startswith("."))
    return [[next(lines) for _ in range(len(code) // _HEX_DIGITS)] for code in codes]


def _cycles(blocks: list[list[str]], core: str) -> list[float]:
    """Of each block, repeated as a loop in which every load hits the first cache."""
    usable = ("\n".join("nop" if _UNMODELLED.match(line) else line for line in block) for block in blocks)
    source = "".join(f"# LLVM-MCA-BEGIN\n{text}\n# LLVM-MCA-END\n" for text in usable)
    model = core.replace("cortex-a76", "neoverse-n1")  # LLVM's own A76 is really its A57.
    options = f"-mcpu={model}", f"-iterations={_ITERATIONS}", "-all-views=false", "-summary-view"
    report = _llvm("mca", source, "-mtriple=aarch64", *options)
    return [int(total) / _ITERATIONS for total in re.findall(r"Total Cycles: +(\d+)", report)]


def cost_of(counts: str, core: str) -> Cost:
    """The hottest blocks are modelled, and stand for the rest."""
    executions: Counter[str] = Counter()
    for line in counts.removesuffix("end\n").splitlines():
        _, count, code = line.split()
        executions[code] += int(count)
    sizes = Counter({code: count * len(code) // _HEX_DIGITS for code, count in executions.items()})
    total = sizes.total()
    hottest, held = [], 0
    for code, size in sizes.most_common():
        if held < _MODELLED_SHARE * total:
            hottest.append(code)
            held += size
    listings = _disassembled(hottest)
    blocks = [
        Block(executions[code], listing, executions[code] * cycles)
        for code, listing, cycles in zip(hottest, listings, _cycles(listings, core), strict=True)
    ]
    blocks.sort(key=lambda block: -block.cycles)
    return Cost(total, sum(block.cycles for block in blocks) * total / held, blocks)
