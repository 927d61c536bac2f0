"""A MoE layer whose experts are spread over the ranks of a process group."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import INDICES, check_int, check_optional, checking_values
from tilestep._core.target import choose_backend, kernel_target
from tilestep.moe import calls
from tilestep.moe.parallel import allgather, alltoall, fused, mc2
from tilestep.moe.parallel.ranks import Ranks
from tilestep.moe.parallel.selector import CommChoice, CommMethod, resolve_mode, select_comm_method
from tilestep.moe.parallel.step import Shard, Step
from tilestep.moe.parallel.windows import NoPeerMemory, Windows, WindowShape
from tilestep.moe.weights import MAX_EXPERTS, ExpertWeights

_MAX_CAPACITY = 2**16
_MAX_TIMEOUT = 10**9


class ExpertParallelMoE:
    """Construction and calls are collective: every rank of `group` makes them, in the same order.

    With W ranks and S = `shared_expert_ranks`, rank S + n holds physical experts n * L to (n + 1) * L, where
    L = num_experts / (W - S). Ranks below S hold only `shared`, and pass None for `weights`. With S = 0, every rank
    runs `shared` on its own tokens. `method` forces one; otherwise `select_comm_method` picks for each call.
    """

    def __init__(
        self,
        weights: ExpertWeights | None,
        *,
        num_experts: int,
        top_k: int,
        max_decode_tokens: int = 256,
        group: Any = None,
        shared: ExpertWeights | None = None,
        shared_expert_ranks: int = 0,
        swiglu_limit: float | None = None,
        method: CommMethod | None = None,
        fused_mode: int | None = None,
        timeout: float = 60.0,
        backend: str | None = None,
    ) -> None:
        ranks = Ranks.of(group)
        try:
            self._shard = _make_shard(
                ranks, weights, shared, num_experts, shared_expert_ranks, top_k, swiglu_limit, backend
            )
            self.max_decode_tokens = check_int("max_decode_tokens", max_decode_tokens, 1, _MAX_CAPACITY)
            self.method, self.fused_mode = _check_method(method), resolve_mode(fused_mode)
            self.timeout = _check_timeout(timeout)
        except (TypeError, ValueError) as error:
            ranks.share(str(error))  # So that the others do not wait for us.
            raise
        _require_agreement(ranks.share(self._settings()))
        target = kernel_target(backend, self._shard.weights.device)
        self._chip = target.chip if target else None
        self.last_choice: CommChoice | None = None
        self._windows: Windows | None = None
        self._no_peer_memory = ""
        if self.method is CommMethod.FUSED_MC2 or (self.method is None and self.fused_mode and ranks.size > 1):
            self._open_windows()

    def _settings(self) -> dict[str, object]:
        shard = self._shard
        routed = shard.ranks.rank >= shard.shared_ranks
        return {
            "num_experts": shard.num_experts,
            "top_k": shard.top_k,
            "max_decode_tokens": self.max_decode_tokens,
            "shared_expert_ranks": shard.shared_ranks,
            "swiglu_limit": shard.limit,
            "method": self.method,
            "fused_mode": self.fused_mode,
            "backend": shard.backend,
            "the device type": shard.weights.device.type,
            "the hidden size": shard.weights.hidden_size,
            "the weights' dtype": shard.weights.dtype,
            "the routed experts' intermediate size" if routed else "the shared expert's intermediate size": (
                shard.weights.intermediate_size
            ),
            "the replicated shared expert": shard.replicated
            and (shard.replicated.intermediate_size, shard.replicated.dtype),
        }

    def _open_windows(self) -> None:
        shard, forced = self._shard, self.method is CommMethod.FUSED_MC2
        if not shard.weights.quantized:
            if forced:
                raise ValueError(f"method FUSED_MC2 needs int8 weights, and these are {shard.weights.dtype}")
            return
        try:
            self._windows = open_windows(shard, self.max_decode_tokens)
        except NoPeerMemory as error:
            if forced:
                raise ValueError(f"method FUSED_MC2 needs peer memory, but {error}; use MC2") from error
            self._no_peer_memory = str(error)

    def __call__(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        active_mask: Tensor | None = None,
        log2phy: Tensor | None = None,
        max_rank_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """This rank's result, [tokens, hidden], and the number of routes that each of its experts served.

        `log2phy` maps logical ids to physical ones, and is read on every call. `max_rank_tokens` is the largest token
        count on any rank, and the same on all; without it or a forced `method`, the ranks agree on it through the host.
        """
        self.check()
        shard, step = self._shard, Step(x, topk_ids, topk_weights, active_mask, log2phy)
        check_step(shard, step)
        rows = self._rows(len(x), max_rank_tokens)
        self.last_choice = self._choose(rows)
        with torch.no_grad():
            if self.last_choice.method is CommMethod.ALLGATHER:
                return allgather.run(shard, step, rows)
            if self.last_choice.method is CommMethod.ALLTOALL:
                return alltoall.run(shard, step)
            if self.last_choice.method is CommMethod.FUSED_MC2 and self._windows is not None:
                return fused.run(shard, step, rows, self._windows, self.timeout)
            return mc2.run(shard, step, rows)

    def warmup(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, log2phy: Tensor | None = None) -> None:
        """Collective. Compile what decode batches with these dtypes can need, by running padding through each size."""
        check_step(self._shard, Step(x, topk_ids, topk_weights, None, log2phy))
        for power in range((self.max_decode_tokens - 1).bit_length() + 1):
            rows = min(2**power, self.max_decode_tokens)
            batch = [given.new_full((rows, given.shape[1]), -1) for given in (x, topk_ids, topk_weights)]
            self(*batch, log2phy=log2phy, max_rank_tokens=rows)

    def check(self) -> None:
        """Raise if a fused call on these windows has timed out, or its ranks disagreed. It does not sync."""
        if self._windows is not None:
            self._windows.check()

    def _rows(self, tokens: int, max_rank_tokens: int | None) -> int:
        """The number of rows that every rank sizes this call for."""
        ranks, decodes = self._shard.ranks, self.method in (CommMethod.MC2, CommMethod.FUSED_MC2)
        if max_rank_tokens is not None:
            tokens = check_int("max_rank_tokens", max_rank_tokens, tokens)
        if decodes and tokens > self.max_decode_tokens:
            raise ValueError(
                f"{tokens} tokens exceed max_decode_tokens = {self.max_decode_tokens}, which is all that "
                f"{self.method} takes; raise it, or leave method as None"
            )
        if max_rank_tokens is not None or ranks.size == 1 or self.method is CommMethod.ALLTOALL:
            return tokens
        return self.max_decode_tokens if decodes else ranks.largest(tokens)

    def _choose(self, rows: int) -> CommChoice:
        if self.method is not None:
            return CommChoice(self.method, "the method was named")
        method, reason = select_comm_method(
            rows,
            ep_size=self._shard.ranks.size,
            capacity=self.max_decode_tokens,
            quantized=self._shard.weights.quantized,
            fused_mode=self.fused_mode,
            peer_memory=self._windows is not None,
            chip=self._chip,
        )
        if method is CommMethod.MC2 and self._no_peer_memory:
            reason = f"there is no peer memory: {self._no_peer_memory}"
        return CommChoice(method, reason)


def open_windows(shard: Shard, capacity: int) -> Windows:
    """Collective. Raises NoPeerMemory on every rank or on none."""
    device = shard.weights.device
    target = kernel_target(shard.backend, device)
    if not shard.ranks.on_one_host:
        raise NoPeerMemory("the ranks are on different hosts")
    if target and target.ascend:
        raise NoPeerMemory("Triton for Ascend cannot wait inside a kernel")
    if device.type != "cpu" and not (target and target.has_ptx):
        raise NoPeerMemory('only a CPU, and the "triton" back end on NVIDIA GPUs, can wait on it')
    shape = WindowShape(shard.ranks.size, capacity, shard.slots, shard.weights.hidden_size)
    return Windows.of(shard.ranks, shape, device)


def _make_shard(
    ranks: Ranks,
    weights: Any,
    shared: Any,
    num_experts: int,
    shared_ranks: int,
    top_k: int,
    swiglu_limit: float | None,
    backend: str | None,
) -> Shard:
    shared_ranks = check_int("shared_expert_ranks", shared_ranks, 0, ranks.size - 1)
    holders = ranks.size - shared_ranks
    num_experts = check_int("num_experts", num_experts, 1, MAX_EXPERTS * holders)
    if num_experts % holders:
        raise ValueError(f"num_experts is {num_experts}; expected a multiple of the {holders} ranks that hold experts")
    if ranks.rank < shared_ranks and (weights is not None or shared is None):
        raise ValueError(f"rank {ranks.rank} holds only the shared expert; pass weights=None and shared")
    own = shared if ranks.rank < shared_ranks else weights
    calls.check_weight_types(own, shared)
    if ranks.rank >= shared_ranks and own.num_experts != num_experts // holders:
        raise ValueError(f"weights has {own.num_experts} experts; expected this rank's {num_experts // holders}")
    if shared is not None and shared.num_experts != 1:
        raise ValueError(f"shared has {shared.num_experts} experts; expected one")
    calls.check_limit(swiglu_limit)
    kernel_target(backend, own.device)
    top_k, limit = check_int("top_k", top_k, 1, calls.MAX_TOP_K), calls.limit_value(swiglu_limit)
    replicated = None if shared_ranks else shared
    return Shard(ranks, own, replicated, num_experts, shared_ranks, top_k, limit, choose_backend(backend, own.device))


def _check_method(method: object) -> CommMethod | None:
    if method is not None and not isinstance(method, CommMethod):
        raise TypeError(f"method must be a CommMethod or None, got {method!r}")
    return method


def _check_timeout(timeout: object) -> float:
    if not isinstance(timeout, Real) or not 0 < float(timeout) <= _MAX_TIMEOUT:
        raise ValueError(f"timeout is {timeout!r}; expected a positive, finite number of seconds")
    return float(timeout)


def _require_agreement(settings: list[Any]) -> None:
    first: dict[str, tuple[int, object]] = {}
    for rank, theirs in enumerate(settings):
        if isinstance(theirs, str):
            raise ValueError(f"rank {rank} could not build this layer: {theirs}")
        for name, value in theirs.items():
            earlier, expected = first.setdefault(name, (rank, value))
            if value != expected:
                raise ValueError(
                    f"ranks disagree on {name}: rank {earlier} has {expected}, and rank {rank} has {value}"
                )


def check_step(shard: Shard, step: Step) -> None:
    x = step.x
    calls.check_routes(x, step.topk_ids, step.topk_weights, step.active_mask)
    if step.topk_ids.shape[1] != shard.top_k:
        raise ValueError(f"topk_ids has {step.topk_ids.shape[1]} routes a token; expected top_k = {shard.top_k}")
    check_optional("log2phy", step.log2phy, INDICES, ("logical experts",), device=x.device)
    calls.check_serves("weights", shard.weights, x)
    if shard.replicated is not None:
        calls.check_serves("shared", shard.replicated, x)
    if checking_values():
        calls.check_id_values(step.topk_ids, shard.num_experts, "log2phy", step.log2phy, step.active_mask)
