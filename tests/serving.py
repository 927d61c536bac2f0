"""Calls as an engine makes them: one to warm up, and then every size and slice. None of the later ones may compile."""

from dataclasses import replace

import torch

from tilestep import compute_slot_mapping, warmup
from tilestep._core.compiler import watch_compiles
from tilestep.harness.cases.conv import PrefillCase, UpdateCase
from tilestep.harness.cases.moe import MoeCase
from tilestep.harness.cases.slots import SlotCase, StepCase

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
    yield
    for tokens in (0, 2, *BATCHES, 33, 100, 130, 256, 257, 600):
        varied = {"ragged": tokens % 2 == 0, "swiglu_limit": 7.0 if tokens % 3 else None}
        _run(
            replace(layer, tokens=tokens, index_dtype=torch.int64 if tokens > 16 else torch.int32, **varied),
            device,
            tokens % 4,
        )


def compiled_while_serving(family, device):
    phases = {"conv": conv, "slots": slots, "moe": moe}[family](device)
    next(phases)
    with watch_compiles() as compiled:
        next(phases, None)
    return [binary.name for binary in compiled]
