"""vLLM's own MoE layer, built and loaded as a model does it."""

import copy

import pytest
import torch
from adapters.moe_layers import BACKEND, ON_CPU, forward, score
from adapters.published import CHECKPOINTS
from helpers import assert_same
from vllm import envs
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.experts_int8 import ExpertsInt8Config

from tilestep import ExpertWeights, fused_moe

EXPERTS, HIDDEN, INTERMEDIATE = 4, 256, 128


def build(engine, format="float", top_k=2, dtype=torch.bfloat16, **options):
    quantization = None
    if format == "int8":
        quantization = CompressedTensorsConfig.from_config(copy.deepcopy(CHECKPOINTS["int8"][1]))
    elif format == "weight-only":
        quantization = ExpertsInt8Config()
    prefix = f"model.layers.{len(engine.compilation_config.static_forward_context)}.mlp.experts"
    options = {"params_dtype": dtype, "quant_config": quantization, "prefix": prefix, **options}
    return FusedMoEFactory(EXPERTS, top_k, HIDDEN, INTERMEDIATE, **options)


def random_weights(format="float", dtype=torch.bfloat16):
    w13, w2 = torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / 16, torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / 11
    return ExpertWeights.quantize(w13, w2) if format == "int8" else ExpertWeights(w13.to(dtype), w2.to(dtype))


def load(layer, weights):
    """Through vLLM's loader, from tensors that are named as in a checkpoint."""
    tensors = {}
    for suffix, w13, w2 in (("", weights.w13, weights.w2), ("_scale", weights.w13_scale, weights.w2_scale)):
        for expert in range(EXPERTS * (w13 is not None)):
            for name, tensor in zip(("gate", "up", "down"), (*w13[expert].chunk(2), w2[expert]), strict=True):
                tensors[f"{expert}.{name}_proj.weight{suffix}"] = tensor.view(len(tensor), -1)
    experts = layer.routed_experts
    assert list(experts.load_weights(tensors.items()))
    experts.quant_method.process_weights_after_loading(experts)
    return layer


def batch(dtype=torch.bfloat16, top_k=2, tokens=9):
    x, logits = torch.randn(tokens, HIDDEN, dtype=dtype), torch.randn(tokens, EXPERTS)
    chosen, ids = logits.topk(top_k)
    return x, logits, ids, chosen.softmax(1)


def distance(got, want):
    return ((got.float() - want.float()).norm(dim=1) / want.float().norm(dim=1)).max()


@pytest.mark.parametrize("format", ["float", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loaded_layer_gives_what_fused_moe_gives(start, engine, format, dtype):
    start(backend=BACKEND)
    weights, (x, logits, ids, factors) = random_weights(format, dtype), batch(dtype)
    layer = load(build(engine, format, dtype=dtype, swiglu_limit=1.5), weights)
    # vLLM's router computes the routes' weights in its own order, which may move a result by one rounding.
    want = fused_moe(x, weights, ids, factors, swiglu_limit=1.5)
    assert distance(forward(engine, layer, x, logits), want) <= torch.finfo(dtype).eps
    assert (score("moe_layers"), score("fused_moe")) == ((1, 0), (1, 0))


# vLLM rounds to bf16 between its steps. In int8 that moves some values by one step, which is about 1% of a row.
@pytest.mark.parametrize(("format", "tolerance"), [("float", 0.01), pytest.param("int8", 0.03, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"top_k": 1, "apply_router_weight_on_input": True, "renormalize": False}])
def test_a_layer_agrees_with_vllms_own(start, engine, format, tolerance, options):
    weights, (x, logits, _, _) = random_weights(format), batch()
    want = forward(engine, load(build(engine, format, **options), weights), x, logits)
    start(backend=BACKEND)
    assert distance(forward(engine, load(build(engine, format, **options), weights), x, logits), want) <= tolerance
    assert score("fused_moe") == (1, 0)


def test_a_rank_runs_only_its_own_experts(start, engine):
    start()
    weights, (x, _, ids, factors) = random_weights("int8"), batch()
    experts = load(build(engine, "int8"), weights).routed_experts
    experts._expert_map = torch.tensor([2, -1, 0, -1], dtype=torch.int32)
    got = experts.quant_method.apply(experts, x, factors, ids, None, None)
    assert_same(got, fused_moe(x, weights, ids, factors, expert_map=experts.expert_map))


def test_weights_that_are_loaded_again_are_the_ones_that_run(start, engine):
    start(backend=BACKEND)
    layer, (x, logits, ids, factors) = build(engine), batch()
    for weights in (random_weights(), random_weights()):
        layer.routed_experts.w2_weight.data = torch.empty_like(weights.w2)  # As after a wake-up from offloading.
        got = forward(engine, load(layer, weights), x, logits)
        assert distance(got, fused_moe(x, weights, ids, factors)) <= torch.finfo(x.dtype).eps


def test_a_layer_traces_into_one_graph(start, engine):
    start()
    experts, (x, _, ids, factors) = load(build(engine, "int8"), random_weights("int8")).routed_experts, batch()

    def step(x):
        return experts.quant_method.apply(experts, x, factors, ids, None, None)

    want, compiled = step(x), torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same(compiled(x), want)
    step(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(x), want)


class SpecialExperts(RoutedExperts):
    pass


def is_declined(engine, warnings, reason, **options):
    """The layer is then wholly vLLM's. On a CPU, vLLM has no kernel for some layers, and says so as it would alone."""
    for _ in range(2):
        try:
            assert not hasattr(build(engine, **options).routed_experts.quant_method, "_tilestep")
        except NotImplementedError:
            assert ON_CPU
    return score("moe_layers") == (0, 2) and len(warnings()) == 1 and reason in warnings()[0]


@pytest.mark.parametrize("format", ["float", "int8"])
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "swiglustep"}, "the activation is swiglustep"),
        ({"activation": "gelu", "swiglu_limit": 3.0}, "gelu with a limit of 3.0"),
        ({"swiglu_alpha": 1.702}, "alpha or a beta"),
        ({"swiglu_beta": 1.0}, "alpha or a beta"),
        ({"apply_router_weight_on_input": True}, "several routes"),
        ({"routed_experts_cls": SpecialExperts}, "its own kind of layer"),
    ],
)
def test_other_arithmetic_is_declined_at_load(start, engine, warnings, format, options, reason):
    start(backend=BACKEND)
    assert is_declined(engine, warnings, reason, format=format, **options)


def test_elastic_expert_parallelism_is_declined(start, engine, warnings, monkeypatch):
    start(backend=BACKEND)
    monkeypatch.setattr(engine.parallel_config, "enable_elastic_ep", True)
    assert is_declined(engine, warnings, "elastic")


def test_only_int8_keeps_the_promise_of_batch_invariance(start, engine, warnings, monkeypatch):
    start(backend=BACKEND)
    monkeypatch.setitem(envs.environment_variables, "VLLM_BATCH_INVARIANT", lambda: True)
    assert is_declined(engine, warnings, "VLLM_BATCH_INVARIANT")
    build(engine, "int8")
    assert score("moe_layers") == (1, 2)


def test_float_experts_are_declined_where_vllms_are_faster(start, engine, warnings):
    start()
    assert is_declined(engine, warnings, "on a CPU" if ON_CPU else "in fp32", dtype=torch.float32)


def test_weight_only_experts_are_served_on_request_and_on_a_cpu(start, engine, warnings):
    start("moe")
    if ON_CPU:
        build(engine, "weight-only")
        assert score("moe_layers") == (1, 0)
    else:
        assert is_declined(engine, warnings, "TILESTEP_VLLM_FORCE_W8A8", format="weight-only")
