"""Baselines for the whole MoE block."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.harness.baselines import PLAIN, Baseline, Comparison, peer
from tilestep.harness.cases import Arguments
from tilestep.harness.families.block.cases import BlockCase, RouteCase
from tilestep.harness.families.block.normed_cases import NORM, NormedCase, normed
from tilestep.harness.families.moe import vllm_layer
from tilestep.harness.families.moe.baselines import plain_experts, rooflines, rotation_of
from tilestep.harness.measure.timing import rotation_count
from tilestep.linear.api import add_rms_norm
from tilestep.moe.block.api import moe_block
from tilestep.moe.router.api import route

_OWN_COPY = ("router", "shared", "shared_gate")


def compare(case: BlockCase | RouteCase, arguments: Arguments) -> Comparison:
    if isinstance(case, RouteCase):
        count = rotation_count(arguments["x"].device, arguments["router"].weight.nbytes + arguments["x"].nbytes)
        return Comparison([arguments, *(deepcopy(arguments) for _ in range(count - 1))], [])
    # Each call has a router and a shared expert of its own, as each layer does. The first is the one that is checked.
    rotation = [arguments] + [
        {name: deepcopy(given[name]) if name in _OWN_COPY else given[name] for name in arguments}
        for given in rotation_of(case, arguments)[1:]
    ]
    if isinstance(case, NormedCase):
        return _compare_normed(case, rotation)
    limit = rooflines([(given["weights"], _experts_read(given)) for given in rotation])
    baselines, weights = [Baseline(PLAIN, _plain_block, graphable=False)], arguments["weights"]
    if weights.device.type == "cuda" and peer(vllm_layer.MODULE) and vllm_layer.takes(weights, case.activation):
        # vLLM rounds its logits to bf16, and so now and then takes another expert.
        baselines.append(Baseline("vLLM", vllm_layer.bind_block, tolerance=0.35))
    return Comparison(rotation, limit, baselines)


def _compare_normed(case: NormedCase, rotation: list[Arguments]) -> Comparison:
    """The baselines are those of the block alone, after our `add_rms_norm`. "apart" is how we run it unasked."""

    def after_the_norm(bind: Callable[[Arguments], Callable[[], Tensor]], given: Arguments) -> Callable[[], Tensor]:
        rows, norm = torch.empty_like(given["x"]), {name: given[name] for name in NORM}
        add_rms_norm(**norm, out=rows)
        block = bind({**{name: given[name] for name in given if name not in NORM}, "x": rows})

        def call() -> Tensor:
            add_rms_norm(**norm, out=rows, static_weights=True)
            return block()

        return call

    baselines, weights = [Baseline("apart", lambda given: partial(moe_block, **given))], rotation[0]["weights"]
    if weights.device.type == "cuda" and peer(vllm_layer.MODULE) and vllm_layer.takes(weights, case.activation):
        baselines.append(Baseline("vLLM", vllm_layer.bind_block, tolerance=0.35))
    limit = rooflines([(given["weights"], _experts_read({**given, "x": normed(given)[0]})) for given in rotation])
    return Comparison(rotation, limit, [replace(each, bind=partial(after_the_norm, each.bind)) for each in baselines])


def _experts_read(given: Arguments) -> Tensor:
    """The chosen experts, and as many others as have the bytes of the router and the shared expert, rounded down."""
    weights, shared = given["weights"], given.get("shared")
    chosen = route(given["x"], given["router"], backend="torch")[0].unique()
    besides = (given["router"].weight.nbytes + (shared.nbytes if shared else 0)) * weights.num_experts // weights.nbytes
    every = torch.arange(weights.num_experts, dtype=chosen.dtype, device=chosen.device)
    return torch.cat([chosen, every[~torch.isin(every, chosen)][:besides]])


def _plain_block(given: Arguments) -> Callable[[], Tensor]:
    """The "torch" back end's router, and then one expert after another in x's dtype."""
    x, gate = given["x"], given.get("shared_gate")
    everyone = x.new_zeros((len(x), 1), dtype=torch.int64)

    def call() -> Tensor:
        ids, weights = route(x, given["router"], backend="torch")
        out = plain_experts({**given, "topk_ids": ids, "topk_weights": weights})()
        if "shared" in given:
            factors = torch.ones_like(x[:, :1]) if gate is None else F.linear(x, gate).sigmoid()
            out += plain_experts({**given, "weights": given["shared"], "topk_ids": everyone, "topk_weights": factors})()
        return out

    return call
