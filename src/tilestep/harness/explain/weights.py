"""The formats in which vLLM would hold a checkpoint's experts and projections on a card."""

from tilestep._core.checks import Unsupported
from tilestep._core.files import FileError
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.checkpoints import common_format
from tilestep.formats.fp8 import Fp8Block
from tilestep.formats.int4 import GROUP_SIZES, WHOLE_ROW, Int4
from tilestep.formats.schemes import UNQUANTIZED, Quantization, Scheme, read_quantization
from tilestep.formats.schemes.section import Section
from tilestep.harness.explain.families import Family
from tilestep.harness.models.config import Config
from tilestep.integrations.common.policy import Card
from tilestep.integrations.vllm import reasons
from tilestep.integrations.vllm.describe import names_in_a_checkpoint
from tilestep.integrations.vllm.moe.schemes import fp8_block_of, int4_of

# For each kind of code, the starts of the methods whose experts vLLM loads through a class that the plugin knows.
_METHODS = {
    "int8": ("compressed",),
    "fp8": ("fp8", "deepseek", "compressed", "modelopt"),
    "int4": ("compressed", "gptq", "awq", "auto", "intel", "inc", "moe_wna16"),
    "nvfp4": ("compressed", "modelopt"),
    "mxfp4": ("gpt_oss",),
}
_COPIED = {"int4": ("compressed", "gptq", "awq", "auto_gptq", "auto_awq"), "nvfp4": _METHODS["nvfp4"]}


class Weights:
    """A config whose method we do not know gives every module a scheme that is refused, with the reason."""

    def __init__(self, config: Config, family: Family, card: Card) -> None:
        self._config, self._family = config, family
        self._arch = int(card.target.arch) if card.target and card.target.has_ptx else 0
        self.given = config.values.get("quantization_config")
        if not isinstance(self.given, dict | None):
            config.refuse("quantization_config", "an object")
        try:
            self.quantization = (
                read_quantization(self.given, config.values) if self.given else Quantization(UNQUANTIZED)
            )
        except Unsupported as reason:
            self.quantization = Quantization(Scheme(refusal=str(reason)))
        except (TypeError, ValueError) as error:
            raise FileError(f"{config.source}: {error}") from error
        self.method = self.quantization.method or ""

    def scheme_of(self, module: str) -> Scheme:
        """A checkpoint's rules may know a module under any of the roots that vLLM renames."""
        rules = filter(None, map(self.quantization.rule_of, names_in_a_checkpoint(module)))
        return next((rule.scheme for rule in rules if rule.by_name), None) or self.quantization.scheme_of(module)

    def experts(self, modules: list[str], hidden_size: int, intermediate_size: int) -> tuple[WeightFormat, bool]:
        """Return their format, from one expert's projections, and whether vLLM keeps their activations in 16 bits."""
        scheme, *_ = schemes = list(map(self.scheme_of, modules))
        stored, *others = (each.weight_format() for each in schemes)
        if other := next((other for other in others if common_format(stored, other) is None), None):
            raise Unsupported(f"an expert's projections are {stored.key} and {other.key}")
        if (codes := scheme.codes or "") == "float":
            return stored, False
        method = self._config.family if self.method.endswith("mxfp4") else self.method
        if stored.name == "int8_group_w8a16" or not method.startswith(_METHODS[codes]):
            raise Unsupported(f"vLLM loads {self.method}'s {stored.name} experts in a way that we do not serve")
        if codes == "int4":
            if scheme.group_size == WHOLE_ROW and method.startswith("compressed"):
                raise Unsupported(reasons.INT4_BY_CHANNEL)
            return int4_of(scheme.group_size or 128, scheme.symmetric is False, hidden_size, intermediate_size), False
        format = fp8_block_of([*scheme.block_shape]) if scheme.block_shape else FORMATS[codes]
        return format, (codes == "fp8" and 0 < self._arch < 89) or any(each.weight_only for each in schemes)

    def linear(self, module: str, what: str) -> WeightFormat:
        """Raise Unsupported, calling the module `what`, if it would stay with vLLM."""
        scheme, arch = self.scheme_of(module), self._arch
        if scheme.codes == "float" or self.method.endswith("mxfp4"):  # vLLM takes that to mean the experts alone.
            return FORMATS["float"]
        if format := self._copied_format(scheme):
            return format
        if arch and scheme.codes == "int8" and any(not each.flag("symmetric", True) for each in self._groups("inputs")):
            raise Unsupported(reasons.asymmetric_inputs(what))
        if scheme.codes == "fp8" and scheme.block_shape and not scheme.weight_only:
            if arch == 90 or (arch > 90 and not self._family.packs_fp8_scales):
                return Fp8Block.of([*scheme.block_shape])
        elif arch >= {"int8": 75, "fp8": 89}.get(scheme.codes or "", arch + 1) and not scheme.weight_only:
            return FORMATS[scheme.codes or ""]
        raise Unsupported(reasons.own_layout(what))

    def _copied_format(self, scheme: Scheme) -> WeightFormat | None:
        """The format of a 4-bit linear layer that the plugin can copy as vLLM loads it."""
        if scheme.refusal or scheme.codes not in ("int4", "nvfp4") or not self.method.startswith(_COPIED[scheme.codes]):
            return None
        if scheme.codes == "nvfp4":
            return FORMATS["nvfp4"]
        size = scheme.group_size or 128
        return Int4(size, int(scheme.symmetric is False)) if size in GROUP_SIZES else None

    def has_one_scale(self, format: WeightFormat) -> bool:
        """Whether a linear layer of this format has one scale for its whole weight."""
        if format.name not in ("int8", "fp8"):
            return False
        if self.method.startswith("compressed"):
            return any(weights.word("strategy") == "tensor" for weights in self._groups("weights"))
        return self.method == "fp8" or Section(self.given or {}).word("quant_algo") == "fp8"

    def _groups(self, kind: str) -> list[Section]:
        """How each of compressed-tensors' groups quantises its "weights" or its "inputs"."""
        groups = Section(self.given or {}).section("config_groups")
        full = [groups.section(name) for name, group in groups.values.items() if isinstance(group, dict)]
        return [group.section("input_activations" if kind == "inputs" else kind) for group in full]
