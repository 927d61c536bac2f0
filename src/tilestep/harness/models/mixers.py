"""A config's conv and attention layers."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tilestep.harness.families.delta.cases import HeadSizes
from tilestep.harness.models.config import Config
from tilestep.recurrent.conv.arguments import MAX_WIDTH
from tilestep.recurrent.gated_delta.heads import MAX_HEAD_DIM

_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
_CONV_KINDS = ("linear_attention", "mamba", "conv", "M")
_NO_MIXER = ("mlp", "moe", "-", "E")
_QWEN_HYBRIDS = ("qwen3_next", "qwen3_5", "qwen4")
_KIMI = "linear_attn_config"


@dataclass(frozen=True)
class ConvSizes:
    layers: int
    dim: int
    width: int


@dataclass(frozen=True)
class Mixers:
    convs: ConvSizes | None
    attends: bool  # Whether any layer has a KV cache, and so needs slots.
    left_out: str = ""
    heads: HeadSizes | None = None  # If the convs feed a gated delta rule that we serve.


def layer_count(config: Config) -> int:
    if not config.has("num_hidden_layers") and isinstance(kinds := config.values.get("layers_block_type"), list):
        return len(kinds)
    return config.number("num_hidden_layers", "num_layers", "n_layer", "n_layers", most=4096)


def read_mixers(config: Config) -> Mixers:
    family, count = config.family, layer_count(config)
    sizes = next((sizes for prefixes, sizes in _FAMILIES if family.startswith(prefixes)), None)
    if sizes is None:
        unknown = _mentions_a_conv(config.values)
        return Mixers(None, True, f"the conv, since we cannot size that of {family}" if unknown else "")
    dim, width = sizes(config)
    convs, attends = _placement(config, count)
    if width > MAX_WIDTH:
        return Mixers(None, attends, f"the conv, since it is {width} wide and ours go up to {MAX_WIDTH}")
    if not convs:
        return Mixers(None, attends)
    heads = _heads(config) if sizes is _gated_delta else None
    if heads and (heads[1] % heads[0] or max(heads[2:]) > MAX_HEAD_DIM):
        return Mixers(ConvSizes(convs, dim, width), attends, "the delta rule, since we do not take such heads")
    return Mixers(ConvSizes(convs, dim, width), attends, heads=heads)


def delta_layers(config: Config) -> set[int]:
    """The numbers of the layers that have Qwen's delta rule."""
    count = layer_count(config)
    if not config.family.startswith(_QWEN_HYBRIDS):
        return set()
    if config.has(*_LISTS):
        return {number for number, kind in enumerate(config.per_layer(count, *_LISTS)) if kind in _CONV_KINDS}
    return {number for number in range(count) if (number + 1) % config.number("full_attention_interval", default=4)}


def cached_layers(config: Config) -> int:
    """How many mixers keep a KV cache or a state. A layer of Falcon-H1 has one of each."""
    count = layer_count(config)
    if config.family == "nemotron_h":
        return sum(kind not in _NO_MIXER for kind in config.per_layer(count, *_LISTS))
    if config.family.startswith("qwen4"):
        return count + (count - len(delta_layers(config))) * indexer_caches(config)
    return count * (2 if config.family == "falcon_h1" else 1)


def indexer_caches(config: Config) -> int:
    """How many caches an attention layer has beside its own. Qwen4's indexer keeps raw keys and compressed ones."""
    return 2 * (config.family.startswith("qwen4") and config.has("indexer_n_heads"))


def _heads(config: Config) -> HeadSizes:
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    k_heads, v_heads, key, value = (config.number(f"linear_{key}") for key in keys)
    return k_heads, v_heads, key, value


def _mentions_a_conv(values: object) -> bool:
    """Return whether a key at any depth names a conv. A quantised model's "modules_to_not_convert" does not count."""
    return isinstance(values, dict) and any(
        value is not None and (bool(re.search("conv(?!er)", key)) or _mentions_a_conv(value))
        for key, value in values.items()
    )


def _placement(config: Config, count: int) -> tuple[int, bool]:
    """How many layers have a conv, and whether any has attention."""
    family = config.family
    if family in ("mamba", "mamba2", "falcon_mamba", "falcon_h1"):
        return count, family == "falcon_h1"
    if config.has(*_LISTS):
        kinds = config.per_layer(count, *_LISTS)
        others = [kind for kind in kinds if kind not in _CONV_KINDS]
        return count - len(others), any(kind not in _NO_MIXER for kind in others)
    if family.startswith("qwen"):
        attention = count - len(delta_layers(config))
    elif config.has(_KIMI):
        attention = count - len(config.section(_KIMI).indices("kda_layers") or config.missing("layer_types"))
    elif family == "jamba":
        attention = len(range(config.number("attn_layer_offset", least=0), count, config.number("attn_layer_period")))
    elif key := next((key for key in ("full_attn_idxs", "attn_layer_indices") if key in config.values), None):
        listed = config.indices(key) if config.has(key) or family == "bamba" else set(range(count))
        attention = len(listed & set(range(count)))
    else:
        config.missing("layer_types", "full_attn_idxs", "attn_layer_indices", "hybrid_override_pattern")
    return count - attention, attention > 0


# Each of these gives a conv's channels and width.


def _gated_delta(config: Config) -> tuple[int, int]:
    k_heads, v_heads, key, value = _heads(config)
    return 2 * k_heads * key + v_heads * value, config.number("linear_conv_kernel_dim")


def _kimi_delta(config: Config) -> tuple[int, int]:
    """Size Kimi's conv, whose q, k and v are equally wide. Published configs nest the sizes; transformers' do not."""
    keys = ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim")
    if config.has(_KIMI):
        config, keys = config.section(_KIMI), ("num_heads", "head_dim", "short_conv_kernel_size")
    heads, size, width = map(config.number, keys)
    return 3 * heads * size, width


def _short_conv(config: Config) -> tuple[int, int]:
    return config.number("hidden_size"), config.number("conv_L_cache")


def _mamba(config: Config) -> tuple[int, int]:
    inner = config.number("expand", "mamba_expand") * config.number("hidden_size")
    return inner, config.number("conv_kernel", "mamba_d_conv")


def _mamba2(config: Config) -> tuple[int, int]:
    """Size Mamba 2's conv, through which B and C pass too."""
    if config.family == "nemotron_h":
        inner = config.number("mamba_num_heads") * config.number("mamba_head_dim")
    elif config.family == "falcon_h1":
        inner = config.number("mamba_n_heads") * config.number("mamba_d_head")
    else:
        inner, _ = _mamba(config)
    state = config.number("n_groups", "mamba_n_groups") * config.number("state_size", "mamba_d_state", "ssm_state_size")
    return inner + 2 * state, config.number("conv_kernel", "mamba_d_conv")


# By the start of `model_type`. The first match counts.
_FAMILIES: list[tuple[tuple[str, ...], Callable[[Config], tuple[int, int]]]] = [
    ((*_QWEN_HYBRIDS, "olmo_hybrid"), _gated_delta),
    (("kimi_linear", "glm5_next"), _kimi_delta),
    (("lfm",), _short_conv),
    (("mamba2", "bamba", "granitemoehybrid", "falcon_h1", "nemotron_h"), _mamba2),
    (("mamba", "falcon_mamba", "jamba"), _mamba),
]
