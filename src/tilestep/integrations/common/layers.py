"""Descriptions of an engine's layers, which are all that the policy knows of them. They hold no tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilestep.formats.base import WeightFormat
from tilestep.recurrent.gated_delta.heads import Heads


@dataclass(frozen=True, kw_only=True)
class Layer:
    """`obstacle` names a feature of the engine or the model that the adapter cannot follow, such as LoRA."""

    obstacle: str | None = None


@dataclass(frozen=True, kw_only=True)
class ExpertsLayer(Layer):
    """One rank's routed experts."""

    format: WeightFormat
    dtype: torch.dtype
    hidden_size: int
    intermediate_size: int
    num_experts: int
    num_local_experts: int
    top_k: int
    max_tokens: int
    activation: str = "silu"
    swiglu_limit: float | None = None
    weight_only: bool = False  # The engine would keep the activations of these int8 or FP8 experts in 16 bits.
    engine_has_kernel: bool = True
    exchanges_tokens: bool = False  # The user has asked for our exchange of tokens, which needs our experts.
    quantization_config: Mapping[str, Any] | None = None
    prefixes: tuple[str, ...] = ()  # Each name that the experts' module may have in the checkpoint.


@dataclass(frozen=True, kw_only=True)
class BlockLayer(Layer):
    """The router and the shared expert around routed experts that we serve."""

    shared_format: WeightFormat | None = None


@dataclass(frozen=True, kw_only=True)
class MovedSharedLayer(Layer):
    """A shared expert that the engine would run beside the block. It must be moved in before that block is built."""

    quant_method: str | None  # The checkpoint's.


@dataclass(frozen=True, kw_only=True)
class ExchangeLayer(Layer):
    """The exchange of tokens between ranks, around routed experts that we serve."""

    graph_tokens: int  # The largest batch for which the engine captures a graph.


@dataclass(frozen=True, kw_only=True)
class ConvLayer(Layer):
    """A causal conv that is called on its own."""


@dataclass(frozen=True, kw_only=True)
class MixerLayer(Layer):
    """One rank's gated delta rule, with its conv and its norm."""

    heads: Heads
    conv_width: int
    has_ring: bool = False  # The engine defers its state writes, in a `StateRing`.
    shares_steps: bool = False  # The engine can run some of the layer's steps on the same states.


@dataclass(frozen=True, kw_only=True)
class DraftHeadLayer(Layer):
    """The head through which a drafter picks its most likely token."""

    hidden_size: int
    has_4_bit_copy: bool = False  # The engine would read no more bytes than we do.


@dataclass(frozen=True, kw_only=True)
class DecoderLayer(Layer):
    """The residual adds, norms and projections of a decoder layer."""

    has_experts: bool
    tensor_parallel_size: int = 1
    is_compiled: bool = False  # By torch.compile, which fuses what our calls would keep apart.


@dataclass(frozen=True, kw_only=True)
class CopiedLayer(Layer):
    """A 4-bit linear layer that the engine lays out for its own kernel, so that we need a second copy of it."""


@dataclass(frozen=True, kw_only=True)
class StepLayer(Layer):
    """What an engine launches before and after its model in a decode step."""


@dataclass(frozen=True, kw_only=True)
class HeadLayer(Layer):
    """The model's own head, from which an engine samples."""

    hidden_size: int = 0
    vocabulary: int = 0
    is_hybrid: bool = True  # The model has recurrent layers, as those that we have measured do.


@dataclass(frozen=True, kw_only=True)
class NormedBlockLayer(Layer):
    """A MoE block that we serve whole, together with the add and the norm before it."""


@dataclass(frozen=True, kw_only=True)
class RopeLayer(Layer):
    """The norms, the rotation and the cache write before a gated attention."""


@dataclass(frozen=True, kw_only=True)
class AttentionLayer(Layer):
    """Causal attention over a paged cache, in decode and verify steps."""

    head_size: int
    kv_heads: int
    group: int  # The query heads that share a key head.
    step_tokens: int  # A request's next token and its drafts.


@dataclass(frozen=True, kw_only=True)
class Fp8InputsLayer(Layer):
    """The quantising before the engine's own FP8 projections, in a decoder layer that we serve."""
