"""The `layer` part on vLLM's own norms and linear layers. The engine tests run whole decoder layers."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from adapters.moe_layers import ON_CPU, score
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.models.qwen3_next import Qwen3NextDecoderLayer

from tilestep.integrations.common.layers import DecoderLayer
from tilestep.integrations.common.policy import MAX_PROJECTED_TOKENS as FEW_TOKENS
from tilestep.integrations.common.policy import Card, Policy
from tilestep.integrations.common.sites import Site
from tilestep.integrations.vllm import counts, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.hooks import prepare, take_over
from tilestep.integrations.vllm.layer.modules import VllmLinear, VllmNorm
from tilestep.integrations.vllm.layer.projections import MixerProjections
from tilestep.integrations.vllm.layer.site_op import make_opaque
from tilestep.integrations.vllm.models import qwen
from tilestep.integrations.vllm.models.qwen4 import QWEN4
from tilestep.integrations.vllm.moe import qwen4
from tilestep.integrations.vllm.settings import Settings

BACKEND, HIDDEN = "torch" if ON_CPU else "triton", 128


@pytest.fixture
def modules(start, engine):
    start("layer")
    norm = GemmaRMSNorm(HIDDEN).bfloat16().requires_grad_(False)
    linears = [ColumnParallelLinear(HIDDEN, n, n < 20, params_dtype=torch.bfloat16) for n in (96, 16)]
    for parameter in (each for module in (norm, *linears) for each in module.parameters()):
        parameter.data.normal_(std=0.1)
    return norm, linears


def site_of(norm, linears, compiled=False):
    linears, options = list(map(VllmLinear, linears)), {"gemma": True, "backend": BACKEND}
    site = Site(norm and VllmNorm(norm), linears, lambda tokens: tokens <= FEW_TOKENS, tally, **options)
    prepare(site, compiled)
    return site


def loaded(modules, compiled=False):
    site = site_of(*modules, compiled)
    for linear in modules[1]:
        linear.quant_method.process_weights_after_loading(linear)
    site.confirm()
    return site


def kernel_for(format):
    return type(next(kind.name for kind, own in symbols.LINEAR_KERNELS.items() if own == format), (), {})()


def assert_as_vllms(site, modules, tokens, has_residual=True):
    x, residual = torch.randn(2, tokens, HIDDEN, dtype=torch.bfloat16)
    norm, linears = modules
    normed, total = norm(x.clone(), residual.clone()) if has_residual else (norm(x.clone()), x)
    want = [linear(normed)[0] for linear in linears], total
    torch.testing.assert_close(site(x, residual if has_residual else None), want, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("tokens", [1, FEW_TOKENS, FEW_TOKENS + 1])
def test_a_site_equals_vllms_modules(modules, tokens, has_residual):
    assert_as_vllms(loaded(modules), modules, tokens, has_residual)
    assert score("layer_projections") == (2, 0) and score("norm_linear") == (1, 0)


@pytest.mark.parametrize("tokens", [1, FEW_TOKENS + 1])
def test_a_site_takes_the_swiglu_before_it_in_a_small_step_and_calls_vllms_in_a_large_one(modules, tokens):
    linear, swiglu = modules[1][0], mock.Mock(side_effect=SiluAndMul.forward_native)
    site = Site(None, [VllmLinear(linear)], lambda tokens: tokens <= FEW_TOKENS, tally, swiglu, backend=BACKEND)
    prepare(site, False)
    linear.quant_method.process_weights_after_loading(linear)
    x = torch.randn(tokens, site.width, dtype=torch.bfloat16)
    torch.testing.assert_close(site(x)[0][0], linear(SiluAndMul.forward_native(x))[0], atol=0.03, rtol=0.02)
    assert swiglu.call_count == (tokens > FEW_TOKENS) == 1 - score("norm_linear")[0]


def test_projections_within_vllms_own_forward_are_served_by_size_and_can_be_detached(modules):
    into, out = modules[1][0], RowParallelLinear(HIDDEN, 32, bias=False, params_dtype=torch.bfloat16)
    out.weight.data.normal_(std=0.1)
    layer = SimpleNamespace(layer_type="indexed_attention", self_attn=SimpleNamespace(qkv_proj=into, o_proj=out))
    policy = Policy(engine="vLLM", card=Card("cuda"), backend=BACKEND, force=True)
    projections = MixerProjections(layer, DecoderLayer(has_experts=True), policy)
    projections.attach()
    for site, linear in zip(projections.sites, (into, out), strict=True):
        prepare(site, False)
        linear.quant_method.process_weights_after_loading(linear)
        for x in torch.randn(2 + FEW_TOKENS + 1, HIDDEN, dtype=torch.bfloat16).tensor_split([2]):
            torch.testing.assert_close(linear(x), (x @ linear.weight.t(), None), atol=0.03, rtol=0.02)
    projections.detach()
    into(torch.zeros(2, HIDDEN, dtype=torch.bfloat16))
    assert score("norm_linear") == (2, 0)


def test_qwen4s_names_fit_and_a_change_to_one_is_its_layers_obstacle(monkeypatch):
    layer = SimpleNamespace(use_hc_sequence_parallel=False)
    assert QWEN4.obstacle(layer) is None
    monkeypatch.delattr("vllm.models.qwen4_exp.nvidia.qsa.Qwen4ExpQSAAttention")
    assert "Qwen4ExpQSAAttention cannot be loaded" in QWEN4.obstacle(layer)


def test_qwen4s_shared_expert_is_not_moved_where_no_block_would_be_ours(engine):
    settings = Settings(("moe",), "torch")
    assert qwen4._is_worth_moving(settings)
    engine.lora_config = object()
    assert not qwen4._is_worth_moving(settings)
    engine.lora_config, engine.kernel_config.moe_backend = None, "deep_gemm"
    assert not qwen4._is_worth_moving(settings)


def test_a_compiled_site_serves_both_sides_of_the_threshold_from_one_graph(modules):
    site, owner, graphs = loaded(modules, compiled=True), SimpleNamespace(), []
    make_opaque([site], owner, "owner")
    compiled = torch.compile(site, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with override_forward_context(SimpleNamespace(no_compile_layers={"owner": owner})):
        for tokens in (3, FEW_TOKENS + 1):
            assert_as_vllms(compiled, modules, tokens)
    assert len(graphs) == 1 and score("norm_linear") == (2, 0)


def test_reloaded_weights_are_read_anew(modules):
    site = loaded(modules)
    assert_as_vllms(site, modules, 2)
    for module in (modules[0], *modules[1]):
        module.weight = torch.nn.Parameter(-module.weight, requires_grad=False)
    assert_as_vllms(site, modules, 2)


def test_a_projection_that_vllm_repacks_stays_with_it(modules):
    method = modules[1][0].quant_method
    method.__class__ = type("MarlinLinearMethod", (type(method),), {})
    assert_as_vllms(loaded(modules), modules, 2)
    assert list(counts()["layer_projections"]["reasons"]) == ["vLLM has its own layout of a projection"]
    assert score("norm_linear") == (0, 0)


@pytest.mark.parametrize(
    ("method", "symmetric", "served"),
    [
        ("CompressedTensorsLinearMethod", True, 1),
        ("CompressedTensorsLinearMethod", False, 0),
        ("CompressedTensorsLinearTransformMethod", True, 0),
        ("InputHadamardLinearMethod", True, 0),
    ],
)
def test_a_method_that_rotates_its_inputs_or_gives_them_zero_points_stays_with_vllm(modules, method, symmetric, served):
    linear = modules[1][0]
    linear.scheme = SimpleNamespace(kernel=kernel_for("int8"))
    linear.scheme.kernel.config = SimpleNamespace(input_symmetric=symmetric)
    linear.quant_method = type(method, (), {})()
    linear.weight, linear.weight_scale = torch.nn.Parameter(linear.weight.to(torch.int8), False), torch.ones(96, 1)
    site_of(None, [linear]).confirm()
    assert score("layer_projections") == (served, 1 - served)


def test_a_weight_that_vllm_has_padded_is_left_to_its_own_method(modules):
    site, linear = site_of(*modules), modules[1][0]
    linear.weight.data, apply = torch.nn.functional.pad(linear.weight, (0, 0, 0, 32)), linear.quant_method.apply
    linear.quant_method.apply = lambda *arguments, **options: apply(*arguments, **options)[:, :96]
    for each in modules[1]:
        each.quant_method.process_weights_after_loading(each)
    site.confirm()
    assert_as_vllms(site, modules, 2)
    assert list(counts()["layer_projections"]["reasons"]) == ["vLLM has its own layout of a projection"]
    assert score("layer_projections") == (0, 2) and score("norm_linear") == (0, 0)


@pytest.mark.parametrize(("dtype", "served"), [(torch.float32, 1), (torch.int32, 0)], ids=["Hopper", "Blackwell"])
def test_scales_that_loading_packs_are_not_counted_as_served(modules, dtype, served):
    linear = modules[1][0]
    linear.quant_method, linear.weight_block_size = SimpleNamespace(fp8_linear=kernel_for("fp8_block")), [128, 128]
    site = site_of(None, [linear])
    linear.weight = torch.nn.Parameter(linear.weight.to(torch.float8_e4m3fn), False)
    linear.weight_scale_inv = torch.ones(1, 1, dtype=dtype)
    site.confirm()
    assert score("layer_projections") == (served, 1 - served)


def test_the_output_gate_gives_a_tensor_in_every_release(modules):
    """`tests/integrations/vllm/engine` reaches this only on a GPU, or with NVIDIA's model."""
    out, gate = torch.randn(2, 3, HIDDEN, dtype=torch.bfloat16)
    gated = qwen._fused_gate(symbols.OUTPUT_GATE.get(), out, gate)
    torch.testing.assert_close(gated, out * gate.sigmoid(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("changes", "backend", "reason"),
    [
        ({"lora": object()}, BACKEND, "LoRA is enabled"),
        ({"layer_scale": True}, BACKEND, "it has a layer scale"),
        ({"use_attn_reduce_scatter_for_moe": True}, BACKEND, "the ranks share out its tokens"),
        ({"forward": print}, BACKEND, "its weights are offloaded"),
        ({"ranks": 2}, BACKEND, "torch.compile fuses its norms with the sums over the ranks"),
        ({"monokernel": True}, BACKEND, "--monokernel is set"),
        ({}, None, "our layer is not known to be faster than vLLM's; TILESTEP_VLLM_BACKEND="),
    ],
)
def test_a_layer_that_we_do_not_follow_is_left_as_it_was(modules, engine, changes, backend, reason):
    layer = object.__new__(Qwen3NextDecoderLayer)
    torch.nn.Module.__init__(layer)
    parts = {"input_layernorm": modules[0], "post_attention_layernorm": modules[0], "mlp": torch.nn.Identity()}
    vars(layer).update({"layer_scale": False, "use_attn_reduce_scatter_for_moe": False, **parts, **changes})
    engine.lora_config = changes.get("lora")
    engine.kernel_config.monokernel = changes.get("monokernel", False)
    engine.parallel_config.tensor_parallel_size = changes.get("ranks", 1)
    engine.compilation_config.pass_config.fuse_allreduce_rms = True
    take_over(layer, engine, Settings(("layer",), backend))
    assert type(layer) is Qwen3NextDecoderLayer
    assert [reason in why for why in counts()["decoder_layers"]["reasons"]] == [True]
