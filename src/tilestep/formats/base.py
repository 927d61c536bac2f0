"""What the MoE needs to know of a weight format."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    """One of the tensors that store a matrix."""

    dtypes: Sequence[torch.dtype]
    shapes: Sequence[tuple[int, ...]]  # Any one of these, for one expert.


@dataclass(frozen=True)
class WeightFormat(ABC):
    """How a matrix of N outputs by K inputs is stored and multiplied. A format holds no tensor.

    A matrix is stored as one or more parts: the codes, and then perhaps their scales. `suffixes` names the parts, so
    that with ("", "_scale") a layer has the tensors w13, w2, w13_scale and w2_scale.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    code_dtypes: ClassVar[tuple[torch.dtype, ...]]  # `ExpertWeights` recognises the format by these.
    # What each row of activations is quantised to before it meets the weights, or None if it is left as it is.
    input_dtype: ClassVar[torch.dtype | None] = None
    batch_invariant: ClassVar[bool] = False  # Whether a token's result has the same bits in any batch.
    runs_on_ascend: ClassVar[bool] = False
    # The relative error by which a token may differ from the oracle, beyond the rounding of its own dtype.
    tolerance: ClassVar[float] = 0

    def matrix_shape(self, codes: Tensor) -> tuple[int, int]:
        """N and K, from the codes of one expert or of a stack."""
        return codes.shape[-2], codes.shape[-1]

    def bits(self, codes: Tensor) -> int:
        """The width of one weight, which sets the tiles."""
        return 8 * codes.element_size()

    def activation_dtype(self, codes: Tensor) -> torch.dtype | None:
        """The dtype that x must have, or None if any float will do."""
        return None

    @abstractmethod
    def parts(self, codes: Tensor, n: int, k: int) -> Sequence[Part]:
        """What an [n, k] matrix must consist of, in a layer whose w13 has these codes."""

    @abstractmethod
    def quantize(self, matrix: Tensor) -> tuple[Tensor, ...]:
        """The parts of one float matrix."""

    @abstractmethod
    def dequantize(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """One expert's matrix, [N, K]. In float64 this defines the format."""

    def matmul(self, rows: Tensor, parts: Sequence[Tensor], out: Tensor, spare: Tensor) -> None:
        """For the "torch" back end: store rows x matrix^T in fp32 `out`. `spare` is fp32 scratch, K columns wide."""
        torch.mm(rows.float(), self.dequantize(parts, torch.float32).t(), out=out)

    def matmul_steps(self) -> Any:
        """The format's `MatmulSteps`, from the file of its name in `formats/gpu`. This imports Triton."""
        return importlib.import_module(f"tilestep.formats.gpu.kernel_{self.name}").STEPS
