"""Whether we serve a layer at a token count on a card, and why not."""

from dataclasses import dataclass
from statistics import geometric_mean

import torch

from tilestep._core.checks import Unsupported, check_int
from tilestep._runtime.target import Target
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.int4 import Int4
from tilestep.formats.schemes import Scheme
from tilestep.integrations.common.checkpoint_rules import first_objection
from tilestep.integrations.common.layers import (
    AttentionLayer,
    BlockLayer,
    ConvLayer,
    CopiedLayer,
    DecoderLayer,
    DraftHeadLayer,
    ExchangeLayer,
    ExpertsLayer,
    Fp8InputsLayer,
    HeadLayer,
    Layer,
    MixerLayer,
    MovedSharedLayer,
    NormedBlockLayer,
    RopeLayer,
)
from tilestep.integrations.common.timings import Timings
from tilestep.kv.attention.arguments import MAX_HEAD_SIZE, MAX_QUERIES, MAX_SEQUENCES
from tilestep.linear.shortlist.head import check_hidden_size
from tilestep.moe.parallel.layer import MAX_CAPACITY
from tilestep.moe.router.router import MAX_TOP_K
from tilestep.moe.weights import MAX_EXPERTS, MAX_FEATURES
from tilestep.recurrent.conv.arguments import MAX_WIDTH

MAX_SCREENED_TOKENS = 32  # A larger batch would read our copy of the head twice.
MAX_SCREENED_LOGITS = 128  # Tokens times top-k. Many more rows take longer to rescore than the copy saves.
_LARGE_HEAD = 2**27  # In weights. A smaller head would save little more than our further launches cost.
MAX_REPLAYED_REQUESTS = 8  # Each batch size has graphs of its own, and a larger step hides the host's time.
# Our attention is measured as faster for heads of this size, with up to so many queries to a key head.
_ATTENDED_HEAD, _ATTENDED_QUERIES = 256, 32
_VERIFIED_HEADS = 64  # Requests times key heads. In a larger step with drafts, merging our parts takes too long.
_ATTENDED_BLOCK = 256  # A tile ends with its block, so smaller blocks could leave many tiles nearly empty.
MAX_PROJECTED_TOKENS = 64  # The engine's matmuls are faster for a larger batch.
MAX_DENSE_TOKENS = 32  # A dense model's matrices are large, and DeepGEMM overtakes us sooner.
MAX_COPIED_TOKENS = 16  # Our 4-bit projections have their long steps only up to here.
# With fewer value heads, a step with more tokens of prompts leaves cores idle, and the engine's delta rule is faster.
MANY_HEADS, MAX_FEW_HEADS_PROMPT = 32, 2048
_COPIES_SHARE = 1 / 3  # Of the memory that would be left for the cache.
_SLOW_NORMED_BLOCK = range(65, 1025)  # With so many tokens, the router's matmul takes twice as long behind our norm.
MAX_DRAFTED_TOKENS = 16  # At 32 tokens, an FP8 copy of the head is faster than our shortlist.
# The formats that we take from a working kernel of the engine's unasked. Add one once it is measured as faster.
_CPU_FORMATS, _GPU_FORMATS = ("int8",), ("float", "int8", "fp8_block")
# These are known to be faster only on Hopper, with many small experts as in Qwen3.5-35B and Qwen3-Next.
_FAST_4_BIT, _SMALL_EXPERTS, _MANY_EXPERTS = (Int4(128), FORMATS["nvfp4"]), (2048, 512, torch.bfloat16), 256
_FP8 = ("fp8", "fp8_block")
MEASURED = (("cpu", None), ("cuda", 90))  # The platforms and architectures that those choices were measured on.


@dataclass(frozen=True)
class Card:
    """The device that the engine runs on."""

    platform: str  # "cpu", "cuda", "rocm" or "npu".
    target: Target | None = None  # What our kernels would be compiled for. It is None where PyTorch does the work.
    has_fnuz_fp8: bool = False

    @property
    def is_measured(self) -> bool:
        return (self.platform, self.target.arch if self.target else None) in MEASURED


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The user's settings and the card. Its answers depend on nothing else but the layer's description or timings."""

    engine: str  # As users spell it. For "vLLM", the advice names variables that begin with TILESTEP_VLLM.
    card: Card
    backend: str | None = None
    force: bool = False  # Also serve what we have not measured as faster than the engine.
    force_w8a8: bool = False  # Also serve weight-only int8 and FP8 experts, by quantising their activations.
    # The name of the engine's setting that promises each of these two things, if it is on.
    batch_invariant: str | None = None
    strict_scheme: str | None = None
    calibrate: bool | None = None  # The user's answer to `wants_races`, if there is one.

    @property
    def wants_races(self) -> bool:
        """Whether the layers that `require` lets through must also beat the engine's own on this card."""
        return not (self.force or self.card.is_measured) if self.calibrate is None else self.calibrate

    def layer_loss(self, timings: Timings) -> str | None:
        """Why a layer that was raced must be left to the engine whole. One that cannot be shared goes by the mean."""
        ratios = [lap.ratio for lap in timings.laps]
        if (min if timings.is_divisible else geometric_mean)(ratios) <= 1:
            return None
        return f"on this card, our code takes {min(ratios):.2f} to {max(ratios):.2f} times as long as {self.engine}'s"

    def step_loss(self, timings: Timings, tokens: int, is_prefill: bool) -> str | None:
        """Why the engine must run this step of a layer that was raced, and that we keep."""
        if timings.is_divisible and timings.lap_for(tokens, is_prefill).ratio > 1:
            return f"on this card, {self.engine}'s code is faster for steps of some sizes"
        return None

    def prompt_loss(self, layer: MixerLayer, tokens: int, is_prefill: bool) -> str | None:
        """Why the engine must run this step of a delta rule that we keep."""
        has_few_heads = layer.shares_steps and layer.heads.num_v_heads < MANY_HEADS
        if has_few_heads and is_prefill and tokens > MAX_FEW_HEADS_PROMPT:
            return f"with so few heads, {self.engine}'s delta rule is faster for over {MAX_FEW_HEADS_PROMPT} tokens"
        return None

    def projects(self, layer: DecoderLayer, tokens: int) -> bool:
        """Whether a step of a layer that we keep takes our projections."""
        return (layer.has_experts or tokens <= MAX_DENSE_TOKENS) and self.refusal(layer, tokens) is None

    def attends(self, layer: AttentionLayer, requests: int, is_plain: bool, block_size: int) -> bool:
        """Whether a decode step of a layer that we keep takes our attention. In a plain one, no request has drafts."""
        gains = (is_plain or requests * layer.kv_heads <= _VERIFIED_HEADS) and block_size >= _ATTENDED_BLOCK
        return requests <= MAX_SEQUENCES and (gains or self.force)

    def refusal(self, layer: Layer, tokens: int = 1) -> str | None:
        """Why the engine must run a step of `tokens` through this layer itself. None means that we serve it."""
        try:
            self.require(layer, tokens)
        except Unsupported as reason:
            return str(reason)
        return None

    def require(self, layer: Layer, tokens: int = 1) -> None:
        """Raise Unsupported unless we serve this. Speed comes last, so that following its advice always works."""
        if layer.obstacle:
            raise Unsupported(layer.obstacle)
        match layer:
            case DecoderLayer():
                self._check_decoder(layer, tokens)
            case CopiedLayer():
                self._check_copy(tokens)
            case ExpertsLayer():
                self._check_experts_arithmetic(layer)
                self._check_experts_speed(layer)
            case BlockLayer():
                self._check_block(layer)
            case MovedSharedLayer():  # A move is a loss if the block then stays with the engine.
                self._check_block(BlockLayer())
                self._require_gain("shared expert", self._is_hopper and layer.quant_method in (None, "fp8"))
            case MixerLayer():
                self._check_mixer(layer)
            case DraftHeadLayer():
                self._check_draft_head(layer, tokens)
            case HeadLayer():
                self._check_head(layer, tokens)
            case NormedBlockLayer():
                self._require_gain("block with its norm", self._is_hopper and tokens not in _SLOW_NORMED_BLOCK)
            case Fp8InputsLayer():
                if not self._is_hopper:
                    raise Unsupported("only on Hopper does DeepGEMM take scales that are no powers of two")
            case RopeLayer():
                _keep_promise(self.batch_invariant, "our rotation rounds differently in other batch sizes")
                self._require_gain("rotation", self._is_hopper)
            case AttentionLayer():
                self._check_attention(layer)
            case ConvLayer():
                _keep_promise(self.batch_invariant, "our conv may round differently in other batches")
            case ExchangeLayer() if layer.graph_tokens > MAX_CAPACITY:
                raise Unsupported(f"graphs of over {MAX_CAPACITY} tokens are captured")

    def _check_decoder(self, layer: DecoderLayer, tokens: int) -> None:
        _keep_promise(self.batch_invariant or self.strict_scheme, "we do not quantise a single token")
        if tokens > MAX_PROJECTED_TOKENS:
            raise Unsupported(f"the step has over {MAX_PROJECTED_TOKENS} tokens")
        is_plain_moe = layer.has_experts and layer.tensor_parallel_size == 1
        is_measured = is_plain_moe or (self.engine == "vLLM" and not layer.is_compiled)
        self._require_gain("layer", self.card.platform == "cuda" and is_measured)

    def _check_copy(self, tokens: int) -> None:
        if tokens > MAX_COPIED_TOKENS:
            raise Unsupported(f"the step has over {MAX_COPIED_TOKENS} tokens")
        self._require_gain("code for 4-bit linear layers", self._is_hopper)

    def _check_experts_arithmetic(self, layer: ExpertsLayer) -> None:
        format, widest = layer.format, max(layer.hidden_size, layer.intermediate_size)
        if layer.top_k > MAX_TOP_K:
            raise Unsupported(f"top-k is {layer.top_k}, above {MAX_TOP_K}")
        if not 0 < layer.num_local_experts <= MAX_EXPERTS or widest >= MAX_FEATURES:
            raise Unsupported("the layer is outside tilestep's size limits")
        if format.name in _FP8 and self.card.has_fnuz_fp8:
            raise Unsupported("this card's FP8 is e4m3fnuz, and our experts are e4m3fn")
        if not format.batch_invariant:
            _keep_promise(self.batch_invariant, f"our {format.name} experts round differently in other batch sizes")
        if format.name in (*_FP8, "nvfp4"):
            _keep_promise(self.strict_scheme, f"our {format.name} experts treat their inputs in their own way")
        reason = self._w8a16_refusal(layer.weight_only)
        if reason := reason or first_objection(layer, lambda scheme: self._objection(scheme, format)):
            raise Unsupported(reason)
        if self.card.target is not None:
            format.check_target(self.card.target)

    def _objection(self, scheme: Scheme, format: WeightFormat) -> str | None:
        """Why experts that the checkpoint gives this scheme must not run in the format that the engine loads."""
        if scheme.symmetric is False and isinstance(format, Int4) and not format.zero_points:
            return f"the checkpoint gives these experts zero points, which {self.engine} does not load"
        return self._w8a16_refusal(scheme.weight_only and format.inputs is not None) or scheme.refusal or None

    def _w8a16_refusal(self, weight_only: bool) -> str | None:
        if weight_only and not self.force_w8a8:
            return f"the layer is W8A16; TILESTEP_{self.engine.upper()}_FORCE_W8A8=1 would run it as W8A8"
        return None

    def _check_experts_speed(self, layer: ExpertsLayer) -> None:
        name, on_cpu = layer.format.name, self.card.platform == "cpu"
        if name == "float" and not self.force:
            if on_cpu:
                raise Unsupported(f"on a CPU, {self.engine}'s float experts are faster than ours")
            if layer.dtype == torch.float32:
                raise Unsupported(f"in fp32, {self.engine}'s experts use the matrix units and ours do not")
        is_fast_4_bit = (
            layer.format in _FAST_4_BIT
            and (layer.hidden_size, layer.intermediate_size, layer.dtype) == _SMALL_EXPERTS
            and layer.num_local_experts >= _MANY_EXPERTS
            and self._is_hopper
            and (name == "int4" or self.engine == "vLLM")
        )
        gains = is_fast_4_bit or name in (_CPU_FORMATS if on_cpu else _GPU_FORMATS)
        self._require_gain(f"code for {name} experts", gains or layer.exchanges_tokens or not layer.engine_has_kernel)

    def _check_block(self, layer: BlockLayer) -> None:
        if layer.shared_format and layer.shared_format.inputs:
            _keep_promise(self.strict_scheme, "we quantise the shared expert's inputs our own way")
        _keep_promise(self.batch_invariant, "our router rounds differently in other batch sizes")
        self._require_gain("block", self.card.platform != "cpu")

    def _check_mixer(self, layer: MixerLayer) -> None:
        heads = layer.heads.checked()
        check_int("the conv's width", layer.conv_width, 1, MAX_WIDTH)
        _keep_promise(self.batch_invariant, "our delta rule rounds differently in other batches")
        # With fewer heads a long prompt leaves cores idle, and with larger groups one request does.
        fills_cores = heads.num_v_heads >= MANY_HEADS or layer.shares_steps
        self._require_gain("layer", self.card.platform != "cpu" and fills_cores and heads.group <= 4)
        self._require_gain("ring", self._is_hopper or not layer.has_ring)

    def _check_draft_head(self, layer: DraftHeadLayer, tokens: int) -> None:
        check_hidden_size(layer.hidden_size)
        if tokens > MAX_DRAFTED_TOKENS:
            raise Unsupported(f"the step has over {MAX_DRAFTED_TOKENS} tokens")
        self._require_gain("draft head", self._is_hopper and not layer.has_4_bit_copy)

    def _check_head(self, layer: HeadLayer, tokens: int) -> None:
        check_hidden_size(layer.hidden_size)
        _keep_promise(self.batch_invariant, "our head would serve only some batches")
        if tokens > MAX_SCREENED_TOKENS:
            raise Unsupported(f"the step has over {MAX_SCREENED_TOKENS} tokens")
        self._require_gain(
            "head", self._is_hopper and layer.is_hybrid and layer.hidden_size * layer.vocabulary >= _LARGE_HEAD
        )

    def _check_attention(self, layer: AttentionLayer) -> None:
        check_int("the head size", layer.head_size, 1, MAX_HEAD_SIZE)
        check_int(
            "a step's tokens times the query heads to a key head", layer.step_tokens * layer.group, 1, MAX_QUERIES
        )
        _keep_promise(self.batch_invariant, "our attention rounds differently in other batches")
        is_measured = layer.head_size == _ATTENDED_HEAD and layer.step_tokens * layer.group <= _ATTENDED_QUERIES
        self._require_gain("attention", self._is_hopper and is_measured)

    @property
    def _is_hopper(self) -> bool:
        return bool(self.card.target and self.card.target.has_wgmma)

    def _require_gain(self, what: str, is_known_to_gain: bool) -> None:
        if not (is_known_to_gain or self.force):
            advice = f"TILESTEP_{self.engine.upper()}_BACKEND={'torch' if self.card.platform == 'cpu' else 'triton'}"
            raise Unsupported(f"our {what} is not known to be faster than {self.engine}'s; {advice} serves it")


class NoRoom(Unsupported):
    """A reason that the user can remove, so the summary gives it in full."""


def require_room_for_copies(nbytes: int, spare_bytes: int, needed_bytes: int) -> None:
    """Raise NoRoom if so many bytes of copies would take too much of what the weights leave to the cache.

    Without `needed_bytes` of that, the engine would not start.
    """
    if nbytes > _COPIES_SHARE * spare_bytes:
        raise NoRoom(f"our copies would take over {_COPIES_SHARE:.0%} of the memory that is left for the cache")
    if nbytes > spare_bytes - needed_bytes:
        raise NoRoom("our copies might leave the cache too small for --max-num-seqs or --max-model-len; lower those")


def _keep_promise(setting: str | None, how_we_break_it: str) -> None:
    if setting:
        raise Unsupported(f"{setting} is set, and {how_we_break_it}")
