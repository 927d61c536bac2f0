"""A config's layers in the terms of the policy, as the plugin would describe them once vLLM had built them."""

from collections.abc import Iterator

import torch

from tilestep._core.checks import Unsupported
from tilestep.formats.base import WeightFormat
from tilestep.formats.int4 import WHOLE_ROW
from tilestep.formats.schemes import UNQUANTIZED
from tilestep.harness.explain.families import Family, family_of, has_own_kernels
from tilestep.harness.explain.flags import Flags
from tilestep.harness.explain.weights import Weights
from tilestep.harness.families.delta.cases import HeadSizes
from tilestep.harness.models.config import Config
from tilestep.harness.models.experts import ExpertSizes
from tilestep.integrations.common import layers
from tilestep.integrations.common.policy import Policy
from tilestep.integrations.vllm import reasons
from tilestep.integrations.vllm.describe import names_in_a_checkpoint
from tilestep.recurrent.gated_delta.heads import Heads

_DTYPES = {"half": torch.float16, "float16": torch.float16, "float": torch.float32, "float32": torch.float32}


class Describer:
    """Each method describes a layer on the first rank, or raises Unsupported where the plugin would."""

    def __init__(self, config: Config, policy: Policy, flags: Flags, exchanges: bool) -> None:
        self.config, self.card, self.flags, self._exchanges = config, policy.card, flags, exchanges
        self._policy, card = policy, policy.card
        self.family = family_of(config) or Family()
        self.weights = Weights(config, self.family, card)
        self._monokernel = reasons.MONOKERNEL if flags.monokernel else None
        self._is_compiled = self.family.is_compiled or card.platform != "cuda"
        # vLLM runs an fp32 checkpoint in the card's best 16-bit dtype.
        lacks_bf16 = card.target and card.target.has_ptx and int(card.target.arch) < 80
        is_fp16 = lacks_bf16 or (config.values.get("dtype") or config.values.get("torch_dtype")) == "float16"
        self._dtype = _DTYPES.get(flags.dtype, torch.float16 if is_fp16 and flags.dtype == "auto" else torch.bfloat16)

    def faults(self) -> Iterator[str]:
        """The usual reasons why vLLM itself would not start. There are others."""
        scheme, flags = self.weights.given or {}, self.flags
        if scheme.get("desc_act") is True and scheme.get("group_size") != WHOLE_ROW:
            yield "its GPTQ groups are in activation order (desc_act)"
        size = self.config.values.get("shared_expert_intermediate_size")
        blocks = self.weights.scheme_of("model.layers.0.mlp.shared_expert.down_proj").block_shape
        is_split = isinstance(size, int) and flags.tensor_parallel_size > 1 and not flags.is_sequence_parallel
        if is_split and size and blocks and size // flags.tensor_parallel_size % blocks[1]:
            yield f"{flags.tensor_parallel_size} ranks would cut the shared expert's blocks of {blocks[1]} inputs"

    def mixer(self, heads: HeadSizes) -> layers.MixerLayer:
        (k_heads, v_heads, key, value), tp = heads, self.flags.tensor_parallel_size
        k_heads, v_heads = (divided(count, tp, "heads of the delta rule") for count in (k_heads, v_heads))
        return layers.MixerLayer(
            obstacle=reasons.NOT_BF16 if self._dtype != torch.bfloat16 else self._monokernel,
            heads=Heads(
                k_heads, v_heads, key, value, 1e-6, "silu", interleaved=False, allow_negative_eigenvalues=False
            ),
            conv_width=self.config.number("linear_conv_kernel_dim"),
            has_ring=self.flags.use_replayssm,
            shares_steps=self.card.platform != "cpu",
        )

    def experts(self, sizes: ExpertSizes, modules: list[str]) -> layers.ExpertsLayer:
        flags = self.flags
        ranks = flags.tensor_parallel_size * flags.data_parallel_size * flags.prefill_context_parallel_size
        local, intermediate = -(-sizes.experts // ranks), sizes.intermediate
        if not flags.enable_expert_parallel:
            local, intermediate = sizes.experts, divided(intermediate, ranks, "rows of an expert")
        format, weight_only = self.weights.experts(modules, sizes.hidden, intermediate)
        architectures = self.config.values.get("architectures")
        has_own = isinstance(architectures, list) and any(map(has_own_kernels, map(str, architectures)))
        deployed = reasons.for_deployed_experts(
            lora=flags.enable_lora, elastic=flags.enable_elastic_ep,
            async_eplb=flags.enable_eplb and flags.eplb_config.use_async, pcp_size=flags.prefill_context_parallel_size,
            all2all_backend=flags.all2all_backend if flags.data_parallel_size > 1 else None,
            moe_backend=flags.moe_backend.lower().replace("-", "_"),
        )  # fmt: skip
        obstacles = (
            reasons.OWN_KERNELS * has_own,
            self._monokernel,
            deployed,
            reasons.for_load_format(flags.load_format),
        )
        return layers.ExpertsLayer(
            obstacle=next(filter(None, obstacles), None),
            format=format,
            dtype=self._dtype,
            hidden_size=sizes.hidden,
            intermediate_size=intermediate,
            num_experts=sizes.experts,
            num_local_experts=local,
            top_k=sizes.top_k,
            max_tokens=1,
            activation=sizes.activation,
            weight_only=weight_only,
            exchanges_tokens=bool(self._exchanges and flags.enable_expert_parallel and flags.data_parallel_size > 1),
            quantization_config=self.weights.given,
            prefixes=names_in_a_checkpoint(modules[0].rpartition(".0.")[0]),
        )

    def block(self, mlp: str) -> layers.BlockLayer:
        if not self.family.has_router:
            raise Unsupported(reasons.ROUTER_OUTSIDE)
        if self.flags.enable_eplb:
            raise Unsupported(reasons.EPLB_ROUTES)
        shared, obstacle = self._shared_format(mlp), reasons.TOKENS_EXCHANGED * (self.flags.data_parallel_size > 1)
        if shared and self._dtype == torch.float16 and self.config.values.get("routed_scaling_factor", 1) != 1:
            obstacle = reasons.FP16_SHARED_EXPERT
        block = layers.BlockLayer(obstacle=obstacle or None, shared_format=shared)
        if shared and shared.packed:
            self._policy.require(block)
            self._require_copy()
        return block

    def _require_copy(self) -> None:
        obstacle = reasons.SLEEP_MODE * self.flags.enable_sleep_mode or reasons.for_load_format(self.flags.load_format)
        self._policy.require(layers.CopiedLayer(obstacle=obstacle))

    def _shared_format(self, mlp: str) -> WeightFormat | None:
        sizes = (self.config.values.get(key, 1) for key in ("shared_expert_intermediate_size", "n_shared_experts"))
        if not (self.family.shared_expert and all(sizes)):
            return None
        is_alone = self.flags.tensor_parallel_size * self.flags.data_parallel_size == 1
        moved = layers.MovedSharedLayer(quant_method=self.weights.method or None)
        if self.family.is_qwen4 and is_alone and self._policy.refusal(moved):
            return None
        modules = [f"{mlp}.{self.family.shared_expert}.{projection}" for projection in ("down_proj", "gate_proj")]
        down, up = (self.weights.linear(module, "the shared expert") for module in modules)
        if down != up:
            raise Unsupported(reasons.TWO_SHARED_FORMATS)
        if self.weights.has_one_scale(down):
            raise Unsupported(reasons.own_layout("the shared expert"))
        return down

    def decoder(self, has_experts: bool) -> layers.DecoderLayer:
        flags, target = self.flags, self.card.target
        can_fuse = target and target.has_ptx and int(target.arch) // 10 in (9, 10) and not flags.enforce_eager
        obstacles = {
            reasons.LORA: flags.enable_lora,
            reasons.FUSED_ALL_REDUCE: self._is_compiled and flags.tensor_parallel_size > 1 and can_fuse,
            reasons.MONOKERNEL: flags.monokernel,
            reasons.TOKENS_SHARED_OUT: flags.is_sequence_parallel and has_experts,
        }
        return layers.DecoderLayer(
            obstacle=next(filter(obstacles.get, obstacles), None),
            has_experts=has_experts,
            tensor_parallel_size=flags.tensor_parallel_size,
            is_compiled=self._is_compiled,
        )

    def require_projections(self, modules: list[str]) -> WeightFormat:
        """Return the first one's format. The projections of one input are served together or not at all."""
        formats = [self.weights.linear(module, "a projection") for module in modules]
        if any(format.name == "fp8" for format in formats) and self._is_compiled and not self.flags.enforce_eager:
            raise Unsupported(reasons.COMPILED_QUANTISER)
        if any(format.packed for format in formats):
            self._require_copy()
        return formats[0]

    def draft_head(self) -> layers.DraftHeadLayer:
        speculation = self.flags.speculative_config
        names_the_head = any(rule.by_name and rule.matches("lm_head") for rule in self.weights.quantization.rules)
        obstacles = {
            reasons.OTHER_DRAFTER: not self.family.has_plain_drafter,
            reasons.SAMPLED_DRAFTS: speculation and speculation.draft_sample_method != "greedy",
            reasons.OTHER_HEAD: self.weights.method.startswith("modelopt")
            or (names_the_head and self.weights.scheme_of("lm_head") != UNQUANTIZED),
            reasons.SPLIT_HEAD: self.flags.tensor_parallel_size > 1,
        }
        obstacle = next(filter(obstacles.get, obstacles), None)
        hidden_size, copy = self.config.number("hidden_size"), speculation and speculation.draft_lm_head_quantization
        return layers.DraftHeadLayer(obstacle=obstacle, hidden_size=hidden_size, has_4_bit_copy=copy == "nvfp4")


def divided(size: int, ranks: int, what: str, engine: str = "vLLM") -> int:
    if size % ranks:
        raise ValueError(f"the {size} {what} do not divide among {ranks} ranks, so {engine} would not start")
    return size // ranks
