"""ModelOpt's configs, from config.json or from hf_quant_config.json."""

from tilestep.formats.int4 import WHOLE_ROW
from tilestep.formats.schemes.names import experts_of, globs, listed_modules, within
from tilestep.formats.schemes.scheme import UNQUANTIZED, Quantization, Rule, Scheme
from tilestep.formats.schemes.section import Section, or_refusal

_ALGORITHMS = {
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), Scheme("nvfp4")),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), Scheme("mxfp4")),
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token"), Scheme("fp8", group_size=WHOLE_ROW)),
    "w8a16_fp8": Scheme("fp8", group_size=WHOLE_ROW, weight_only=True),
    "fp8_block_scales": Scheme("fp8", (128, 128)),
    "fp8_pb_wo": Scheme("fp8", (128, 128), weight_only=True),
    "w8a8_sq_per_channel": Scheme("int8", group_size=WHOLE_ROW),
    "w8a16": Scheme("int8", group_size=WHOLE_ROW, weight_only=True),
    "int8_pb_wo": Scheme("int8", weight_only=True),
}
# What vLLM's names for the method imply, if the config has no quant_algo.
_BY_METHOD = {"modelopt_mxfp8": "mxfp8", "modelopt_int8": "int8_pb_wo", "modelopt_mixed": "mixed_precision"}
_NESTINGS = ("model.language_model.", "language_model.model.")


def read_modelopt(config: Section) -> Quantization:
    """In a MIXED_PRECISION checkpoint, a module that `quantized_layers` does not list is left in floats."""
    config = Section({"quant_algo": _BY_METHOD.get(config.word("quant_method"), "nvfp4")}) | config
    rules = excluded(config, UNQUANTIZED)
    if config.word("quant_algo") != "mixed_precision":
        return Quantization(or_refusal(_scheme, config), rules)
    if not config.section("quantized_layers").values:
        config.malformed("quantized_layers", "each quantised module's quant_algo, since it is MIXED_PRECISION")
    return Quantization(UNQUANTIZED, [*rules, *quantized_layers(config)])


def excluded(config: Section, scheme: Scheme) -> list[Rule]:
    """ModelOpt writes shell patterns, and its early releases wrote parts of names."""
    names = config.names("exclude_modules", "ignore")
    return [Rule(globs(names), scheme), Rule(within(names), scheme)] if names else []


def quantized_layers(config: Section) -> list[Rule]:
    """An entry is a projection, or a whole layer's experts. An expert with no entry takes that of its fellows."""
    schemes = {name: or_refusal(_scheme, entry) for name, entry in config.sections("quantized_layers").items()}
    fellows: dict[str, set[Scheme]] = {}
    for name, scheme in schemes.items():
        if experts := experts_of(name):
            fellows.setdefault(experts, set()).add(scheme)
    schemes = {experts: found.pop() for experts, found in fellows.items() if len(found) == 1} | schemes
    # transformers has nested a multimodal model's layers in both orders, and ModelOpt may record either.
    for one, other in (_NESTINGS, _NESTINGS[::-1]):
        schemes = {other + n.removeprefix(one): s for n, s in schemes.items() if n.startswith(one)} | schemes
    return listed_modules(schemes)


def _scheme(entry: Section) -> Scheme:
    if "quant_algo" not in entry:
        entry.malformed("quant_algo", "the name of an algorithm")
    if "weight_scale_encoding" in entry:
        entry.refuse("weight_scale_encoding", "scales that are stored as they are")
    scheme, size = _ALGORITHMS[entry.choice("quant_algo", *_ALGORITHMS)], entry.whole("group_size")
    if scheme.codes in ("nvfp4", "mxfp4") and size not in (None, 16 if scheme.codes == "nvfp4" else 32):
        entry.refuse("group_size", "NVFP4 in groups of 16, and MXFP4 in groups of 32")
    if scheme.block_shape and size:
        scheme = scheme._replace(block_shape=(size, size))
    elif entry.word("quant_algo") == "int8_pb_wo":
        scheme = scheme._replace(group_size=entry.group_size("group_size"))
    groups = entry.sections("config_groups").values()
    if scheme.codes in ("int8", "fp8") and groups and not any("input_activations" in group for group in groups):
        return scheme._replace(weight_only=True)
    return scheme
