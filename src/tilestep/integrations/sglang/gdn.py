"""The `gdn` part: all that lies between a delta-rule layer's projections, on SGLang's own pools."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from tilestep.integrations.common.layers import MixerLayer
from tilestep.integrations.common.mixer import Mixer, Step
from tilestep.integrations.common.modules import without_projections
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.self_check import Trial, noise
from tilestep.integrations.sglang import symbols
from tilestep.integrations.sglang.scope import TOLERANCE, Scope, tally
from tilestep.recurrent.gated_delta.heads import Heads
from tilestep.recurrent.gated_delta.weights import GatedDeltaWeights

Core = Callable[[Any, Tensor, Tensor], Tensor]  # From the batch, qkvz and ba, to the output projection's input.


class DeltaRule:
    """Building it replaces the layer's forward, or raises Unsupported with the layer unchanged."""

    def __init__(self, layer: Any, scope: Scope) -> None:
        self._layer, self._stock, attn, norm = layer, core_of(layer), layer.attn, layer.norm
        heads = Heads(
            attn.num_k_heads, attn.num_v_heads, attn.head_k_dim, attn.head_v_dim, norm.eps,
            norm.activation.replace("swish", "silu"), symbols.INTERLEAVED_MIXER.is_class_of(layer), False,
        )  # fmt: skip
        self._current, self._modes = symbols.CURRENT_BACKEND.get(), symbols.MODE.get()
        obstacle = scope.obstacle("gdn")
        if not obstacle and not symbols.BACKEND.is_class_of(getattr(self._current(), "linear_attn_backend", None)):
            obstacle = "SGLang runs it through another back end"
        described = MixerLayer(obstacle=obstacle, heads=heads, conv_width=attn.conv_weights.shape[1])
        self._mixer, self._in_full_graph = Mixer(described, scope.policy()), symbols.IN_FULL_GRAPH.get()
        tensors, pools = (attn.conv_weights, attn.A_log, attn.dt_bias, norm.weight, attn.bias), self._pools()
        self._mixer.bind(GatedDeltaWeights._unchecked(*tensors, heads), **pools, dtype=tensors[0].dtype, drafts=0)
        # A prefill graph is cut here. At each replay, the function runs again and finds that step's metadata.
        self._prefill = symbols.GRAPH_BREAK.get()(self._run_prefill)
        scope.check.require("the delta rule", heads, self._trials, TOLERANCE)
        layer.forward, layer._tilestep = self.forward, self

    def forward(self, hidden_states: Tensor, forward_batch: Any) -> Tensor:
        return self._layer.out_proj(self.core(forward_batch, *self._layer._forward_input_proj(hidden_states)))[0]

    def core(self, batch: Any, qkvz: Tensor, ba: Tensor) -> Tensor:
        backend, mode = self._current().linear_attn_backend, batch.forward_mode
        out = qkvz.new_empty(len(qkvz), self._mixer.heads.value_dim)
        if mode == self._modes.DECODE:
            lines, pools = backend.forward_metadata.mamba_cache_indices, self._pools()
            self._mixer.run(Step(update={"state_indices": lines}), qkvz=qkvz, ba=ba, out=out, **pools)
            backend._track_mamba_state_decode(batch, *pools.values(), lines, self._layer.attn.layer_id)
            tally.serve("gdn_decode")
        elif mode not in (self._modes.EXTEND, self._modes.MIXED):
            tally.hand_back("gdn_speculative", "SGLang keeps the drafts' states in buffers of its own", logging.INFO)
            return self._stock(batch, qkvz, ba)
        elif self._in_full_graph() or not hasattr(backend.forward_metadata, "_tilestep"):
            tally.hand_back("gdn_prefill", "SGLang captures its own prefill in a graph", logging.INFO)
            return self._stock(batch, qkvz, ba)
        else:
            self._prefill(qkvz, ba, out)
        return out

    def _run_prefill(self, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
        keywords = self._current().linear_attn_backend.forward_metadata._tilestep
        self._mixer.run(Step(prefill=keywords), qkvz=qkvz, ba=ba, out=out, **self._pools())
        tally.serve("gdn_prefill")
        if "checkpoint_offsets" in keywords:
            tally.serve("gdn_checkpoints")

    def _pools(self) -> dict[str, Any]:
        cache = self._current().linear_attn_backend.state_layer_cache(self._layer.attn.layer_id)
        return {"conv_states": cache.conv[0], "states": cache.temporal}

    def _trials(self) -> Iterator[Trial]:
        """SGLang's back end gets pools of four lines for these, so no request's state is touched."""
        backend, attn, heads = self._current().linear_attn_backend, self._layer.attn, self._mixer.heads
        cache, like = backend.state_layer_cache(attn.layer_id), attn.conv_weights
        pools = [noise(4, *pool.shape[1:], like=pool) for pool in (cache.conv[0], cache.temporal)]
        pools[1][2] = 0  # SGLang clears a new request's line.
        with Patches() as patches:
            patches.set(backend, "state_layer_cache", lambda _: replace(cache, conv=pools[:1], temporal=pools[1]))
            patches.set(backend.req_to_token_pool, "get_mamba_indices", Tensor.int)
            patches.set(backend, "forward_metadata", None)
            for step, batch in _trial_batches(like.device).items():
                backend.init_forward_metadata(batch)
                widths = heads.conv_dim + heads.value_dim, 2 * heads.num_v_heads
                inputs = batch, *(noise(len(batch.input_ids), width, like=like) for width in widths)
                ours, theirs = partial(self.core, *inputs), partial(self._stock, *inputs)
                yield Trial(step=step, ours=ours, theirs=theirs, states=[pool.flatten(1) for pool in pools])


def _trial_batches(device: torch.device) -> dict[str, Any]:
    """Line 1 goes on from a prefix, and leaves a checkpoint in line 3. Line 2 starts a prompt. Then both decode."""
    chunk, modes, tensor = symbols.CHUNK_SIZE.get()(), symbols.MODE.get(), partial(torch.tensor, device=device)
    lengths, prefixes, ends = [chunk + 6, 3], [chunk, 0], [2 * chunk + 6, 3]
    requests = {"req_pool_indices": tensor([1, 2]), "seq_lens": tensor(ends), "seq_lens_sum": sum(ends)}
    batch = partial(symbols.BATCH.get(), **requests, out_cache_loc=None)
    prefill = batch(
        modes.EXTEND, 2, tensor([0] * sum(lengths)), extend_seq_lens=tensor(lengths), extend_seq_lens_cpu=lengths,
        extend_prefix_lens=tensor(prefixes), extend_prefix_lens_cpu=prefixes, extend_start_loc=tensor([0, lengths[0]]),
        mamba_track_mask=tensor([True, False]), mamba_prefill_track_mask_cpu=[True, False],
        mamba_track_seqlens=tensor(ends), mamba_track_seqlens_cpu=ends, mamba_track_indices=tensor([3, 0]),
    )  # fmt: skip
    return {"a prefill with a checkpoint": prefill, "a decode step": batch(modes.DECODE, 2, tensor([0, 0]))}


def core_of(layer: Any) -> Core:
    """Ours if we serve the layer, and otherwise SGLang's own."""
    if hasattr(layer, "_tilestep"):
        return layer._tilestep.core
    twin = without_projections(layer, "out_proj")
    twin._forward_input_proj = tuple
    return lambda batch, qkvz, ba: twin.forward((qkvz, ba), batch)


def install(patches: Patches) -> None:
    """Work out a prefill's keywords once for all layers, from the batch that SGLang makes its own metadata of."""
    stock, offsets_of = symbols.BACKEND.get().init_forward_metadata, symbols.CHECKPOINT_OFFSETS.get()
    modes, chunk = symbols.MODE.get(), symbols.CHUNK_SIZE.get()

    @wraps(stock)
    def init_forward_metadata(self: Any, forward_batch: Any) -> None:
        stock(self, forward_batch)
        made, prefixes = self.forward_metadata, forward_batch.extend_prefix_lens
        if forward_batch.forward_mode not in (modes.EXTEND, modes.MIXED) or prefixes is None:
            return
        keywords = {"query_start_loc": made.query_start_loc, "state_indices": made.mamba_cache_indices.int()}
        if made.has_mamba_track_mask:
            ends = offsets_of(track_seqlens=forward_batch.mamba_track_seqlens, prefix_lens=prefixes, chunk_size=chunk())
            keywords["checkpoint_offsets"] = ends.int()
            keywords["checkpoint_indices"] = made.mamba_track_indices.where(forward_batch.mamba_track_mask, -1).int()
        made._tilestep = {**keywords, "has_initial_state": prefixes > 0}

    patches.set_methods(symbols.BACKEND.get(), init_forward_metadata)


def take(decoder: Any, scope: Scope) -> None:
    if hasattr(decoder, "linear_attn"):
        tally.attempt("gdn_layers", partial(DeltaRule, decoder.linear_attn, scope), logging.INFO)
