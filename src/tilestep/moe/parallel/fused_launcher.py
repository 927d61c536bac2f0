"""One round of FUSED_MC2 as a chain of kernels: the single-device stages, with a send and two handshakes."""

import torch
from torch import Tensor

from tilestep._core.intmath import next_pow2
from tilestep._core.launch import Operands
from tilestep.moe.operands import Experts, Routes, Rows, Strided
from tilestep.moe.parallel.kernel_exchange import ep_handshake, ep_send
from tilestep.moe.parallel.launchers import dense, dense_rows, run_chain, weight_operands
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.parallel.step import Step
from tilestep.moe.parallel.windows import Terms, Windows
from tilestep.moe.stages import Chain
from tilestep.moe.tiles import row_block


def run(shard: Shard, step: Step, rows: int, windows: Windows, terms: Terms) -> tuple[Tensor, Tensor]:
    x, ranks = dense(step.x), shard.ranks
    out, counts = x.new_empty(x.shape), x.new_empty(shard.weights.num_experts, dtype=torch.int64)
    named = {
        **step._asdict(),
        **windows.own,
        "x": x,
        "results": windows.own["results"].view(x.dtype),
        "shifts": windows.shifts,
        "missing": windows.missing,
        "out": out,
        "counts": counts,
        **weight_operands(shard.weights),
        **weight_operands(shard.replicated, "shared_"),
        "settings": (rows, terms, ranks.rank, ranks.size, shard.num_experts, shard.shared_ranks, shard.limit),
    }

    def build(chain: Chain, operands: Operands) -> None:
        _Round(chain, operands, shard, step, rows, terms).build()

    run_chain(build, named, x.device, shard.backend)
    return out, counts


class _Round:
    def __init__(self, chain: Chain, operands: Operands, shard: Shard, step: Step, rows: int, terms: Terms) -> None:
        self.chain, self.operands, self.shard, self.step, self.rows = chain, operands, shard, step, rows
        self.tokens, self.hidden = step.x.shape
        self.x = dense_rows(operands, "x", self.hidden)
        self.owners = chain.scratch.take(torch.int32, self.tokens * shard.slots)
        self.factors = chain.scratch.take(torch.float32, self.tokens * shard.slots)
        regions = ("state", "arrivals", "tokens", "scales", "experts", "shifts", "missing")
        self.args = {
            **{f"{name}_ptr": operands.required(name, aligned=True) for name in regions},
            "owners_ptr": self.owners,
            "factors_ptr": self.factors,
            "routes": self.tokens * shard.slots,
            "rank": shard.ranks.rank,
            "tag": terms.tag,
            "timeout_ns": int(terms.timeout * 1e9),
            "RANKS": shard.ranks.size,
            "RANKS_BLOCK": max(next_pow2(shard.ranks.size), 32),
        }

    def _strided(self, name: str) -> Strided | None:
        tensor = getattr(self.step, name)
        return None if tensor is None else Strided.of(self.operands, name, tensor)

    def build(self) -> None:
        chain, shard, mask = self.chain, self.shard, self._strided("active_mask")
        self._send(mask)
        shared = self._run_replicated()  # While the tokens are in flight.
        chain.add(ep_handshake, 1, self.args, warps=1)
        results = self._run_experts()
        chain.add(ep_handshake, 1, self.args, warps=1)
        factors = Strided(self.factors, (shard.slots, 1))
        out = dense_rows(self.operands, "out", self.hidden)
        chain.combine(results, self.owners, factors, (self.tokens, shard.slots), out, shared, mask)

    def _send(self, mask: Strided | None) -> None:
        shard, step = self.shard, self.step
        ids, weights = (Strided.of(self.operands, name, getattr(step, name)) for name in ("topk_ids", "topk_weights"))
        map_size = 0 if step.log2phy is None else len(step.log2phy)
        routes = Routes(self.tokens, shard.top_k, ids, mask, self._strided("log2phy"), map_size)
        args = {
            **self.args,
            **self.chain.route_args(routes, shard.num_experts),
            "x_ptr": self.x.pointer,
            "x_stride": self.x.stride_argument,
            "weights_ptr": weights.pointer,
            "weights_token_stride": weights.strides[0],
            "weights_slot_stride": weights.strides[1],
            "first_row": shard.ranks.rank * self.rows,
            "shared_owner": shard.shared_owner,
            "PER_RANK": shard.per_rank,
            "SHARED_RANKS": shard.shared_ranks,
            "SLOTS": shard.slots,
            "SLOTS_BLOCK": next_pow2(shard.slots),
            "HIDDEN": self.hidden,
            "HIDDEN_BLOCK": row_block(self.hidden),
        }
        self.chain.add(ep_send, self.rows * shard.ranks.size, args, warps=8)

    def _run_replicated(self) -> Rows | None:
        chain, weights, inputs = self.chain, self.shard.replicated, self.x
        if weights is None:
            return None
        if weights.quantized:
            inputs = chain.quantize(inputs, chain.one_group(self.tokens))
        experts = Experts.plan(weights, self.operands, "shared_", self.tokens, 1, 1, chain.target)
        return chain.run_shared(inputs, self.tokens, experts, self.shard.limit, self.step.x.dtype)

    def _run_experts(self) -> Rows:
        """The second matmul stores each result in the window of the rank that sent its token."""
        chain, shard, operands = self.chain, self.shard, self.operands
        received = self.rows * shard.ranks.size
        experts = Experts.plan(shard.weights, operands, "", received, shard.slots, shard.spread, chain.target)
        routes = Routes(received, shard.slots, Strided(operands.required("experts"), (shard.slots, 1)))
        grouping, _ = chain.group(routes, experts, Strided(operands.required("counts"), (1,)))
        results = dense_rows(operands, "results", self.hidden)
        scattered = results._replace(shifts=operands.required("shifts"), per_rank=self.rows * shard.slots)
        inputs = dense_rows(operands, "tokens", self.hidden, "scales")
        y = chain.run_experts(inputs, grouping, experts, shard.limit, self.step.x.dtype, scattered)
        return results._replace(discard=y.discard)
