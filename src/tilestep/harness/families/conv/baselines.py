"""Baselines for the conv operators."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from tilestep.harness.baselines import PLAIN, Baseline, Comparison, peer
from tilestep.harness.cases import Arguments
from tilestep.harness.families.conv.cases import ConvCase, PrefillCase, UpdateCase
from tilestep.harness.measure.timing import rotation_count
from tilestep.integrations.common.patches import find

_VLLM_CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
_VLLM_METADATA = "vllm.v1.attention.backends.utils"
_FLA = "fla.modules.causal_conv1d"


def compare(case: ConvCase, arguments: Arguments) -> Comparison:
    x, state = arguments["x"], arguments[case.state_name]
    touched = x.nbytes + len(case.lengths) * state[0].nbytes
    count = rotation_count(x.device, touched)
    rotation = [{**arguments, "x": _same_layout(x), case.state_name: state.clone()} for _ in range(count)]
    sources = torch.randint(0, 256, (count, touched), dtype=torch.uint8, device=x.device)
    baselines = []
    if isinstance(case, PrefillCase):
        baselines.append(Baseline(PLAIN, _loop_prefill, graphable=False))
        if x.is_cuda and peer(_VLLM_CONV) and peer(_VLLM_METADATA):
            baselines.append(Baseline("vLLM", _vllm_prefill(arguments)))
        if x.is_cuda and peer(_FLA):
            baselines.append(Baseline("fla", _fla_prefill(arguments)))
    elif isinstance(case, UpdateCase):
        if case.form == "single":
            baselines.append(Baseline(PLAIN, lambda given: partial(_plain_update, given)))
        if x.is_cuda and peer(_VLLM_CONV):
            baselines += [
                Baseline("vLLM", _vllm_update),
                Baseline("vLLM", _vllm_update_transposed, "channel-first state"),
            ]
        if x.is_cuda and case.form == "single" and peer(_FLA):
            baselines.append(Baseline("fla", _fla_update))
    return Comparison(rotation, [[source.clone for source in sources]], baselines)


def _same_layout(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


def _loop_prefill(given: Arguments) -> Callable[[], Tensor]:
    """`F.conv1d` on one sequence after another. On a CPU it is in fp32, which without AVX-512 is many times faster."""
    x, state = given["x"], given["conv_states"]
    dtype = torch.float32 if x.is_cpu else x.dtype
    weight, bias = given["weight"][:, None].to(dtype), None if given["bias"] is None else given["bias"].to(dtype)
    starts, lines = given["query_start_loc"].tolist(), given["cache_indices"].tolist()

    def call() -> Tensor:
        out = torch.empty_like(x)
        for start, end, line in zip(starts, starts[1:], lines, strict=False):
            z = torch.cat([state[line], x[:, start:end]], 1)
            out[:, start:end] = F.silu(F.conv1d(z[None].to(dtype), weight, bias, groups=len(x)))[0]
            state[line] = z[:, end - start :]
        return out

    return call


def _plain_update(given: Arguments) -> Tensor:
    state, lines = given["conv_state"], given["conv_state_indices"]
    z = torch.cat([state[lines], given["x"][..., None]], 2)
    state[lines] = z[..., 1:]
    return F.silu((z * given["weight"]).sum(2) + given["bias"])


def _without_backend(given: Arguments) -> Arguments:
    return {name: value for name, value in given.items() if name != "backend"}


def _vllm_prefill(arguments: Arguments) -> Callable[[Arguments], Callable[[], Tensor]]:
    """Bind vLLM's prefill. Its chunk table is built beforehand, as its engine does once a step."""
    build = find(_VLLM_METADATA).compute_causal_conv1d_metadata
    nums, batches, offsets = build(arguments["query_start_loc"].cpu(), device=arguments["x"].device)
    metadata = SimpleNamespace(nums_dict=nums, batch_ptr=batches, token_chunk_offset_ptr=offsets)
    return lambda given: partial(find(_VLLM_CONV).causal_conv1d_fn, **_without_backend(given), metadata=metadata)


def _vllm_update(given: Arguments) -> Callable[[], Tensor]:
    return partial(find(_VLLM_CONV).causal_conv1d_update, **_without_backend(given))


def _vllm_update_transposed(given: Arguments) -> Callable[[], Tensor]:
    return _vllm_update({**given, "conv_state": given["conv_state"].contiguous()})


def _fla_prefill(arguments: Arguments) -> Callable[[Arguments], Callable[[], Tensor]]:
    """Bind fla's prefill. fla has no state pool, so it gets each history ready and is not asked for the new one."""
    starts = arguments["query_start_loc"].long()
    history = F.pad(arguments["conv_states"][arguments["cache_indices"]], (1, 0)).contiguous()
    options = {"weight": arguments["weight"], "bias": arguments["bias"], "activation": arguments["activation"]}
    conv = partial(
        find(_FLA).causal_conv1d, **options, initial_state=history, cu_seqlens=starts, cu_seqlens_cpu=starts.cpu()
    )

    def bind(given: Arguments) -> Callable[[], Tensor]:
        x = given["x"].t()[None]
        return lambda: conv(x)[0][0].t()

    return bind


def _fla_update(given: Arguments) -> Callable[[], Tensor]:
    """Bind fla's update, with a state that is already in batch order."""
    cache = F.pad(given["conv_state"][given["conv_state_indices"]], (1, 0)).contiguous()
    options = {"weight": given["weight"], "bias": given["bias"], "activation": given["activation"]}
    update = partial(find(_FLA).causal_conv1d_update, given["x"], cache, **options)
    return lambda: update()[0]
