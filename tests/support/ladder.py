"""Experts that share their weights, with expert e's down scale multiplied by e + 1, so that it returns (e + 1) v."""

import torch

from tilestep import ExpertWeights, fused_moe
from tilestep.harness.cases import Random, poisoned_allocations
from tilestep.harness.families.moe import oracle
from tilestep.harness.families.moe.cases import copy_of, random_experts


class Ladder:
    def __init__(self, where, experts=4):
        self.where = where
        self.one = copy_of(random_experts(1, 64, 32, "int8", torch.device("cpu")), where.device)
        steps = torch.arange(1, experts + 1, device=where.device)[:, None]
        banks = (self.one.w13, self.one.w2, self.one.w13_scale)
        self.weights = ExpertWeights(*(bank.repeat_interleave(experts, 0) for bank in banks), self.one.w2_scale * steps)
        self.token = Random(torch.device("cpu"), 0).normal(1, 64).to(where.device)
        self.v = oracle.moe(self.token, self.one, where.ints([[0]]), where.floats([[1]]))[0].float()

    def batch(self, ids, factors=None):
        ids = self.where.ints(ids)
        factors = torch.ones_like(ids, dtype=torch.float32) if factors is None else self.where.floats(factors)
        return {"x": self.token.repeat(len(ids), 1), "topk_ids": ids, "topk_weights": factors}

    def run(self, ids, factors=None, **options):
        arguments = {**self.batch(ids, factors), "weights": self.weights, "backend": self.where.backend, **options}
        with poisoned_allocations():
            return fused_moe(**arguments)

    def check(self, out, multiples):
        torch.testing.assert_close(out, self.where.floats(multiples)[:, None] * self.v, rtol=1e-5, atol=0)
