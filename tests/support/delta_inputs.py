"""Delta-rule inputs with chosen gates and keys."""

import math

import torch
from helpers import cloned

from tilestep.harness.families.delta.cases import PrefillCase


def verified(case, arguments):
    """Run the case on these arguments, hold it to the oracle, and return its result."""
    expected = case.expected(arguments)
    result = case.run(arguments)
    case.compare(arguments, result, expected)
    return result


def set_gates(arguments, b, log_decay):
    """For the plain order. With a = 0 and no bias, softplus gives log 2."""
    weights, heads = arguments["weights"], arguments["weights"].num_v_heads
    arguments["ba"][:, :heads], arguments["ba"][:, heads:] = b, 0
    weights.dt_bias.zero_()
    weights.A_log.fill_(math.log(-log_decay / math.log(2)))


def nearly_equal_keys(where, dtype):
    """A triangular system that is close to all ones, whose inverse is all cancellation."""
    case = PrefillCase("", [192], (1, 1, 128, 128), dtype=dtype, fresh=[0])
    arguments = case.arguments(where.device, where.backend)
    set_gates(arguments, 5.0, -0.001)
    keys = arguments["qkvz"][:, 128:256]
    keys.copy_(keys[:1] + keys / 20)
    return case, arguments


def error_of(case, arguments, run):
    want = case.expected(arguments).out
    return ((run(cloned(arguments)).double() - want).norm() / want.norm()).item()


def only_sequence(arguments, index):
    """The arguments of one sequence of a batch."""
    packed = "query_start_loc" in arguments
    start, end = arguments["query_start_loc"][index : index + 2].tolist() if packed else (index, index + 1)
    own = {name: arguments[name][start:end] for name in ("qkvz", "ba")}
    for name in ("state_indices", "has_initial_state", "num_accepted_tokens"):
        if name in arguments:
            own[name] = arguments[name][index : index + 1]
    if packed:
        own["query_start_loc"] = torch.tensor([0, end - start], dtype=torch.int32, device=arguments["qkvz"].device)
    return {**arguments, **own}
