"""Cases for the gated delta rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilestep.harness.cases import (
    Arguments,
    Case,
    Mismatch,
    PackedCase,
    Random,
    first_sequences,
    require_close,
    starts_of,
)
from tilestep.harness.families.delta import oracle
from tilestep.recurrent.gated_delta.api import gated_delta_fn, gated_delta_update
from tilestep.recurrent.gated_delta.commit.api import gated_delta_commit
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

HeadSizes = tuple[int, int, int, int]  # Hk, Hv, K and V.
_FP32_ERROR, _16_BIT_ERROR = 1e-3, 0.015


@dataclass(frozen=True)
class DeltaCase(PackedCase):
    family: ClassVar[str] = "delta"

    label: str
    lengths: Sequence[int]
    heads: HeadSizes = (1, 2, 16, 16)
    width: int = 4
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.float32
    padding: Sequence[int] = ()  # Sequences with no line. Their tokens hold NaN.
    fresh: Sequence[int] = ()  # Sequences with no state. Their lines hold NaN.
    null_block_id: int | None = None  # What marks padding, in place of -1. No sequence has line 0.
    interleaved: bool = False
    bias: bool = False
    gate: str = "silu"
    negative: bool = False
    spare_tokens: int = 0  # These follow the last sequence, and hold NaN.
    other_rows: int | None = None  # If given, the tokens are shuffled among this many more rows, which hold NaN.
    margin: int = 0  # qkvz and ba are slices of one tensor, with this many more columns on each side.
    index_dtype: torch.dtype = torch.int32

    def weights(self, random: Random) -> GatedDeltaWeights:
        """Draw weights whose heads remember from a few tokens to a few hundred."""
        k_heads, v_heads, key, value = self.heads
        dim = 2 * k_heads * key + v_heads * value
        return GatedDeltaWeights(
            random.normal(dim, self.width, dtype=self.dtype) / self.width**0.5,
            -5 * random.uniform(v_heads),
            random.normal(v_heads, dtype=self.dtype) - 1,
            1 + random.normal(value, dtype=self.dtype) / 4,
            num_k_heads=k_heads,
            num_v_heads=v_heads,
            head_k_dim=key,
            head_v_dim=value,
            conv_bias=random.normal(dim, dtype=self.dtype) if self.bias else None,
            gate=self.gate,
            interleaved=self.interleaved,
            allow_negative_eigenvalues=self.negative,
        )

    def _common(
        self, random: Random, backend: str | None, lines_each: int, drafts: int = 0
    ) -> tuple[Tensor, Arguments]:
        """The lines as [sequences, lines_each], and the other arguments that both operators take."""
        (_, v_heads, key, value), count, starts = self.heads, len(self.lengths), starts_of(self.lengths)
        weights, tokens, device = self.weights(random), starts[-1] + self.spare_tokens, random.device
        dim, value_dim = len(weights.conv_weight), v_heads * value
        wide = random.normal(tokens, dim + value_dim + 2 * v_heads + 2 * self.margin, dtype=self.dtype)
        wide[starts[-1] :] = torch.nan
        lines = torch.tensor(random.permutation(count * lines_each), dtype=self.index_dtype, device=device) + 1
        lines = lines.view(count, lines_each)
        conv_states = random.normal(lines.numel() + 2, self.width - 1 + drafts, dim, dtype=self.dtype).transpose(1, 2)
        states = random.normal(len(conv_states), v_heads, value, key, dtype=self.state_dtype).div_(4)
        for index in self.fresh:
            conv_states[lines[index]] = states[lines[index]] = torch.nan
        for index in self.padding:
            wide[starts[index] : starts[index + 1]] = torch.nan
            lines[index] = -1 if self.null_block_id is None else self.null_block_id
        arguments: Arguments = {
            "weights": weights,
            "conv_states": conv_states,
            "states": states,
            "query_start_loc": lines.new_tensor(starts),
            "has_initial_state": torch.tensor([i not in self.fresh for i in range(count)], device=device).bool(),
            "null_block_id": self.null_block_id,
            "backend": backend,
        }
        if self.other_rows is not None:
            rows = lines.new_tensor(random.permutation(tokens + self.other_rows)[:tokens])
            wide = wide.new_full((tokens + self.other_rows, wide.shape[1]), torch.nan).index_put_((rows,), wide)
            arguments.update(token_indices=rows, out=wide.new_full((len(wide), value_dim), torch.nan))
        _, qkvz, ba, _ = wide.split([self.margin, dim + value_dim, 2 * v_heads, self.margin], 1)
        if not self.margin:
            qkvz, ba = qkvz.contiguous(), ba.contiguous()
        return lines, {"qkvz": qkvz, "ba": ba, **arguments}

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        bound = _FP32_ERROR if self.dtype == torch.float32 else _16_BIT_ERROR
        require_close_rows("out", result, expected.out, bound)
        require_close("conv_states", arguments["conv_states"], expected.conv_states)
        # Two states that are nearly equal may round to neighbours in a 16-bit pool.
        bound = max(bound, torch.finfo(self.state_dtype).eps / 2)
        require_close_rows("states", arguments["states"].flatten(1), expected.states.flatten(1), bound)


def require_close_rows(name: str, got: Tensor, want: Tensor, bound: float) -> None:
    """Require this relative L2 error of the whole. NaN and zero rows must stand where they should.

    One row may be off by a few times as much. A row that is small by cancellation is measured against a typical one.
    """
    if got.shape != want.shape:
        raise Mismatch(f"{name} has shape {list(got.shape)}, and the oracle's has {list(want.shape)}")
    got, missing = got.to(want.device, torch.promote_types(want.dtype, torch.float32)), want.isnan()
    errors = torch.where(missing & got.isnan(), 0, got - want).norm(dim=1).nan_to_num(torch.inf, torch.inf)
    sizes = want.masked_fill(missing, 0).to(got.dtype).norm(dim=1)
    allowed = 4 * bound * torch.where(sizes > 0, sizes.maximum(sizes.square().mean().sqrt()), 0)
    if len(wrong := (errors > allowed).nonzero()):
        row = int(wrong[0])
        raise Mismatch(f"{name}[{row}] is off by {errors[row]:.3g}, and its norm is {sizes[row]:.3g}")
    if errors.norm() > bound * sizes.norm():
        raise Mismatch(f"{name} has a relative error of {errors.norm() / sizes.norm():.3g}; expected at most {bound}")


@dataclass(frozen=True)
class PrefillCase(DeltaCase):
    operator = staticmethod(gated_delta_fn)
    definition = staticmethod(partial(oracle.gated_delta, resumes_by_default=False))
    takes_static_weights: ClassVar[bool] = True
    runs_on_ascend = False
    per_token = ("qkvz", "ba")

    checkpoints: Sequence[int] | None = None  # An offset for each sequence.

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        lines, arguments = self._common(Random(device, seed), backend, 1 if self.checkpoints is None else 2)
        if self.checkpoints is not None:
            arguments.update(checkpoint_offsets=lines.new_tensor(self.checkpoints), checkpoint_indices=lines[:, 1])
        return {**arguments, "state_indices": lines[:, 0]}

    def shortened(self, arguments: Arguments, tokens: int) -> tuple[Case, Arguments]:
        return super().shortened(first_sequences(arguments, tokens, "state_indices", "has_initial_state"), tokens)


@dataclass(frozen=True)
class UpdateCase(DeltaCase):
    """A call of `gated_delta_update`, which is packed unless every sequence has one token and no accepted count."""

    operator = staticmethod(gated_delta_update)
    definition = staticmethod(partial(oracle.gated_delta, resumes_by_default=True))
    per_token = ("qkvz", "ba", "state_indices")
    accepted: Sequence[int] | None = None

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        longest = max([1, *self.lengths])
        columns = 1 if self.accepted is None else longest
        lines, arguments = self._common(Random(device, seed), backend, columns, columns - 1)
        if self.accepted is not None:
            arguments["num_accepted_tokens"] = lines.new_tensor(self.accepted)
        if self.accepted is None and set(self.lengths) <= {1} and not self.spare_tokens:
            del arguments["query_start_loc"]
        else:
            arguments["max_query_len"] = longest
        if not self.fresh:
            del arguments["has_initial_state"]
        return {**arguments, "state_indices": lines[:, 0] if self.accepted is None else lines}


@dataclass(frozen=True)
class CommitCase(DeltaCase):
    """A call of `gated_delta_commit` after a verify step of these `lengths`. Its result is the pool of states."""

    definition = staticmethod(oracle.commit)
    accepted: Sequence[int] = ()

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        columns = max([1, *self.lengths])
        lines, step = self._common(Random(device, seed), backend, columns, columns - 1)
        layer = {name: step[name] for name in ("weights", "conv_states", "states", "null_block_id", "backend")}
        return {**layer, "state_indices": lines, "num_accepted_tokens": lines.new_tensor(self.accepted)}

    def run(self, arguments: Arguments) -> Tensor:
        gated_delta_commit(**arguments)
        return arguments["states"]

    def compare(self, arguments: Arguments, result: Tensor, expected: Any) -> None:
        for name, want in zip(("conv_states", "states"), expected, strict=True):
            require_close(name, arguments[name], want)
