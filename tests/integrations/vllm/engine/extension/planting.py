"""A worker extension that spoils some of our operators, as a card that we have never seen might.

PLANT_WRONG names operators, joined by commas, whose results get a third of their channels negated.
PLANT_SLOW names those that waste time before each call. PLANT_UNMEASURED=1 hides the cards that we have measured.
"""

import os
import time
from functools import wraps

import torch

from tilestep._runtime.operator import _planning
from tilestep.integrations.common import experts, mixer, policy, sites
from tilestep.recurrent.conv import api as conv

HOMES = {
    "fused_moe": experts,
    "moe_block": experts,
    "gated_delta_update": mixer,
    "norm_linear": sites,
    "causal_conv1d_update": conv,
}


def wrong(operator):
    @wraps(operator)
    def call(*arguments, **keywords):
        result = operator(*arguments, **keywords)
        if not _planning.get():
            (result[0][0] if isinstance(result, tuple) else result)[..., ::3].neg_()
        return result

    return call


def slow(operator):
    @wraps(operator)
    def call(*arguments, **keywords):
        if _planning.get():
            pass
        elif torch.cuda.is_available():  # A graph would not replay a sleep of the host's.
            waste = torch.empty(2**28, dtype=torch.uint8, device="cuda")
            for _ in range(8):
                waste.zero_()
        else:
            time.sleep(0.1)
        return operator(*arguments, **keywords)

    return call


for variable, spoil in {"PLANT_WRONG": wrong, "PLANT_SLOW": slow}.items():
    for name in filter(None, os.environ.get(variable, "").split(",")):
        setattr(HOMES[name], name, spoil(getattr(HOMES[name], name)))
if os.environ.get("PLANT_UNMEASURED"):
    policy.MEASURED = ()


class Planting:
    """vLLM imports this file for the class, in each worker and before it loads the model."""
