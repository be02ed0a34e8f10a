"""Each runtime behind the same two calls. Run as a program, it goes to a first token and prints its memory."""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np

CONTEXT = 1088


class Dunnock:
    def __init__(self, path: str, threads: int) -> None:
        from dunnock import generate

        self.model = generate.load(path, context=CONTEXT, threads=threads)
        self.reset, self.feed = self.model.reset, self.model.feed


class LlamaCpp:
    def __init__(self, path: str, threads: int) -> None:
        from llama_cpp import Llama

        model = Llama(path, n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
        self.reset, self.feed = model.reset, model.eval


class Genai:
    def __init__(self, path: str, threads: int) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(path)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        options = genai.GeneratorParams(model := genai.Model(config))
        options.set_search_options(max_length=CONTEXT)
        self._generator = genai.Generator(model, options)
        self.feed = self._generator.append_tokens

    def reset(self) -> None:
        self._generator.rewind_to(0)


RUNTIMES: dict[str, Any] = {"Dunnock": Dunnock, "llama.cpp": LlamaCpp, "genai": Genai}


def _status(field: str) -> int:
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def main(runtime: str, path: str, count: str) -> None:
    before, runner = _status("VmRSS"), RUNTIMES[runtime](path, 2)
    runner.feed(np.arange(100, 100 + 37 * int(count), 37).tolist())
    planned = runner.model.memory.total if runtime == "Dunnock" else 0
    print(json.dumps({"peak": _status("VmHWM"), "rise": _status("VmRSS") - before, "planned": planned}))


if __name__ == "__main__":
    main(*sys.argv[1:])
