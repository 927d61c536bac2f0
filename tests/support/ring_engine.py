"""A small engine over a ring, which remembers each request's accepted tokens so that the token loop can judge it."""

from functools import partial

import torch
from helpers import captured

from tilestep import (
    StateRing,
    gated_delta_fn,
    gated_delta_ring_accept,
    gated_delta_ring_flush,
    gated_delta_ring_update,
    gated_delta_update,
)
from tilestep.harness.cases import Random, starts_of
from tilestep.harness.families.delta import oracle
from tilestep.harness.families.delta.cases import require_close_rows


class RingEngine:
    """Request i has line i + 1. Every method checks its results. With `graphs`, the ring's steps replay from one.

    Under an even seed the steps are `settled`. That is true, since each comes after a plain launch or starts a graph.
    """

    def __init__(self, case, where, requests, drafts, window, seed=0, graphs=False):
        (_, v_heads, key, value), self.random = case.heads, Random(where.device, seed)
        self.case, self.where, self.longest, self.weights = case, where, 1 + drafts, case.weights(self.random)
        self.channels, self.common = len(self.weights.conv_weight), {"backend": where.backend, "null_block_id": 0}
        nothing = partial(torch.full, fill_value=torch.nan, device=where.device)
        self.conv_states = nothing((requests + 1, case.width - 1 + drafts, self.channels), dtype=case.dtype).mT
        self.states = nothing((requests + 1, v_heads, value, key), dtype=case.state_dtype)
        self.ring = StateRing.empty(self.weights, self.states, drafts, window)
        for pool in self.ring[:3]:
            pool.fill_(torch.nan)
        self.bound = 1e-3 if case.dtype == torch.float32 else 0.015
        # What the token loop has after each request's accepted tokens.
        self.true_conv, self.true_states = (torch.zeros_like(pool).double() for pool in self.pools)
        self.settled = seed % 2 == 0
        self.graph = self._capture(requests) if graphs else None

    @property
    def pools(self):
        return self.conv_states, self.states

    def draw(self, tokens):
        _, v_heads, _, value = self.case.heads
        return [
            self.random.normal(tokens, n, dtype=self.case.dtype) for n in (self.channels + v_heads * value, 2 * v_heads)
        ]

    def prefill(self, request, tokens, new):
        """A new request takes over the line, whatever its ring holds. An old one goes on from a flushed state."""
        inputs, line = self.draw(tokens), self.where.ints([request + 1])
        if new:
            self.ring.cursors[line] = self.true_conv[line] = self.true_states[line] = 0
        else:
            self.flush(request)
        batch = self.where.ints([0, tokens]), line, self.where.flags([not new])
        self._check(request, inputs, gated_delta_fn(*inputs, self.weights, *self.pools, *batch, **self.common), tokens)

    def flush(self, request):
        line = self.where.ints([request + 1])
        gated_delta_ring_flush(self.weights, self.states, self.ring, line, **self.common)
        require_close_rows("state", self.states[line].flatten(1), self.true_states[line].flatten(1), self.bound)
        assert self.ring.cursors[line].tolist() == [[0, 0]]

    def decode_without_the_ring(self, request):
        self.flush(request)
        inputs, line = self.draw(1), self.where.ints([request + 1])
        self._check(request, inputs, gated_delta_update(*inputs, self.weights, *self.pools, line, **self.common), 1)

    def step(self, lengths, accepted, inputs=None):
        """Verify `lengths[i]` tokens of request i, and keep `accepted[i]`. Single tokens make a plain decode."""
        inputs, starts = inputs or self.draw(sum(lengths)), starts_of(lengths)
        lines = self.where.ints([(request + 1) * bool(length) for request, length in enumerate(lengths)])
        given = *inputs, lines, self.where.ints(starts), self.where.ints(accepted)
        if self.graph:
            for buffer, value in zip(self.buffers, given, strict=True):
                buffer[: len(value)] = value
            self.graph.replay()
            out = self.result
        else:
            out = self._step(*given[: 3 if set(lengths) == {1} else 5])
        for request, length in enumerate(lengths):
            if length:
                span = slice(starts[request], starts[request + 1])
                self._check(request, [each[span] for each in inputs], out[span], accepted[request])

    def _step(self, qkvz, ba, lines, starts=None, accepted=None):
        batch = {
            **self.common,
            **({} if starts is None else {"query_start_loc": starts, "max_query_len": self.longest}),
        }
        out = gated_delta_ring_update(
            qkvz, ba, self.weights, *self.pools, self.ring, lines, **batch, settled=self.settled
        )
        gated_delta_ring_accept(self.weights, self.conv_states, self.ring, lines, accepted, **batch)
        return out

    def _capture(self, requests):
        indices = (self.where.ints([0] * count) for count in (requests, requests + 1, requests))
        self.buffers = *self.draw(requests * self.longest), *indices
        graph, self.result = captured(lambda: self._step(*self.buffers))
        return graph

    def _check(self, request, inputs, out, accepted):
        line, want = request + 1, []
        history = self.true_conv[line, :, : self.case.width - 1].clone()
        loop = oracle.token_loop(
            *(each.double() for each in inputs), self.weights, history, self.true_states[line].clone()
        )
        for token, (y, conv_inputs, state) in enumerate(loop, 1):
            want.append(y)
            if token == accepted:
                self.true_conv[line, :, : self.case.width - 1], self.true_states[line] = conv_inputs[:, token:], state
        require_close_rows("out", out, torch.stack(want), self.bound)
