"""The `moe` part: W8A8 experts, with int8 weights by channel and activations that are quantised by token.

After loading, the engine transposes them and tiles them in the NZ format, which our kernels cannot read. So each layer
is decided just before that, for good: one that we take stays as the checkpoint has it, and no call can be handed back.
"""

import copy
import logging
from collections.abc import Collection, Iterator
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep.formats.int8 import Int8
from tilestep.integrations.common.experts import Experts
from tilestep.integrations.common.layers import ExpertsLayer
from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.self_check import Trial, noise
from tilestep.integrations.vllm_ascend import obstacles, symbols
from tilestep.integrations.vllm_ascend.part import Part, policy_for
from tilestep.moe.weights import ExpertWeights

_LAYERS, _CALLS = "moe_layers", "fused_moe"
_TOLERANCE = 0.05  # Each side quantises the hidden values after its own rounding, and int8 alone costs up to 3%.
_CHECKED_TOKENS = {"a decode step": 4, "a prefill": 256}
_OTHER_FORMAT = "its experts are not W8A8, with weights by channel and activations by token"


class Moe(Part):
    """A layer's `_tilestep` is our `Experts`, or the reason why it has none."""

    def install(self, patches: Patches) -> None:
        self.tally.watch(_LAYERS, _CALLS)
        scheme_class, worker_class, result = symbols.W8A8_SCHEME.get(), symbols.WORKER.get(), symbols.MOE_RESULT.get()
        self._lay_out, self._apply = scheme_class.process_weights_after_loading, scheme_class.apply
        self._holds_experts, stock_reload = False, worker_class.reload_weights

        def process_weights_after_loading(scheme: Any, layer: Any) -> None:
            # A subclass is another format. A reload comes here again, and must keep the first load's layout.
            if type(scheme) is scheme_class and not hasattr(layer, "_tilestep"):
                try:
                    layer._tilestep, self._holds_experts = self._take(scheme, layer), True
                except Unsupported as reason:
                    layer._tilestep = str(reason)
            if not _is_ours(layer):
                self._lay_out(scheme, layer)

        def apply(
            scheme: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **named: Any
        ) -> Any:
            """The engine's runner runs the shared experts itself."""
            if not _is_ours(layer):
                return self._apply(scheme, layer, x, topk_weights, topk_ids, *shared, **named)
            out = _run(layer._tilestep, layer, x, topk_weights, topk_ids)
            self.tally.serve(_CALLS)
            return result(routed_out=out)

        @wraps(stock_reload)
        def reload_weights(worker: Any, *arguments: Any, **keywords: Any) -> None:
            as_checkpoint = arguments[2] if len(arguments) > 2 else keywords.get("is_checkpoint_format", True)
            if self._holds_experts and not as_checkpoint:
                raise ValueError(
                    "A reload with is_checkpoint_format=False brings experts in the layout of vLLM Ascend's kernels, "
                    "and tilestep holds them as a checkpoint does; take moe out of TILESTEP_VLLM"
                )
            stock_reload(worker, *arguments, **keywords)

        patches.set_methods(
            scheme_class, wraps(self._apply)(apply), wraps(self._lay_out)(process_weights_after_loading)
        )
        patches.set_methods(worker_class, reload_weights)

    def take_layers(self, layers: Collection[Any], runner: Any) -> None:
        for layer in (each.routed_experts for each in layers if isinstance(each, symbols.MOE_RUNNER.get())):
            if _is_ours(layer):
                self.tally.serve(_LAYERS)
            else:
                self.tally.hand_back(_LAYERS, getattr(layer, "_tilestep", _OTHER_FORMAT), logging.INFO)

    def _take(self, scheme: Any, layer: Any) -> Experts:
        if obstacle := obstacles.for_experts(layer):
            raise Unsupported(obstacle)
        config, (local_experts, hidden, intermediate) = layer.moe_config, layer.w2_weight.shape
        described = ExpertsLayer(
            format=Int8(), dtype=config.in_dtype, hidden_size=hidden, intermediate_size=intermediate,
            num_experts=config.num_experts, num_local_experts=local_experts, top_k=config.experts_per_token,
            max_tokens=config.max_num_tokens * config.dp_size,
        )  # fmt: skip
        experts = Experts(described, policy_for(layer.w2_weight))
        _weights(layer)  # Each layer's own tensors must be ones that we can read.
        trials = partial(self._trials, scheme, layer, described, experts)
        self.check.require("the experts", described, trials, _TOLERANCE)
        return experts

    def _trials(self, scheme: Any, layer: Any, described: ExpertsLayer, experts: Experts) -> Iterator[Trial]:
        """The engine lays out and runs a twin of the layer. That involves no other rank, and one layer's memory."""
        twin = copy.copy(layer)
        twin._parameters = {
            name: torch.nn.Parameter(p.data, False) for name, p in layer.named_parameters(recurse=False)
        }
        self._lay_out(scheme, twin)
        allgather = symbols.ALLGATHER.get()
        extras = {"moe_comm_type": allgather, "moe_comm_method": symbols.COMM_METHOD.get()(allgather, layer.moe_config)}
        context = symbols.FORWARD_CONTEXT.get()({}, {}, {}, additional_kwargs=extras)

        def theirs(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
            with symbols.OVERRIDE_CONTEXT.get()(context):  # It may free its input, so it gets a copy.
                return self._apply(scheme, twin, x.clone(), topk_weights, topk_ids, None, None).routed_out

        like = layer.w2_weight.new_empty(0, dtype=described.dtype)
        for step, most in _CHECKED_TOKENS.items():
            tokens = min(most, described.max_tokens)
            logits, ids = noise(tokens, described.num_local_experts, like=like.float()).topk(described.top_k)
            batch = noise(tokens, described.hidden_size, like=like), logits.softmax(1), ids.int()
            ours = partial(_run, experts, layer, *batch)
            yield Trial(step=f"{step} of {tokens} tokens", ours=ours, theirs=partial(theirs, *batch))


def _is_ours(layer: Any) -> bool:
    return isinstance(getattr(layer, "_tilestep", None), Experts)


def _weights(layer: Any) -> ExpertWeights:
    """Found at each call, since a reload may bring new tensors. Like the engine, we read no `weight_offset`."""
    return ExpertWeights(layer.w13_weight, layer.w2_weight, layer.w13_weight_scale, layer.w2_weight_scale)


def _run(experts: Experts, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """Whatever dtypes the router gives, we run the kernels that the self-check has compiled and passed."""
    return experts.run(x.flatten(0, -2), topk_ids.int(), topk_weights.float(), weights=_weights(layer)).view(x.shape)
