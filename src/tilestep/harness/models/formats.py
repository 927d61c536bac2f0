"""The formats in which a config's checkpoint stores its routed experts."""

from collections import Counter
from itertools import product

from tilestep._core.files import FileError
from tilestep.formats.base import WeightFormat
from tilestep.formats.checkpoints import common_format
from tilestep.formats.schemes import UNQUANTIZED, Quantization, read_quantization
from tilestep.harness.models.config import Config
from tilestep.harness.models.experts import sparse_layers

_USUAL, _MIXTRAL = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
# What checkpoints call a layer's experts and their projections, with the families that do, by the start of their names.
_NAMINGS = {
    ("mlp.experts", _USUAL): ("qwen", "deepseek_v2", "deepseek_v3", "olmoe", "glm4", "gpt_oss", "ernie"),
    ("block_sparse_moe.experts", _MIXTRAL): ("mixtral", "minimax", "phimoe", "kimi_linear"),
    ("block_sparse_moe.experts", _USUAL): ("granitemoe",),
    ("ffn.experts", _MIXTRAL): ("deepseek_v4",),
    ("mixer.experts", _USUAL[1:]): ("nemotron_h",),
    ("feed_forward.experts", _USUAL): ("jamba",),
    ("feed_forward.experts", _MIXTRAL): ("lfm",),
    ("moe.experts", _USUAL): (),
    ("experts", _USUAL): (),
}
_ROOTS = ("model.", "backbone.", "")
_NESTED_ROOTS = ("model.language_model.", "language_model.model.", "thinker.model.", "language_model.backbone.")


def read_formats(config: Config) -> Counter[str]:
    """How many layers have experts of each format, by its key. It is empty if the config has no scheme.

    A layer counts by its first expert.
    """
    layers = sparse_layers(config)
    try:
        quantization = read_quantization(config.values.get("quantization_config"), config.values)
        if quantization.method is None:
            return Counter()
        return Counter(_format(quantization, modules).key for modules in expert_modules(config, quantization, layers))
    except (TypeError, ValueError) as error:
        raise FileError(f"{config.source}: {error}. --format times another in its place") from error


def expert_modules(config: Config, quantization: Quantization, layers: list[int]) -> list[list[str]]:
    """Each layer's projections. No config says what its modules are called, so we take the names that its rules fit.

    The family's own names win if they give the experts a scheme. Failing that, those win that most rules point to.
    """
    choices = []
    for ((holder, projections), families), root in product(_NAMINGS.items(), _NESTED_ROOTS * config.nested + _ROOTS):
        modules = [[f"{root}layers.{layer}.{holder}.0.{name}" for name in projections] for layer in layers]
        rules = [quantization.rule_of(module) for layer in modules for module in layer]
        own = config.family.startswith(families)
        quantized = any((rule.scheme if rule else quantization.default) != UNQUANTIZED for rule in rules)
        named = [rule.scheme != UNQUANTIZED for rule in rules if rule and rule.by_name]
        share = len(projections)
        choices.append(((own and quantized, sum(named) / share, own, len(named) / share, quantized), modules))
    return max(choices, key=lambda choice: choice[0])[1]


def _format(quantization: Quantization, modules: list[str]) -> WeightFormat:
    format, *others = (quantization.scheme_of(module).weight_format() for module in modules)
    for module, other in zip(modules[1:], others, strict=True):
        if (common := common_format(format, other)) is None:
            raise ValueError(
                f"{module} is {other.key} and {modules[0]} is {format.key}; expected one format in a layer"
            )
        format = common
    return format
