"""Each kind of batch takes its own regime, which shows in the kernels that it launches."""

from dataclasses import replace

import pytest
from helpers import CPU

from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import Target, ascend_target, assume
from tilestep.harness.families.block.cases import BlockCase
from tilestep.harness.families.moe.cases import MoeCase

pytest.importorskip("triton")

H100, A2 = Target("H100", "cuda", 90, 132, 232448), ascend_target("Ascend910B3", 40)
EXPERTS, BLOCK = (kind("", 1, 256, 128, 4, 2, format="fp8_block") for kind in (MoeCase, BlockCase))
ROUTER, BLOCK_MATMULS = "router_logits router_select", "moe_block_matmul moe_block_matmul"


@pytest.mark.parametrize(
    ("case", "tokens", "target", "kernels"),
    [
        (EXPERTS, 4, H100, "moe_matvec_up moe_matvec_down"),
        (EXPERTS, 5, H100, "moe_prepare moe_matmul moe_requantize moe_matmul moe_combine"),
        (BLOCK, 4, H100, f"{ROUTER} moe_matvec_up moe_matvec_down"),
        (BLOCK, 8, H100, f"router_logits moe_block_prepare {BLOCK_MATMULS}"),
        (BLOCK, 9, H100, f"{ROUTER} moe_block_prepare {BLOCK_MATMULS} moe_combine"),
        (BLOCK, 128, H100, f"{ROUTER} moe_block_prepare moe_prefill_matmul moe_prefill_matmul moe_combine"),
        (
            replace(BLOCK, format="float"),
            1,
            A2,
            f"{ROUTER} ascend_moe_count ascend_moe_sort ascend_moe_matmul ascend_moe_matmul moe_combine",
        ),
    ],
    ids=["matvec", "unfused", "block matvec", "decode", "batch", "prefill", "block on Ascend"],
)
def test_a_batch_launches_the_kernels_of_its_regime(monkeypatch, case, tokens, target, kernels):
    launches, case = [], replace(case, tokens=tokens)
    monkeypatch.setattr(Pipeline, "build", lambda one: launches.extend(one.launches) or (lambda *call: None))
    with assume(target):
        case.run(case.arguments(CPU, "ascend" if target.ascend else "triton"))
    assert [launch.kernel.__name__ for launch in launches] == kernels.split()
