"""Cases for the FP8 inputs that the plugins hand to an engine's own matmul."""

from dataclasses import dataclass
from typing import Any

from tilestep.harness.cases import Arguments, Mismatch, require_close
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.moe.cases import require_close_tokens
from tilestep.linear.fp8_inputs import FORMAT, fp8_inputs


@dataclass(frozen=True)
class Fp8InputsCase(LinearCase):
    """A call of `fp8_inputs`."""

    keeps_floats: bool = False

    def run(self, arguments: Arguments) -> Any:
        return fp8_inputs(**arguments, keeps_floats=self.keeps_floats)

    def compare(self, arguments: Arguments, result: Any, expected: Any) -> None:
        (codes, scales, floats, total), size = result, FORMAT.group_size
        require_close("the sum", total, expected[1])
        if self.keeps_floats:
            require_close_tokens(floats, expected[0], "float")
        if len(scales) > 1 and (scales.stride(0) != 1 or scales.stride(1) % 4):
            raise Mismatch(f"the scales have strides {scales.stride()}")
        groups = expected[0].unflatten(1, (-1, size))
        require_close("the scales", scales, groups.abs().amax(2) / 448, 2**-7)
        # e4m3 rounds by up to 1/16 of a value, or to a multiple of 2^-9. The rest is the rounding of 16-bit floats.
        steps = groups / scales[..., None]
        require_close("the codes", codes.float().unflatten(1, (-1, size)), steps, 2**-4 + 2**-7, 2**-10)
