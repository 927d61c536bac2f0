"""The benchmark's copy of a layer inside vLLM holds the same numbers as ours."""

import pytest
from adapters.moe_layers import DEVICE, ON_CPU

from tilestep.harness.families.block.cases import BlockCase, Routing
from tilestep.harness.families.moe import vllm_layer
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.harness.families.moe.tables import GPT_OSS

SIZES = 9, 256, 128, 8, 2
QWEN = {"shared": 128, "shared_weighted": True}
CASES = [
    *(MoeCase(name, *SIZES, format=name) for name in ("int8", "fp8_block", "int4", "nvfp4")),
    MoeCase("gpt-oss", *SIZES, format="mxfp4", **GPT_OSS),
    BlockCase("Qwen's block", *SIZES, format="int4", shared_format="float", **QWEN),
    BlockCase(
        "DeepSeek's block", *SIZES, shared=128, shared_format="float", routing=Routing("sigmoid", corrected=True)
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_vllms_layer_gives_the_oracles_result(start, one_rank, case):
    """On a CPU vLLM has few kernels, so there our own experts run on what its loaders were given."""
    if ON_CPU:
        start("moe", backend="torch")
    given = case.arguments(DEVICE)
    got = (vllm_layer.bind_block if isinstance(case, BlockCase) else vllm_layer.bind_experts)(given)()
    want = case.expected(given)[0]
    assert (got.double() - want).norm() < 0.06 * want.norm()
