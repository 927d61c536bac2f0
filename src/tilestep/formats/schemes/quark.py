"""Quark's configs, which have a global scheme and others for the modules that match shell patterns."""

import fnmatch
import re
from collections.abc import Mapping

from tilestep.formats.int4 import WHOLE_ROW
from tilestep.formats.schemes.names import globs
from tilestep.formats.schemes.scheme import UNQUANTIZED, Quantization, Rule, Scheme
from tilestep.formats.schemes.section import Section, or_refusal

_SERVED = "int4 by group, int8 by tensor or channel, FP8 by tensor, channel or block, MXFP4 and NVFP4"


def read_quark(config: Section) -> Quantization:
    """`exclude` comes first, then `layer_quant_config`, then the scheme for every Linear.

    In `layer_quant_config` a module's own name beats any pattern, and a pattern must match the whole name.
    """
    export, names = config.section("export"), config.names("exclude")
    export.choice("weight_format", "real_quantized")
    _require_no_online_rotation(config)
    packing = "quark_" + export.choice("pack_method", "reorder", "order")
    rules = [Rule(globs(names), UNQUANTIZED)]
    rules += [Rule(config.regex("exclude", name[3:]).match, UNQUANTIZED) for name in names if name.startswith("re:")]
    own = {name: or_refusal(_scheme, layer, packing) for name, layer in config.sections("layer_quant_config").items()}
    for scheme in dict.fromkeys(own.values()):
        rules.append(Rule({name for name in own if own[name] == scheme}.__contains__, scheme))
    rules += [Rule(re.compile(fnmatch.translate(name)).match, own[name]) for name in own if re.search(r"[*?\[]", name)]
    usual = config.sections("layer_type_quant_config").get("Linear") or config.section("global_quant_config")
    return Quantization(or_refusal(_scheme, usual, packing), rules)


def _require_no_online_rotation(config: Section) -> None:
    algorithms = config.values.get("algo_config")
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if isinstance(algorithm, Mapping) and (algorithm.get("online_r1_rotation") or algorithm.get("r4")):
            config.refuse("algo_config", "checkpoints whose activations need no rotation")


def _scheme(layer: Section, packing: str) -> Scheme:
    if "weight" not in layer:
        return UNQUANTIZED
    if isinstance(stages := layer.values["weight"], list):  # The second stage quantises the first one's scales.
        keys = ("dtype", "qscheme")
        found = [stage.get(key) for stage in stages if isinstance(stage, Mapping) for key in keys]
        if found != ["fp4", "per_group", "fp8_e4m3", "per_tensor"] or stages[0].get("group_size") != 16:
            layer.refuse("weight", _SERVED, " ".join(map(str, found)))
        return Scheme("nvfp4")
    weight = layer.section("weight")
    kind, spread = weight.word("dtype"), weight.word("qscheme")
    size = weight.group_size("group_size") if spread == "per_group" else None
    if kind in ("int4", "uint4") and size:
        return Scheme(
            "int4", None, size, kind == "int4" and weight.flag("symmetric", True), packing=f"{packing}_{kind}"
        )
    if kind == "fp4" and size == 32 and weight.word("scale_format", "e8m0") == "e8m0":
        return Scheme("mxfp4")
    by_row = spread == "per_tensor" or (spread == "per_channel" and weight.whole("ch_axis") in (None, 0))
    blocks = weight.sides("block_size") if (kind, spread) == ("fp8_e4m3", "per_block") else None
    if kind not in ("int8", "fp8_e4m3") or not (by_row or blocks):
        layer.refuse("weight", _SERVED, f"{kind} {spread}")
    if kind == "int8" and not weight.flag("symmetric", True):
        weight.refuse("symmetric", "8 bits only if they are symmetric")
    inputs = Section({}) if isinstance(layer.values.get("input_tensors"), list) else layer.section("input_tensors")
    # We quantise activations only where our way, which is symmetric, is at least as fine as the checkpoint's.
    theirs = inputs.group_size("group_size") if inputs.word("qscheme") == "per_group" else None
    as_fine = (kind != "int8" or inputs.flag("symmetric", True)) and (not theirs or (blocks and blocks[1] <= theirs))
    weight_only = not (inputs.word("dtype") == kind and as_fine)
    return Scheme(kind.removesuffix("_e4m3"), blocks, WHOLE_ROW if by_row else None, weight_only=weight_only)
