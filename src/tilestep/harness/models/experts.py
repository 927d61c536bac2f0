"""A config's routed experts."""

from dataclasses import dataclass

from tilestep.harness.models.config import Config
from tilestep.harness.models.mixers import layer_count
from tilestep.moe.activations import ACTIVATIONS
from tilestep.moe.router.router import MAX_TOP_K
from tilestep.moe.weights import MAX_EXPERTS, MAX_FEATURES

_COUNT = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_act", "hidden_activation")
_SIZE = "moe_intermediate_size"
_FIRST_SPARSE = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
# Families, by the start of `model_type`. Elsewhere a missing key is an error, since a guess would be a wrong total.
_SIZED_AS_DENSE = (
    "mixtral",
    "olmoe",
    "flex_olmo",
    "granitemoe",
    "phimoe",
    "minimax",
    "jamba",
    "cohere2_moe",
    "gpt_oss",
)
_SPARSE_BY_DEFAULT = (*_SIZED_AS_DENSE, "qwen", "solar_open", "deepseek_v4", "kolibri", "lara", "zaya")
_OF_ANOTHER_KIND = ("llama4", "aria", "jetmoe", "dbrx", "minimax_m3", "ergo", "inkling2")
# By transformers' names.
_ACTIVATIONS = {
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    **{a: a for a in ACTIVATIONS},
}


@dataclass(frozen=True)
class ExpertSizes:
    layers: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: str = "silu"
    gated: bool = True


def has_experts(config: Config) -> bool:
    return config.has(*_COUNT, *_TOP_K, _SIZE) and config.values.get("is_moe") is not False


def read_experts(config: Config) -> tuple[ExpertSizes | None, str]:
    """The experts, if there are any that we serve, and what was left out."""
    family = config.family
    if not has_experts(config):
        return None, ""
    if (experts := config.number(*_COUNT, least=0, most=MAX_EXPERTS)) <= 1:
        return None, ""
    if family.startswith(_OF_ANOTHER_KIND):
        return None, f"the experts, since those of {family} are of a kind that we do not know"
    activation = str(next(filter(None, map(config.values.get, _ACTIVATION_KEYS)), "silu")).lower()
    if activation not in _ACTIVATIONS:
        return None, f"the experts, since we do not have their activation, {activation!r}"
    activation = "swigluoai" if family == "gpt_oss" else _ACTIVATIONS[activation]
    sizes = (_SIZE, "intermediate_size") if family.startswith(_SIZED_AS_DENSE) else (_SIZE,)
    widths = ("moe_latent_size",) if config.has("moe_latent_size") else ("hidden_size",)
    hidden, intermediate = (config.number(*keys, most=MAX_FEATURES - 1) for keys in (widths, sizes))
    top_k, layers = config.number(*_TOP_K, most=min(experts, MAX_TOP_K)), len(sparse_layers(config))
    found = ExpertSizes(layers, hidden, intermediate, experts, top_k, activation, family != "nemotron_h")
    return found if layers else None, ""


def sparse_layers(config: Config) -> list[int]:
    """The numbers of the layers that have experts."""
    count = layer_count(config)
    if config.has("mlp_layer_types"):
        return [layer for layer, kind in enumerate(config.per_layer(count, "mlp_layer_types")) if kind != "dense"]
    if isinstance(config.values.get("moe_layer_freq"), list):
        return [layer for layer, sparse in enumerate(config.per_layer(count, "moe_layer_freq")) if sparse]
    if config.family == "nemotron_h":
        kinds = config.per_layer(count, "layers_block_type", "hybrid_override_pattern")
        return [layer for layer, kind in enumerate(kinds) if kind in ("E", "moe")]
    if config.family == "jamba":
        return list(range(config.number("expert_layer_offset", least=0), count, config.number("expert_layer_period")))
    if not config.has(*_FIRST_SPARSE, "mlp_only_layers") and not config.family.startswith(_SPARSE_BY_DEFAULT):
        config.missing(*_FIRST_SPARSE[:2], "mlp_layer_types")
    first, dense = config.number(*_FIRST_SPARSE, default=0, least=0), config.indices("mlp_only_layers")
    last = config.number("moe_layer_end_index", default=-1, least=-1)
    every = config.number("moe_layer_freq", default=1)
    step = config.number("decoder_sparse_step", "moe_layer_interval", default=1)
    layers = range(first, count if last < 0 else min(last + 1, count))
    return [layer for layer in layers if layer not in dense and layer % every == 0 and (layer + 1) % step == 0]
