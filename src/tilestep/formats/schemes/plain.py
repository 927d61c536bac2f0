"""The configs that give one scheme to every module but those they leave out, and perhaps another to the experts."""

from tilestep.formats.int4 import WHOLE_ROW
from tilestep.formats.schemes import modelopt
from tilestep.formats.schemes.names import Matcher, ends_with, experts_of, globs, not_converted
from tilestep.formats.schemes.scheme import UNQUANTIZED, Quantization, Rule, Scheme
from tilestep.formats.schemes.section import Section, or_refusal


def read_fp8(config: Section) -> Quantization:
    """DeepSeek's experts may be MXFP4. ModelOpt turns those that it does not `ignore` into NVFP4."""
    usual, rules = or_refusal(_fp8, config), not_converted(config)
    experts = or_refusal(_experts, config, usual)
    if "moe_quant_algo" in config or "quantized_layers" in config:
        kept = modelopt.excluded(config, experts)
        rules += [rule._replace(matches=_among_experts(rule)) for rule in kept] + modelopt.quantized_layers(config)
        if "moe_quant_algo" in config:
            experts = or_refusal(_converted_experts, config)
    return Quantization(usual, [*rules, Rule(experts_of, experts, by_name=False)])


def _among_experts(rule: Rule) -> Matcher:
    return lambda module: experts_of(module) and rule.matches(module)


def _fp8(config: Section) -> Scheme:
    if config.word("quant_method") == "mxfp8":
        config.refuse("quant_method", "only the NVFP4 experts of such a checkpoint")
    if config.word("quant_algo") == "mxfp8":
        config.refuse("quant_algo", "only the NVFP4 experts of such a checkpoint")
    config.choice("fmt", "e4m3", "float8_e4m3fn")
    if "weight_scale_semantics" in config:  # GPTQModel's FP8 divides by a scale of the same name.
        config.refuse("weight_scale_semantics", "scales that multiply the codes")
    weight_only = config.word("activation_scheme", "dynamic") not in ("dynamic", "static")
    return Scheme("fp8", config.sides("weight_block_size"), weight_only=weight_only)


def _experts(config: Section, usual: Scheme) -> Scheme:
    key = config.spelling("store_dtype", "expert_dtype")
    if key not in config and config.word("quant_method") != "deepseek_v4_fp8":
        return usual._replace(may_be_mxfp4=not usual.refusal)
    if key not in config:
        return Scheme("mxfp4")
    return usual if config.choice(key, "fp8", "fp4", "mxfp4") == "fp8" else Scheme("mxfp4")


def _converted_experts(config: Section) -> Scheme:
    return Scheme(config.choice("moe_quant_algo", "nvfp4", "w4a16_nvfp4", "mxfp4").removeprefix("w4a16_"))


def read_w4afp8(config: Section) -> Quantization:
    """The experts are int4, and everything else is FP8 in blocks."""
    experts = Scheme("int4", None, config.group_size("group_size") or 128, symmetric=True)
    usual = Scheme("fp8", config.sides("weight_block_size") or (128, 128))
    return Quantization(usual, [*not_converted(config), Rule(experts_of, experts, by_name=False)])


def read_fbgemm_fp8(config: Section) -> Quantization:
    return Quantization(Scheme("fp8", group_size=WHOLE_ROW), not_converted(config))


def read_mxfp4(config: Section) -> Quantization:
    return Quantization(Scheme("mxfp4"), not_converted(config))


def read_bitsandbytes(config: Section) -> Quantization:
    """LLM.int8() keeps outlier activations in 16 bits, so we keep them all."""
    if not config.flag(config.spelling("load_in_8bit", "_load_in_8bit"), config.word("quant_method").endswith("8bit")):
        config.refuse("quant_method", "it only with load_in_8bit")
    skipped = Section({"modules_to_not_convert": config.names("llm_int8_skip_modules")})
    return Quantization(Scheme("int8", group_size=WHOLE_ROW, weight_only=True), not_converted(skipped, _at_either_end))


def _at_either_end(names: list[str]) -> Matcher:
    """transformers 5 quantises a module whose name has an entry only in its middle. Floats load whatever we say."""
    first, last = globs(name.strip(".") for name in names), ends_with(names)
    return lambda module: first(module) or last(module)


def read_online(config: Section) -> Quantization:
    """The checkpoint holds floats, which an engine quantises as it loads them."""
    return Quantization(UNQUANTIZED)
