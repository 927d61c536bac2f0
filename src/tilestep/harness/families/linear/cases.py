"""Cases for the norm and its projections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from tilestep.formats import format_with_key
from tilestep.formats.base import Matrix
from tilestep.harness.cases import Arguments, Case, Mismatch, Random, require_close
from tilestep.harness.families.linear import oracle
from tilestep.harness.families.moe.cases import require_close_tokens, sizes_in_runs
from tilestep.linear.api import add_rms_norm, norm_linear
from tilestep.linear.projection import Projection
from tilestep.linear.tiles import FEW_TOKENS


@dataclass(frozen=True)
class LinearCase(Case):
    """A call of `norm_linear` or, with no projections, of `add_rms_norm`."""

    family: ClassVar[str] = "linear"
    definition = staticmethod(oracle.norm_linear)
    takes_static_weights: ClassVar[bool] = True
    runs_on_ascend = False
    per_token = ("x", "residual", "gate")

    label: str
    tokens: int
    hidden: int
    projections: Sequence[tuple[int, str]] = ()  # Each one's outputs, and its format's name or key.
    dtype: torch.dtype = torch.bfloat16
    normed: bool = True
    added: bool = True
    gemma: bool = True
    biased: bool = False
    swiglu: bool = False  # x then has twice `hidden` columns.
    gated: bool = False

    def projection(self, random: Random, outputs: int, key: str) -> Projection:
        """Draw a projection whose rows and columns differ in size, so that a kernel which reads a wrong scale shows."""
        rows, columns = (sizes_in_runs(random, 1, count) for count in (outputs, self.hidden))
        weight = (random.normal(outputs, self.hidden) * rows.t() * columns / self.hidden**0.5).to(self.dtype)
        format, bias = format_with_key(key), random.normal(outputs, dtype=self.dtype) if self.biased else None
        return Projection._of(format, format.quantize(weight, Matrix(outputs, self.hidden)), self.hidden, bias)

    def arguments(self, device: torch.device, backend: str | None = None, seed: int = 0) -> Arguments:
        random = Random(device, seed)
        x = random.normal(self.tokens, self.hidden * (1 + self.swiglu), dtype=self.dtype) * 3
        arguments: Arguments = {"x": x, "backend": backend, **({"swiglu": True} if self.swiglu else {})}
        if self.projections:
            arguments["projections"] = [self.projection(random, *each) for each in self.projections]
        if self.normed:
            arguments.update(norm_weight=random.normal(self.hidden, dtype=self.dtype) / 2, gemma=self.gemma, eps=0.25)
        if self.added:
            arguments["residual"] = random.normal(self.tokens, self.hidden, dtype=self.dtype)
        if self.gated:
            arguments["gate"] = random.normal(self.tokens, self.hidden, dtype=self.dtype) * 2
        return arguments

    def run(self, arguments: Arguments) -> Any:
        return norm_linear(**arguments) if self.projections else add_rms_norm(**arguments)

    def compare(self, arguments: Arguments, result: Any, expected: Any) -> None:
        require_close("the sum", result[1], expected[1])
        if not self.projections:
            require_close_tokens(result[0], expected[0], "float")
            return
        widths, keys = zip(*self.projections, strict=True)
        try:
            for got, want, key in zip(result[0], expected[0].split(widths, 1), keys, strict=True):
                require_close_tokens(got, want, key)
        except Mismatch:
            if len(result[1]) > FEW_TOKENS[-1] or not all(format_with_key(key).has_matvec for key in keys):
                raise
            # The kernels for a few tokens quantise no inputs, and are held to the bound of float weights.
            unquantized = self.expected({**arguments, "quantize_inputs": False})[0]
            for got, want in zip(result[0], unquantized.split(widths, 1), strict=True):
                require_close_tokens(got, want, "float")
