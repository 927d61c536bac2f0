"""Time a random-weight Qwen3-Next in transformers, with and without tilestep's patch.

    python examples/time_transformers.py --json transformers.json

The model has the real width and a reduced depth. It is made on the device, with no download; each layer takes 10 GB
there, since the stock, patched and quantised models are kept side by side and take turns. `--tiny` suits a CPU.

Decoding is greedy, eager, and waits for each token. Stock transformers is timed with each of its experts
implementations, and is given the fastest for each phase. Every figure is a median.
"""

import argparse
import copy
import gc
import importlib.util
import inspect
import json
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import tilestep
from tilestep.integrations.transformers import patch

PHASES = {"first_token_ms": "first token", "per_token_ms": "per output token"}
TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 16,
    "num_attention_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
MOST_COPIED_BYTES = 8 * 2**30


@dataclass
class Entry:
    """One model with one setting, and its times on one batch."""

    name: str
    model: Any
    experts: str | None = None  # transformers' implementation, for the stock model.
    samples: dict[str, list[float]] = field(default_factory=lambda: {phase: [] for phase in PHASES})

    def median(self, phase: str) -> float | None:
        return statistics.median(self.samples[phase]) if self.samples[phase] else None

    def choose_experts(self, tokens: int) -> bool:
        """Whether this entry's own setting is used. batched_mm copies an expert for each route, which may not fit."""
        if self.experts is None:
            return True
        config = self.model.config
        expert_bytes = 3 * config.hidden_size * config.moe_intermediate_size * self.model.dtype.itemsize
        fits = self.experts != "batched_mm" or tokens * config.num_experts_per_tok * expert_bytes <= MOST_COPIED_BYTES
        self.model.set_experts_implementation(self.experts if fits else "grouped_mm")
        return fits

    @torch.inference_mode()
    def generate(self, prompts: Tensor, new_tokens: int, record: bool) -> Tensor:
        """Returns the first token's logits."""
        tokens, cache, logits, counts = prompts, None, [], True
        keyword = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        for step in range(new_tokens):
            if step < 2:
                counts = self.choose_experts(tokens.numel())
            start = time.perf_counter()
            output = self.model(tokens, use_cache=True, logits_to_keep=1, **{keyword: cache})
            tokens, cache = output.logits.argmax(2), output.past_key_values
            tokens.tolist()  # Waits for the device, as a server that streams its tokens does.
            if record and counts:
                self.samples["per_token_ms" if step else "first_token_ms"].append(1e3 * (time.perf_counter() - start))
            logits.append(output.logits)
        return logits[0].float()


def measure(entries: list[Entry], prompts: Tensor, new_tokens: int, rounds: int) -> list[dict[str, Any]]:
    """A first round compiles the kernels. The entries then take turns, so that a drifting clock favours none."""
    logits = [entry.generate(prompts, new_tokens, record=False) for entry in entries]
    gc.collect()
    gc.freeze()  # A full collection of Python's objects takes longer than a step.
    for _ in range(rounds):
        for entry in entries:
            entry.generate(prompts, new_tokens, record=True)
    gc.unfreeze()
    stock = [entry for entry in entries if entry.experts]
    best = {phase: min(filter(None, (entry.median(phase) for entry in stock)), default=None) for phase in PHASES}
    rows = []
    for entry, own in zip(entries, logits, strict=True):
        row: dict[str, Any] = {"prompts": len(prompts), "model": entry.name}
        for phase in PHASES:
            median, fastest = entry.median(phase), best[phase]
            row[phase] = median
            row[phase.replace("_ms", "_speedup")] = median and fastest and fastest / median
        error = (own - logits[0]).norm() / logits[0].norm()
        rows.append({**row, "logit_error": error.item(), "samples": entry.samples})
    return rows


def show(rows: list[dict[str, Any]]) -> None:
    print(f"\n{'':20}" + "".join(f"{title + ', ms':>22}{'speed-up':>10}" for title in PHASES.values()), " logit error")
    for row in rows:
        cells = [(row[phase], row[phase.replace("_ms", "_speedup")]) for phase in PHASES]
        times = "".join(f"{ms:22.2f}{ratio:9.2f}x" if ratio else f"{'does not fit':>22}{'':10}" for ms, ratio in cells)
        print(f"{row['model']:20}{times}{row['logit_error']:13.2%}", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=positive, default=4, help="a multiple of 4: three with a conv, one attention")
    parser.add_argument("--prompts", type=positive, nargs="+", default=[40, 1], help="the batch sizes")
    parser.add_argument("--prompt-tokens", type=positive, default=64)
    parser.add_argument("--new-tokens", type=positive, default=10)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--experts", nargs="+", default=["grouped_mm", "batched_mm"], help="stock's implementations")
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to try the script on a CPU")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="also store the results, with every sample, in this file")
    arguments = parser.parse_args()
    if arguments.layers % 4 or arguments.new_tokens < 2:
        parser.error("--layers must be a multiple of 4, and --new-tokens at least 2")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.resolve().parent.is_dir()):
        parser.error(f"cannot write {arguments.json}: expected a file in a folder that exists")
    if arguments.device == "cpu" and not arguments.tiny:
        parser.error("the real width is for a GPU; pass --tiny")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    transformers.logging.set_verbosity_error()
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention builds a plan for every new context length.
    torch.manual_seed(0)
    # The class's defaults are the sizes of Qwen3-Next-80B-A3B.
    config = transformers.Qwen3NextConfig(num_hidden_layers=arguments.layers, **(TINY if arguments.tiny else {}))
    with device:
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    patched = {"tilestep w8a8": copy.deepcopy(stock), "tilestep bf16": copy.deepcopy(stock)}
    handles = {name: patch(model, "w8a8" if "w8a8" in name else None) for name, model in patched.items()}

    report: dict[str, Any] = {
        "format": "tilestep-transformers-timing",
        "version": 1,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "versions": {module.__name__: module.__version__ for module in (tilestep, torch, transformers)},
        "optional_kernels": [name for name in ("causal_conv1d", "fla") if importlib.util.find_spec(name)],
        "settings": {name: value for name, value in vars(arguments).items() if name != "json"},
        "calls": {name: handle.calls for name, handle in handles.items()},
        "results": [],
    }
    print(f"Qwen3-Next, {arguments.layers} layers of {config.hidden_size}, on {report['device']}: {report['versions']}")
    for count in arguments.prompts:
        print(f"\n{count} x {arguments.prompt_tokens} tokens, then {arguments.new_tokens} new ones", end="", flush=True)
        prompts = torch.randint(config.vocab_size, (count, arguments.prompt_tokens), device=device)
        entries = [Entry(f"stock {experts}", stock, experts) for experts in arguments.experts]
        entries += [Entry(name, patched[name]) for name in sorted(patched)]
        rows = measure(entries, prompts, arguments.new_tokens, arguments.rounds)
        show(rows)
        report["results"] += rows
        if arguments.json:  # An interrupted run keeps what it has measured.
            draft = arguments.json.with_name(f"{arguments.json.name}.partial")
            draft.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
            draft.replace(arguments.json)
    print("\nSpeed-ups are over the fastest stock row, and logit errors are relative to the first row.")
    for name, handle in handles.items():
        print(f"{name} served {dict(handle.calls)}")
        if handle.declined or handle.handed_back:
            sys.exit(f"{name} left work to transformers: {handle.declined or dict(handle.handed_back)}")


if __name__ == "__main__":
    main()
