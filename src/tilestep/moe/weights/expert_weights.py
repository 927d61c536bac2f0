"""A layer's expert weights are used where they lie."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tilestep._core.checks import FLOATS, Unsupported, check_device, check_flag
from tilestep._runtime.plans import Bundle, Packed
from tilestep.formats import CODE_DTYPES, format_of, format_to_quantize, format_with_key, refuse_packed
from tilestep.formats.base import Matrix, WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.moe.weights.banks import Bank, check_bank, first_of, frozen, map_experts, tensors_of
from tilestep.moe.weights.checkpoint import read_layer
from tilestep.moe.weights.layout import PROJECTIONS, Layout, check_codes
from tilestep.moe.weights.table import as_stacks, index_experts


class ExpertWeights(Bundle):
    """An `ExpertWeights` wraps a layer's experts without copying them.

    w13 is [experts, 2 * intermediate, hidden], gate rows and then up rows, and w2 is [experts, hidden, intermediate].
    They are floats with no scales, or int8 or float8_e4m3fn with scales [experts, rows] or [experts, rows, 1]. With
    `block_shape=(n, k)`, FP8 scales are a grid of such blocks, in which gate and up each have their own rows.

    With `gated=False` w13 has only up rows, and with `interleaved` its gate and up rows alternate. A bias is
    [experts, rows]. Each tensor may also be a list with one per expert. Change an expert with `copy_`: its address is
    remembered. 4-bit weights come from `quantize` or `from_checkpoint`.
    """

    _layout: Layout
    _banks: tuple[Any, ...]
    # If any bank is a list, what `index_experts` gives.
    _table: Tensor | None = None
    _summary: tuple[int, ...] = ()

    def __init__(
        self,
        w13: Bank,
        w2: Bank,
        w13_scale: Bank | None = None,
        w2_scale: Bank | None = None,
        *,
        block_shape: Sequence[int] | None = None,
        w13_bias: Bank | None = None,
        w2_bias: Bank | None = None,
        gated: bool = True,
        interleaved: bool = False,
    ) -> None:
        if not torch.compiler.is_dynamo_compiling():
            refuse_packed("w13", w13, "ExpertWeights")
            check_codes(frozen(w13), CODE_DTYPES)
            gated, interleaved = check_flag("gated", gated), check_flag("interleaved", interleaved)
        biased = w13_bias is not None or w2_bias is not None
        layout = Layout(format_of(first_of(w13), block_shape), gated, interleaved, biased)
        given = {"w13": w13, "w2": w2, "w13_scale": w13_scale, "w2_scale": w2_scale}
        names = layout.bank_names()
        for name, bank in given.items():
            if bank is not None and name not in names:
                raise Unsupported(f"{name} is given; with {layout.format.name} weights, expected None")
        if biased:  # The kernels take both biases or neither.
            zeros = partial(torch.zeros, len(w13), dtype=torch.float32, device=first_of(w13).device)
            rows, hidden = first_of(w13).shape[-2:]
            given["w13_bias"] = zeros(rows) if w13_bias is None else w13_bias
            given["w2_bias"] = zeros(hidden) if w2_bias is None else w2_bias
        self._hold(layout, [given[name] for name in names])

    def _hold(self, layout: Layout, banks: Sequence[Any]) -> None:
        self._layout, self._banks = layout, tuple([frozen(bank) for bank in banks])
        listed = any(isinstance(bank, tuple) for bank in self._banks)
        if torch.compiler.is_dynamo_compiling():  # The operator checks again when it runs.
            if listed:
                raise Unsupported("an ExpertWeights of lists records addresses; build it outside the compiled function")
            return
        self._check()
        if listed:
            # Aliases of our own keep each address alive, even if the caller rebinds a parameter's data.
            self._banks = tree_map_only(Tensor, Tensor.detach, self._banks)
            self._table, self._summary = index_experts(self._banks, self.device)

    @classmethod
    def _of(cls, layout: Layout, banks: Sequence[Any]) -> "ExpertWeights":
        """Wrap the tensors of `layout.bank_names`."""
        weights = cls.__new__(cls)
        weights._hold(layout, banks)
        return weights

    @classmethod
    def quantize(
        cls,
        w13: Bank,
        w2: Bank,
        format: str = "int8",
        *,
        group_size: int = 128,
        symmetric: bool = True,
        block_shape: Sequence[int] = (128, 128),
        w13_bias: Bank | None = None,
        w2_bias: Bank | None = None,
        gated: bool = True,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        """Return new weights from float ones, each rounded to the nearest value of `format`. Lists give lists.

        `group_size` is for int4 and int8 in groups, `symmetric` for int4, and `block_shape` for FP8 in blocks. The
        biases are not copied.
        """
        chosen = format_to_quantize(format, group_size, symmetric, block_shape)
        for name, bank in (("w13", w13), ("w2", w2)):
            check_bank(name, frozen(bank), FLOATS, [("rows", "columns")])
        floats = cls(w13, w2, w13_bias=w13_bias, w2_bias=w2_bias, gated=gated, interleaved=interleaved)
        return floats._converted(chosen)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        quantization_config: Mapping[str, Any] | None = None,
        *,
        prefix: str | None = None,
    ) -> "ExpertWeights":
        """Read one layer from its tensors, named as in a checkpoint below `experts.`, such as "3.gate_proj.weight".

        `quantization_config` is config.json's. `prefix` is the experts' full name in the checkpoint, such as
        "model.layers.3.mlp.experts". It is needed where the config has rules for each module and the tensors fit more
        than one. The result is a repacked copy, on the tensors' device.
        """
        return cls._of(*read_layer(tensors, quantization_config, prefix))

    @torch.no_grad()
    def _converted(self, format: WeightFormat) -> "ExpertWeights":
        """Return these float weights in another format."""
        parts = [
            map_experts(partial(format.quantize, matrix=self._matrix(projection)), getattr(self, projection))
            for projection in PROJECTIONS
        ]
        banks = [bank for pair in zip(*parts, strict=True) for bank in pair]
        converted = self._of(self._layout._replace(format=format), [*banks, *self._banks[len(PROJECTIONS) :]])
        converted._check_scales()
        return converted

    @torch.no_grad()
    def dequantize(self) -> tuple[Tensor, Tensor]:
        """Return w13 and w2 as new fp32 tensors, [experts, rows, hidden] and [experts, hidden, intermediate].

        Gate rows come first, even if they are stored interleaved.
        """
        return self._dequantized("w13", torch.float32), self._dequantized("w2", torch.float32)

    def _dequantized(self, projection: str, dtype: torch.dtype) -> Tensor:
        matrix = self._matrix(projection)
        result = torch.empty(self.num_experts, matrix.n, matrix.k, dtype=dtype, device=self.device)
        for expert, place in enumerate(result):
            rows = self._format.dequantize(self._expert(projection, expert), matrix, torch.float32)
            place.copy_(torch.cat(matrix.halves(rows)) if matrix.interleaved else rows)
        return result

    def to(self, device: torch.device | str | int) -> "ExpertWeights":
        """Return the same weights on `device`. Those that are there already are not copied."""
        check_device(device)
        return self._map(partial(tree_map_only, Tensor, lambda tensor: tensor.to(device)))

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def gated(self) -> bool:
        return self._layout.gated

    @property
    def interleaved(self) -> bool:
        return self._layout.interleaved

    @property
    def block_shape(self) -> tuple[int, int] | None:
        return (self._format.block_n, self._format.block_k) if isinstance(self._format, Fp8Block) else None

    @property
    def w13(self) -> Bank:
        return self._banks[0]

    @property
    def w2(self) -> Bank:
        return self._banks[1]

    @property
    def w13_scale(self) -> Bank | None:
        return self._named().get("w13_scale")

    @property
    def w2_scale(self) -> Bank | None:
        return self._named().get("w2_scale")

    @property
    def w13_bias(self) -> Bank | None:
        return self._named().get("w13_bias")

    @property
    def w2_bias(self) -> Bank | None:
        return self._named().get("w2_bias")

    @property
    def num_experts(self) -> int:
        return len(self.w13) if isinstance(self.w13, tuple) else self._banks[0].shape[0]

    @property
    def hidden_size(self) -> int:
        return first_of(self.w2).shape[-2]

    @property
    def intermediate_size(self) -> int:
        return first_of(self.w13).shape[-2] // (2 if self.gated else 1)

    @property
    def dtype(self) -> torch.dtype:
        return first_of(self.w13).dtype

    @property
    def device(self) -> torch.device:
        return first_of(self.w13).device

    @property
    def quantized(self) -> bool:
        return self._format.name != "float"

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_of(self._banks))

    def __repr__(self) -> str:
        return (
            f"ExpertWeights(experts={self.num_experts}, hidden={self.hidden_size}, "
            f"intermediate={self.intermediate_size}, dtype={self.dtype}, device={self.device}, format={self.format})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has other addresses, so it must build a table of its own.
        return _restore, (self._format.key, self._layout[1:], self._banks)

    # What follows is for the rest of tilestep.

    @property
    def _format(self) -> WeightFormat:
        return self._layout.format

    def _check(self) -> None:
        self._layout.check(self._banks)

    def _check_scales(self) -> None:
        """Raise unless the kernels can take every scale. Unlike `_check`, it reads the tensors."""
        for projection in PROJECTIONS:
            for scales in tensors_of(self._parts(projection)[1:2]):
                self._format.check_scales(projection, scales)

    def _matrix(self, projection: str) -> Matrix:
        matrices = self._layout.matrices(first_of(self.w13).shape[-2], self.hidden_size)
        return matrices[PROJECTIONS.index(projection)]

    def _named(self) -> dict[str, Any]:
        return dict(zip(self._layout.bank_names(), self._banks, strict=True))

    def _parts(self, projection: str) -> tuple[Any, ...]:
        """Return the banks of "w13" or of "w2", in the order of the format's parts."""
        return self._banks[PROJECTIONS.index(projection) :: len(PROJECTIONS)][: len(self._format.suffixes)]

    def _bias(self, projection: str) -> Any:
        return self._banks[PROJECTIONS.index(projection) - len(PROJECTIONS)] if self._layout.biased else None

    def _expert(self, projection: str, expert: int) -> list[Tensor]:
        return [bank[expert] for bank in self._parts(projection)]

    def _map(self, function: Callable[[Any], Bank]) -> "ExpertWeights":
        """Return weights of the same layout, with `function` applied to each bank."""
        return self._of(self._layout, [function(bank) for bank in self._banks])

    def _operands(self) -> tuple[Any, ...]:
        if self._table is None:
            return (self._layout, None, None, *self._banks)
        return (self._layout, self._table, self._summary, *map(first_of, self._banks))

    def _operand_names(self) -> list[str]:
        return ["layout", "table", "summary", *self._layout.bank_names()]

    def _for_planner(self, operands: Sequence[Any]) -> "ExpertWeights":
        _, table, summary, *specs = operands
        return self._unchecked(self._layout, as_stacks(specs, self._banks, summary), table)

    @classmethod
    def _unchecked(
        cls, layout: Layout, banks: Sequence[Any], table: Tensor | None = None, summary: Sequence[int] = ()
    ) -> "ExpertWeights":
        """Wrap banks on a hot path. An operator checks the weights whenever it makes a plan."""
        weights = cls.__new__(cls)
        weights._layout, weights._banks, weights._table, weights._summary = layout, tuple(banks), table, tuple(summary)
        return weights

    def _pack(self) -> Packed:
        """The table comes first. The integers are the flags, each bank's length (0 for a stack) and the summary."""
        flags = [int(self._layout.gated), int(self._layout.interleaved), int(self._layout.biased)]
        lengths = [len(bank) if isinstance(bank, tuple) else 0 for bank in self._banks]
        return self._format.key, [self._table, *tensors_of(self._banks)], [*flags, *lengths, *self._summary], []

    @classmethod
    def _unpack(cls, key: str, tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float]) -> Any:
        gated, interleaved, biased, *numbers = integers
        layout = Layout(format_with_key(key), bool(gated), bool(interleaved), bool(biased))
        rest, count = iter(tensors[1:]), len(PROJECTIONS) * (len(layout.format.suffixes) + biased)
        banks = [tuple(next(rest) for _ in range(length)) if length else next(rest) for length in numbers[:count]]
        return cls._unchecked(layout, banks, tensors[0], numbers[count:])


def _restore(key: str, flags: Sequence[bool], banks: Sequence[Any]) -> ExpertWeights:
    return ExpertWeights._of(Layout(format_with_key(key), *flags), banks)
