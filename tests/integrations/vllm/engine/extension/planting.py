"""A worker extension that spoils some of our operators, as a card that we have never seen might.

PLANT_WRONG names operators, joined by commas, whose results get a third of their channels negated.
"""

import os
from functools import wraps

from tilestep._runtime.operator import _planning
from tilestep.integrations.common import experts, mixer, sites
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


for name in filter(None, os.environ.get("PLANT_WRONG", "").split(",")):
    setattr(HOMES[name], name, wrong(getattr(HOMES[name], name)))


class Planting:
    """vLLM imports this file for the class, in each worker and before it loads the model."""
