"""A decoder layer that we serve, and why one must stay with vLLM."""

from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.integrations.vllm import symbols
from tilestep.integrations.vllm.layer.sites import FEW_TOKENS, Site
from tilestep.integrations.vllm.settings import Settings, monokernel_refusal, on_request


class ServedDecoder:
    """Raises ValueError or TypeError, with the layer unchanged, if it must stay with vLLM."""

    def __init__(self, layer: Any, config: Any, compiled: bool, settings: Settings) -> None:
        if reason := _unfollowed(layer, config, compiled) or _not_wanted(layer, config, settings):
            raise Unsupported(reason)
        self._is_delta, self._compiled, self._warm = layer.layer_type == "linear_attention", compiled, False
        self._encode, self._all_reduce = symbols.ENCODE_LAYER_NAME.get(), symbols.ALL_REDUCE.get()
        self._gate = symbols.OUTPUT_GATE.get()
        mixer, mlp = layer.linear_attn if self._is_delta else layer.self_attn, layer.mlp
        # Only our `gdn` part sends every kind of step through one op that takes the projections as they are.
        self._opens_mixer = not self._is_delta or hasattr(mixer, "_tilestep")
        self._is_dense = symbols.QWEN_MLP.is_class_of(mlp) and mlp.expert_gate is None
        into, out_of = [], []
        if self._opens_mixer:
            into = [mixer.in_proj_qkvz, mixer.in_proj_ba] if self._is_delta else [mixer.qkv_proj]
            out_of = [mixer.out_proj if self._is_delta else mixer.o_proj]
        up, down = ([mlp.gate_up_proj], [mlp.down_proj]) if self._is_dense else ([], [])
        if any(linear.bias is not None for linear in (*out_of, *down)):
            raise Unsupported("an output projection has a bias")
        owner, name = (mixer, mixer.prefix) if self._is_delta else (mixer.attn, mixer.attn.layer_name)
        places = [(layer.input_layernorm, into), (None, out_of), (layer.post_attention_layernorm, up), (None, down)]
        self._sites = owner._tilestep_sites = [
            Site(norm, linears, name, number, compiled, settings.backend) if norm is not None or linears else None
            for number, (norm, linears) in enumerate(places)
        ]

    def confirm(self) -> None:
        for site in filter(None, self._sites):
            site.confirm()

    def takes(self, hidden: Tensor, residual: Tensor | None) -> bool:
        """A model that is not compiled keeps vLLM's whole forward for a large batch, such as its profiling run."""
        if self._compiled:
            return True
        if not self._warm:
            self._warm = True
            for number, site in enumerate(self._sites):
                if site is not None:
                    site.warm_up(hidden, residual is not None if number == 0 else number == 2)
        return len(hidden) <= FEW_TOKENS

    def run(self, layer: Any, hidden: Tensor, residual: Tensor | None, positions: Tensor) -> tuple[Tensor, Tensor]:
        sites: Any = self._sites
        projected, residual = sites[0](hidden, residual)
        if not self._opens_mixer:
            hidden = layer.linear_attn(projected[0])
        elif self._is_delta:
            hidden = self._project_out(sites[1], layer.linear_attn.out_proj, self._delta(layer.linear_attn, *projected))
        else:
            mixed = self._attend(layer.self_attn, projected[0], positions)
            hidden = self._project_out(sites[1], layer.self_attn.o_proj, mixed)
        (hidden,), residual = sites[2](hidden, residual)
        if self._is_dense:
            return self._project_out(sites[3], layer.mlp.down_proj, layer.mlp.act_fn(hidden)), residual
        return layer.mlp(hidden), residual

    def _delta(self, mixer: Any, qkvz: Tensor, ba: Tensor) -> Tensor:
        out = qkvz.new_empty(qkvz.shape[0], mixer.num_v_heads // mixer.tp_size, mixer.head_v_dim)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(qkvz, ba, out, layer_name=self._encode(mixer.prefix))
        return out.flatten(1)

    def _attend(self, mixer: Any, qkv: Tensor, positions: Tensor) -> Tensor:
        *heads, gate = mixer._project_qkv_gate(qkv, positions)
        out = mixer.attn(*heads)
        if gate is None:
            return out
        if not mixer.use_fused_output_gate:
            return out * gate.sigmoid()
        gated = self._gate(out, gate)
        return gated[0] if isinstance(gated, tuple) else gated  # It may come with a scale, which is None here.

    def _project_out(self, site: Site, linear: Any, x: Tensor) -> Tensor:
        (share,), _ = site(x)
        return self._all_reduce(share) if linear.reduce_results and linear.tp_size > 1 else share


def _unfollowed(layer: Any, config: Any, compiled: bool) -> str | None:
    if config.lora_config is not None:
        return "LoRA is on"
    if layer.layer_scale or not all(map(_is_gemma_norm, (layer.input_layernorm, layer.post_attention_layernorm))):
        return "it has a layer scale, or its own kind of norm"
    if layer.use_attn_reduce_scatter_for_moe:
        return "the ranks share out its tokens"
    if "forward" in vars(layer):
        return "its weights are offloaded"
    is_sharded = config.parallel_config.tensor_parallel_size > 1
    if compiled and is_sharded and config.compilation_config.pass_config.fuse_allreduce_rms:
        return "torch.compile fuses its norms with the sums over the ranks"
    if symbols.BATCH_INVARIANT.get() or symbols.STRICT_SCHEME.get():
        return "VLLM_BATCH_INVARIANT or VLLM_STRICT_QUANT_SCHEME is set, and we do not quantise a single token"
    return monokernel_refusal(config)


def _is_gemma_norm(norm: Any) -> bool:
    return any(kind.is_class_of(norm) for kind in symbols.NORMS)


def _not_wanted(layer: Any, config: Any, settings: Settings) -> str | None:
    """It is measured as faster in MoE layers on one NVIDIA GPU."""
    platform = symbols.PLATFORM.get()
    is_sharded = config.parallel_config.tensor_parallel_size > 1
    if settings.backend is None and (not platform.is_cuda() or is_sharded or not hasattr(layer.mlp, "experts")):
        return on_request("layer", platform.is_cpu())
    return None
