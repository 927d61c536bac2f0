"""A config's routed experts."""

from dataclasses import dataclass

from tilestep.harness.models.config import Config
from tilestep.harness.models.mixers import layer_count
from tilestep.moe.arguments import MAX_TOP_K
from tilestep.moe.weights import MAX_EXPERTS, MAX_FEATURES

_COUNT = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")
_SIZE = "moe_intermediate_size"
_FIRST_SPARSE = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
# Families, by the start of `model_type`. Elsewhere a missing key is an error, since a guess would be a wrong total.
_SIZED_AS_DENSE = ("mixtral", "olmoe", "flex_olmo", "granitemoe", "phimoe", "minimax", "jamba", "cohere2_moe")
_SPARSE_BY_DEFAULT = (*_SIZED_AS_DENSE, "qwen", "solar_open", "deepseek_v4", "kolibri", "lara", "zaya")
_OF_ANOTHER_KIND = ("gpt_oss", "nemotron_h", "llama4", "aria", "jetmoe", "dbrx", "minimax_m3", "ergo", "inkling2")


@dataclass(frozen=True)
class ExpertSizes:
    layers: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int


def read_experts(config: Config) -> tuple[ExpertSizes | None, str]:
    """The experts, if there are any that we serve, and what was left out."""
    family = config.family
    if not config.has(*_COUNT, *_TOP_K, _SIZE) or config.values.get("is_moe") is False:
        return None, ""
    if (experts := config.number(*_COUNT, least=0, most=MAX_EXPERTS)) <= 1:
        return None, ""
    activation = config.values.get("hidden_act") or config.values.get("hidden_activation") or "silu"
    if family.startswith(_OF_ANOTHER_KIND):
        return None, f"the experts, since those of {family} are not plain SwiGLU in our layout"
    if activation not in ("silu", "swish"):
        return None, f"the experts, since their activation is {activation!r} and not 'silu'"
    sizes = (_SIZE, "intermediate_size") if family.startswith(_SIZED_AS_DENSE) else (_SIZE,)
    hidden, intermediate = (config.number(*keys, most=MAX_FEATURES - 1) for keys in (("hidden_size",), sizes))
    top_k, layers = config.number(*_TOP_K, most=min(experts, MAX_TOP_K)), _sparse_layers(config)
    return ExpertSizes(layers, hidden, intermediate, experts, top_k) if layers else None, ""


def _sparse_layers(config: Config) -> int:
    count = layer_count(config)
    if config.has("mlp_layer_types"):
        return sum(kind != "dense" for kind in config.per_layer(count, "mlp_layer_types"))
    if isinstance(config.values.get("moe_layer_freq"), list):
        return sum(map(bool, config.per_layer(count, "moe_layer_freq")))
    if config.family == "jamba":
        return len(range(config.number("expert_layer_offset", least=0), count, config.number("expert_layer_period")))
    if not config.has(*_FIRST_SPARSE, "mlp_only_layers") and not config.family.startswith(_SPARSE_BY_DEFAULT):
        config.missing(*_FIRST_SPARSE[:2], "mlp_layer_types")
    first, dense = config.number(*_FIRST_SPARSE, default=0, least=0), config.indices("mlp_only_layers")
    last = config.number("moe_layer_end_index", default=-1, least=-1)
    every = config.number("moe_layer_freq", default=1)
    step = config.number("decoder_sparse_step", "moe_layer_interval", default=1)
    layers = range(first, count if last < 0 else min(last + 1, count))
    return sum(layer not in dense and layer % every == 0 and (layer + 1) % step == 0 for layer in layers)
