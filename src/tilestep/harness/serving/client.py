"""`vllm bench serve`, as a function. One child process runs it many times, since importing vLLM takes long."""

import functools
import importlib
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.server import HOST, Server

LATENCIES = ("ttft", "tpot", "itl", "e2el")


def client_arguments(server: Server, tokenizer: Sequence[str], load: Load, seed: int) -> list[str]:
    options = {
        "host": HOST,
        "port": server.port,
        "model": server.model,
        "dataset-name": "random",
        "random-input-len": load.input_tokens,
        "random-output-len": load.output_tokens,
        "num-prompts": load.prompts,
        "max-concurrency": load.concurrency,
        "seed": seed,
        "temperature": 0,
        "percentile-metrics": ",".join(LATENCIES),
        "metric-percentiles": 99,
    }
    flags = ["--ignore-eos", "--disable-tqdm", "--save-detailed", "--header"]
    flags += [f"{name}={value}" for name, value in server.headers.items()]
    return [*(f"--{name}={value}" for name, value in options.items()), *tokenizer, *flags]


def bench_serve(arguments: Sequence[str]) -> dict[str, Any]:
    """The figures that the command would save, with the first request's error if any failed. No arguments: import."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        command, parser = _command()
        result = command.main(parser.parse_args(arguments)) if arguments else {}
    return figures_of(result)


def figures_of(result: Mapping[str, Any]) -> dict[str, Any]:
    figures = {name: float(value) for name, value in result.items() if isinstance(value, int | float)}
    return {**figures, "error": next(filter(None, result.get("errors", ())), "")}


@functools.cache
def _command() -> tuple[Any, Any]:
    os.environ.update(no_proxy=HOST, NO_PROXY=HOST, VLLM_LOGGING_LEVEL="ERROR", TILESTEP_VLLM="")
    command: Any = importlib.import_module("vllm.benchmarks.serve")
    command.get_tokenizer = functools.cache(command.get_tokenizer)  # Loading one takes longer than most loads.
    parser = importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    command.add_cli_args(parser)
    return command, parser
