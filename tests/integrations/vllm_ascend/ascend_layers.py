"""Building vLLM Ascend's own layers and block tables, as a model and its runner do."""

import copy

import torch
from vllm.model_executor.layers.fused_moe import layer as fused_moe
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_ascend.worker.v2.block_table import AscendBlockTables

from tilestep import ExpertWeights
from tilestep.integrations.vllm import counts

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, LINES = 64, 48, 4, 2, 8


def next_prefix(engine):
    return f"model.layers.{len(engine.compilation_config.static_forward_context)}"


def delta_layer(engine, key_dim=16, drafts=0, biased=False):
    """A loaded layer, with random states in pages that are wider than they are."""
    text = copy.copy(engine.model_config.hf_text_config)
    text.linear_key_head_dim = key_dim
    with set_default_torch_dtype(torch.bfloat16):
        layer = QwenGatedDeltaNetAttention(text, engine, f"{next_prefix(engine)}.linear_attn", False)
    layer.requires_grad_(False).conv1d.weight.normal_()
    if biased:
        layer.conv1d.bias = torch.nn.Parameter(torch.randn(layer.conv_dim, dtype=torch.bfloat16), False)
    layer.conv1d.quant_method.process_weights_after_loading(layer.conv1d)
    layer.num_spec = drafts
    layer.bind_kv_cache(torch.zeros(LINES, 1, 1, 8192, dtype=torch.int8))
    layer.kv_cache[0].normal_()
    return layer


def block_tables(block_sizes=(16, 4, 32), **options):
    """Tables of six requests, each with room for 96 tokens on a rank."""
    tables = AscendBlockTables(list(block_sizes), 6, 64, [96 // size for size in block_sizes], "cpu", **options)
    for table in tables.block_tables:
        table.gpu.copy_(torch.randperm(table.gpu.numel()).view(table.gpu.shape) + 1)
    return tables


def moe_layer(engine, **options):
    options = {"params_dtype": torch.bfloat16, "quant_config": engine.quant_config, **options}
    prefix = f"{next_prefix(engine)}.mlp.experts"
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
    return fused_moe.FusedMoEFactory(**sizes, prefix=prefix, **options)


def load_experts(layer):
    """Load a new W8A8 checkpoint through the layer's own loader, and return it as the oracle takes it."""
    shapes = {"gate": (INTERMEDIATE, HIDDEN), "up": (INTERMEDIATE, HIDDEN), "down": (HIDDEN, INTERMEDIATE)}
    codes = {name: torch.randint(-127, 128, (EXPERTS, *shape), dtype=torch.int8) for name, shape in shapes.items()}
    scales = {name: (torch.rand(EXPERTS, n, 1).mul(2).exp2() / 1200).bfloat16() for name, (n, _) in shapes.items()}
    tensors = [
        (f"{expert}.{name}_proj.{part}", stacks[name][expert])
        for part, stacks in (("weight", codes), ("weight_scale", scales))
        for name in shapes
        for expert in range(EXPERTS)
    ]
    experts = layer.routed_experts
    assert list(experts.load_weights(tensors))
    experts.quant_method.process_weights_after_loading(experts)
    w13, w13_scale = (torch.cat([stacks["gate"], stacks["up"]], 1) for stacks in (codes, scales))
    return ExpertWeights(w13, codes["down"], w13_scale, scales["down"])


def score(name):
    return counts()[name]["served"], counts()[name]["declined"]
