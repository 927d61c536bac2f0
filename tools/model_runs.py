"""The models and formats of the table in docs/models.md, and the memory that a server takes for each."""

import json
from typing import NamedTuple

from tilestep.harness.models.presets import PRESETS
from tilestep.harness.serving.flags import REPLAY_SSM, Speculation, shared_flags
from tilestep.harness.serving.loads import Load

REQUESTS, PROMPTS = (1, 4, 16, 32, 64, 128, 256), (512, 8000)
GRAPHS = (*REQUESTS, 512)
SPARE_GB = 5  # A server's context, activations, graphs and copies of the head.


class Run(NamedTuple):
    model: str
    format: str
    layer_gb: float
    copies_gb: float = 0  # What the plugin adds to a layer.
    requests: int = 256  # The most at once.
    ranks: int = 1
    drafts: int = 0
    kept_layers: int | None = None
    tries_marlin: bool = False  # For int4 projections vLLM picks Machete, and Marlin may be faster for few tokens.

    @property
    def layers(self) -> int:
        return self.kept_layers or PRESETS[self.model].config["num_hidden_layers"]

    @property
    def cache_gb(self) -> float:
        """A request takes one page in each layer, which holds a state and its ring. A prompt of 8,000 takes ten."""
        value_heads = PRESETS[self.model].config["linear_num_value_heads"] / self.ranks
        return (self.requests * (2 if self.drafts else 1) + 10) * self.layers * value_heads * 85e-6

    def gb(self, has_plugin: bool) -> float:
        config = PRESETS[self.model].config
        tables = 4e-9 * config["vocab_size"] * config["hidden_size"] / self.ranks
        weights = (self.layers + bool(self.drafts)) * (self.layer_gb + self.copies_gb * has_plugin)
        return tables + weights + self.cache_gb + SPARE_GB

    def loads(self) -> list[Load]:
        decoding = [f"{count}:64:{48 if self.drafts else 24}" for count in REQUESTS if count <= self.requests]
        return [Load.parse(load) for load in (*decoding, *(f"1:{tokens}:1" for tokens in PROMPTS))]

    def flags(self, linear_backend: str = "auto") -> list[str]:
        kernels = {"enable_flashinfer_autotune": False, "enable_jit_warmup": False, "linear_backend": linear_backend}
        values = {
            "max-num-seqs": self.requests,
            "kv-cache-memory-bytes": int(self.cache_gb * 1e9),
            "gpu-memory-utilization": 0.02,
            "kernel-config": json.dumps(kernels),
        }
        own = [*(f"--{name}={value}" for name, value in values.items()), "--cudagraph-capture-sizes", *map(str, GRAPHS)]
        speculation = Speculation(self.drafts) if self.drafts else None
        return shared_flags([REPLAY_SSM, *own], speculation, random_weights=True, tuned=True)


RUNS = {
    "27b-fp8": Run("qwen3.5-27b", "fp8_block", 0.39),
    "27b-fp8-drafts": Run("qwen3.5-27b", "fp8_block", 0.39, requests=32, drafts=3),
    "27b-int4": Run("qwen3.5-27b", "all_int4", 0.2, 0.2, tries_marlin=True),
    "27b-int4-drafts": Run("qwen3.5-27b", "all_int4", 0.2, 0.2, requests=32, drafts=3, tries_marlin=True),
    "27b-nvfp4": Run("qwen3.5-27b", "all_nvfp4", 0.22, 0.22),
    "27b-bf16": Run("qwen3.5-27b", "bf16", 0.77),
    "397b-fp8-rank-of-8": Run("qwen3.5-397b", "fp8_block", 0.83, ranks=8),
    "122b-fp8-rank-of-4": Run("qwen3.5-122b", "fp8_block", 0.64, ranks=4),
    "35b-int4": Run("qwen3.5-35b", "all_int4", 0.44, 0.02, tries_marlin=True),
    "35b-nvfp4": Run("qwen3.5-35b", "all_nvfp4", 0.48, 0.02),
    "35b-mixed": Run("qwen3.5-35b", "mixed", 0.49),
    "qwen4-fp8": Run("qwen4-35b", "fp8_block", 0.87),
}
