"""Every launch that the launchers make for real models compiles, and is free of what the compiler gets wrong."""

from contextlib import nullcontext
from dataclasses import replace
from subprocess import CalledProcessError
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
from findings import findings

from tilestep import (
    BackendError,
    CommMethod,
    ExpertParallelMoE,
    ExpertWeights,
    Router,
    compute_slot_mapping,
    fused_moe,
    moe_block,
    route,
    warmup,
)
from tilestep._core.sizes import example_of
from tilestep._runtime import compiler, triton_compat
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.plans import forget_plans
from tilestep._runtime.target import kernel_target
from tilestep.harness.families import CHECKS
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase
from tilestep.harness.families.delta import tables as delta
from tilestep.harness.families.moe.tables import GRANITE, MOE_SHAPES
from tilestep.harness.families.slots.cases import SlotCase, StepCase

CPU = torch.device("cpu")
BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
CONV_LAYERS = {
    "Qwen3-Next": {"dim": 8192, "bias": False, "margin": 2048},
    "Qwen3-Next on 8 ranks, fp32 state": {"dim": 1024, "bias": False, "state_dtype": FP32},
    "Mamba2 2.7B": {"dim": 5376, "dtype": FP16, "channel_first_state": True},
    "LFM2": {"dim": 2048, "width": 3, "activation": None, "index_dtype": torch.int64},
    "the widest filter": {"dim": 1536, "width": 8, "dtype": FP32},
}
TABLES = [
    StepCase("one group of 128, int32 slots", [1] * 8, (128,), slot_dtype=torch.int32),
    StepCase("hybrid groups", [1] * 8, (1024, 16, 544), (128, 16, 32)),
    SlotCase("context parallel, with blocks of 1", [40], (1, 128), cp=(4, 1, 1), disabled=[0]),
]
MOE_LAYERS = {**MOE_SHAPES, "Granite": GRANITE}


def require_sound(kernels):
    assert kernels
    for kernel in kernels:
        assert not findings(kernel), f"{kernel.name}: {findings(kernel)} with {kernel.constants}"


def run(case):
    case.run(case.arguments(CPU, "ascend"))


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype, device="meta")


def experts_of(hidden, intermediate, count, dtype):
    banks = empty(count, 2 * intermediate, hidden, dtype=dtype), empty(count, hidden, intermediate, dtype=dtype)
    return ExpertWeights(*banks, *((empty(count, 2 * intermediate), empty(count, hidden)) if dtype == INT8 else ()))


def batch_of(tokens, hidden, top_k):
    return empty(tokens, hidden, dtype=BF16), empty(tokens, top_k, dtype=torch.int32), empty(tokens, top_k)


@pytest.mark.parametrize("layer", CONV_LAYERS)
def test_conv(compiled, layer):
    options = CONV_LAYERS[layer]
    run(PrefillCase("", [3], **options))
    run(UpdateCase("", [1], **options))
    run(UpdateCase("", [3], form="packed", accepted=[1], spare_columns=2, **options))
    require_sound(compiled)


@pytest.mark.parametrize("dim", [8192, 1024])
def test_conv_with_the_transposed_weight_of_vllm_ascend(compiled, dim):
    options = {"dim": dim, "bias": False, "margin": 2048}
    for case in (
        PrefillCase("", [3], **options),
        UpdateCase("", [1], form="packed", **options),
        UpdateCase("", [3], form="packed", accepted=[1], spare_columns=2, **options),
    ):
        given = case.arguments(CPU, "ascend")
        case.run(given | {"weight": given["weight"].t().contiguous().t(), "null_block_id": 0})
    require_sound(compiled)


DELTA_LAYERS = {
    "Qwen3.5": {"heads": delta.QWEN},
    "Qwen3-Next on 8 ranks, bf16 state": {"heads": (2, 4, 128, 128), "interleaved": True, "state_dtype": BF16},
    "the widest heads": {"heads": (1, 3, 256, 256), "dtype": FP16, "gate": "sigmoid"},
}


@pytest.mark.parametrize("layer", DELTA_LAYERS)
def test_the_delta_rules_update(compiled, layer):
    run(delta.UpdateCase("", [1], **DELTA_LAYERS[layer]))
    run(delta.UpdateCase("", [3], accepted=[1], other_rows=1, **DELTA_LAYERS[layer]))
    run(delta.CommitCase("", [3], accepted=[2], **DELTA_LAYERS[layer]))
    assert {"ascend_delta_update", "delta_commit"} <= {kernel.name for kernel in compiled}
    require_sound(compiled)


def test_the_delta_rule_with_a_narrower_conv_pool_and_a_transposed_state(compiled):
    for kind in (delta.UpdateCase, delta.CommitCase):
        case = kind("", [3], (2, 4, 128, 128), dtype=FP32, accepted=[2])
        given = case.arguments(CPU, "ascend")
        case.run(given | {"conv_states": given["conv_states"].to(BF16).contiguous(), "states": given["states"].mT})
    require_sound(compiled)


@pytest.mark.parametrize("case", TABLES, ids=lambda case: case.label)
def test_block_tables(compiled, case):
    run(case)
    require_sound(compiled)


def slots_of_row(entries, gather=None, dtype=torch.int32):
    batch = empty(2, dtype=dtype), empty(64, dtype=dtype)
    compute_slot_mapping(empty(4, entries, dtype=dtype), 16, *batch, gather=gather, backend="ascend")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_take_the_same_on_chip_bytes_for_any_row(compiled, dtype):
    plans = []
    for entries in (2**10, 2**20):
        compiler._compiled.clear()
        forget_plans()
        before = len(compiled)
        slots_of_row(entries, dtype=dtype)
        plans.append([kernel.on_chip["ub"] for kernel in compiled[before:]])
    assert plans[0] == plans[1] and len(plans[0]) == 3
    require_sound(compiled)


@pytest.mark.parametrize("dtype", [INT8, BF16])
@pytest.mark.parametrize("layer", MOE_LAYERS)
def test_moe(compiled, layer, dtype):
    hidden, intermediate, count, top_k = MOE_LAYERS[layer]
    for tokens in (1, 4096):
        x, *routes = batch_of(tokens, hidden, top_k)
        fused_moe(x, experts_of(hidden, intermediate, count, dtype), *routes, backend="ascend")
    require_sound(compiled)


def test_moe_with_a_shared_expert_a_map_and_every_size(compiled):
    weights, shared = experts_of(7168, 2048, 16, INT8), experts_of(7168, 2048, 1, INT8)
    warmup(weights, 8, shared=shared, expert_map=empty(256, dtype=torch.int32), backend="ascend")
    require_sound(compiled)


ROUTERS = {
    "Qwen3-Next": (2048, 512, 10, BF16, {}),
    "DeepSeek-V3": (7168, 256, 8, FP32, {"scoring": "sigmoid", "num_groups": 8, "topk_groups": 4}),
    "DeepSeek-V2": (5120, 160, 6, BF16, {"num_groups": 8, "topk_groups": 3, "renormalize": False}),
    "the most lanes": (2880, 1023, 32, FP16, {"scoring": "sigmoid", "num_groups": 33, "topk_groups": 2}),
}


@pytest.mark.parametrize("layer", ROUTERS)
def test_the_router_and_the_block(compiled, layer):
    hidden, count, top_k, dtype, rule = ROUTERS[layer]
    correction = empty(count) if "scoring" in rule else None
    router = Router(empty(count, hidden, dtype=dtype), top_k, correction_bias=correction, **rule)
    weights, shared = (experts_of(hidden, 512, each, INT8) for each in (count, 1))
    for tokens in (1, 4096):
        x = empty(tokens, hidden, dtype=BF16)
        route(x, router, backend="ascend")
        moe_block(x, router, weights, shared=shared, shared_gate=empty(hidden, dtype=BF16), backend="ascend")
    assert {"router_logits", "router_select", "shared_gate"} <= {kernel.name for kernel in compiled}
    require_sound(compiled)


@pytest.mark.parametrize("compiled", ["A3"], indirect=True)
@pytest.mark.parametrize("stored", [(1, 64), (8, 1), (1, 1)])
@pytest.mark.parametrize("expanded", [False, True])
def test_a_router_with_a_stride_of_zero(compiled, stored, expanded):
    weight = empty(*stored, dtype=BF16).expand((8, 64) if expanded else stored)
    route(empty(5, weight.shape[1], dtype=BF16), Router(weight, 1), backend="ascend")
    require_sound(compiled)


LAYOUTS = {
    "input-major": lambda rows, columns, expert: torch.empty(columns, rows, dtype=INT8).t(),
    "every other column": lambda rows, columns, expert: torch.empty(rows, 2 * columns, dtype=INT8)[:, ::2],
    "a row stride for each": lambda rows, columns, expert: torch.empty(rows, columns + expert, dtype=INT8)[:, :columns],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moe_with_a_tensor_per_expert(compiled, layout):
    shapes = ((1536, 2048), (2048, 768))
    banks = [[LAYOUTS[layout](*shape, expert) for expert in range(2)] for shape in shapes]
    weights = ExpertWeights(*banks, *([torch.empty(shape[0]) for _ in range(2)] for shape in shapes))
    x, *routes = (torch.zeros_like(tensor, device=CPU) for tensor in batch_of(400, 2048, 2))
    fused_moe(x, weights, *routes, backend="ascend")
    require_sound(compiled)


def test_moe_at_the_size_limits(compiled):
    x, *routes = batch_of(2, 131071, 32)
    fused_moe(x.float(), experts_of(131071, 33, 8192, INT8), *routes, backend="ascend")
    require_sound(compiled)


@pytest.mark.parametrize("dtype", [INT8, BF16])
def test_the_stages_of_expert_parallelism(compiled, dtype):
    """MC2 and ALLTOALL run the same stages, and ALLGATHER runs `fused_moe`."""
    weights, shared = experts_of(7168, 2048, 16, dtype), experts_of(7168, 2048, 1, dtype)
    layer = ExpertParallelMoE(weights, num_experts=16, top_k=8, shared=shared, method=CommMethod.MC2, backend="ascend")
    layer(*batch_of(16, 7168, 8))
    require_sound(compiled)


@pytest.mark.parametrize("compiled", ["A3"], indirect=True)
def test_the_cases_of_tilestep_check(compiled):
    for case in [case for case in CHECKS if case.runs_on_ascend]:
        run(replace(case, gather=None) if isinstance(case, SlotCase) else case)
    require_sound(compiled)


@pytest.mark.parametrize(("status", "failures", "calls"), [(-6, 2, 3), (-6, 9, 5), (1, 1, 1)])
def test_a_compiler_that_crashes_is_tried_again_and_one_that_refuses_is_not(monkeypatch, status, failures, calls):
    outcomes = Mock(side_effect=[*[CalledProcessError(status, "adapter")] * failures, "binary"])
    monkeypatch.setattr(triton, "compile", outcomes)
    monkeypatch.setattr(triton_compat, "ASTSource", Mock())
    target = SimpleNamespace(vendor="npu", arch="Ascend910B3", warp_size=0)
    with nullcontext() if calls > failures else pytest.raises(CalledProcessError):
        assert triton_compat.compile_kernel(None, triton_compat.Signature({}, {}, {}), target, {}) == "binary"
    assert outcomes.call_count == calls


def test_grids_stay_within_the_cores_at_any_size(compiled, monkeypatch):
    grids, build = [], Pipeline.build
    monkeypatch.setattr(Pipeline, "build", lambda one: grids.extend(x.grid for x in one.launches) or build(one))
    x, *routes = batch_of(2**20, 2048, 10)
    fused_moe(x, experts_of(2048, 512, 512, INT8), *routes, backend="ascend")
    compute_slot_mapping(
        empty(4, 8, dtype=torch.int32), 16, *(empty(n, dtype=torch.int32) for n in (2, 2**28)), backend="ascend"
    )
    assert len(grids) == 8 and all(len(grid) == 1 and 0 < example_of(grid[0]) <= 48 for grid in grids)


@pytest.mark.parametrize(("name", "cores", "chip"), [("Ascend910B3", 40, "a2"), ("Ascend910_9382", 48, "a3")])
def test_npu_tensors_select_the_back_end(monkeypatch, name, cores, chip):
    driver = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(arch=name),
        utils=SimpleNamespace(get_device_properties=lambda index: {"num_vectorcore": cores}),
    )
    monkeypatch.setattr(triton.runtime.driver, "active", driver)
    target = kernel_target(None, torch.device("npu", cores))
    assert (target.ascend, target.cores, target.chip, target.index) == (True, cores, chip, cores)
    with pytest.raises(BackendError, match=r"needs Triton 3\.6"):
        kernel_target("triton", torch.device("npu", 0))


@pytest.mark.parametrize(("npu_format", "refused"), [(2, False), (29, True)])
def test_weights_in_the_npus_own_format_are_refused(monkeypatch, npu_format, refused):
    class OnNpu(torch.Tensor):
        device = torch.device("npu", 0)

    monkeypatch.setattr("torch_npu.get_npu_format", lambda tensor: npu_format, raising=False)
    with pytest.raises(ValueError, match="FRACTAL_NZ") if refused else nullcontext():
        ExpertWeights(empty(2, 8, 16).as_subclass(OnNpu), empty(2, 16, 4).as_subclass(OnNpu))
