"""Writing quantised projections as a compressed-tensors checkpoint stores them. `checkpoints/` reads them back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep.formats.base import Matrix, WeightFormat
from tilestep.formats.fp8 import Fp8, Fp8Block
from tilestep.formats.int4 import WHOLE_ROW, Int4
from tilestep.formats.int8 import Int8
from tilestep.formats.nibbles import join_nibbles, unpack

_NIBBLES_IN_A_WORD = 8


def check_exportable(format: WeightFormat, matrix: Matrix) -> None:
    """Raise ValueError unless such a matrix can be written so that vLLM loads it."""
    _scheme(format)
    outputs = matrix.n // 2 if matrix.gated else matrix.n
    if isinstance(format, Int4):
        size = _NIBBLES_IN_A_WORD if format.group_size == WHOLE_ROW else format.group_size
        if matrix.k % size:
            raise ValueError(
                f"a projection has {matrix.k} inputs, and an int4 checkpoint needs a multiple of {size}; "
                "quantise with a group_size that divides them"
            )
    if isinstance(format, Fp8Block) and (outputs % format.block_n or matrix.k % format.block_k):
        raise ValueError(
            f"a projection is [{outputs}, {matrix.k}], and an fp8_block checkpoint needs whole blocks of "
            f'[{format.block_n}, {format.block_k}]; quantise to "fp8" instead'
        )


def export_matrix(format: WeightFormat, parts: Sequence[Tensor], matrix: Matrix) -> list[dict[str, Tensor]]:
    """New CPU tensors, by the last part of their names: gate's and then up's, or those of the one projection."""
    check_exportable(format, matrix)
    codes, scales = parts
    # A block grid has gate's rows first even if the codes are interleaved.
    grids = scales.chunk(2 if matrix.gated else 1) if isinstance(format, Fp8Block) else matrix.halves(scales)
    return [
        {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in _tensors(format, *half, matrix.k).items()}
        for half in zip(matrix.halves(codes), grids, strict=True)
    ]


def _tensors(format: WeightFormat, codes: Tensor, scales: Tensor, k: int) -> dict[str, Tensor]:
    if not isinstance(format, Int4):
        return {"weight": codes, "weight_scale": scales.reshape(len(scales), -1)}
    words = join_nibbles(unpack(codes, k)).view(torch.int32)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor([len(codes), k])}


def export_config(format: WeightFormat, targets: Sequence[str], ignore: Sequence[str] = ()) -> dict[str, Any]:
    """config.json's `quantization_config`. `targets` and `ignore` hold names of modules, or patterns after "re:"."""
    compression, weights, inputs = _scheme(format)
    group = {
        "targets": list(targets),
        "format": compression,
        "weights": {**weights, "symmetric": True, "dynamic": False},
        "input_activations": inputs and {**inputs, "symmetric": True, "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": compression,
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


def _scheme(format: WeightFormat) -> tuple[str, dict[str, Any], dict[str, Any] | None]:
    """compressed-tensors' name for the storage, and its descriptions of the weights and of the activations."""
    if isinstance(format, Int8 | Fp8) and format.inputs:
        kind = "int" if isinstance(format, Int8) else "float"
        codes = {"type": kind, "num_bits": 8}
        return f"{kind}-quantized", {**codes, "strategy": "channel"}, {**codes, "strategy": "token"}
    if isinstance(format, Fp8Block) and format.inputs:
        codes = {"type": "float", "num_bits": 8}
        weights = {**codes, "strategy": "block", "block_structure": [format.block_n, format.block_k]}
        return "float-quantized", weights, {**codes, "strategy": "group", "group_size": format.block_k}
    if isinstance(format, Int4) and not format.zero_points:
        strategy = "channel" if format.group_size == WHOLE_ROW else "group"
        groups = {"strategy": strategy, "group_size": format.group_size}
        return "pack-quantized", {"type": "int", "num_bits": 4, **groups}, None
    name = "asymmetric int4" if isinstance(format, Int4) else format.name
    raise ValueError(f"{name} weights are not written to checkpoints; int8, fp8, fp8_block and symmetric int4 ones are")
