"""One rank of a tensor-parallel model, as the config of a smaller model that one card can serve.

It has that rank's heads, its columns of every MLP and its rows of the head. It has none of the sums over the ranks.
"""

from typing import Any

from tilestep.harness.models.config import Config

_HEADS = ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
_WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
# The plugin's parts that serve a model whose ranks sum their results. The others would flatter us.
SHARDED_PARTS = "conv,slots,moe,gdn,layer,rope,attention"
_VOCABULARY_UNIT = 64  # Engines pad the vocabulary to a multiple of this.


def one_rank(config: Config, ranks: int) -> dict[str, Any]:
    """The keys whose values differ on one of `ranks` ranks."""
    if not config.family.startswith("qwen"):
        raise ValueError(f"--rank-of knows how Qwen's models are split, and {config.source} is a {config.family}")
    heads = config.number("num_attention_heads")
    sizes = {key: _share(config, key, ranks) for key in (*_HEADS, *_WIDTHS) if config.has(key)}
    kv_heads = config.number("num_key_value_heads", default=heads)
    if max(kv_heads, ranks) % min(kv_heads, ranks):
        raise ValueError(
            f"--rank-of is {ranks}, and {config.source} has {kv_heads} KV heads; one must divide the other"
        )
    vocabulary = max(config.number("vocab_size") // ranks // _VOCABULARY_UNIT, 1) * _VOCABULARY_UNIT
    tokens = {key: None for key in ("bos_token_id", "eos_token_id", "pad_token_id") if config.has(key)}
    return {
        **sizes,
        **tokens,  # They may lie beyond this rank's vocabulary.
        "head_dim": config.number("head_dim", default=config.number("hidden_size") // heads),
        "num_key_value_heads": max(kv_heads // ranks, 1),  # Ranks repeat the KV heads if there are too few.
        "vocab_size": vocabulary,
    }


def _share(config: Config, key: str, ranks: int) -> int:
    if (size := config.number(key, least=0)) % ranks:
        raise ValueError(f'--rank-of is {ranks}, which does not divide the "{key}" of {config.source}, {size}')
    return size // ranks
