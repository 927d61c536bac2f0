"""The `quant` part: in a step that is too large for our projections, we quantise the inputs of DeepGEMM's.

That is one launch with the add and the norm, the gate or the SwiGLU before it. It takes layers that `layer` serves.
"""

import logging
from functools import partial
from typing import Any

from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.common.decoder import Decoder
from tilestep.integrations.common.layers import Fp8InputsLayer
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.self_check import Verdicts
from tilestep.integrations.common.sites import FP8_CALLS, Fp8Matmul
from tilestep.integrations.vllm import describe, proving, symbols
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.contest import DecoderContest
from tilestep.integrations.vllm.linears import kernel_of, scale_of
from tilestep.integrations.vllm.loading import loaded_modules
from tilestep.integrations.vllm.settings import Settings

_LAYERS = "quant_layers"


def install(settings: Settings, patches: Patches) -> None:
    tally.watch(_LAYERS, FP8_CALLS)


def take_over(worker: Any, settings: Settings) -> None:
    verdicts = Verdicts(settings.self_check)
    for layer in loaded_modules(worker):
        if isinstance(decoder := getattr(layer, "_tilestep", None), Decoder):
            matmuls = [list(map(_deep_gemm_of, site.linears)) if site.is_served else [] for site in decoder.sites]
            if any(map(any, matmuls)):
                tally.attempt(_LAYERS, partial(_take, worker, settings, layer, matmuls, verdicts), logging.INFO)


def _deep_gemm_of(linear: Any) -> Fp8Matmul | None:
    """vLLM's default kernel on Hopper calls DeepGEMM for every step of 32 tokens or more."""
    kernel = kernel_of(linear.module)
    if symbols.DYNAMIC_FP8_BLOCK.is_class_of(kernel):
        kernel = kernel.fallback
    if not symbols.DEEP_GEMM_FP8_BLOCK.is_class_of(kernel) or linear.module.bias is not None:
        return None
    return partial(_multiply, kernel, linear.module)


def _multiply(kernel: Any, linear: Any, codes: Tensor, scales: Tensor) -> Tensor:
    return kernel.apply_block_scaled_mm(codes, linear.weight, scales, scale_of(linear))


def _take(worker: Any, settings: Settings, layer: Any, matmuls: list[Any], verdicts: Verdicts) -> None:
    decoder = layer._tilestep
    described = Fp8InputsLayer(obstacle=_obstacle(layer))
    describe.policy("quant", settings, worker.device).require(described)
    for site, own in zip(decoder.sites, matmuls, strict=True):
        site.fp8_matmuls = own * any(own)
    contest = DecoderContest(layer)
    contest.name = "the FP8 inputs"
    try:
        verdicts.require(contest.kind, partial(proving.objection_to_prefill, worker, contest))
    except Unsupported:
        for site in decoder.sites:
            site.fp8_matmuls = ()
        raise
    for site in decoder.sites:  # With nothing to fuse ours is no faster, and at 128 tokens it slows the router.
        site.norms_any_batch = False
    decoder.quantises = True


def _obstacle(layer: Any) -> str | None:
    if layer._tilestep_is_compiled:
        return "torch.compile traces the layer, and fuses its quantising itself"
    if any(site.norm is not None and site.norm.sums_ranks for site in layer._tilestep.sites):
        return "vLLM fuses the layer's norms with the sum over its ranks"
    return None
