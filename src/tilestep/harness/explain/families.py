"""How vLLM builds each model family, as far as the plugin's choices depend on that."""

from typing import NamedTuple

from tilestep.harness.models.config import Config


class Family(NamedTuple):
    has_router: bool = False  # vLLM's MoE layer holds the router, so we can serve the whole block.
    shared_expert: str = ""  # Its module, beside the routed experts.
    delta_inputs: tuple[str, ...] = ()  # A delta-rule layer's input projections, if we serve its decoder layers.
    is_compiled: bool = True  # Whether torch.compile traces its decoder layers on an NVIDIA GPU.
    packs_fp8_scales: bool = True  # On Blackwell, DeepGEMM then takes its FP8 projections.
    has_plain_drafter: bool = False  # Its MTP drafter has vLLM's own logits processor.
    # It has hyper-connections, so we serve only its mixers' projections. On one rank its shared expert lies apart.
    is_qwen4: bool = False


_QWEN = Family(has_router=True, shared_expert="shared_expert", has_plain_drafter=True)
_DEEPSEEK = Family(has_router=True, shared_expert="shared_experts")
_QWEN3_5 = _QWEN._replace(delta_inputs=("in_proj_qkv", "in_proj_b"), is_compiled=False, packs_fp8_scales=False)
# By `model_type`. A test builds each of these in vLLM.
FAMILIES = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_5),
    "qwen4_exp_text": _QWEN3_5._replace(is_qwen4=True),
    "qwen3_next": _QWEN._replace(delta_inputs=("in_proj_qkvz", "in_proj_ba")),
    **dict.fromkeys(("qwen3_moe", "olmoe"), Family(has_router=True)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _DEEPSEEK),
    **dict.fromkeys(("granitemoe", "granitemoehybrid", "mixtral", "gpt_oss", "nemotron_h"), Family()),
}
# The starts of the architectures that lie under `vllm.models`, and that are not among the plugin's `PLAIN_MODELS`.
_WITH_OWN_KERNELS = (
    "Beam", "DeepseekV41", "Dots3Note", "Ergo", "Flint", "Glm5Next", "HYV4", "Inkling", "KimiK3", "KimiLinear",
    "MiniMaxM3", "MistralLarge4", "MuseSpark", "Nemotron4", "Step5", "Zaya",
)  # fmt: skip


def family_of(config: Config) -> Family | None:
    name = config.family.replace("qwen4_moe", "qwen4_exp")  # vLLM reads the one as the other.
    return FAMILIES.get(name) or FAMILIES.get(f"{name}_text")


def has_own_kernels(architecture: str) -> bool:
    return architecture.startswith(_WITH_OWN_KERNELS)
