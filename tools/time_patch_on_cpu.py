"""Print the time of a CPU's decode step after `patch`, as a multiple of the stock model's.

Each model has a real one's width, a few layers and a small vocabulary, so that little else dilutes what we replace.
"""

import copy
import inspect
import statistics
import time
from typing import Any

import torch
import transformers

from tilestep.integrations.transformers import patch

VOCABULARY, STEPS = 512, 40
ATTENTION = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "mamba-130m": ("mamba", {"hidden_size": 768, "num_hidden_layers": 6}),
    "Granite 1B": (
        "granitemoe",
        {
            **ATTENTION,
            "num_hidden_layers": 2,
            "intermediate_size": 512,
            "num_local_experts": 32,
            "num_experts_per_tok": 8,
        },
    ),
    "Qwen3-Next, with 24 experts": (
        "qwen3_next",
        {"num_hidden_layers": 2, "num_experts": 24, "layer_types": ["linear_attention", "full_attention"]},
    ),
}


@torch.no_grad()
def step_times(models: list[Any], requests: int) -> list[float]:
    """Each model's median. They take turns on the same tokens."""
    keyword = next(
        name for name in inspect.signature(models[0].forward).parameters if name.startswith(("cache", "past"))
    )
    prompts = torch.randint(VOCABULARY, (requests, 4))
    outputs = [model(prompts, use_cache=True) for model in models]
    caches = [output.get("cache_params", output.get("past_key_values")) for output in outputs]
    samples: list[list[float]] = [[] for _ in models]
    for tokens in torch.randint(VOCABULARY, (STEPS, requests, 1)):
        for model, cache, times in zip(models, caches, samples, strict=True):
            start = time.perf_counter()
            model(tokens, use_cache=True, **{keyword: cache})
            times.append(time.perf_counter() - start)
    return list(map(statistics.median, samples))


def main() -> None:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    print("| Shape and dtype | Requests | Stock, ms | Patched, x stock | In int8, x stock |")
    print("|---|---:|---:|---:|---:|")
    for name, (family, sizes) in MODELS.items():
        config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes)
        original = transformers.AutoModelForCausalLM.from_config(config).eval()
        for label, dtype in {"bf16": torch.bfloat16, "fp32": torch.float32}.items():
            formats = [None] if family == "mamba" else [None, "int8"]
            models = [copy.deepcopy(original).to(dtype) for _ in range(1 + len(formats))]
            for model, format in zip(models[1:], formats, strict=True):
                patch(model, format)
            for requests in (1, 4, 16):
                stock, *ours = step_times(models, requests)
                ratios = [f"{each / stock:.2f}" for each in ours] + [""] * (2 - len(ours))
                print(f"| {name}, {label} | {requests} | {stock * 1e3:.1f} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
