"""The gated delta rule in plain PyTorch.

It takes one sequence after another, so every operation has the same shapes, and gives the same bits, in any batch.
On a CPU that also keeps a sequence's state in the cache.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.recurrent.common.batch import LiveSequence
from tilestep.recurrent.conv.arguments import max_accepted
from tilestep.recurrent.conv.torch_backend import Filter
from tilestep.recurrent.gated_delta.arguments import CHECKPOINT_ALIGNMENT, MIN_LOG_DECAY, DeltaCall
from tilestep.recurrent.gated_delta.heads import Heads

_CHUNK = CHECKPOINT_ALIGNMENT
_SOFTPLUS_IS_EXP = -20.0  # Below this, softplus(x) is exp(x) to fp32.
_NEGLIGIBLE_LOG_DECAY = -40.0  # A smaller factor could make subnormal numbers, which a CPU multiplies very slowly.


@torch.no_grad()
def run(call: DeltaCall, layer: "Layer | None" = None) -> None:
    qkvz, ba, out, rows = call.qkvz, call.ba, call.out, call.token_indices
    sequences = call.batch.live_sequences()
    if rows is not None:
        inside = (rows >= 0) & (rows < len(qkvz))
        tokens, rows = inside.nonzero()[:, 0], rows[inside].long()
        qkvz, ba = (x.new_zeros((len(inside), x.shape[1])).index_copy_(0, tokens, x[rows]) for x in (qkvz, ba))
        out, has_row = out.new_empty((len(inside), out.shape[1])), inside.tolist()
        sequences = [sequence for sequence in sequences if has_row[sequence.start]]
    if sum(sequence.length for sequence in sequences) != len(out) or call.num_accepted_tokens is not None:
        out.zero_()
    layer = layer or Layer(call)
    for sequence in sequences:
        span = slice(sequence.start, sequence.start + sequence.length)
        layer.serve(sequence, qkvz[span], ba[span], out[span])
    if rows is not None:
        call.out[rows] = out[tokens]


class Layer:
    """One call's weights in fp32, and its index tensors as lists."""

    def __init__(self, call: DeltaCall) -> None:
        weights, self.call, self.heads, self.is_line = call.weights, call, call.weights._heads, call.batch.is_line
        self.conv = Filter(weights.conv_weight, weights.conv_bias, True, (call.qkvz, call.conv_states))
        self.a_log, self.dt_bias = weights.A_log.float(), weights.dt_bias.float()
        self.columns: list[list[int]] = []
        self.checkpoints: list[tuple[int, int]] = []
        if call.num_accepted_tokens is not None:
            self.columns = call.state_indices.reshape(-1, call.batch.num_columns).tolist()
        if call.checkpoint_offsets is not None and call.checkpoint_indices is not None:
            self.checkpoints = [*zip(call.checkpoint_offsets.tolist(), call.checkpoint_indices.tolist(), strict=True)]

    def serve(self, sequence: LiveSequence, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
        call, kept, length = self.call, self.conv.history, sequence.length
        conv_lines, drafts = call.conv_states.transpose(1, 2), self.columns and self.columns[sequence.number]
        accepted = min(max(sequence.accepted or 1, 1), len(drafts) or 1)
        source = drafts[accepted - 1] if drafts else sequence.line
        if not self.is_line(source):
            return
        first = min(accepted, max_accepted(call.conv_states, call.weights.conv_weight)) - 1
        history, state = conv_lines[sequence.line, first : first + kept].float(), call.states[source].float()
        if not sequence.has_initial:
            history, state = torch.zeros_like(history), torch.zeros_like(state)
        checkpoint, checkpoint_line = self.checkpoints[sequence.number] if self.checkpoints else (0, -1)
        if not (0 < checkpoint <= length and self.is_line(checkpoint_line)):
            checkpoint = 0
        stepwise, oldest = call.is_update or length == 1, []
        size = 1 if stepwise else _CHUNK
        for start, end in pairwise([*range(0, checkpoint, size), *range(checkpoint, length, size), length]):
            x, z, b, a = split_projections(self.heads, qkvz[start:end], ba[start:end])
            window = torch.cat([history, x])
            inputs, history = self.inputs(window, b, a), window[end - start :]
            if stepwise:
                o, state, _ = step(state, *(each[0] for each in inputs))
                # The next token sees what it would read from the pools, if it came in a step of its own.
                o, state = o[None], state.to(call.states.dtype).float()
                history = history.to(conv_lines.dtype).float()
            else:
                o, state = _chunk(state, *inputs)
            out[start:end] = self.gated_norm(o, z)
            if drafts:
                oldest.append(window[:1])
                if self.is_line(drafts[start]):
                    call.states[drafts[start]] = state
            if end == checkpoint:
                conv_lines[checkpoint_line, :kept], call.states[checkpoint_line] = history, state
        if drafts:
            conv_lines[sequence.line, : kept + length - 1] = torch.cat([*oldest[1:], history])
        else:
            conv_lines[sequence.line, :kept], call.states[sequence.line] = history, state

    def inputs(self, window: Tensor, b: Tensor, a: Tensor) -> tuple[Tensor, ...]:
        """q and k as [tokens, 2, Hk, K], v as [tokens, Hv, V], and beta and the log decay as [tokens, Hv]."""
        heads, tokens = self.heads, len(b)
        y = self.conv(window, *window.new_empty(2, tokens, window.shape[1]))
        qk = y[:, : 2 * heads.key_dim].view(tokens, 2, heads.num_k_heads, -1)
        qk = qk * qk.square().sum(3, keepdim=True).add_(1e-6).rsqrt_()
        qk[:, 0] *= heads.head_k_dim**-0.5
        log_decay = _log_decay(a + self.dt_bias, self.a_log)
        v = y[:, 2 * heads.key_dim :].view(tokens, heads.num_v_heads, -1)
        return qk, v, b.float().sigmoid() * heads.max_beta, log_decay

    def gated_norm(self, o: Tensor, z: Tensor) -> Tensor:
        gate = (torch.sigmoid if self.heads.gate == "sigmoid" else F.silu)(z.float())
        o = o * o.square().mean(2, keepdim=True).add_(self.heads.eps).rsqrt_()
        return o.mul_(self.call.weights.norm_weight).flatten(1).mul_(gate)


def split_projections(heads: Heads, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
    """q|k|v, z, b and a, each in plain order."""
    if not heads.interleaved:
        return *qkvz.split([heads.conv_dim, heads.value_dim], 1), *ba.chunk(2, 1)
    values = heads.group * heads.head_v_dim
    parts = qkvz.unflatten(1, (heads.num_k_heads, -1)).split([heads.head_k_dim] * 2 + [values] * 2, 2)
    q, k, v, z, b, a = (part.flatten(1) for part in (*parts, *ba.unflatten(1, (heads.num_k_heads, -1)).chunk(2, 2)))
    return torch.cat([q, k, v], 1), z, b, a


def _log_decay(x: Tensor, a_log: Tensor) -> Tensor:
    """-exp(A_log) * softplus(x). Far below zero x joins A_log in one exponent, so that neither factor overflows."""
    softplus = F.softplus(x.clamp(min=_SOFTPLUS_IS_EXP))
    return (x - _SOFTPLUS_IS_EXP).clamp_(max=0).add_(a_log).exp_().mul_(softplus).neg_().clamp_(min=MIN_LOG_DECAY)


def step(state: Tensor, qk: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, ...]:
    """One token's output, a new state and what it wrote. A key head's value heads are stacked into one matrix."""
    q, k = qk[:, :, None]
    decayed = (state * log_decay.exp()[:, None, None]).contiguous()
    stacked = decayed.view(len(k), -1, k.shape[2])
    u = (v - torch.bmm(k, stacked.mT).view_as(v)).mul_(beta[:, None])
    stacked.addcmul_(u.view(len(k), -1, 1), k)
    return torch.bmm(q, stacked.mT).view_as(v), decayed, u


def _chunk(state: Tensor, qk: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's outputs and a new state. Tensors are [Hk, value heads of a key head, tokens, ...] in here.

    Token t writes u_t = beta_t (v_t - S k_t), where S has the writes of the tokens before it. So the chunk's u are the
    solution of one triangular system, and the rest is matmuls.
    """
    q, k = qk.permute(1, 2, 0, 3)[:, :, None]
    v, beta, log_decay = (each.movedim(0, 1).unflatten(0, (len(k), -1)) for each in (v, beta, log_decay))
    state, beta, total = state.unflatten(0, (len(k), -1)).contiguous().clone(), beta[..., None], log_decay.cumsum(2)
    between = decay_of((total[..., None] - total[..., None, :]).tril_()).tril_()
    from_start, to_end = decay_of(total[..., None]), between[..., -1, :, None]
    system = (k @ k.mT * between).mul_(beta)
    residual = (v - (k @ state.mT).mul_(from_start)).mul_(beta)
    u = torch.linalg.solve_triangular(system, residual, upper=False, unitriangular=True)
    o = (q @ state.mT).mul_(from_start).add_((q @ k.mT * between) @ u)
    state.mul_(from_start[..., -1:, :]).add_((u * to_end).mT @ k)
    return o.flatten(0, 1).transpose(0, 1), state.flatten(0, 1)


def decay_of(log: Tensor) -> Tensor:
    return log.clamp(min=_NEGLIGIBLE_LOG_DECAY).exp_().masked_fill_(log < _NEGLIGIBLE_LOG_DECAY, 0)
