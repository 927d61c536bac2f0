"""A 16-bit pool rounds the state after every token. These tests hold that error to the manual's table and to vLLM's."""

import pytest
import torch
import torch.nn.functional as F
from delta_inputs import set_gates
from helpers import CPU, Where

from tilestep.harness.families.delta.cases import UpdateCase


def long_decode(where, state_dtype, log_decay, b, tokens, size):
    """One update of many tokens, which has the bits of as many steps of one."""
    case = UpdateCase("", [tokens], (1, 1, size, size), state_dtype=state_dtype, fresh=[0])
    arguments = case.arguments(CPU, where.backend)  # Every device gets the same numbers.
    arguments |= {name: value.to(where.device) for name, value in arguments.items() if hasattr(value, "to")}
    set_gates(arguments, arguments["ba"][:, :1] + b, log_decay)
    return case, arguments


def with_vllms_roundings(arguments):
    """vLLM's decode computes in fp32, and stores the conv's result, the state and the output before its norm."""
    weights, qkvz, ba = arguments["weights"], arguments["qkvz"].float(), arguments["ba"].float()
    size, dtype = weights.head_k_dim, arguments["qkvz"].dtype
    windows = F.pad(qkvz[:, : 3 * size].t(), (3, 0)).unfold(1, 4, 1)
    q, k, v = F.silu((windows * weights.conv_weight[:, None]).sum(2)).to(dtype).float().t().chunk(3, 1)
    q, k = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    beta, decay = ba[:, 0].sigmoid(), (-weights.A_log.exp() * F.softplus(ba[:, 1] + weights.dt_bias)).exp()
    stored, outputs = torch.zeros_like(arguments["states"][0, 0]), []
    for t in range(len(qkvz)):
        state = stored.float() * decay[t]
        state += torch.outer(beta[t] * (v[t] - state @ k[t]), k[t])
        outputs.append(state @ q[t] / size**0.5)
        stored = state.to(stored.dtype)
    o = torch.stack(outputs).to(dtype).float()
    return (F.rms_norm(o, [size], weights.norm_weight.float(), weights.eps) * F.silu(qkvz[:, 3 * size :])).to(dtype)


def errors(case, arguments):
    """Our relative L2 error over the last quarter of the tokens, and that of vLLM's roundings."""
    want, theirs = case.expected(arguments).out, with_vllms_roundings(arguments)
    last = slice(-len(want) // 4, None)
    return [((got - want)[last].norm() / want[last].norm()).item() for got in (case.run(arguments), theirs)]


# The table in docs/contributing/kernels.md: the log decay, the middle of b, and the bounds for fp16 and bf16 pools.
TABLE = [(-0.01, 0, 0.003, 0.01), (-1e-4, 0, 0.005, 0.03), (-1e-3, -5, 0.005, 0.07), (-1e-3, -9, 0.01, 0.8)]


@pytest.mark.slow
@pytest.mark.parametrize(("log_decay", "b", "fp16_bound", "bf16_bound"), TABLE)
@pytest.mark.parametrize("place", ["torch", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_long_decode_drifts_no_further_than_vllms(gpu, place, log_decay, b, fp16_bound, bf16_bound):
    where = gpu if place == "gpu" else Where(CPU, "torch")
    for dtype, bound in ((torch.float16, fp16_bound), (torch.bfloat16, bf16_bound)):
        ours, theirs = errors(*long_decode(where, dtype, log_decay, b, 4096, 128))
        # Both round the same state, and each rounding falls a little differently.
        assert ours <= bound and ours <= 1.02 * theirs


def test_the_kernels_drift_no_further_than_vllms(kernels):
    ours, theirs = errors(*long_decode(kernels, torch.bfloat16, -1e-3, -5, 48, 32))
    assert ours <= theirs
