"""Serving transformers' two conv functions, on its own layouts."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tilestep._core.checks import FLOATS, Unsupported
from tilestep.integrations.common.tally import Tally
from tilestep.integrations.transformers.gradients import without_backward
from tilestep.integrations.transformers.rebind import global_names, plain_function, rebound
from tilestep.integrations.transformers.swap import check_swappable
from tilestep.recurrent.conv.api import causal_conv1d_fn, causal_conv1d_update
from tilestep.recurrent.conv.arguments import MAX_WIDTH

_PREFILL, _UPDATE = "causal_conv1d_fn", "causal_conv1d_update"
_HELPER = "causal_conv1d_forward"  # Later releases call the two through this.
_PARAMETERS = {
    _PREFILL: ("hidden_states weight bias activation kwargs", "hidden_states weight bias activation dilation kwargs"),
    _UPDATE: ("hidden_states conv_state weight bias activation",),
}
_ACTIVATIONS = (None, "silu", "swish")
# A layer passes on all of the model's keywords. These are the ones that change a conv's result.
_UNSERVED = ("seq_idx", "cu_seqlens", "initial_states", "final_states_out", "return_final_states")


def _filters(module: nn.Module) -> list[nn.Conv1d]:
    return [child for child in module.children() if isinstance(child, nn.Conv1d) and child.groups > 1]


def is_conv_layer(module: nn.Module) -> bool:
    return any(child.groups == child.in_channels for child in _filters(module))


def conv_forward(module: nn.Module, tally: Tally, backend: str | None) -> Callable[..., Any]:
    """The layer's own forward, calling our conv. Raises Unsupported."""
    check_swappable(module)
    if (width := max(child.kernel_size[0] for child in _filters(module))) > MAX_WIDTH:
        raise Unsupported(f"its conv is {width} wide, and ours go up to {MAX_WIDTH}")
    if any(child.dilation != (1,) for child in _filters(module)):
        raise Unsupported("its conv is dilated")
    if isinstance(activation := getattr(module, "activation", None), str) and activation not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {activation}, not SiLU")
    if not (names := _replacements(type(module).forward, tally, backend)):
        raise Unsupported("its forward does not call transformers' causal conv functions")
    return rebound(type(module).forward, names)


def _replacements(function: Callable[..., Any], tally: Tally, backend: str | None) -> dict[str, Any]:
    """What to put in place of the conv functions that `function` calls."""
    names: dict[str, Any] = {}
    for name, value in global_names(function).items():
        if name == _HELPER:
            helper = plain_function(value, name)
            if inner := _replacements(helper, tally, backend):
                names[name] = rebound(helper, inner)
        elif name in _PARAMETERS:
            if " ".join(inspect.signature(plain_function(value, name)).parameters) not in _PARAMETERS[name]:
                raise Unsupported(f"its {name} has parameters that we do not know")
            names[name] = (_Prefill if name == _PREFILL else _Update)(value, tally, backend)
    return names


@dataclass(frozen=True)
class _Adapter:
    stock: Callable[..., Tensor]
    tally: Tally
    backend: str | None

    def serves(self, x: Tensor, weight: Tensor, activation: str | None, options: Mapping[str, Any]) -> bool:
        """Whether this call is ours. Either way it is counted."""
        if reason := _objection(x, weight, activation, options):
            self.tally.hand_back("conv", reason)
        else:
            self.tally.serve("conv")
        return not reason


def _objection(x: Tensor, weight: Tensor, activation: str | None, options: Mapping[str, Any]) -> str | None:
    if activation not in _ACTIVATIONS:
        return f"a conv with the activation {activation}"
    if x.dtype not in FLOATS or weight.dtype not in FLOATS:
        return f"a conv of {x.dtype} with {weight.dtype}"
    if options.get("dilation", 1) != 1:
        return "a dilated conv"
    for name in _UNSERVED:
        if options.get(name) is not None:
            return f"a conv with {name}"
    return None


class _Prefill(_Adapter):
    def __call__(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **options: Any,
    ) -> Tensor:
        """hidden_states is [batch, dim, length], with any history already in front. Padding has been zeroed."""
        if not self.serves(hidden_states, weight, activation, options):
            return self.stock(hidden_states, weight, bias, activation=activation, **options)
        batch, dim, length = hidden_states.shape
        # A view, when hidden_states is a transposed projection or a slice of one.
        x = hidden_states.transpose(1, 2).flatten(0, 1).t()
        starts = torch.arange(0, batch * length + 1, length, device=x.device)
        y = causal_conv1d_fn(x, weight, bias, None, starts, activation=activation, backend=self.backend)
        return without_backward(y.view(dim, batch, length).transpose(0, 1), hidden_states, weight, bias)


class _Update(_Adapter):
    def __call__(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        """conv_state has a line for each sequence, and its last width - 1 columns are the history."""
        if not self.serves(hidden_states, weight, activation, {}):
            return self.stock(hidden_states, conv_state, weight, bias, activation)
        # transformers keeps one more column in front, which no output depends on.
        history = conv_state.narrow(2, conv_state.shape[2] - weight.shape[1] + 1, weight.shape[1] - 1)
        y = causal_conv1d_update(hidden_states, history, weight, bias, activation, backend=self.backend)
        return without_backward(y, hidden_states, weight, bias)
