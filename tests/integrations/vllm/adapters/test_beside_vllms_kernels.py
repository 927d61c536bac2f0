"""The adapters beside vLLM's own kernels, on vLLM's layouts."""

import importlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import assert_same, captured, no_sync

from tilestep.integrations.common.patches import Patches
from tilestep.integrations.common.symbols import parameters
from tilestep.integrations.vllm import conv, slots
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.settings import Settings

DIM, WIDTH, LINES, DRAFTS = 328, 4, 9, 2


@pytest.fixture
def stock_conv():
    return importlib.import_module("vllm.model_executor.layers.mamba.ops.causal_conv1d")


class Layer:
    """A conv layer as vLLM holds it: x is a slice of a wider projection, and each state is the start of a page."""

    def __init__(self, where):
        torch.manual_seed(0)
        # The interpreter cannot multiply in bf16, which vLLM's kernels do.
        self.dtype = torch.bfloat16 if where.device.type == "cuda" else torch.float16
        self.device = where.device
        self.weight, self.bias = self.uniform(DIM, WIDTH) / 2, self.uniform(DIM)
        self.pages = self.uniform(LINES, 8 * DIM)
        self.stock_pages = self.pages.clone()

    def uniform(self, *shape):
        return (torch.rand(shape) * 2 - 1).to(self.device, self.dtype)

    @staticmethod
    def state(pages):
        columns = WIDTH - 1 + DRAFTS
        return pages[:, : columns * DIM].view(LINES, columns, DIM).transpose(1, 2)

    def assert_close(self, got, want):
        """vLLM rounds each product, which is at most 1/2 here, and both round the result. States are only moved."""
        step = torch.finfo(self.dtype).eps
        torch.testing.assert_close(got, want, rtol=step, atol=step)
        assert_same(self.pages, self.stock_pages)


def test_conv_prefill_matches_vllm(gpu_kernels, stock_conv, monkeypatch):
    layer, starts = Layer(gpu_kernels), torch.tensor([0, 1, 68, 73, 73, 75, 94], dtype=torch.int32)
    build = importlib.import_module("vllm.v1.attention.backends.utils").compute_causal_conv1d_metadata
    nums, batches, offsets = build(starts, device=gpu_kernels.device)
    if gpu_kernels.device.type == "cpu":
        # The interpreter hands a grid function nothing that vLLM's can use.
        launch = stock_conv._causal_conv1d_fwd_kernel[nums[8]["tot"], -(-DIM // 256)]
        fixed_grid = type("FixedGrid", (), {"__getitem__": lambda self, grid: launch})
        monkeypatch.setattr(stock_conv, "_causal_conv1d_fwd_kernel", fixed_grid())
    x = layer.uniform(94, 2 * DIM)[:, DIM:].t()
    options = {
        "query_start_loc": starts.to(gpu_kernels.device),
        "cache_indices": gpu_kernels.ints([[5, 1], [2, 1], [0, 1], [3, 1], [8, 1], [4, 1]])[:, 0],
        "has_initial_state": gpu_kernels.flags([True, True, False, True, False, False]),
        "metadata": SimpleNamespace(nums_dict=nums, batch_ptr=batches, token_chunk_offset_ptr=offsets),
    }
    ours = partial(conv.prefill, gpu_kernels.backend, True)
    assert parameters(ours).replace(", **others", "") == parameters(stock_conv.causal_conv1d_fn)
    want = stock_conv.causal_conv1d_fn(x, layer.weight, layer.bias, layer.state(layer.stock_pages), **options)
    got = ours(x, layer.weight, layer.bias, layer.state(layer.pages), **options)
    assert got.stride() == want.stride()
    want[:, 68:73] = 0  # vLLM writes nothing for the sequence on line 0.
    layer.assert_close(got, want)


def update_arguments(where, speculating):
    """The options of a step of 9 or 4 tokens, and which of them are padding."""
    if not speculating:
        return 4, [1], {"conv_state_indices": where.ints([7, 0, 2, 5])}
    options = {
        "conv_state_indices": where.ints([[7, 1, 1], [0, 0, 0], [2, 1, 1], [5, 1, 1]])[:, 0],
        # These two are longer than the batch, as vLLM's buffers may be.
        "num_accepted_tokens": where.ints([3, 1, 1, 2, 1]),
        "query_start_loc": where.ints([0, 3, 4, 6, 9, 9]),
        "max_query_len": 1 + DRAFTS,
    }
    return 9, [3], options


@pytest.mark.parametrize("speculating", [False, True])
def test_conv_update_matches_vllm(gpu_kernels, stock_conv, speculating):
    layer, (tokens, padding, options) = Layer(gpu_kernels), update_arguments(gpu_kernels, speculating)
    ours = partial(conv.gpu_update, gpu_kernels.backend)
    assert parameters(stock_conv.causal_conv1d_update).startswith(parameters(ours).removesuffix(", **launch_hints)"))
    for _ in range(2):
        projection = layer.uniform(tokens, 2 * DIM)
        twin, shared = projection.clone(), (layer.weight, layer.bias, "silu")
        want = stock_conv.causal_conv1d_update(twin[:, DIM:], layer.state(layer.stock_pages), *shared, **options)
        got = ours(projection[:, DIM:], layer.state(layer.pages), *shared, **options)
        assert (got.data_ptr(), want.data_ptr()) == (projection[:, DIM:].data_ptr(), twin[:, DIM:].data_ptr())
        want[padding] = 0  # vLLM leaves x there.
        layer.assert_close(projection, twin)


def block_tables(where, **cp):
    """vLLM's class, and an instance of it with our methods whose tables lie in separate allocations."""
    torch.manual_seed(0)
    module = importlib.import_module("vllm.v1.worker.gpu.block_table")
    stock = module.BlockTables
    with mock.patch.object(module, "BlockTables", type("Ours", (stock,), {})) as ours:
        slots.install(Settings(backend=where.backend), Patches())
    flags = {"slot_mapping_enabled": [True, False, True], "dcp_sharded": [True, True, False]}
    # One large table, which an allocator places far from the small ones.
    tables = ours([16, 64, 544], 5, 2000, [200, 1, 2**18], where.device, **cp, **flags)
    for table in tables.block_tables:
        table.gpu.random_(1, 100_000)
    return stock, tables


def slot_batch(where, rows):
    positions = torch.cat([torch.arange(700, 2200), torch.tensor([0, 3100]), torch.arange(498)]).to(where.device)
    return where.ints(rows), where.ints([0, 1500, 1501, 1502, 1509]), positions


@pytest.mark.parametrize("cp", [{}, {"cp_size": 2, "cp_rank": 1, "cp_interleave": 4}], ids=["alone", "cp2"])
def test_slots_match_vllm(gpu_kernels, cp):
    (stock, tables), batch = block_tables(gpu_kernels, **cp), slot_batch(gpu_kernels, [4, -1, 0, 2])
    want = torch.zeros_like(tables.slot_mappings)
    stock.compute_slot_mappings(tables, *batch, 1536, out=want)
    served = tally.served["compute_slot_mappings"]
    got = tables.compute_slot_mappings(*batch, 1536)
    assert tally.served["compute_slot_mappings"] == served + 1
    assert_same((got, tables.slot_mappings), (want[:, :1536], want))


@pytest.mark.gpu
def test_a_captured_step_follows_new_indices(gpu, stock_conv):
    layer, (tokens, _, options) = Layer(gpu), update_arguments(gpu, speculating=False)
    (stock, tables), batch = block_tables(gpu), slot_batch(gpu, [4, -1, 0, 2])
    x, twin = (layer.uniform(tokens, 2 * DIM)[:, DIM:] for _ in range(2))
    update, shared = partial(conv.gpu_update, None), (layer.weight, layer.bias, "silu")

    def step():
        update(x, layer.state(layer.pages), *shared, **options)
        tables.compute_slot_mappings(*batch, 1536)

    graph, _ = captured(step)
    with no_sync():
        step()
    options["conv_state_indices"].copy_(gpu.ints([1, 8, 3, 6]))
    batch[0].copy_(gpu.ints([1, 3, -1, 0]))
    layer.pages.copy_(layer.stock_pages)
    x.copy_(twin)
    graph.replay()
    layer.assert_close(x, stock_conv.causal_conv1d_update(twin, layer.state(layer.stock_pages), *shared, **options))
    want = stock.compute_slot_mappings(tables, *batch, 2000, out=torch.zeros_like(tables.slot_mappings))
    assert_same(tables.slot_mappings, want)
