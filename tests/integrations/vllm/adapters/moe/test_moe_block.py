"""vLLM's own MoE blocks, beside twins of which we serve only the routed experts."""

from types import SimpleNamespace

import pytest
import torch
from adapters.moe_layers import ON_CPU, quant_config, score
from vllm import envs
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP

from tilestep import ExpertWeights, Router, moe_block
from tilestep.integrations.vllm import counts, loading, symbols

BACKEND = "torch" if ON_CPU else "triton"
EXPERTS, HIDDEN, WIDTH = 8, 256, 128
MODES = moe_config.RoutedScaleMode
GROUPED = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
DEEPSEEK = {**GROUPED, "scoring_func": "sigmoid", "corrected": True, "shared": "deepseek"}
BLOCKS = {
    "Qwen3-MoE": {"renormalize": False},
    "Qwen3.5": {"shared": "qwen"},
    "DeepSeek-V2": {**GROUPED, "renormalize": False, "shared": "deepseek"},
    "DeepSeek-V3, scaled in the router": DEEPSEEK,
    "DeepSeek-V3, scaled afterwards": {**DEEPSEEK, "routed_scale_mode": MODES.OUTPUT_FP16_GUARD},
    "sigmoid with no groups": {"scoring_func": "sigmoid", "corrected": True, "routed_scaling_factor": 2, "bias": True},
}


def build(engine, shared=None, corrected=False, bias=False, dtype=torch.bfloat16, **options):
    """Its router's weights are small integers, so that no rounding of the logits can flip a route."""
    torch.manual_seed(0)
    prefix, stock_dtype = (
        f"model.layers.{len(engine.compilation_config.static_forward_context)}.mlp",
        torch.get_default_dtype(),
    )
    torch.set_default_dtype(dtype)
    try:
        options.setdefault("gate", GateLinear(HIDDEN, EXPERTS, bias=bias))
        if shared == "qwen":
            gate = ReplicatedLinear(HIDDEN, 1, bias=False)
            options["shared_experts"] = Qwen3MoeMLP(HIDDEN, WIDTH, "silu", reduce_results=False, expert_gate=gate)
        elif shared == "deepseek":
            options["shared_experts"] = DeepseekV2MLP(HIDDEN, 2 * WIDTH, "silu", reduce_results=False)
        if corrected:
            options["e_score_correction_bias"] = torch.randn(EXPERTS, dtype=torch.float32) / 10
        if edit := options.pop("edit", None):
            edit(options)
        runner = FusedMoEFactory(EXPERTS, 2, HIDDEN, WIDTH, prefix=f"{prefix}.experts", **options)
    finally:
        torch.set_default_dtype(stock_dtype)
    for name, parameter in runner.named_parameters():
        if parameter.dtype == dtype:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
        if name == "gate.weight":
            parameter.data.copy_(torch.eye(EXPERTS, HIDDEN))
        elif name == "gate.bias":
            parameter.data.copy_(torch.arange(EXPERTS) % 3 * 2)
    for module in runner.modules():
        if type(getattr(module, "quant_method", None)).__name__.startswith("Unquantized"):
            module.quant_method.process_weights_after_loading(module)
    loading.finish()
    return runner


def batch(tokens=9):
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16)
    x[:, :EXPERTS] = torch.rand(tokens, EXPERTS).argsort(1) / 4 - 1
    return x


def forward(engine, runner, x, padding=None):
    with set_forward_context(None, engine, num_tokens=len(x)):
        get_forward_context().is_padding = padding
        return runner(x, x)


def by_vllm(engine, runner, x):
    with set_forward_context(None, engine, num_tokens=len(x)):
        return type(runner).__base__.forward(runner, x.clone(), x)


def assert_close(got, want, limit=0.015):
    assert ((got.float() - want.float()).norm(dim=1) / want.float().norm(dim=1)).max() < limit


@pytest.mark.parametrize("kind", BLOCKS)
def test_the_block_equals_vllms(start, engine, kind):
    start("moe", backend=BACKEND)
    runner, x = build(engine, **BLOCKS[kind]), batch()
    assert_close(forward(engine, runner, x), by_vllm(engine, runner, x))
    assert (score("moe_blocks"), score("moe_block"), score("fused_moe")) == ((1, 0), (1, 0), (2, 0))


@pytest.mark.parametrize("kind", BLOCKS)
def test_the_routers_of_a_gpu_are_read_as_those_of_a_cpu_are(start, engine, kind, monkeypatch):
    start("moe", backend=BACKEND)
    first = build(engine, **BLOCKS[kind])
    monkeypatch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: not ON_CPU))
    second, x = build(engine, **BLOCKS[kind]), batch()
    assert type(first.router) is not type(second.router)
    assert torch.equal(forward(engine, first, x), forward(engine, second, x)) and score("moe_block") == (2, 0)


@pytest.mark.parametrize("backend", {BACKEND, "triton"})
def test_padding_gets_no_routed_expert(start, engine, backend):
    start("moe", backend=backend)
    runner, x = build(engine), batch(3)
    want = forward(engine, runner, x)
    want[1] = 0
    assert torch.equal(forward(engine, runner, x, torch.tensor([False, True, False, True])), want)


def test_it_is_one_op_under_torch_compile(start, engine):
    start("moe", backend=BACKEND)
    runner, x, graphs = build(engine, **DEEPSEEK), batch(), []
    compiled = torch.compile(runner, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert torch.equal(forward(engine, compiled, x), forward(engine, runner, x))
    assert [str(node.target) for node in graphs[0].graph.nodes if node.op == "call_function"] == [
        "vllm.tilestep_moe_block"
    ]


@pytest.mark.parametrize("kind", ["Qwen3-MoE", "DeepSeek-V3, scaled afterwards"])
def test_routes_that_are_recorded_come_from_vllms_router(start, engine, kind):
    start("moe", backend=BACKEND)
    runner, x, recorded = build(engine, **BLOCKS[kind]), batch(), []
    want = by_vllm(engine, runner, x)
    runner.router.set_capture_fn(recorded.append)
    assert torch.equal(forward(engine, runner, x), want)
    assert len(recorded) == 1 and counts()["moe_block"]["reasons"] == {"the routed experts are being recorded": 1}


def as_quantised(weights):
    """Gives a shared MLP the tensors that a GPU's kernel leaves after loading, which a CPU cannot build."""
    kernel = next(kind.name for kind, format in symbols.LINEAR_KERNELS.items() if format == weights.format)
    transposed, config = weights.format != "fp8_block", SimpleNamespace(input_symmetric=True)

    def edit(options):
        mlp = options["shared_experts"]
        for linear, name in ((mlp.gate_up_proj, "w13"), (mlp.down_proj, "w2")):
            codes, scales = getattr(weights, name)[0], getattr(weights, f"{name}_scale")[0]
            linear.weight = torch.nn.Parameter(codes.t() if transposed else codes, False)
            linear.weight_scale = scales if weights.block_shape else scales.reshape(-1, 1)
            linear.quant_method = SimpleNamespace(fp8_linear=type(kernel, (), {"config": config})())
            linear.weight_block_size = weights.block_shape

    return edit


def quantised_shared(format):
    return ExpertWeights.quantize(torch.randn(1, 2 * WIDTH, HIDDEN) / 16, torch.randn(1, HIDDEN, WIDTH) / 11, format)


@pytest.mark.parametrize("format", ["fp8_block", "fp8", "int8"])
def test_a_quantised_shared_expert_is_used_where_it_lies(start, engine, format):
    start("moe", backend=BACKEND)
    shared = quantised_shared(format)
    runner, x = build(engine, "qwen", edit=as_quantised(shared)), batch()
    routed, gate = runner.routed_experts, runner.shared_experts._layer.expert_gate.weight
    weights = ExpertWeights(routed.w13_weight, routed.w2_weight)
    want = moe_block(x, Router(runner.gate.weight, 2), weights, shared=shared, shared_gate=gate)
    assert torch.equal(forward(engine, runner, x), want) and score("moe_block") == (1, 0)


def with_scales(shared, monkeypatch, engine, change):
    """A block whose shared expert has no scales until it is loaded, and then gets these from `change`."""
    with monkeypatch.context() as briefly:
        briefly.setattr(loading, "finish", lambda: None)

        def without_scales(options):
            as_quantised(shared)(options)
            del options["shared_experts"].gate_up_proj.weight_scale, options["shared_experts"].down_proj.weight_scale

        runner = build(engine, "qwen", edit=without_scales)
    mlp = runner.shared_experts._layer
    mlp.gate_up_proj.weight_scale_inv, mlp.down_proj.weight_scale_inv = map(change, (shared.w13_scale, shared.w2_scale))
    loading.finish()
    return runner


def test_a_shared_expert_that_is_quantised_as_it_loads_is_served(start, engine, monkeypatch):
    """As with `--quantization fp8_per_block`."""
    start("moe", backend=BACKEND)
    shared, x = quantised_shared("fp8_block"), batch()
    early, late = (
        build(engine, "qwen", edit=as_quantised(shared)),
        with_scales(shared, monkeypatch, engine, lambda s: s[0]),
    )
    assert torch.equal(forward(engine, late, x), forward(engine, early, x))
    assert score("moe_blocks") == score("moe_block") == (2, 0)


@pytest.mark.parametrize("change", [lambda s: s[0].int(), lambda s: s[0, :1, :1]], ids=["packed UE8M0", "one scale"])
def test_scales_that_loading_has_repacked_hand_the_block_back_at_once(start, engine, monkeypatch, change):
    start("moe", backend=BACKEND)
    runner = with_scales(quantised_shared("fp8_block"), monkeypatch, engine, change)
    assert type(runner) is symbols.RUNNER.get() and score("moe_blocks") == (0, 1) and score("moe_layers") == (1, 0)
    assert "its own layout of the shared expert" in next(iter(counts()["moe_blocks"]["reasons"]))


def _marlin(options):
    options["shared_experts"].down_proj.quant_method = SimpleNamespace(kernel=type("Marlin", (), {})())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"gate": None}, "computes the router's logits itself"),
        ({"gate": torch.nn.Linear(HIDDEN, EXPERTS)}, "gate is not a plain float one"),
        ({"custom_routing_function": print}, "its own way of routing"),
        ({"scoring_func": "sqrtsoftplus"}, "scoring is 'sqrtsoftplus'"),
        ({"enable_eplb": True}, "EPLB"),
        ({**GROUPED, "num_expert_group": 3}, "num_groups is 3"),
        ({**GROUPED, "num_expert_group": 8}, "no more experts than groups"),
        ({"shared_experts": torch.nn.Identity()}, "of another kind, Identity"),
        ({"shared": "qwen", "edit": _marlin}, "its own layout of the shared expert"),
        ({"shared": "qwen", "swiglu_limit": 7.0}, "another activation"),
        ({"routed_output_transform": torch.nn.Identity()}, "a projection of the hidden state"),
        ({**BLOCKS["DeepSeek-V3, scaled afterwards"], "dtype": torch.float16}, "in fp16"),
    ],
)
def test_what_needs_vllms_block_keeps_it_and_we_serve_the_experts(start, engine, warnings, options, reason):
    start("moe", backend=BACKEND)
    runner = build(engine, **options)
    (given,) = counts()["moe_blocks"]["reasons"]
    assert reason in given and score("moe_layers") == (1, 0) and not hasattr(runner, "_tilestep")
    assert not any("tilestep" in warning for warning in warnings())


def test_batch_invariance_keeps_vllms_router(start, engine, monkeypatch):
    start("moe", backend=BACKEND)
    monkeypatch.setitem(envs.environment_variables, "VLLM_BATCH_INVARIANT", lambda: True)
    build(engine, quant_config=quant_config("int8"))
    assert "VLLM_BATCH_INVARIANT" in next(iter(counts()["moe_blocks"]["reasons"]))


def test_a_block_is_served_by_default_on_a_gpu_and_on_request_on_a_cpu(start, engine):
    start("moe")
    build(engine, quant_config=quant_config("int8"))
    blocks = counts()["moe_blocks"]
    assert blocks["served"] == (not ON_CPU)
    assert ["TILESTEP_VLLM_BACKEND=torch serves it" in reason for reason in blocks["reasons"]] == [True] * ON_CPU
