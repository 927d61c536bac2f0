"""SGLang's serving benchmark, as a function. One child process runs it many times, since importing it takes long."""

import argparse
import functools
import importlib
import io
import os
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from tilestep.harness.serving.client import figures_of
from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.server import HOST, Server


def client_arguments(server: Server, tokenizer: Sequence[str], load: Load, seed: int) -> list[str]:
    options = {
        "backend": "sglang", "host": HOST, "port": server.port, "model": server.model, "dataset-name": "random-ids",
        "random-input-len": load.input_tokens, "random-output-len": load.output_tokens, "random-range-ratio": 1,
        "num-prompts": load.prompts, "max-concurrency": load.concurrency, "seed": seed, "warmup-requests": 0,
        "ready-check-timeout-sec": 0, "output-file": os.devnull,
    }  # fmt: skip
    flags = ["--tokenize-prompt", "--disable-tqdm", "--header", *map("=".join, server.headers.items())]
    return [*(f"--{name}={value}" for name, value in options.items()), *tokenizer, *flags]


def bench_serving(arguments: Sequence[str]) -> dict[str, Any]:
    """The figures under vLLM's names, with the first request's error if any failed. No arguments: import."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        command, parser = _command()
        result = (
            command.run_benchmark(command.TrafficArgs.from_cli_args(parser.parse_args(arguments))) if arguments else {}
        )
    return figures_of({name.replace("e2e_latency", "e2el"): value for name, value in result.items()})


@functools.cache
def _command() -> tuple[Any, Any]:
    os.environ.update(no_proxy=HOST, NO_PROXY=HOST, OPENAI_API_KEY="", API_KEY="")
    command: Any = importlib.import_module("sglang.benchmark.server_traffic")
    command.get_tokenizer = functools.cache(command.get_tokenizer)  # Loading one takes longer than most loads.
    parser = argparse.ArgumentParser()
    command.TrafficArgs.add_cli_args(parser)
    return command, parser
