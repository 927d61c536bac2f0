"""Causal conv1d in plain PyTorch.

Every token is first convolved as if the batch were one sequence. The first width - 1 tokens of each sequence are
then done again, all at once, with their true history. A decode step needs none of that, and takes a shorter way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep.recurrent.common.batch import LiveSequence
from tilestep.recurrent.conv.arguments import ConvCall, Prefill, Update

# Elements in one block of work: on a CPU the fp32 temporaries then stay in the L2 cache.
_CPU_BLOCK, _DEVICE_BLOCK = 2**17, 2**25
_UNIFORM_ELEMENTS = 2**19


class Filter:
    def __init__(self, weight: Tensor, bias: Tensor | None, silu: bool, sources: Sequence[Tensor | None]) -> None:
        """Prepare the taps in fp32. `sources` are the tensors that the filter will be applied to: x and the state."""
        self.taps = weight.new_empty(weight.shape[::-1], dtype=torch.float32).copy_(weight.t()).unbind()
        self.bias = torch.zeros_like(self.taps[0]) if bias is None else bias.float().contiguous()
        self.silu = silu
        self.history = len(self.taps) - 1
        self.exact_products = all(t is None or t.dtype == torch.bfloat16 for t in (weight, *sources))

    def __call__(self, z: Tensor, y: Tensor, spare: Tensor) -> Tensor:
        """Convolve fp32 z, [..., history + tokens, dim], into y, [..., tokens, dim]. `spare` is like y.

        PyTorch's fused operators (addcmul, silu) can round the tail of a vectorised loop differently, which would tie
        a token's bits to its place in the batch. So addcmul is used only where its products need no rounding.
        """
        for j, tap in enumerate(self.taps):
            window, total = z.narrow(-2, j, y.shape[-2]), y if j else self.bias
            if self.exact_products:
                torch.addcmul(total, window, tap, out=y)
            else:
                torch.add(total, torch.mul(window, tap, out=spare), out=y)
        return _silu(y, spare) if self.silu else y


def _silu(y: Tensor, spare: Tensor) -> Tensor:
    return y.div_(torch.neg(y, out=spare).exp_().add_(1))


class _Sequences(NamedTuple):
    """Live sequences as columns. The first three fields are int64."""

    start: Tensor
    length: Tensor
    line: Tensor
    has_initial: Tensor
    accepted: Tensor | None

    @classmethod
    def of(cls, found: list[LiveSequence], device: torch.device) -> "_Sequences":
        _, *columns, accepted = zip(*found, strict=True)
        counts = None if accepted[0] is None else torch.tensor(accepted, device=device)
        return cls._make((*(torch.tensor(column, device=device) for column in columns), counts))


@torch.no_grad()
def prefill(call: Prefill) -> None:
    x, out, found = call.x.t(), call.out.t(), call.batch.live_sequences()
    if _is_uniform(call, found):
        _convolve_uniform(call, found, *(each.unflatten(0, (len(found), -1)) for each in (x, out)))
    else:
        _convolve(call, found, x, out)


@torch.no_grad()
def update(call: Update) -> None:
    x, out, found = call.x, call.out, call.batch.live_sequences()
    if _is_uniform(call, found):
        if len(found) == 1 and found[0].length == 1 and found[0].has_initial and call.state is not None:
            return _convolve_one_token(call, call.state[found[0].line])
        _convolve_uniform(call, found, *(t.mT if t.dim() == 3 else t.unflatten(0, (len(found), -1)) for t in (x, out)))
        return
    rows = x.transpose(1, 2).flatten(0, 1) if x.dim() == 3 else x
    result = torch.empty_like(rows, memory_format=torch.contiguous_format)  # out may be x.
    _convolve(call, found, rows, result)
    out.copy_(result.view(x.shape[0], x.shape[2], x.shape[1]).transpose(1, 2) if x.dim() == 3 else result)


def _is_uniform(call: ConvCall, found: list[LiveSequence]) -> bool:
    """Whether the batch is small, and its sequences are all alike and hold every token."""
    return (
        0 < call.x.numel() <= _UNIFORM_ELEMENTS
        and len({(each.length, each.has_initial) for each in found}) == 1
        and found[0].accepted is None
        and len(found) * found[0].length == call.batch.num_tokens
    )


def _convolve_one_token(call: Update, line: Tensor) -> None:
    """The same sums as `Filter`'s, in fewer operations, since the taps stay where they lie."""
    weight, (dim, width) = call.weight, call.weight.shape
    history = line[:, : width - 1]
    z = torch.cat([history.float(), call.x.reshape(dim, 1).float()], 1)  # Autocast refuses some mixes of 16 bits.
    history.copy_(z[:, 1:])
    first, *others = z.mul_(weight).unbind(1)
    y = first + (0 if call.bias is None else call.bias)
    for product in others:
        y.add_(product)
    call.out.copy_((_silu(y, torch.empty_like(y)) if call.silu else y).view_as(call.out))


def _convolve_uniform(call: ConvCall, found: list[LiveSequence], x: Tensor, out: Tensor) -> None:
    """Convolve sequences of one length as a batch. x and out are [sequences, tokens, dim]."""
    (count, length, dim), conv = x.shape, Filter(call.weight, call.bias, call.silu, (x, call.state))
    lines, first = [each.line for each in found], found[0].line
    pool = None if call.state is None else call.state.mT[:, : conv.history]
    adjacent = lines == list(range(first, first + count))
    index = slice(first, first + count) if adjacent else torch.tensor(lines, device=x.device)
    z = x.new_empty((count, conv.history + length, dim), dtype=torch.float32)
    z[:, : conv.history], z[:, conv.history :] = pool[index] if pool is not None and found[0].has_initial else 0, x
    if pool is not None:
        pool[index] = z[:, length:] if adjacent else z[:, length:].to(pool.dtype)
    out.copy_(conv(z, *z.new_empty(2, count, length, dim)))


def _convolve(call: ConvCall, live: list[LiveSequence], x: Tensor, out: Tensor) -> None:
    """Convolve sequences of any lengths. x and out are token-major, [tokens, dim]."""
    if not live or not x.numel():
        out.zero_()
        return
    found, state = _Sequences.of(live, x.device), call.state
    conv = Filter(call.weight, call.bias, call.silu, (x, state))
    tokens, dim = x.shape
    block = _CPU_BLOCK if x.is_cpu else _DEVICE_BLOCK
    if found.length.max() > conv.history:
        _convolve_flat(conv, x, out, min(max(block // dim, 16), tokens))
    step = max(8 * block // (dim * len(conv.taps)), 1)
    for first in range(0, len(found.start), step):
        some = _Sequences(*(None if field is None else field[first : first + step] for field in found))  # type: ignore[arg-type]
        history = _read_history(state, some, conv.history, x)
        _redo_heads(conv, x, history, some, out)
        if state is not None:
            _write_state(state.transpose(1, 2), x, history, some)
    edges = torch.zeros(tokens + 1, dtype=torch.int64, device=x.device)
    edges.index_add_(0, found.start, torch.ones_like(found.start))
    edges.index_add_(0, found.start + found.length, -torch.ones_like(found.start))
    out.index_fill_(0, (edges.cumsum(0)[:-1] == 0).nonzero()[:, 0], 0)


def _convolve_flat(conv: Filter, x: Tensor, out: Tensor, step: int) -> None:
    """Take `step` tokens at a time, in the same buffers. On a CPU, fresh ones cost more than the arithmetic."""
    z = x.new_empty((conv.history + step, x.shape[1]), dtype=torch.float32)
    y, spare = z.new_empty(2, step, x.shape[1])
    for first in range(conv.history, len(x), step):
        rows = x[first - conv.history : first + step]
        count = len(rows) - conv.history
        out[first : first + count] = conv(z[: len(rows)].copy_(rows), y[:count], spare[:count])


def _read_history(state: Tensor | None, found: _Sequences, count: int, x: Tensor) -> Tensor:
    """The history of each sequence, as fp32 [sequences, count, dim]."""
    if state is None:
        return x.new_zeros((len(found.start), count, x.shape[1]), dtype=torch.float32)
    columns = torch.arange(count, device=x.device).expand(len(found.start), count)
    if found.accepted is not None:
        columns = columns + found.accepted.clamp(1, state.shape[2] - count + 1)[:, None] - 1
    history = state.transpose(1, 2)[found.line[:, None], columns].float()
    return history.index_fill_(0, (~found.has_initial).nonzero()[:, 0], 0)


def _redo_heads(conv: Filter, x: Tensor, history: Tensor, found: _Sequences, out: Tensor) -> None:
    offsets = torch.arange(min(conv.history, int(found.length.max())), device=x.device)
    tokens = (found.start[:, None] + offsets).clamp(max=x.shape[0] - 1)
    z = torch.cat([history, x[tokens].float()], 1)
    heads = conv(z, *z.new_empty(2, *tokens.shape, x.shape[1])).to(out.dtype)
    sequence, offset = (offsets < found.length[:, None]).nonzero(as_tuple=True)
    out[tokens[sequence, offset]] = heads[sequence, offset]


def _write_state(state: Tensor, x: Tensor, history: Tensor, found: _Sequences) -> None:
    """Store columns of z = concat(history, x) in state, [lines, columns, dim]."""
    count = history.shape[1]
    if found.accepted is None:
        skipped, kept = found.length, torch.full_like(found.length, count)
    else:
        skipped, kept = torch.ones_like(found.length), found.length + count - 1
    sequence, column = (torch.arange(int(kept.max()), device=x.device) < kept[:, None]).nonzero(as_tuple=True)
    source = skipped[sequence] + column
    old = source < count
    new = ~old
    state[found.line[sequence[old]], column[old]] = history[sequence[old], source[old]].to(state.dtype)
    rows = found.start[sequence[new]] + source[new] - count
    state[found.line[sequence[new]], column[new]] = x[rows].to(state.dtype)
