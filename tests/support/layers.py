"""Checkpoint tensors for a whole layer, from a function that writes one projection."""

import torch

from tilestep import ExpertWeights

NAMES = ("gate_proj", "up_proj", "down_proj")


def written_layer(write, hidden=256, intermediate=128, experts=2, names=NAMES):
    """`write` takes [N, K] floats, and gives its tensors and the floats that they stand for."""
    random, tensors, floats = torch.Generator().manual_seed(0), {}, []
    for expert in range(experts):
        floats.append([])
        for name in names:
            n, k = (hidden, intermediate) if name == names[-1] else (intermediate, hidden)
            # Every block of 16 x 16 has a size of its own, so that a misplaced scale shows.
            sizes = torch.rand(n // 16 + 1, k // 16 + 1, generator=random).mul(4).exp2()
            weight = (
                torch.randn(n, k, generator=random) * sizes.repeat_interleave(16, 0).repeat_interleave(16, 1)[:n, :k]
            )
            stored, meant = write(weight / 8 / k**0.5)
            tensors |= {f"{expert}.{name}.{part}": tensor for part, tensor in stored.items()}
            floats[-1].append(meant.float())
    return tensors, torch.stack([torch.cat(each[:-1]) for each in floats]), torch.stack([each[-1] for each in floats])


def assert_reads(layer, config, format, rtol=1e-6):
    tensors, w13, w2 = layer
    weights = ExpertWeights.from_checkpoint(tensors, config)
    assert weights.format == format
    torch.testing.assert_close(weights.dequantize(), (w13, w2), rtol=rtol, atol=0)
    return weights
