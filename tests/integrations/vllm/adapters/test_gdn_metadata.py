"""The metadata that the `gdn` part reuses is what vLLM would build, step after step."""

from dataclasses import fields
from random import Random
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder as Builder
from vllm.v1.kv_cache_interface import MambaSpec

from tilestep.integrations.vllm import counts

GRAPH_ROWS = 4


def random_step(draw, device):
    """Mostly decodes, perhaps padded. A prompt's token looks like one, and may be its first."""
    lengths = [draw.choice((1, 1, 1, 1, 1, 1, 3)) for _ in range(draw.randint(1, GRAPH_ROWS + 1))]
    prefilling = [length > 1 or draw.random() < 0.1 for length in lengths]
    totals = [length + draw.choice((0, 9) if new else (9,)) for length, new in zip(lengths, prefilling, strict=True)]
    padding = [0] * (draw.randint(0, 1) * (max(lengths) == 1))
    starts = torch.tensor([0, *lengths, *padding], device="cpu").cumsum(0).int()
    totals = torch.tensor(totals + padding, dtype=torch.int32, device="cpu")
    return CommonAttentionMetadata(
        query_start_loc=starts.to(device), query_start_loc_cpu=starts, seq_lens=totals.to(device),
        seq_lens_cpu_upper_bound=totals, num_reqs=len(totals), num_actual_tokens=sum(lengths) + len(padding),
        max_query_len=max(lengths), max_seq_len=12, block_table_tensor=None, slot_mapping=None,
        is_prefilling=torch.tensor(prefilling + padding, dtype=torch.bool, device="cpu"),
    )  # fmt: skip


@pytest.mark.parametrize("ring", [False, True], ids=["states", "ring"])
@pytest.mark.parametrize("caching", [False, True], ids=["plain", "prefix caching"])
@pytest.mark.parametrize("graphs", [CUDAGraphMode.FULL_AND_PIECEWISE, CUDAGraphMode.NONE], ids=str)
def test_three_cache_groups_get_what_vllm_would_build(start, engine, one_rank, caching, graphs, ring):
    engine.cache_config.use_replayssm = ring
    engine.model_config = SimpleNamespace(hf_text_config=SimpleNamespace(), hf_config=SimpleNamespace())
    engine.cache_config.enable_prefix_caching, engine.scheduler_config.max_num_seqs = caching, GRAPH_ROWS
    engine.compilation_config.cudagraph_mode, engine.compilation_config.max_cudagraph_capture_size = graphs, GRAPH_ROWS
    spec = MambaSpec(block_size=16, shapes=((1,),), dtypes=(torch.float32,))
    stock_methods = Builder.build, Builder.update_block_table
    start("gdn")
    sides = [(methods, [Builder(spec, ["layer"], engine, one_rank) for _ in range(3)]) for methods in (
        stock_methods, (Builder.build, Builder.update_block_table)
    )]  # fmt: skip
    draw = Random(0)
    for _ in range(200):
        step, results = random_step(draw, one_rank), []
        tables, aligned = torch.randint(99, (2, 3, step.num_reqs, 2), dtype=torch.int32, device=one_rank)
        step.block_table_tensor = tables[0]
        for (build, update), builders in sides:
            for builder, lines in zip(builders, aligned, strict=True):
                builder.mamba_aligned_state_indices = lines if caching else None
            with torch.device("cpu"):
                first = build(builders[0], 0, step)
                results.append([first, *(update(builders[i], first, tables[i], None) for i in (1, 2))])
        for want, got in zip(*results, strict=True):
            for name in {field.name for field in fields(want)} - {"nums_dict"}:
                if torch.is_tensor(value := getattr(want, name)):
                    assert_same(getattr(got, name), value)
                    assert getattr(got, name).storage_offset() == value.storage_offset()
                else:
                    assert getattr(got, name) == value, name
    assert (counts()["gdn_metadata"]["served"] > 50) == (graphs != CUDAGraphMode.NONE)
