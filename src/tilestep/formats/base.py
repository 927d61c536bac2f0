"""`WeightFormat`, the interface through which the experts and the projections store and multiply quantised weights."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._runtime.target import BackendError, Target
from tilestep.formats.inputs import InputFormat, scale_groups
from tilestep.formats.matmul.moe_tiles import MatvecLimits, MoeShape, MoeTiles
from tilestep.formats.matmul.tiles import WantedTiles
from tilestep.formats.matmul.torch_products import float_matmul, new_spare


class Matrix(NamedTuple):
    """One projection of one expert, with N outputs and K inputs."""

    n: int
    k: int
    gated: bool = False  # Half of its rows are gate rows, and then come the up rows.
    interleaved: bool = False  # Gate and up rows alternate instead.

    def halves(self, rows: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
        """Views of the gate and the up entries of a tensor that has one for each row. Ungated, the whole of it."""
        if not self.gated:
            return (rows,)
        return rows.unflatten(dim, (-1, 2)).unbind(dim + 1) if self.interleaved else rows.chunk(2, dim)


class Part(NamedTuple):
    """One of the tensors that store a matrix."""

    dtypes: Sequence[torch.dtype]
    shapes: Sequence[tuple[int, ...]]  # Any one of these, for one expert.


class RowGroup(NamedTuple):
    """Consecutive rows that meet one matrix."""

    size: int
    parts: Sequence[Tensor]
    bias: Tensor | None


@dataclass(frozen=True)
class WeightFormat(ABC):
    """How a matrix is stored and multiplied. A format only describes tensors, and its fields are integer sizes.

    A matrix is stored as one or more parts: the codes, with a row for each output, and then perhaps their scales.
    `suffixes` names the parts, so that with ("", "_scale") a layer has the tensors w13, w2, w13_scale and w2_scale.
    """

    name: ClassVar[str]
    code_dtypes: ClassVar[tuple[torch.dtype, ...]]
    weights_per_element: ClassVar[int] = 1  # How many weights an element of the codes holds.
    batch_invariant: ClassVar[bool] = False  # Whether a token's result has the same bits in any batch.
    runs_on_ascend: ClassVar[bool] = False
    # Whether its codes are floats that a GPU may multiply by unquantised activations, as it does for a few tokens.
    has_matvec: ClassVar[bool] = False
    matvec_limits: ClassVar[MatvecLimits] = MatvecLimits()
    oldest_sm: ClassVar[int] = 0  # The first NVIDIA architecture that has the instructions of its kernels.
    # The kernels of some formats fold a power of two into each scale, so a scale must be below 2 to this power.
    scale_limit_log2: ClassVar[int | None] = None
    # The relative errors by which any token, and the median token, may differ from the oracle beyond their rounding.
    tolerance: ClassVar[float] = 0
    median_tolerance: ClassVar[float] = 0

    @property
    def key(self) -> str:
        """The name and the fields, such as "fp8_block 128 128". Only this crosses a torch op."""
        return " ".join([self.name, *[str(getattr(self, field.name)) for field in fields(self)]])

    @property
    def packed(self) -> bool:
        return self.weights_per_element > 1

    @property
    def suffixes(self) -> tuple[str, ...]:
        return "", "_scale"

    @property
    def inputs(self) -> InputFormat | None:
        """What activations are quantised to before they meet the weights, or None if they are left as they are."""
        return None

    @property
    def max_block_k(self) -> int | None:
        """The most inputs that one step of the matmul may take."""
        return None

    @property
    def has_prefill_matmul(self) -> bool:
        """Whether `moe_prefill_matmul` can read these weights."""
        return False

    def moe_tiles(self, tiles: MoeTiles, shape: MoeShape, target: Target, whole_blocks: bool) -> MoeTiles:
        """Adapt the MoE's default tiles. `whole_blocks` says that large ones will go to `moe_prefill_matmul`."""
        return tiles

    def projection_tiles(self, tiles: WantedTiles) -> WantedTiles:
        """Adapt the tiles of a call's projections to one that has this format. They all keep the same warps."""
        return tiles

    def check_target(self, target: Target) -> None:
        """Raise BackendError unless this format's kernels can run there."""
        if target.ascend and not self.runs_on_ascend:
            raise BackendError(f'backend "ascend" does not serve {self.name} weights; pass backend="torch"')
        if target.vendor == "cuda" and int(target.arch) < self.oldest_sm:
            raise BackendError(
                f"the kernels for {self.name} weights need sm_{self.oldest_sm} or later, "
                f'but the {target.name} is sm_{target.arch}; pass backend="torch"'
            )

    def check_scales(self, name: str, scales: Tensor) -> None:
        """Raise Unsupported if a finite scale is too large for the kernels. This check may wait for the device."""
        if self.scale_limit_log2 is None or scales.is_meta:
            return
        sizes = self.scale_values(scales).abs()
        if (sizes.isfinite() & (sizes >= 2.0**self.scale_limit_log2)).any():
            raise Unsupported(
                f"{name} has a scale of {sizes.nan_to_num(0, 0).max().item():.3g}; "
                f"{self.name} weights are served only with scales below 2**{self.scale_limit_log2}"
            )

    def scale_values(self, scales: Tensor) -> Tensor:
        """The numbers that the second part stands for, in fp32."""
        return scales.float()

    def bits(self, codes: Tensor) -> int:
        """The width of one weight, which sets the tiles."""
        return 8 * codes.element_size()

    def input_bits(self, dtype: torch.dtype) -> int:
        """The width in which inputs of this dtype are multiplied."""
        return 8 * dtype.itemsize

    def activation_dtype(self, codes: Tensor) -> torch.dtype | None:
        """The dtype that x must have, or None if any float will do."""
        return None

    @abstractmethod
    def parts(self, codes: Tensor, matrix: Matrix) -> Sequence[Part]:
        """What the matrix must consist of, in a layer whose w13 has these codes."""

    @abstractmethod
    def quantize(self, floats: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
        """The parts that store these [N, K] floats."""

    @abstractmethod
    def dequantize(self, parts: Sequence[Tensor], matrix: Matrix, dtype: torch.dtype) -> Tensor:
        """[N, K], in fp32 or float64, with its rows in the order of the codes'. In float64 this defines the format."""

    def grouped_matmul(self, rows: Tensor, scales: Tensor | None, groups: Sequence[RowGroup], matrix: Matrix) -> Tensor:
        """For the "torch" back end: the products in fp32, [rows, N]. The rows are floats, or codes with `scales`."""
        if scales is not None and self.inputs and self.inputs.group_size:
            rows, scales = scale_groups(rows.float(), scales, self.inputs.group_size), None
        spare = new_spare(rows, matrix.n, matrix.k)
        result = spare.new_empty(rows.shape[0], matrix.n)
        sizes = [group.size for group in groups]
        places = result.split(sizes)
        for group, some, place in zip(groups, rows.split(sizes), places, strict=True):
            self.matmul(some, group.parts, matrix, place, spare)
        if scales is not None:
            result *= scales
        for group, place in zip(groups, places, strict=True):
            if group.bias is not None:
                place += group.bias
        return result

    def matmul(self, rows: Tensor, parts: Sequence[Tensor], matrix: Matrix, out: Tensor, spare: Tensor) -> None:
        """Store rows x matrix^T in fp32 `out`. `spare` is fp32 scratch, K columns wide."""
        float_matmul(rows.float(), self.dequantize(parts, matrix, torch.float32), out)

    def matmul_steps(self, target: Target, input_dtype: torch.dtype | None = None) -> Any:
        """The format's `MatmulSteps`, from the file of its name in `formats/gpu`. This imports Triton.

        A format may have faster steps for one `input_dtype`.
        """
        return importlib.import_module(f"tilestep.formats.gpu.kernel_{self.name}").STEPS.given(self, target)
