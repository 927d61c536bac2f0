"""Finding which of our activations an experts module applies."""

import math
from numbers import Real
from typing import Any

import torch

from tilestep._core.checks import Unsupported
from tilestep.formats.base import Matrix
from tilestep.moe.activations import ACTIVATIONS, Activation


@torch.no_grad()
def find_activation(experts: Any, w13: Matrix) -> Activation:
    """The activation that gives what the module's own gives. Raises Unsupported if there is none.

    Families write the same gate in several ways, and different gates under the same names, so it is run, not read.
    It is run in float64, since two ways of writing GELU round its negative tail differently.
    """
    noise = torch.randn((64, w13.n), generator=torch.Generator().manual_seed(0), device="cpu")
    samples = (noise.float() * torch.logspace(-1, 4, len(noise), dtype=torch.float32, device="cpu")[:, None]).double()
    theirs = (experts._apply_gate if w13.gated else experts.act_fn)(samples.clone()).double()
    halves = w13.halves(samples, 1)
    for activation in _candidates(experts, w13.gated):
        ours = activation.apply(*halves)
        if theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-5, atol=1e-8):
            return activation
    raise Unsupported(f"its activation is none of ours ({', '.join(ACTIVATIONS)})")


def _candidates(experts: Any, gated: bool) -> list[Activation]:
    if not gated:
        return [Activation(name) for name, function in ACTIVATIONS.items() if not function.up_offset]
    named = (getattr(experts, name, None) for name in ("limit", "swiglu_limit"))
    limits = [math.inf, *(float(value) for value in named if isinstance(value, Real) and float(value) > 0)]
    return [Activation(name, limit) for name in ACTIVATIONS for limit in limits]
