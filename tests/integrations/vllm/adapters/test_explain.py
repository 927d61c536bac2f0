"""`tilestep explain` says what the plugin reports once vLLM has built the model for that card."""

import json
import os
import shlex
import subprocess
import sys
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import transformers
from adapters.published import CHECKPOINTS
from typer.testing import CliRunner
from vllm.model_executor.models.registry import _VLLM_MODELS

from tilestep.cli import app
from tilestep.harness.explain.families import FAMILIES, has_own_kernels
from tilestep.harness.explain.forecast import FORECAST_PARTS
from tilestep.harness.models.presets import PRESETS
from tilestep.harness.models.schemes import FORMATS, quantization_config
from tilestep.harness.serving.model import Model
from tilestep.integrations.common.summary import shares_of
from tilestep.integrations.vllm.models import PLAIN_MODELS
from tilestep.integrations.vllm.releases import SUPPORTED, installed_version
from tilestep.integrations.vllm.settings import read_settings

QWEN, NEXT, MTP = "qwen3.5-35b", "qwen3-next", "-sc.method mtp -sc.num_speculative_tokens 3"
DENSE, LARGEST, QWEN4 = "qwen3.5-27b", "qwen3.5-397b", "qwen4-35b"
OF_PROJECTIONS = ("fp8_block", "all_int4", "all_nvfp4", "mixed")
FORCED = {"TILESTEP_VLLM_BACKEND": "triton"}
OTHER_MODELS = {
    "dense": transformers.Qwen3_5TextConfig,
    "mixtral": transformers.MixtralConfig,
    "gpt-oss": transformers.GptOssConfig,
    "granite hybrid": transformers.GraniteMoeHybridConfig,
    "nemotron": transformers.NemotronHConfig,
    "llama": transformers.LlamaConfig,
}


def on_every_linear(name, **inputs):
    scheme = deepcopy(CHECKPOINTS[name][1])
    group = scheme["config_groups"]["experts"]
    group.update(
        targets=["Linear"], input_activations=group["input_activations"] and group["input_activations"] | inputs
    )
    return scheme | {"ignore": ["lm_head", r"re:.*mlp\.gate$", "re:.*_gate$", "re:.*in_proj_(a|b|ba)$", "re:.*conv1d"]}


SCHEMES = {
    **{name: CHECKPOINTS[name][1] for name in ("fp8 by tensor", "modelopt fp8", "gptq", "gptq by row", "awq", "mxfp4")},
    "modelopt nvfp4": CHECKPOINTS["nvfp4"][1],
    **{f"all {name}": on_every_linear(name) for name in CHECKPOINTS if name.startswith(("int8", "compressed"))},
    "asymmetric int8": on_every_linear("int8", symmetric=False),
}
# vLLM takes zero points for the projections' inputs, but not for the experts'.
SCHEMES["asymmetric int8"]["config_groups"]["symmetric"] = CHECKPOINTS["int8"][1]["config_groups"]["experts"]


class Case(NamedTuple):
    card: str
    model: str
    format: str = "bf16"
    flags: str = ""
    environment: dict = {}  # noqa: RUF012
    layers: int = 4

    def __str__(self):
        return " ".join(filter(None, (*self[:4], *self.environment)))


QUANTISED = ("fp8_block", "all compressed fp8 by channel", "all int8", "gptq")
ENGINE_FLAGS = (
    MTP, "--use-replayssm", "--enable-lora", "--dtype float16", "--moe-backend TRITON", "--load-format sharded_state",
    "--tensor-parallel 2 -ep", "-dp 2 -ep", "-dp 2 -tp 2 -ep", "-tp 2 -ep --enable-eplb",
    "-tp 2 -ep --enable-eplb --eplb-config.use_async=false",
)  # fmt: skip
CASES = [
    Case("H100", QWEN, "fp8_block", layers=40),
    *(Case("H100", model, format) for model, format in product(PRESETS, ("bf16", "fp8_block", "int4", "int8"))),
    *(Case("H100", model, format, "", FORCED) for model, format in product((QWEN, DENSE, QWEN4), OF_PROJECTIONS)),
    *(Case("H100", model, format, "-tp 8", FORCED) for model, format in product((LARGEST, DENSE), OF_PROJECTIONS[:2])),
    *(Case("H100", model, format) for model, format in product((QWEN, DENSE, QWEN4), OF_PROJECTIONS[1:])),
    Case("A100", QWEN4, "bf16"),
    *(Case("H100", QWEN, "all_int4", flags, FORCED) for flags in (MTP, "--load-format ipc_cache")),
    *(Case("H100", QWEN4, "bf16", flags, FORCED) for flags in ("", MTP, "-tp 2")),
    *(Case("H100", model, format, "-tp 2") for model, format in product((QWEN, NEXT), FORMATS)),
    *(Case("H100", model, "bf16", "-tp 8") for model in (QWEN, "deepseek-v3")),
    *(Case("H100", QWEN, scheme, environment=FORCED) for scheme in SCHEMES if scheme != "mxfp4"),
    *(Case("H100", QWEN, "bf16", flags) for flags in ENGINE_FLAGS),
    *(Case("H100", QWEN, "fp8_block", flags, FORCED) for flags in (MTP, f"{MTP} -tp 2", "-dp 2 -tp 2 -ep")),
    *(Case("H100", NEXT, "all compressed fp8 by channel", flags) for flags in ("", "--enforce-eager")),
    *(Case("H100", model) for model in OTHER_MODELS),
    Case("H100", "dense", "fp8_block", environment=FORCED),
    Case("H100", "gpt-oss", "mxfp4"),
    *(Case("H100", model, flags=MTP) for model in (NEXT, "deepseek-v3")),
    Case("H100", QWEN, flags=f"{MTP} -sc.draft_lm_head_quantization nvfp4"),
    *(Case("A100", QWEN, flags=flags) for flags in (MTP, "--use-replayssm")),
    Case("H100", "deepseek-v3", flags="--dtype float16"),
    Case("H100", QWEN, "int8", environment={"VLLM_BATCH_INVARIANT": "1"}),
    Case("H100", QWEN, "fp8_block", environment={"VLLM_STRICT_QUANT_SCHEME": "1"}),
    Case("H100", QWEN, environment={"TILESTEP_VLLM": "conv,layer"}),
    *(Case(card, QWEN, format) for card, format in product(("A100", "L40S", "B200"), ("int4", *QUANTISED))),
    *(Case("CPU", QWEN, format) for format in ("bf16", "all int8")),
]
CASES.sort(key=lambda case: case.card)


@pytest.fixture(scope="module")
def ask_a_worker(tmp_path_factory):
    """One card's worker is up at a time."""
    workers, log = {}, (tmp_path_factory.mktemp("workers") / "log").open("w")

    def stop():
        for worker in workers.values():
            worker.communicate()
        workers.clear()

    def ask(card, job):
        if card not in workers:
            stop()
            command, pipe = [sys.executable, Path(__file__).with_name("pretend_worker.py"), card], subprocess.PIPE
            workers[card] = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        print(json.dumps(job), file=workers[card].stdin, flush=True)
        answer = next((line for line in workers[card].stdout if line.startswith("RESULT ")), None)
        assert answer, Path(log.name).read_text()[-4000:]
        counts = json.loads(answer.removeprefix("RESULT "))
        assert isinstance(counts, dict), counts
        return counts

    with log:
        yield ask
        stop()


def write_config(folder, case):
    file = folder / "config.json"
    if case.model in OTHER_MODELS:
        OTHER_MODELS[case.model]().to_json_file(file, use_diff=False)
    config = Model.find(str(file) if case.model in OTHER_MODELS else case.model, case.layers, "bf16").config
    scheme = SCHEMES.get(case.format) or quantization_config(case.format, case.layers)
    file.write_text(json.dumps(config | ({"quantization_config": scheme} if scheme else {})))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_equals_what_the_plugin_reports_after_loading(ask_a_worker, tmp_path, case):
    write_config(tmp_path, case)
    flags, environment = shlex.split(case.flags), {"TILESTEP_VLLM": "all", **case.environment}
    command = ["explain", str(tmp_path), "--card", case.card, "--json", "--", *flags]
    explained = json.loads(CliRunner().invoke(app, command, env=environment, catch_exceptions=False).stdout)
    counts = ask_a_worker(case.card, {"arguments": [str(tmp_path), *flags], "environment": environment})
    with mock.patch.dict(os.environ, environment):
        parts = [part for part in read_settings().parts if part in FORECAST_PARTS]
    assert explained["parts"] == shares_of(counts, parts)
    assert not [note for note in explained["notes"] if "estimate" in note]
    if case.format == "asymmetric int8":
        assert (
            explained["parts"]["layer"]["projections"]["served"] == explained["parts"]["moe"]["blocks"]["served"] == 0
        )


def test_every_family_that_is_called_known_has_a_case():
    tested = {preset.config["model_type"] for preset in PRESETS.values()} | {
        c.model_type for c in OTHER_MODELS.values()
    }
    assert tested >= FAMILIES.keys()


def test_the_models_with_kernels_of_their_own_are_those_of_vllms_registry():
    is_newest = installed_version().startswith(SUPPORTED[-1])
    for architecture, (module, _) in _VLLM_MODELS.items():
        if architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
            package = module.removeprefix("vllm.models.").partition(".")[0]
            is_plain = not module.startswith("vllm.models.") or package in {own.split(".")[0] for own in PLAIN_MODELS}
            # The list is the newest release's, in which more models have moved there.
            assert has_own_kernels(architecture) != is_plain or (is_plain and not is_newest), architecture
