"""The flags of SGLang's that a part cannot follow. `tilestep explain` reads this table too."""

from typing import Any

PARTS = ("moe", "gdn", "layer")
PACKED = "4-bit"  # Not a part, but the experts of which we keep our own copy in place of SGLang's.
OTHER_DEVICE = "SGLang does not run on an NVIDIA GPU here"
OTHER_MODEL = "the layer is not one of Qwen3.5's or Qwen3-Next's"
OTHER_INT4 = "its packed experts are neither AWQ nor symmetric int4 in groups of consecutive inputs"
OWN_LAYOUT = "SGLang has its own layout of {}"

_EVERY = " ".join(PARTS)
_CHECKPOINT_LOADERS = ("auto", "dummy", "fastsafetensors", "instanttensor", "pt", "runai_streamer", "safetensors")
# Some flags, the parts that they bear on, and the values that those follow besides None, False and 0.
_RULES: list[tuple[str, str, tuple[Any, ...]]] = [
    ("enable_lora lora_paths enable_torch_compile enable_nvidia_megakernel cuda_graph_persistence", _EVERY, ()),
    ("enable_two_batch_overlap enable_single_batch_overlap enable_layernorm_sp", _EVERY, ()),
    ("enable_prefill_cp cpu_offload_gb training_free_loop rl_on_policy_target", _EVERY, ()),
    ("attn_dp_size attn_cp_size dcp_size", _EVERY, (1,)),
    ("offload_group_size", _EVERY, (-1,)),
    ("startup_weight_load_mode", _EVERY, ("serial",)),  # Otherwise the self-check would come before the weights.
    ("enable_eplb ep_num_redundant_experts elastic_ep_backend enable_waterfill enable_paged_experts", "moe", ()),
    ("kt_weight_path expert_distribution_recorder_mode enable_return_routed_experts", "moe", ()),
    ("shared_experts_tp_size enable_shared_experts_attn_tp", "moe", ()),
    ("ep_size moe_dp_size dwdp_size", "moe", (1,)),
    ("init_expert_location", "moe", ("trivial",)),
    ("moe_a2a_backend", "moe", ("none",)),
    ("moe_runner_backend", "moe", ("auto", "triton", "marlin")),
    ("load_format", PACKED, _CHECKPOINT_LOADERS),
    ("weight_cache_mode enable_memory_saver", PACKED, ("off",)),
    ("enable_linear_replayssm enable_linear_replayssm_spec enable_mamba_cache_stochastic_rounding", "gdn", ()),
    ("enable_unified_memory enable_page_major_kv_layout enable_mis", "gdn", ()),
    ("tp_size", "layer", (1,)),
]
FLAGS = {name: (parts.split(), followed) for names, parts, followed in _RULES for name in names.split()}


def of_flags(flags: Any, *parts: str) -> str | None:
    """The first flag that one of `parts` cannot follow. `flags` has each as an attribute."""
    for name, (affected, followed) in FLAGS.items():
        if set(parts).intersection(affected) and (value := getattr(flags, name)) and value not in followed:
            return f"--{name.replace('_', '-')} is {value if type(value) in (str, int) else 'set'}"
    return None
