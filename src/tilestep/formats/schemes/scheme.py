"""What a config says of one module, and the rules that give each module its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilestep._core.checks import Unsupported
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.formats.int4 import WHOLE_ROW, Int4, our_group_size
from tilestep.formats.w8a16 import Fp8BlockW8A16, Int8GroupW8A16


class Scheme(NamedTuple):
    """How one module is quantised. A field that is None is left to the module's tensors."""

    codes: str | None = None  # "float", "int8", "fp8", "int4", "mxfp4" or "nvfp4".
    block_shape: tuple[int, ...] | None = None  # Of 8-bit weights in blocks.
    group_size: int | None = None  # Of integers in groups. WHOLE_ROW is one scale for each row or for the tensor.
    symmetric: bool | None = None
    weight_only: bool = False  # Whether 8-bit weights must meet the activations as they are.
    packing: str | None = None  # "gptq", "gptq_v2", "awq", or one of Quark's, such as "quark_reorder_uint4".
    # DeepSeek says outside its quantization_config whether the experts are FP4, so their tensors may overrule `codes`.
    may_be_mxfp4: bool = False
    refusal: str = ""  # Why we do not serve it, if we do not.

    def require_served(self) -> None:
        if self.refusal:
            raise Unsupported(self.refusal)

    def weight_format(self) -> WeightFormat:
        """The format in which we hold such a module. A size that the config leaves out is taken as 128."""
        self.require_served()
        if self.codes is None:
            raise Unsupported("quantization_config does not say how the weights are stored")
        if self.codes == "int4":
            return Int4(our_group_size(self.group_size or 128), int(self.symmetric is False))
        if self.codes == "fp8" and self.block_shape:
            return (Fp8BlockW8A16 if self.weight_only else Fp8Block).of([*self.block_shape], "the config's block size")
        size = self.block_shape[1] if self.block_shape else self.group_size or WHOLE_ROW
        if self.codes == "int8" and size != WHOLE_ROW:
            return Int8GroupW8A16(our_group_size(size))
        return FORMATS[self.codes + "_w8a16" * (self.weight_only and self.codes in ("int8", "fp8"))]


UNQUANTIZED = Scheme("float")


class Rule(NamedTuple):
    """The scheme of the modules whose full names match."""

    matches: Callable[[str], object]
    scheme: Scheme
    by_name: bool = True  # False for a rule that takes a whole class of modules, such as every Linear.


class Quantization(NamedTuple):
    """A whole checkpoint's schemes. A module gets that of the first rule that it matches, or else the default.

    A module is one projection, under its name in the checkpoint, such as "model.layers.3.mlp.experts.0.up_proj".
    """

    default: Scheme
    rules: Sequence[Rule] = ()
    method: str | None = None

    def rule_of(self, module: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.matches(module)), None)

    def scheme_of(self, module: str) -> Scheme:
        rule = self.rule_of(module)
        return self.default if rule is None else rule.scheme

    def schemes(self) -> list[Scheme]:
        """Every scheme that a module might have."""
        return list(dict.fromkeys([self.default, *(rule.scheme for rule in self.rules)]))
