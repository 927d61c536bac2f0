"""`ExpertParallelMoE` is a MoE layer whose experts are spread over the ranks of a process group."""

from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilestep._comm.peer_memory import NoPeerMemory
from tilestep._comm.ranks import Ranks
from tilestep._core.checks import check_int
from tilestep._runtime.target import kernel_target
from tilestep.moe.activations import Activation
from tilestep.moe.parallel.agreement import DtypeWatch, require_one_dtype
from tilestep.moe.parallel.methods import allgather, alltoall, fused, mc2
from tilestep.moe.parallel.selector import CommChoice, CommMethod, resolve_mode, select_comm_method
from tilestep.moe.parallel.shard import make_shard, require_agreement
from tilestep.moe.parallel.step import Step, check_step
from tilestep.moe.parallel.windows import Windows
from tilestep.moe.weights import ExpertWeights

MAX_CAPACITY = 2**16
_MAX_TIMEOUT = 10**9


class ExpertParallelMoE:
    """Construction and calls are collective: every rank of `group` makes them, in the same order.

    With W ranks and S = `shared_expert_ranks`, rank S + n holds physical experts n * L to (n + 1) * L, where
    L = num_experts / (W - S). Ranks below S hold only `shared`, and pass None for `weights`. With S = 0, every rank
    runs `shared` on its own tokens. `method` forces one; otherwise `select_comm_method` picks for each call.
    `static_weights` is `fused_moe`'s, for every call of this rank.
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
        activation: str = "silu",
        swiglu_limit: float | None = None,
        method: CommMethod | None = None,
        fused_mode: int | None = None,
        timeout: float = 60.0,
        static_weights: bool = False,
        backend: str | None = None,
    ) -> None:
        ranks = Ranks.of(group)
        try:
            self._shard = make_shard(
                ranks,
                weights,
                shared,
                num_experts,
                shared_expert_ranks,
                top_k,
                Activation.of(activation, swiglu_limit),
                backend,
                static_weights,
            )
            self._max_decode_tokens = check_int("max_decode_tokens", max_decode_tokens, 1, MAX_CAPACITY)
            self._method, self._fused_mode = _check_method(method), resolve_mode(fused_mode)
            self._timeout = _check_timeout(timeout)
        except (TypeError, ValueError) as error:
            ranks.share(str(error))  # The other ranks would otherwise wait for us.
            raise
        require_agreement(ranks.share(self._settings()))
        target = kernel_target(backend, self._shard.weights.device)
        self._chip = target.chip if target else None
        self._last_choice: CommChoice | None = None
        self._watch = DtypeWatch.of(ranks, self._shard.weights.device)
        self._windows: Windows | None = None
        self._no_peer_memory = ""
        if self._method is CommMethod.FUSED_MC2 or (self._method is None and self._fused_mode and ranks.size > 1):
            self._open_windows()

    @property
    def last_choice(self) -> CommChoice | None:
        """Return the last call's method, and the reason."""
        return self._last_choice

    def _settings(self) -> dict[str, object]:
        shard = self._shard
        routed = shard.ranks.rank >= shard.shared_ranks
        return {
            **shard.layout,
            "max_decode_tokens": self._max_decode_tokens,
            "activation": shard.activation.name,
            "swiglu_limit": shard.activation.limit,
            "method": self._method,
            "fused_mode": self._fused_mode,
            "the weights' format": shard.weights.format,
            "how activations are quantised": shard.weights._format.inputs,
            "the weights' dtype": shard.weights.dtype,
            "the routed experts' intermediate size" if routed else "the shared expert's intermediate size": (
                shard.weights.intermediate_size
            ),
            "the replicated shared expert": shard.replicated
            and (shard.replicated.intermediate_size, shard.replicated.dtype),
        }

    def _open_windows(self) -> None:
        shard, forced = self._shard, self._method is CommMethod.FUSED_MC2
        if not fused.serves(shard.weights):
            if forced:
                raise ValueError(
                    f"method FUSED_MC2 needs int8 weights or FP8 ones, and these are {shard.weights.format}"
                )
            return
        try:
            self._windows = fused.open_windows(shard, self._max_decode_tokens)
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
        """Return this rank's result, [tokens, hidden], and the number of routes that each of its experts served.

        `log2phy` maps logical ids to physical ones, and is read on every call. `max_rank_tokens` is the largest token
        count on any rank, and the same on all; without it or a forced `method`, the ranks agree on it through the host.
        """
        self.check()
        shard, step = self._shard, Step(x, topk_ids, topk_weights, active_mask, log2phy)
        check_step(shard, step)
        rows = self._rows(step, max_rank_tokens)
        self._last_choice = self._choose(rows)
        method = self._last_choice.method
        with torch.no_grad():
            if method is CommMethod.ALLGATHER:
                return allgather.run(shard, step, rows)
            if method is CommMethod.ALLTOALL:
                return alltoall.run(shard, step)
            if method is CommMethod.FUSED_MC2 and self._windows is not None:
                return fused.run(shard, step, rows, self._windows, self._timeout)
            return mc2.run(shard, step, rows)

    def warmup(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, log2phy: Tensor | None = None) -> None:
        """Compile what decode batches with these dtypes can need. All ranks call it, and run padding at each size."""
        check_step(self._shard, Step(x, topk_ids, topk_weights, None, log2phy))
        for power in range((self._max_decode_tokens - 1).bit_length() + 1):
            rows = min(2**power, self._max_decode_tokens)
            batch = [given.new_full((rows, given.shape[1]), -1) for given in (x, topk_ids, topk_weights)]
            self(*batch, log2phy=log2phy, max_rank_tokens=rows)

    def check(self) -> None:
        """Raise if a fused call has timed out, or the ranks disagreed in a call that could not raise. No sync."""
        if self._windows is not None:
            self._windows.check()
        if self._watch is not None:
            self._watch.check()

    def _use(self, weights: ExpertWeights) -> None:
        """Take this rank's experts from an engine that may have moved them. They must keep their sizes and format."""
        self._shard = replace(self._shard, weights=weights)

    def _rows(self, step: Step, max_rank_tokens: int | None) -> int:
        """Return the number of rows that every rank sizes this call for."""
        ranks, decodes = self._shard.ranks, self._method in (CommMethod.MC2, CommMethod.FUSED_MC2)
        tokens = len(step.x)
        if max_rank_tokens is not None:
            tokens = check_int("max_rank_tokens", max_rank_tokens, tokens)
        if decodes and tokens > self._max_decode_tokens:
            raise ValueError(
                f"{tokens} tokens exceed max_decode_tokens = {self._max_decode_tokens}, which is all that "
                f"{self._method} takes; raise it, or leave method as None"
            )
        if max_rank_tokens is not None or ranks.size == 1 or self._method is CommMethod.ALLTOALL:
            return tokens
        if decodes:
            return self._max_decode_tokens
        counts, dtypes = zip(*ranks.share_ints(tokens, step.dtype_code), strict=True)
        require_one_dtype(dtypes)
        return max(counts)

    def _choose(self, rows: int) -> CommChoice:
        if self._method is not None:
            return CommChoice(self._method, "the method was named")
        method, reason = select_comm_method(
            rows,
            ep_size=self._shard.ranks.size,
            capacity=self._max_decode_tokens,
            quantized=fused.serves(self._shard.weights),
            fused_mode=self._fused_mode,
            peer_memory=self._windows is not None,
            chip=self._chip,
        )
        if method is CommMethod.MC2 and self._no_peer_memory:
            reason = f"there is no peer memory: {self._no_peer_memory}"
        return CommChoice(method, reason)


def _check_method(method: object) -> CommMethod | None:
    if method is not None and not isinstance(method, CommMethod):
        raise TypeError(f"method must be a CommMethod or None, got {method!r}")
    return method


def _check_timeout(timeout: object) -> float:
    if not isinstance(timeout, Real) or not 0 < float(timeout) <= _MAX_TIMEOUT:
        raise ValueError(f"timeout is {timeout!r}; expected a positive, finite number of seconds")
    return float(timeout)
