"""Baselines for the norm and its projections."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.harness.baselines import PLAIN, Baseline, Comparison, peer
from tilestep.harness.cases import Arguments
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.linear.head_cases import HeadCase
from tilestep.harness.families.linear.screen_cases import ScreenCase
from tilestep.harness.measure.timing import Calls, rotation_count
from tilestep.integrations.common.patches import find

_VLLM_OPS = "vllm._custom_ops"


def compare(case: LinearCase | HeadCase | ScreenCase, arguments: Arguments) -> Comparison:
    """List a case's baselines. Its limit reads the weights or, for the norm alone, copies x and the residual."""
    x = arguments["x"]
    if isinstance(case, HeadCase):
        weights = arguments["codes"].nbytes + arguments["scales"].nbytes
        baselines = [Baseline(PLAIN, lambda given: partial(F.linear, given["x"], given["weight"]))]
        baselines += [Baseline("vLLM", _vllms_fp8_head)] if x.is_cuda and peer(_VLLM_OPS) else []
    elif isinstance(case, ScreenCase):  # vLLM's head is this very call.
        weights = sum(arguments[name].nbytes for name in ("codes", "scales", "radii"))
        baselines = [Baseline(PLAIN, lambda given: partial(F.linear, given["x"], given["weight"]))]
    else:
        weights = sum(part.nbytes for each in arguments.get("projections", ()) for part in each._parts)
        baselines = [Baseline(PLAIN, _plain)]
    count = min(rotation_count(x.device, weights or 4 * x.nbytes), 256)
    rotation = [arguments, *(deepcopy(arguments) for _ in range(count - 1))]
    sources = torch.randint(0, 256, (count, 2, 1, weights // 2 or x.nbytes), dtype=torch.uint8, device=x.device)
    limits: list[Calls] = [[source.amax if weights else source.clone for source in sources]]
    if weights and x.is_cuda:
        from tilestep.harness.families.moe.kernel_roofline import reader

        first = torch.zeros(1, dtype=torch.int32, device=x.device)
        limits = [[reader(source.unbind(), first, block) for source in sources] for block in (1024, 4096)]
    return Comparison(rotation, limits, baselines)


def _vllms_fp8_head(given: Arguments) -> Callable[[], Tensor]:
    """The kernels behind vLLM's FP8 draft head, which has a scale for each row and for each token."""
    ops, x = find(_VLLM_OPS), given["x"]
    codes, scales = ops.scaled_fp8_quant(given["weight"], use_per_token_if_dynamic=True)

    def call() -> Tensor:
        inputs, input_scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return ops.cutlass_scaled_mm(inputs, codes.t(), input_scales, scales, x.dtype)

    return call


def _plain(given: Arguments) -> Callable[[], Tensor]:
    """PyTorch's norm, and one matmul by all the weights, widened to x's dtype."""
    x, norm_weight, projections = given["x"], given.get("norm_weight"), given.get("projections")
    norm = project = None
    if norm_weight is not None:
        norm = partial(F.rms_norm, normalized_shape=x.shape[1:], weight=norm_weight + given["gemma"], eps=given["eps"])
    if projections:
        project = partial(F.linear, weight=torch.cat([each.dequantize().to(x.dtype) for each in projections]))

    def call() -> Tensor:
        rows = x + given["residual"] if "residual" in given else x
        rows = norm(rows) if norm else rows
        rows = rows * given["gate"].sigmoid() if "gate" in given else rows
        if given.get("swiglu"):
            gate, up = rows.chunk(2, 1)
            rows = F.silu(gate) * up
        return project(rows) if project else rows

    return call
