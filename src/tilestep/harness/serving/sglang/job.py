"""A comparison in SGLang."""

import copy
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilestep._core.extras import MissingExtra, import_extra
from tilestep.harness.results.serving_file import PLUGIN
from tilestep.harness.serving.flags import check_arguments, most_requests, with_defaults
from tilestep.harness.serving.run import Job
from tilestep.harness.serving.server import Server
from tilestep.harness.serving.sglang import flags
from tilestep.harness.serving.sglang.client import bench_serving
from tilestep.harness.serving.sglang.server import SglangDriver, SglangServer
from tilestep.integrations.sglang.scope import read_settings
from tilestep.integrations.sglang.symbols import SUPPORTED

_OTHER_LINEARS = r"re:^(?!.*\.experts\b).*(_proj\w*|gate|conv1d|lm_head)$"


class SglangJob(Job):
    client = staticmethod(bench_serving)
    client_name, driver = "sglang.benchmark.serving", SglangDriver

    def __post_init__(self) -> None:
        check_arguments(self.arguments, flags.RESERVED)
        read_settings()
        if self.setup.together:
            raise ValueError("--together does not go with SGLang, whose first server takes all the card's free memory")
        if importlib.util.find_spec("sglang") is None:
            raise MissingExtra(f"serve-bench needs SGLang in this environment; run: pip install sglang=={SUPPORTED}")

    def server_arguments(self, scratch: Path, max_tokens: int) -> list[str]:
        model = self.model
        defaults = {"--context-length": str(max_tokens), "--max-running-requests": str(most_requests(self.setup.loads))}
        if model.config is not None:
            model = replace(model, config=for_sglang(model.config))
            if "int8" in model.config.get("quantization_config", {}).get("config_groups", ()):  # type: ignore[union-attr]
                defaults["--quantization"] = "w8a8_int8"  # On a GPU, SGLang has int8 experts only under this name.
        loading = model.server_arguments(scratch, max_tokens, "--tokenizer-path")
        return ["--model-path", *loading, *with_defaults(self.arguments, defaults)]

    def start(self, side: str, arguments: Sequence[str], log: Path) -> Server:
        parts = os.environ["TILESTEP_SGLANG"] if read_settings().parts else "all"
        environment = {**os.environ, "TILESTEP_SGLANG": parts if side == PLUGIN else ""}
        return SglangServer(side, arguments, environment, log, self.timeout)

    def stock_variants(self, about: dict[str, Any]) -> list[list[str]]:
        return flags.stock_variants(self.arguments, about["has_replay_ssm"])


def for_sglang(config: dict[str, Any]) -> dict[str, Any]:
    """A random model's config, with what SGLang does not fill in for itself."""
    filled, scheme = dict(config), config.get("quantization_config", {})
    transformers = import_extra("transformers")
    if config.get("model_type") in transformers.CONFIG_MAPPING:
        usual = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        if rope := getattr(usual, "rope_parameters", None):
            filled.setdefault("rope_parameters", rope)
        if {*(kinds := getattr(usual, "layer_types", None) or ())} == {"linear_attention", "full_attention"}:
            filled.setdefault("full_attention_interval", kinds.index("full_attention") + 1)
    # It wants a rule of compressed-tensors for every linear layer, and ours name only the experts.
    if scheme.get("quant_method") == "compressed-tensors":
        filled["quantization_config"] = {"ignore": [_OTHER_LINEARS], **scheme}
    return filled
