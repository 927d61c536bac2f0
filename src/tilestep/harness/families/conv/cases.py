"""Cases for the conv operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep.harness.cases import Arguments, Case, PackedCase, Random, first_sequences, require_close, starts_of
from tilestep.harness.families.conv import oracle
from tilestep.recurrent.conv.api import causal_conv1d_fn, causal_conv1d_update


@dataclass(frozen=True)
class ConvCase(PackedCase):
    family: ClassVar[str] = "conv"
    state_name: ClassVar[str]

    label: str
    lengths: Sequence[int]
    dim: int
    width: int = 4
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None
    state_dtype: torch.dtype | None = None
    lines: Sequence[int] | None = None  # By default they are shuffled and start at 1, since vLLM pads with line 0.
    fresh: Sequence[int] = ()  # Sequences with no history. Their lines hold NaN.
    bias: bool = True
    activation: str | None = "silu"
    spare_columns: int = 0
    spare_tokens: int = 0  # These follow the last sequence, and hold NaN as all padding does.
    margin: int = 0  # x is a slice of a tensor with this many more channels on each side.
    channel_first_state: bool = False
    index_dtype: torch.dtype = torch.int32

    def _common(self, random: Random, backend: str | None) -> tuple[Tensor, Tensor, Arguments]:
        """Token-major x, the lines, and the arguments that both operators take."""
        count, starts, device = len(self.lengths), starts_of(self.lengths), random.device
        lines = [line + 1 for line in random.permutation(count)] if self.lines is None else self.lines
        wide = random.normal(starts[-1] + self.spare_tokens, self.dim + 2 * self.margin, dtype=self.dtype)
        x = wide[:, self.margin : self.margin + self.dim]
        x[starts[-1] :] = torch.nan
        shape = (max([0, *lines]) + 2, self.width - 1 + self.spare_columns, self.dim)
        state = random.normal(*shape, dtype=self.state_dtype or self.dtype).transpose(1, 2)
        for index, line in enumerate(lines):
            if line < 0:
                x[starts[index] : starts[index + 1]] = torch.nan
            elif index in self.fresh:
                state[line] = torch.nan
        weight_dtype = self.weight_dtype or self.dtype
        arguments = {
            "weight": random.normal(self.dim, self.width, dtype=weight_dtype) / self.width**0.5,
            "bias": random.normal(self.dim, dtype=weight_dtype) if self.bias else None,
            self.state_name: state.contiguous() if self.channel_first_state else state,
            "activation": self.activation,
            "query_start_loc": torch.tensor(starts, dtype=self.index_dtype, device=device),
            "has_initial_state": torch.tensor([i not in self.fresh for i in range(count)], device=device).bool(),
            "backend": backend,
        }
        return x, torch.tensor(lines, dtype=self.index_dtype, device=device), arguments

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        y, pool = expected
        require_close("y", result, y, rtol=max(torch.finfo(self.dtype).eps, 1e-5), atol=1e-5)
        if pool is not None:
            # The state is a copy of x, unless it has another dtype.
            rtol = 0 if pool.dtype == self.dtype else torch.finfo(pool.dtype).eps
            require_close("state", arguments[self.state_name], pool, rtol)


@dataclass(frozen=True)
class PrefillCase(ConvCase):
    state_name: ClassVar[str] = "conv_states"
    operator = staticmethod(causal_conv1d_fn)
    definition = staticmethod(oracle.conv_prefill)

    channel_first: bool = False
    stateless: bool = False

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        x, lines, arguments = self._common(Random(device, seed), backend)
        if self.stateless:
            arguments.update(conv_states=None, has_initial_state=None)
        return {**arguments, "x": x.t().contiguous() if self.channel_first else x.t(), "cache_indices": lines}

    def shortened(self, arguments: Arguments, tokens: int) -> tuple[Case, Arguments]:
        cut = first_sequences(arguments, tokens, "cache_indices", "has_initial_state")
        return self, {**cut, "x": arguments["x"][:, :tokens]}


@dataclass(frozen=True)
class UpdateCase(ConvCase):
    state_name: ClassVar[str] = "conv_state"
    operator = staticmethod(causal_conv1d_update)
    definition = staticmethod(oracle.conv_update)
    per_token = ("x", "conv_state_indices")

    form: str = "single"  # x as [batch, dim]; or "batched", [batch, dim, length]; or "packed", [tokens, dim].
    accepted: Sequence[int] | None = None

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        x, lines, arguments = self._common(Random(device, seed), backend)
        if self.form == "packed":
            arguments["max_query_len"] = max([1, *self.lengths])
        else:
            del arguments["query_start_loc"]
        if self.form == "batched":
            x = x.unflatten(0, (len(self.lengths), self.lengths[0])).transpose(1, 2)
        if not self.fresh:
            del arguments["has_initial_state"]
        if self.accepted is not None:
            arguments["num_accepted_tokens"] = torch.tensor(self.accepted, dtype=self.index_dtype, device=device)
        return {**arguments, "x": x, "conv_state_indices": lines}
