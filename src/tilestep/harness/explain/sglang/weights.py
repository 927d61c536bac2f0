"""The formats in which SGLang would hold a checkpoint's experts and projections on a card."""

from typing import Any

from tilestep._core.checks import Unsupported
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.formats.int4 import WHOLE_ROW, Int4
from tilestep.formats.schemes import Scheme
from tilestep.harness.explain.families import Family
from tilestep.harness.explain.weights import Weights
from tilestep.harness.models.config import Config
from tilestep.integrations.common.policy import Card
from tilestep.integrations.sglang import obstacles

# For each kind of code, the starts of the methods whose layers SGLang loads through a class that the plugin knows.
_METHODS = {
    "fp8": ("fp8", "compressed", "modelopt"),
    "int8": ("compressed",),
    "int4": ("compressed", "gptq", "awq"),
    "nvfp4": ("compressed", "modelopt"),
}


class SglangWeights(Weights):
    def __init__(self, config: Config, card: Card, flags: Any) -> None:
        super().__init__(config, Family(), card)
        self._flags = flags

    @property
    def default_kernel(self) -> str:
        """What `--moe-runner-backend auto` turns into before a layer is built."""
        return (
            "flashinfer_trtllm" if self._arch // 10 == 10 and not self.method.startswith(_METHODS["int4"]) else "auto"
        )

    def routed(self, module: str) -> WeightFormat:
        """The format of the experts, from one of their projections."""
        scheme, own_layout = self.scheme_of(module), Unsupported(obstacles.OWN_LAYOUT.format("the experts"))
        if scheme.codes == "float":
            return FORMATS["float"]
        if not self._is_known(scheme):
            raise own_layout
        kernel, is_compressed = self._flags.moe_runner_backend, self.method.startswith("compressed")
        if scheme.codes == "nvfp4":
            if kernel != "marlin" and self._arch >= 100 and not (is_compressed and scheme.weight_only):
                raise own_layout
            return FORMATS["nvfp4"]
        if scheme.codes != "int4":
            return _plain(scheme)
        if is_compressed and (kernel == "triton" or (kernel == "auto" and self._arch // 10 == 10)):
            raise own_layout
        is_awq = self.method.startswith("awq")
        if (
            scheme.group_size == WHOLE_ROW
            or (self.given or {}).get("desc_act")
            or (scheme.symmetric is False) != is_awq
        ):
            raise Unsupported(obstacles.OTHER_INT4)
        return Int4(scheme.group_size or 128, int(is_awq))

    def linear(self, module: str, what: str) -> WeightFormat:
        """Raise Unsupported, calling the module `what`, if it would stay with SGLang."""
        scheme = self.scheme_of(module)
        if scheme.codes == "float":
            return FORMATS["float"]
        # Marlin takes FP8 on a card with no FP8 arithmetic, and on Blackwell DeepGEMM packs the scales of blocks.
        is_repacked = scheme.codes == "fp8" and (self._arch < 89 or (scheme.block_shape and self._arch // 10 == 10))
        if scheme.codes not in ("fp8", "int8") or scheme.weight_only or is_repacked or not self._is_known(scheme):
            raise Unsupported(obstacles.OWN_LAYOUT.format(what))
        if scheme.codes == "int8" and any(not inputs.flag("symmetric", True) for inputs in self._groups("inputs")):
            raise Unsupported(obstacles.OWN_LAYOUT.format(what))
        return _plain(scheme)

    def _is_known(self, scheme: Scheme) -> bool:
        return self.method.startswith(_METHODS.get(scheme.codes or "", ()))


def _plain(scheme: Scheme) -> WeightFormat:
    return Fp8Block.of([*scheme.block_shape]) if scheme.block_shape else FORMATS[scheme.codes or ""]
