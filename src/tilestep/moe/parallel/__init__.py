"""Expert parallelism spreads a layer's experts over the ranks of `torch.distributed`."""
