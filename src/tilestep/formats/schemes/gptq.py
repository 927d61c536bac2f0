"""The configs of GPTQ and AWQ, and of AutoRound, which writes their layouts."""

import re

from tilestep.formats.schemes.names import ends_with, experts_of, listed_modules, not_converted, within
from tilestep.formats.schemes.scheme import UNQUANTIZED, Quantization, Rule, Scheme
from tilestep.formats.schemes.section import Section, or_refusal


def read_gptq(config: Section) -> Quantization:
    if config.flag("is_marlin_format"):
        config.refuse("is_marlin_format", "GPTQ's own layout")
    return _with_overrides(config, config.choice(config.spelling("checkpoint_format", "format"), "gptq", "gptq_v2"))


def read_awq(config: Section) -> Quantization:
    config.choice(config.spelling("version", "format", "checkpoint_format"), "gemm")
    if config.word("backend") == "llm-awq":
        config.refuse("backend", "AWQ's gemm layout")
    return _with_overrides(config, "awq")


def read_either(config: Section) -> Quantization:
    """vLLM's moe_wna16 stands for both. Only AWQ has the key zero_point."""
    return read_awq(config) if "zero_point" in config else read_gptq(config)


def _with_overrides(config: Section, packing: str) -> Quantization:
    """GPTQModel tries the "-:" patterns of `dynamic` first. Of the others, only the first that matches counts."""
    rules = [*not_converted(config), *_outside(config.names("modules_in_block_to_quantize"))]
    for key, override in sorted(config.sections("dynamic").items(), key=lambda item: not item[0].startswith("-:")):
        scheme = UNQUANTIZED if key.startswith("-:") else or_refusal(_integers, config | override, packing)
        rules.append(Rule(config.regex("dynamic", re.sub("^[+-]:", "", key)).match, scheme))
    return Quantization(or_refusal(_integers, config, packing), rules)


def _outside(quantized: list[str]) -> list[Rule]:
    """The modules that are not on the list. Experts count as a whole, and a list that names none does not bind them."""
    experts = [name for name in map(experts_of, quantized) if name]
    listed = within([*quantized, *experts])
    rule = Rule(lambda module: not listed(module) and (experts or not experts_of(module)), UNQUANTIZED, by_name=False)
    return [rule] if quantized else []


def _integers(config: Section, packing: str) -> Scheme:
    key, awq = config.spelling("bits", "w_bit", "wbits"), packing == "awq"
    bits = config.choice(key, "4") if awq else config.choice(key, "4", "8")
    symmetric = not config.flag("zero_point", not config.flag("sym", False)) if awq else config.flag("sym")
    if bits == "8" and symmetric is False:
        config.refuse(key, "8 bits only if they are symmetric")
    size = config.group_size(config.spelling("group_size", "q_group_size"))
    return Scheme(f"int{bits}", None, size, symmetric, weight_only=bits == "8", packing=packing)


def read_auto_round(config: Section) -> Quantization:
    """An entry of `extra_config` is a module's name or a regular expression, and holds what differs for it."""
    extra = {name: or_refusal(_auto_round, config | own) for name, own in config.sections("extra_config").items()}
    rules, usual = listed_modules(extra), or_refusal(_auto_round, config)
    endings: dict[Scheme, list[str]] = {}
    for name, scheme in extra.items():
        if re.fullmatch(r"[\w.]+", name):
            endings.setdefault(scheme, []).append(name)
        else:
            rules.append(Rule(config.regex("extra_config", name).search, scheme))
    rules += [Rule(ends_with(names), scheme) for scheme, names in endings.items()]
    names = config.names(config.spelling("block_name_to_quantize", "to_quant_block_names"))
    if blocks := tuple(block.strip() for name in names for block in name.split(",")):
        return Quantization(UNQUANTIZED, [*rules, Rule(lambda module: module.startswith(blocks), usual)])
    return Quantization(usual, rules)


def _auto_round(config: Section) -> Scheme:
    kind, bits = config.word("data_type", "int"), config.whole("bits") or 4
    if bits >= 16:
        return UNQUANTIZED
    if bits == 4 and kind.startswith(("mx_fp", "nv_fp")):
        return Scheme("mxfp4" if kind.startswith("mx") else "nvfp4")
    if bits == 8 and kind in ("fp", "fp8", "float8_e4m3fn"):
        blocks = config.sides("group_size") if isinstance(config.values.get("group_size"), list | tuple) else None
        return Scheme("fp8", blocks, weight_only=config.whole("act_bits") != 8)
    if kind != "int":
        config.refuse("data_type", "int, MXFP4, NVFP4 and FP8", f"{kind} in {bits} bits")
    # Early releases gave the layout as the back end. AutoRound's own layout is GPTQ's with its zero points as they are.
    backend = config.word("backend")
    layout = config.word("packing_format", backend if re.search("auto_round|awq", backend) else "gptq")
    if not re.fullmatch(r"auto_round|.*(gptq|awq|exllama|triton|marlin).*", layout):
        config.refuse("packing_format", "integers in GPTQ's or AWQ's layout")
    packing = "awq" if "awq" in layout else "gptq" if re.search("gptq(?!model)", layout) else "gptq_v2"
    return _integers(config, packing)
