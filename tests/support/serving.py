"""Calls as an engine makes them: one to warm up, and then every size and slice. None of the later ones may compile."""

from dataclasses import replace
from random import Random

import torch
from compiles import watch_compiles

from tilestep import (
    BlockTables,
    causal_conv1d_fn,
    causal_conv1d_update,
    compute_slot_mapping,
    fused_moe,
    gated_delta_fn,
    gated_delta_update,
    route,
    warmup,
)
from tilestep._runtime import plans
from tilestep.harness.families.block.cases import BlockCase
from tilestep.harness.families.conv.cases import PrefillCase, UpdateCase
from tilestep.harness.families.delta import cases as delta_cases
from tilestep.harness.families.linear.cases import LinearCase
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.harness.families.slots.cases import SlotCase, StepCase

BATCHES = (1, 3, 16, 17)


def shifted(arguments, offset):
    """The index tensors and x as slices that start `offset` elements into their storage."""

    def shift(tensor):
        room = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.element_size() + offset)
        return room.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)

    chosen = [name for name, value in arguments.items() if torch.is_tensor(value) and not value.is_floating_point()]
    return {**arguments, **{name: shift(arguments[name]) for name in (*chosen, "x") if name in arguments}}


def _run(case, device, offset=0):
    case.run(shifted(case.arguments(device, "triton"), offset))


def conv(device):
    layers = [PrefillCase("", [2], 1024), PrefillCase("", [2], 1024, channel_first=True), UpdateCase("", [1], 1024)]
    layers += [UpdateCase("", [2], 1024, form="packed"), UpdateCase("", [2], 1024, form="batched")]
    for layer in layers[1:]:  # One layout of the prefill compiles the other.
        _run(layer, device)
    yield
    for layer in layers:
        lengths = (1,) if getattr(layer, "form", "") == "single" else (1, 2, 7, 16, 64, 300)
        for batch in (*BATCHES, *([400] if len(lengths) == 1 else [])):
            for index, length in enumerate(lengths):
                _run(replace(layer, lengths=[length] * batch), device, (batch + index) % 4)


def slots(device):
    def single(width, tokens):
        table = torch.zeros(2, width, dtype=torch.int32, device=device)
        compute_slot_mapping(
            table,
            16,
            torch.tensor([0, tokens], device=device),
            table.new_zeros(tokens, width % 3 + 1)[:, 0],
            backend="triton",
        )

    layer = StepCase("", [1], (16, 16))
    _run(layer, device)
    single(4, 2)
    yield
    for batch in BATCHES:
        _run(replace(layer, lengths=[1] * batch), device, batch % 4)
        _run(SlotCase("", [batch * 300] * batch, (16, 16), context=batch), device, batch % 4)
        single(batch, batch * 5000)


def moe(device):
    layer = MoeCase("", 1, 64, 32, 16, 3, shared=16)
    arguments = layer.arguments(device)
    warmup(arguments["weights"], 3, max_tokens=600, shared=arguments["shared"], backend="triton")
    narrow = MoeCase(
        "", 1, 128, 64, 4, 2, format="fp8_block 64 64", shared=64, shared_format="int4", shared_weighted=True
    )
    arguments = narrow.arguments(device)
    warmup(arguments["weights"], 2, max_tokens=8, shared=arguments["shared"], backend="triton")
    yield
    for tokens in (1, 3, 8):
        _run(replace(narrow, tokens=tokens, shared_weighted=tokens > 1), device, tokens % 4)
    for tokens in (0, 2, *BATCHES, 33, 100, 130, 256, 257, 600):
        varied = {"ragged": tokens % 2 == 0, "swiglu_limit": 7.0 if tokens % 3 else None}
        _run(
            replace(layer, tokens=tokens, index_dtype=torch.int64 if tokens > 16 else torch.int32, **varied),
            device,
            tokens % 4,
        )


def block(device):
    layer = BlockCase("", 1, 64, 32, 8, 2, shared=32, shared_weighted=True)
    given = layer.arguments(device, "triton")
    warmup(top_k=2, max_tokens=32, **{name: value for name, value in given.items() if name != "x"})
    yield
    for tokens in (0, 2, *BATCHES, 32):
        arguments = shifted(
            replace(layer, tokens=tokens, ragged=tokens % 2 == 0).arguments(device, "triton"), tokens % 4
        )
        layer.run(arguments)
        route(arguments["x"], arguments["router"], active_mask=arguments.get("active_mask"), backend="triton")


def delta(device):
    heads = (1, 2, 16, 128)
    prefill, update = delta_cases.PrefillCase("", [2], heads), delta_cases.UpdateCase("", [3], heads, accepted=[1])
    given = update.arguments(device, "triton")
    pools = {"conv_states": given["conv_states"].mT.repeat(99, 1, 1).mT, "states": given["states"].repeat(99, 1, 1, 1)}
    warmup(given["weights"], **pools, backend="triton")
    yield
    for batch in (*BATCHES, 200):
        varied = {"margin": batch % 4, "other_rows": 2 if batch % 2 else None, "fresh": [0] * (batch > 3)}
        for case in (
            replace(prefill, lengths=[1] * batch),
            replace(prefill, lengths=[70] * batch, checkpoints=[64] * batch),
            replace(update, lengths=[1] * batch, accepted=None),
            replace(update, lengths=[2] * batch, accepted=[1] * batch),
        ):
            case.run(shifted(replace(case, **varied).arguments(device, "triton"), batch % 4) | pools)
        commit = delta_cases.CommitCase("", [1 + batch % 3] * batch, heads, accepted=[2] * batch)
        commit.run(shifted(commit.arguments(device, "triton"), batch % 4) | pools)


def linear(device):
    mixes = [(64, "fp8_block")], [(64, "int8"), (8, "float")], [(64, "int4")], []
    layers = [LinearCase("", 1, 512, each) for each in mixes]
    for layer in layers:
        _run(layer, device)
    yield
    for layer in layers:
        for tokens in (0, 2, *BATCHES, 33, 200):
            _run(replace(layer, tokens=tokens), device, tokens % 4)


def compiled_while_serving(family, device):
    phases = {"conv": conv, "slots": slots, "moe": moe, "block": block, "delta": delta, "linear": linear}[family](
        device
    )
    next(phases)
    with watch_compiles() as compiled:
        next(phases, None)
    return [binary.name for binary in compiled]


def conv_slots_and_experts(device):
    dim, ints = 256, {"dtype": torch.int32, "device": device}
    layer = MoeCase("", 8192, dim, 32, 16, 2).arguments(device)
    x, weight, states = layer["x"], layer["x"].new_zeros(dim, 4), layer["x"].new_zeros(64, 3, dim).transpose(1, 2)
    lines, positions = torch.arange(64, **ints), torch.zeros(8192, dtype=torch.int64, device=device)
    starts, table = torch.zeros(65, **ints), torch.zeros(64, 512, **ints)
    tables = BlockTables([16, 64], 64, 8192, [512, 128], device, backend="triton")

    def step(tokens, sequences):
        rows, batch = x[:tokens], starts[: sequences + 1]
        causal_conv1d_fn(rows.t(), weight, None, states, batch, lines[:sequences], backend="triton")
        causal_conv1d_update(x[:sequences], states, weight, None, "silu", lines[:sequences], backend="triton")
        compute_slot_mapping(table, 16, batch, positions[:tokens], idx_mapping=lines[:sequences], backend="triton")
        tables.gather_block_tables(lines[:sequences], sequences)
        tables.compute_slot_mappings(lines[:sequences], batch, positions[:tokens], tokens)
        fused_moe(rows, layer["weights"], layer["topk_ids"][:tokens], layer["topk_weights"][:tokens], backend="triton")

    return step


def whole_layer(device):
    block = BlockCase("", 8192, 64, 32, 16, 2, shared=32, shared_weighted=True)
    cases = block, LinearCase("", 8192, 64, [(64, "float")]), LinearCase("", 8192, 64)
    given = [case.arguments(device, "triton") for case in cases]
    delta = delta_cases.PrefillCase("", [128] * 64, (1, 2, 16, 16)).arguments(device, "triton")
    pools = delta["weights"], delta["conv_states"], delta["states"]

    def step(tokens, sequences):
        for case, arguments in zip(cases, given, strict=True):
            case.run(arguments | {name: arguments[name][:tokens] for name in ("x", "residual") if name in arguments})
        route(given[0]["x"][:tokens], given[0]["router"], backend="triton")
        qkvz, ba, lines = delta["qkvz"], delta["ba"], delta["state_indices"][:sequences]
        starts = delta["query_start_loc"][: sequences + 1]
        gated_delta_fn(qkvz[:tokens], ba[:tokens], *pools, starts, lines, backend="triton")
        gated_delta_update(qkvz[:sequences], ba[:sequences], *pools, lines, backend="triton")

    return step


def count_plans():
    return sum(len(classes.plans) for cache in list(plans._caches) for classes in cache._signatures.values())


def plans_over_random_steps(device, operators=conv_slots_and_experts, steps=10_000):
    """The number of plans after an engine's warm-up, and after steps of 1 to 8,192 tokens in 1 to 64 sequences."""
    step = operators(device)
    for tokens in (2**power for power in range(14)):
        for sequences in (2**power for power in range(7)):
            step(tokens, min(sequences, tokens))
    warm, random = count_plans(), Random(0)
    for _ in range(steps):
        tokens = random.randint(1, 2 ** random.randint(0, 13))
        step(tokens, random.randint(1, min(tokens, 64)))
    return warm, count_plans()
