"""SGLang loads the random models of `serve-bench`, and their weights pass the self-check."""

import json

import pytest
from sglang_runner import assert_explained, load, reasons, served

from tilestep.harness.models.presets import PRESETS
from tilestep.harness.serving.model import Model
from tilestep.harness.serving.sglang import probe
from tilestep.harness.serving.sglang.job import for_sglang

pytestmark = pytest.mark.forked

SMALLER = {"vocab_size": 512, "hidden_size": 256, "num_experts": 12, "linear_num_value_heads": 16}


@pytest.mark.parametrize(
    ("preset", "format", "flags"),
    [
        ("qwen3.5-35b", "bf16", {}),
        ("qwen3.5-35b", "int8", {"quantization": "w8a8_int8"}),
        ("qwen3-next", "fp8_block", {}),
    ],
)
def test_every_block_and_projection_is_served(tmp_path, preset, format, flags):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS[preset].config | SMALLER))
    config = for_sglang(Model.find(str(tmp_path), 4, format).config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    probe.install()
    load(tmp_path, tmp_path, "moe,layer", load_format="dummy", max_mamba_cache_size=8, **flags)
    assert (served("moe_blocks"), served("layer_projections")) == (4, 11), (
        reasons("moe_layers"),
        reasons("moe_blocks"),
    )
    assert_explained(tmp_path, flags)
