"""Baselines for the fused MoE."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.harness.baselines import PLAIN, Baseline, Comparison, peer
from tilestep.harness.cases import Arguments, Random
from tilestep.harness.families.moe import vllm_layer
from tilestep.harness.families.moe.cases import MoeCase, copy_of
from tilestep.harness.measure.timing import Calls, rotation_count
from tilestep.integrations.common.patches import find
from tilestep.moe.activations import Activation
from tilestep.moe.weights import ExpertWeights

_VLLM = "vllm.model_executor.layers.fused_moe"
_TRANSFORMERS = "transformers.models.granitemoe.modeling_granitemoe"
# The formats for which vLLM picks its Triton kernel on Hopper, and floats. It gives 4-bit ones to other libraries.
_IN_VLLMS_TRITON = {
    "float": {},
    "int8": {"use_int8_w8a8": True, "per_channel_quant": True},
    "fp8": {"use_fp8_w8a8": True, "per_channel_quant": True},
    "fp8_block": {"use_fp8_w8a8": True},
}
# Tilings to try beside vLLM's own choice: M, N, K in bytes, stages, warps and group.
_DECODE_TILINGS = [(16, 64, 256, 3, 4, 1), (16, 128, 128, 4, 4, 1), (16, 32, 256, 4, 4, 1), (64, 128, 128, 4, 4, 1)]
_PREFILL_TILINGS = [
    (64, 128, 128, 4, 4, 1),
    (64, 256, 128, 4, 8, 1),
    (128, 128, 128, 3, 8, 16),
    (128, 256, 128, 4, 8, 16),
]


def rotation_of(case: MoeCase, arguments: Arguments) -> list[Arguments]:
    weights, device = arguments["weights"], arguments["x"].device
    touched = weights.nbytes * min(case.tokens * case.top_k, case.experts) // case.experts
    # Random routes may repeat an expert, so the weights in all must outsize the cache, as well as those that are read.
    copies = [weights, *(copy_of(weights) for _ in range(rotation_count(device, weights.nbytes // 2) - 1))]
    count = max(4 * rotation_count(device, touched) if device.type == "cuda" else 8, len(copies))
    random = Random(device, 1)
    return [{**arguments, **case.batch(random), "weights": copies[i % len(copies)]} for i in range(count)]


def compare(case: MoeCase, arguments: Arguments) -> Comparison:
    weights, device, rotation = arguments["weights"], arguments["x"].device, rotation_of(case, arguments)
    baselines = [Baseline(PLAIN, plain_experts, graphable=False)]
    swiglu = case.gated and case.activation == "silu" and not (case.biased or case.interleaved)
    if swiglu and device.type == "cpu" and peer(_TRANSFORMERS):
        baselines += [Baseline("transformers", partial(_transformers, how), how) for how in ("eager", "grouped_mm")]
    if swiglu and device.type == "cuda" and weights.format in _IN_VLLMS_TRITON and peer(f"{_VLLM}.fused_moe"):
        tilings = _DECODE_TILINGS if case.tokens <= 256 else _PREFILL_TILINGS
        baselines.append(Baseline("vLLM", partial(_vllm, None)))
        baselines += [Baseline("vLLM tuned", partial(_vllm, tiling), str(tiling)) for tiling in tilings]
    # The Triton kernel above is vLLM's pick for 8-bit weights. For others it is asked.
    if device.type == "cuda" and weights._format.packed and peer(vllm_layer.MODULE):
        baselines += [Baseline("vLLM", vllm_layer.bind_experts)] * vllm_layer.takes(weights, case.activation)
    limit = rooflines([(given["weights"], given["topk_ids"].unique()) for given in rotation])
    return Comparison(rotation, limit, baselines)


def rooflines(touched: list[tuple[ExpertWeights, Tensor]]) -> list[Calls]:
    """Ways of only reading these experts of these weights."""
    if touched[0][0].device.type != "cuda":
        return [[partial(_read_on_host, weights, experts.tolist()) for weights, experts in touched]]
    from tilestep.harness.families.moe.kernel_roofline import reader

    return [[reader(weights._banks, experts, block) for weights, experts in touched] for block in (1024, 4096)]


def _read_on_host(weights: ExpertWeights, experts: list[int]) -> None:
    for bank in weights._banks:
        for expert in experts:
            bank[expert].flatten().view(torch.int8).amax()


_widened: "WeakKeyDictionary[ExpertWeights, tuple[Tensor, Tensor]]" = WeakKeyDictionary()


def _floats(weights: ExpertWeights, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The layer as a user without our kernels would hold it."""
    if not (weights.quantized or weights.interleaved):
        return weights.w13, weights.w2  # type: ignore[return-value]
    if weights not in _widened:
        _widened[weights] = weights._dequantized("w13", dtype), weights._dequantized("w2", dtype)
    return _widened[weights]


def plain_experts(given: Arguments) -> Callable[[], Tensor]:
    """One expert after another, in x's dtype."""
    x, ids, weights = given["x"], given["topk_ids"], given["weights"]
    (w13, w2), activation = _floats(weights, x.dtype), Activation.of(given.get("activation", "silu"), None)
    biases: list[Any] = [[None] * len(w13)] * 2
    if weights.w13_bias is not None:
        biases = [
            torch.cat(weights._matrix("w13").halves(weights.w13_bias, 1), 1).to(x.dtype),
            weights.w2_bias.to(x.dtype),
        ]

    def activate(z: Tensor) -> Tensor:
        if weights.gated and activation == Activation():
            return F.silu(z[:, : w2.shape[2]]) * z[:, w2.shape[2] :]
        return activation.apply(*z.split(w2.shape[2], 1))

    def call() -> Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            hidden = activate(F.linear(x[tokens], w13[expert], biases[0][expert]))
            y = F.linear(hidden, w2[expert], biases[1][expert]) * given["topk_weights"][tokens, slots, None]
            out.index_add_(0, tokens, y.to(x.dtype))
        return out

    return call


def _transformers(implementation: str, given: Arguments) -> Callable[[], Tensor]:
    """Granite's experts module, in x's dtype."""
    x, weights = given["x"], given["weights"]
    config = SimpleNamespace(
        num_local_experts=weights.num_experts,
        hidden_size=weights.hidden_size,
        intermediate_size=weights.intermediate_size,
        hidden_act="silu",
        _experts_implementation=implementation,
    )
    with torch.device("meta"):
        module = find(_TRANSFORMERS).GraniteMoeExperts(config)
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(bank, False) for bank in _floats(weights, x.dtype))
    return partial(module, x, given["topk_ids"].long(), given["topk_weights"].to(x.dtype))


def _vllm(tiling: tuple[int, ...] | None, given: Arguments) -> Callable[[], Tensor]:
    weights, config = given["weights"], None
    options: dict[str, Any] = {**_IN_VLLMS_TRITON[weights.format]}
    if weights.quantized:
        options["w1_scale"], options["w2_scale"] = (torch.atleast_3d(s) for s in (weights.w13_scale, weights.w2_scale))
        options["block_shape"] = weights.block_shape and list(weights.block_shape)
    if tiling:
        names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_stages", "num_warps", "GROUP_SIZE_M")
        config = {
            **dict(zip(names, tiling, strict=True)),
            "BLOCK_SIZE_K": 8 * tiling[2] // weights._format.bits(weights.w13),
            "SPLIT_K": 1,
        }
    operands = (given["x"], weights.w13, weights.w2, given["topk_weights"].float(), given["topk_ids"].int())
    experts, override = find(f"{_VLLM}.fused_moe").fused_experts_impl, find(_VLLM).override_config

    def call() -> Tensor:
        with override(config) if config else nullcontext():
            return experts(*operands, **options)

    return call
