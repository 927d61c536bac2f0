"""The reasons to leave a layer to vLLM that follow from a config and flags, which `tilestep explain` gives too."""

OWN_KERNELS = "the model's own kernels may need vLLM's MoE kernel, or its layout of the weights"
MONOKERNEL = "--monokernel is set"
LORA = "LoRA is enabled"
NOT_BF16 = "the model is not in bf16, and only then does vLLM pass the whole layer to one op"
ROUTER_OUTSIDE = "the model computes the router's logits itself"
EPLB_ROUTES = "EPLB needs vLLM's own top-k"
FP16_SHARED_EXPERT = "in fp16, the model scales its shared expert down"
TWO_SHARED_FORMATS = "the shared expert's projections have two formats"
TOKENS_EXCHANGED = "the ranks exchange their tokens"
FUSED_ALL_REDUCE = "torch.compile fuses its norms with the sums over the ranks"
TOKENS_SHARED_OUT = "the ranks share out its tokens"
COMPILED_QUANTISER = "a projection's inputs are quantised by code that torch.compile must see"
INT4_BY_CHANNEL = "vLLM loads packed weights with a scale for each channel only for its Marlin kernel"
SLEEP_MODE = "sleep mode is enabled, and vLLM may not restore our copy of a 4-bit layer when it wakes"
OFFLOADED = "weights are offloaded, and our copy of a 4-bit layer would stay on the card"
OTHER_DRAFTER = "the drafter is no MTP layer with vLLM's own logits processor"
SAMPLED_DRAFTS = "the drafts are sampled, and only our best logit is exact"
OTHER_HEAD = "the model's head is quantised, or is not vLLM's plain one"
OTHER_RUNNER = "the engine has another model runner, or does not sample"
SPLIT_HEAD = "the head is split over several ranks"

# This lists what is known to hold a checkpoint's layout, so that a new loader is left to vLLM.
_CHECKPOINT_LOADERS = (
    "auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt", "runai_streamer",
    "safetensors",
)  # fmt: skip


def own_layout(what: str) -> str:
    return f"vLLM has its own layout of {what}"


def asymmetric_inputs(what: str) -> str:
    return f"the checkpoint gives the inputs of {what} zero points, and our int8 has none"


def for_load_format(name: str) -> str | None:
    if name in _CHECKPOINT_LOADERS:
        return None
    return f"--load-format is {name}, whose weights may be laid out for a kernel of vLLM's"


def for_deployed_experts(
    *, lora: bool, elastic: bool, async_eplb: bool, pcp_size: int, all2all_backend: str | None, moe_backend: str
) -> str | None:
    """`all2all_backend` is None where the ranks send each other no tokens."""
    if lora:
        return LORA
    if elastic:
        return "elastic expert parallelism is enabled"
    if async_eplb:
        return "EPLB is asynchronous, which has never run with our experts; --eplb-config.use_async=false serves them"
    if pcp_size > 1:
        return "prefill context parallelism is enabled"
    if all2all_backend not in (None, "allgather_reducescatter"):
        return f"the all-to-all back end is {all2all_backend}"
    return None if moe_backend in ("auto", "triton") else f"--moe-backend is {moe_backend}"
