"""One round of FUSED_MC2 is one pipeline: the single-device stages, with a send and two handshakes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep._core.intmath import next_pow2
from tilestep._runtime.launch import Launch, Wait, pointer
from tilestep._runtime.operator import Operator
from tilestep.moe.activations import Activation
from tilestep.moe.operands import PlannedExperts, Routes, Rows, Strided
from tilestep.moe.parallel.gpu.kernel_exchange import ep_handshake, ep_send
from tilestep.moe.parallel.methods.launchers import dense, pipeline_for
from tilestep.moe.parallel.shard import Shard
from tilestep.moe.parallel.step import Step
from tilestep.moe.parallel.windows import Handshake, Windows
from tilestep.moe.stages import MoePipeline
from tilestep.moe.tiles import row_block
from tilestep.moe.weights import ExpertWeights


class _Settings(NamedTuple):
    """The plan needs this much of a `Shard`, which holds tensors and so cannot be part of a signature."""

    rank: int
    world_size: int
    num_experts: int
    per_rank: int
    global_experts: int
    shared_ranks: int
    shared_owner: int
    top_k: int
    slots: int
    activation: Activation
    backend: str
    timeout: float
    static_weights: bool


class _RoundCall(NamedTuple):
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    active_mask: Tensor | None
    log2phy: Tensor | None
    weights: ExpertWeights
    replicated: ExpertWeights | None
    rows: int
    tag: int
    settings: _Settings
    shifts: Tensor
    missing: Tensor
    # The regions of this rank's window.
    state: Tensor
    arrivals: Tensor
    tokens: Tensor
    scales: Tensor
    experts: Tensor
    results: Tensor
    out: Any = None
    counts: Any = None


def run(shard: Shard, step: Step, rows: int, windows: Windows, handshake: Handshake) -> tuple[Tensor, Tensor]:
    settings = _Settings(
        shard.ranks.rank, shard.ranks.size, shard.num_experts, shard.per_rank, shard.global_experts, shard.shared_ranks,
        shard.shared_owner, shard.top_k, shard.slots, shard.activation, shard.backend, handshake.timeout,
        shard.static_weights,
    )  # fmt: skip
    regions = {**windows.own, "results": windows.own["results"].view(step.x.dtype)}
    call = _RoundCall(
        dense(step.x), step.topk_ids, step.topk_weights, step.active_mask, step.log2phy, shard.weights,
        shard.replicated, rows, handshake.tag, settings, windows.shifts, windows.missing, **regions,
    )  # fmt: skip
    return _round(call)


class _Planner:
    def __init__(self, call: _RoundCall) -> None:
        self.call, self.settings = call, call.settings
        self.pipeline = pipeline_for(call.settings.backend, call.x.device, call.settings.static_weights)
        self.tokens, self.hidden = call.x.shape[0], call.weights.hidden_size
        self.x, num_routes = Rows.packed(call.x, self.hidden), self.tokens * call.settings.slots
        self.owners = self.pipeline.scratch(torch.int32, num_routes)
        self.route_weights = self.pipeline.scratch(torch.float32, num_routes)
        regions = ("state", "arrivals", "tokens", "scales", "experts", "shifts", "missing")
        self.args = {
            **{f"{name}_ptr": pointer(getattr(call, name), aligned=True) for name in regions},
            "owners_ptr": self.owners,
            "route_weights_ptr": self.route_weights,
            "num_routes": num_routes,
            "rank": call.settings.rank,
            "tag": call.tag,
            "timeout_ns": int(call.settings.timeout * 1e9),
            "WORLD_SIZE": call.settings.world_size,
            "RANKS_BLOCK": max(next_pow2(call.settings.world_size), 32),
            "PDL": self.pipeline.target.supports_pdl,
        }

    def plan(self) -> MoePipeline:
        pipeline, slots, mask = self.pipeline, self.settings.slots, Strided.optional(self.call.active_mask)
        handshake = Launch(ep_handshake, (1,), self.args, warps=1, wait=Wait.BEFORE_TRIGGER)
        self._send(mask)
        shared = self._run_replicated()  # This runs while the tokens are in flight.
        pipeline.add(handshake)
        results = self._run_experts()
        pipeline.add(handshake)
        route_weights, out = Strided(self.route_weights, (slots, 1)), Rows.packed(self.call.out, self.hidden)
        pipeline.add(
            pipeline.combine_launch(results, self.owners, route_weights, (self.tokens, slots), out, shared, mask)
        )
        return pipeline

    def _send(self, mask: Strided | None) -> None:
        call, settings, weights = self.call, self.settings, Strided.of(self.call.topk_weights)
        format: Any = call.weights._format.inputs
        log2phy, map_size = Strided.optional(call.log2phy), 0 if call.log2phy is None else call.log2phy.shape[0]
        routes = Routes(self.tokens, settings.top_k, Strided.of(call.topk_ids), mask, log2phy, map_size)
        args = {
            **self.args,
            "batch": routes.args(self.pipeline, settings.num_experts),
            "x_ptr": self.x.pointer,
            "x_stride": self.x.stride_argument,
            "topk_weights_ptr": weights.pointer,
            "weights_token_stride": weights.strides[0],
            "weights_slot_stride": weights.strides[1],
            "first_row": settings.rank * call.rows,
            "shared_owner": settings.shared_owner,
            "EXPERTS_PER_RANK": settings.per_rank,
            "SHARED_RANKS": settings.shared_ranks,
            "SLOTS": settings.slots,
            "SLOTS_BLOCK": next_pow2(settings.slots),
            "HIDDEN": self.hidden,
            "GROUP_SIZE": format.group_size,
            "HIDDEN_BLOCK": row_block(self.hidden),
        }
        self.pipeline.add(Launch(ep_send, (call.rows * settings.world_size,), args, warps=8, wait=Wait.BEFORE_TRIGGER))

    def _run_replicated(self) -> Rows | None:
        pipeline, weights = self.pipeline, self.call.replicated
        if weights is None:
            return None
        experts = PlannedExperts.of(weights, self.settings.activation, self.tokens, 1, 1, pipeline.target)
        inputs = pipeline.inputs_for(experts, self.x, self.tokens)
        return pipeline.run_shared(inputs, self.tokens, experts, self.call.x.dtype)

    def _run_experts(self) -> Rows:
        """The second matmul stores each result in the window of the rank that sent its token."""
        pipeline, call, settings = self.pipeline, self.call, self.settings
        received, slots = call.rows * settings.world_size, settings.slots
        experts = PlannedExperts.of(
            call.weights, settings.activation, received, slots, settings.global_experts, pipeline.target
        )
        routes = Routes(received, slots, Strided(pointer(call.experts), (slots, 1)))
        grouping, _ = pipeline.group(routes, experts, Strided(pointer(call.counts), (1,)))
        results = Rows.packed(call.results, self.hidden)
        scattered = results._replace(shifts=pointer(call.shifts), rows_per_rank=call.rows * slots)
        inputs = Rows.packed(call.tokens, self.hidden, call.scales)
        y = pipeline.run_experts(inputs, grouping, experts, call.x.dtype, scattered)
        return results._replace(discard=y.discard)


_round = Operator(
    _RoundCall,
    plan=lambda call: _Planner(call).plan(),
    varying=("x", "topk_ids", "topk_weights", "active_mask", "rows", "tag", "out"),
    outputs={
        "out": lambda call: call.x.new_empty(call.x.shape),
        "counts": lambda call: call.x.new_empty(call.weights.num_experts, dtype=torch.int64),
    },
)
