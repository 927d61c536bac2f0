"""compressed-tensors' configs, whose groups each give a scheme to the modules that they target."""

import re

from tilestep.formats.int4 import WHOLE_ROW
from tilestep.formats.schemes.names import Matcher, experts_of
from tilestep.formats.schemes.scheme import UNQUANTIZED, Quantization, Rule, Scheme
from tilestep.formats.schemes.section import Section, or_refusal

# A group may be just a list of targets, under the name of one of the library's presets.
_PRESETS = {
    "UNQUANTIZED": UNQUANTIZED,
    **dict.fromkeys(("W4A16", "W4A8", "W4AFP8"), Scheme("int4", group_size=128, symmetric=True)),
    "W4A16_ASYM": Scheme("int4", group_size=128, symmetric=False),
    **dict.fromkeys(("W8A8", "INT8"), Scheme("int8", group_size=WHOLE_ROW)),
    "W8A16": Scheme("int8", weight_only=True),
    **dict.fromkeys(("FP8", "FP8_DYNAMIC"), Scheme("fp8", group_size=WHOLE_ROW)),
    "FP8_BLOCK": Scheme("fp8", (128, 128)),
    **dict.fromkeys(("NVFP4", "NVFP4A16"), Scheme("nvfp4")),
    **dict.fromkeys(("MXFP4", "MXFP4A16", "MXFP4XFP8"), Scheme("mxfp4")),
}
_SERVED = "int4, symmetric int8, FP8 by tensor, channel or block, MXFP4 and NVFP4"
_CLASS_OF_EXPERTS = re.compile(r"[A-Z]\w*Experts|FusedMoE")


def read_compressed_tensors(config: Section) -> Quantization:
    """As in the library, `ignore` comes first, then exact names, then patterns in alphabetical order, then classes.

    Engines hold a layer's experts in one module, so last come the targets that name it or its stacked tensors.
    """
    config.section("sparsity_config").choice("format", "dense")
    targets = _schemes_by_target(config)
    if not targets:
        return Quantization(UNQUANTIZED if "kv_cache_scheme" in config else Scheme())
    rules = [Rule(_matcher(config, "ignore", config.names("ignore")), UNQUANTIZED)]
    exact: dict[Scheme, list[str]] = {}
    for target, scheme in targets.items():
        if not target.startswith("re:") and target not in ("Linear", "Module"):
            exact.setdefault(scheme, []).append(target)
    rules += [Rule(_matcher(config, "targets", names), scheme) for scheme, names in exact.items()]
    rules += [Rule(_matcher(config, "targets", [t]), targets[t]) for t in sorted(targets) if t.startswith("re:")]
    of_experts = [Rule(experts_of, targets[t], by_name=False) for t in targets if _CLASS_OF_EXPERTS.fullmatch(t)]
    every = targets.get("Linear") or targets.get("Module")
    renamed = [_by_other_names(rule, only_stacked=every is not None) for rule in rules]
    return Quantization(every or UNQUANTIZED, [*rules, *renamed, *of_experts])


def _schemes_by_target(config: Section) -> dict[str, Scheme]:
    """Of two groups with the same target, the later one counts."""
    groups = config.section("config_groups")
    targets: dict[str, Scheme] = {}
    for name, value in groups.values.items():
        if isinstance(value, list):
            targets |= dict.fromkeys(groups.names(name), or_refusal(_preset, groups, name))
        else:
            group = groups.section(name)
            targets |= dict.fromkeys(group.names("targets") or ["Linear"], or_refusal(_scheme, group))
    return targets


def _preset(groups: Section, name: str) -> Scheme:
    return _PRESETS.get(name.upper()) or groups.refuse(name, _SERVED)


def _matcher(config: Section, key: str, targets: list[str]) -> Matcher:
    exact, regexes = set(targets), [config.regex(key, t.removeprefix("re:")) for t in targets if t.startswith("re:")]
    return lambda module: module in exact or any(regex.match(module) for regex in regexes)


def _by_other_names(rule: Rule, only_stacked: bool) -> Rule:
    """The rule, tried on the experts' module, and on a stacked projection's name for one expert's or the reverse."""

    def matches(module: str) -> bool:
        if not (experts := experts_of(module)):
            return False
        down = module.endswith(("down_proj", "w2"))
        if not re.match(r"\.\d+\.", module.removeprefix(experts)):
            others = ["0.down_proj", "0.w2"] if down else ["0.up_proj", "0.w3"]
        elif only_stacked:  # One expert's projection is a Linear, which has a scheme already.
            return False
        else:
            others = ["down_proj", "w2"] if down else ["gate_up_proj", "w13"]
        return any(map(rule.matches, [experts, *(f"{experts}.{other}" for other in others)]))

    return rule._replace(matches=matches)


def _scheme(group: Section) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.values:
        return UNQUANTIZED
    blocks, size = weights.sides("block_structure"), weights.group_size("group_size") or WHOLE_ROW
    strategy = weights.word("strategy", "block" if blocks else "channel" if size == WHOLE_ROW else "group")
    kind, symmetric = _kind(weights), weights.flag("symmetric", True)
    by_row, by_group = strategy in ("tensor", "channel"), strategy in ("group", "tensor_group")
    if kind == "int4" and (by_row or by_group):
        return Scheme("int4", None, WHOLE_ROW if by_row else size, symmetric)
    if kind == "float4" and by_group and size in (16, 32) and symmetric:
        return Scheme("nvfp4" if size == 16 else "mxfp4")
    served = by_row or (strategy == "block" and blocks) or (kind == "int8" and strategy == "group")
    if kind not in ("int8", "float8") or not served or not symmetric:
        group.refuse("weights", _SERVED, f"{'asymmetric ' * (not symmetric)}{kind} by {strategy}")
    blocks = blocks if strategy == "block" else None
    # We quantise activations symmetrically, for each token or each block of FP8. Where that is coarser than the
    # checkpoint's own way, we leave them as they are.
    ours = blocks[1] if blocks else WHOLE_ROW
    theirs = inputs.group_size("group_size") or WHOLE_ROW
    as_fine = inputs.flag("symmetric", True) and (theirs == WHOLE_ROW or 0 < ours <= theirs)
    quantized = inputs.values and _kind(inputs) == kind and as_fine and (by_row or kind == "float8")
    groups = WHOLE_ROW if by_row else size if by_group else None
    return Scheme("int8" if kind == "int8" else "fp8", blocks, groups, weight_only=not quantized)


def _kind(arguments: Section) -> str:
    return arguments.word("type", "int") + arguments.word("num_bits", "8")
