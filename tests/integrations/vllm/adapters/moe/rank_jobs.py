"""What each of two data-parallel ranks runs. Every result is held to the checkpoint's own, in float64."""

import os
import traceback
from collections import Counter
from contextlib import nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from adapters.moe.rank_engine import LOGICAL, Engine, seed_tokens
from adapters.moe_layers import DEVICE, TOP_K, assert_close
from vllm import distributed

from tilestep import RankTimeout
from tilestep.integrations.vllm import counts, obstacles
from tilestep.integrations.vllm.moe import dispatch

FP8, DRAFT = "fp8 by block", "bf16"


class Batch:
    """Tokens that are new on every rank and in every call. A `hot` expert is the first choice of all."""

    def __init__(self, tokens, hot=None):
        self.x = torch.randn(tokens, 256).bfloat16().to(DEVICE)
        logits = torch.randn(tokens, LOGICAL)
        if hot is not None:
            logits[:, hot] = logits.amax(1) + 0.5
        self.logits = logits.to(DEVICE)

    def check(self, model, out, rows=slice(None)):
        chosen, ids = self.logits[rows].topk(TOP_K)
        assert out.shape == self.x.shape
        if len(ids):
            assert_close(out[rows], model.checkpoint.result(self.x[rows], ids, chosen.softmax(1)), model.kind)


def traced(job, *arguments):
    """A team passes on only an error's message, which for a bare `assert` is empty."""
    try:
        return job(*arguments)
    except Exception as error:
        choices = {layer.last_choice for layer in dispatch._in_use}
        raise RuntimeError(f"{traceback.format_exc()}The layers last chose {choices}") from error


def _served():
    return Counter({name: entry["served"] for name, entry in counts().items() if name.startswith("dispatch_")})


def _step(engine, sizes, hot=None):
    """Runs and checks each model. Returns the methods that each was counted under."""
    methods, results = [], []
    with engine.step(sizes):
        for model in engine.models:
            batch, before = Batch(sizes[dist.get_rank()], hot), _served()
            results.append((batch, model, model.layer(batch.x.clone(), batch.logits)))
            methods += [name.removeprefix("dispatch_") for name in (_served() - before).elements()]
    for batch, model, out in results:
        batch.check(model, out)
    return methods


_kept_engine = cache(Engine)


def _with_a_drafter():
    engine = _kept_engine(FP8, DRAFT)
    seed_tokens()
    return engine


def methods(sizes):
    return _step(_with_a_drafter(), sizes)


def dummy_run(idle):
    """vLLM gives a rank with no requests a batch that is all padding, and whose rows may hold anything."""
    engine, is_idle = _with_a_drafter(), dist.get_rank() == idle
    batch = Batch(8)
    if is_idle:
        batch.x.fill_(torch.nan)
    with engine.step((8, 8), torch.full((8,), is_idle, device=DEVICE)):
        outs = [model.layer(batch.x.clone(), batch.logits) for model in engine.models]
    for model, out in zip(engine.models, outs, strict=True):
        batch.check(model, out, slice(0 if is_idle else None))


def exchanging(ours):
    """Unless `ours`, the layers that are built meanwhile keep vLLM's all-to-all."""
    return nullcontext() if ours else mock.patch.object(obstacles, "for_exchange", lambda *_: "this test wants vLLM's")


def rebalanced(kinds, sizes=(8, 7), ours=True):
    """The methods, and the placements that follow two steps whose tokens crowd on different experts."""
    with exchanging(ours):
        engine = Engine(*kinds, eplb=True)
    assert all(hasattr(model.layer.routed_experts.quant_method, "_tilestep") for model in engine.models)
    methods, placements = _step(engine, sizes, hot=1), []
    for state in engine.eplb.model_states.values():  # At first, slot 9 holds a second copy of expert 1.
        assert state.expert_load_pass[0, 1] > 0 and state.expert_load_pass[0, 9] > 0
    for _ in range(2):
        placements.append(engine.rearrange())
        assert _step(engine, sizes, hot=6) == _step(engine, sizes, hot=6) == methods
    return methods, placements


def recorded_load(ours):
    """EPLB must count this rank's own tokens, which prefer another expert than the other rank's do."""
    with exchanging(ours):
        engine = Engine(FP8, eplb=True)
    (model,), (state,), sizes = engine.models, engine.eplb.model_states.values(), (8, 7)
    batch = Batch(sizes[dist.get_rank()], hot=4 + dist.get_rank())
    with engine.step(sizes):
        model.layer(batch.x.clone(), batch.logits)
    recorded = torch.bincount(state.physical_to_logical_map[0].cpu(), state.expert_load_pass[0].cpu(), LOGICAL)
    assert recorded.tolist() == batch.logits.topk(TOP_K).indices.flatten().bincount(minlength=LOGICAL).tolist()


def refuses_eplb(kind):
    with pytest.raises(NotImplementedError, match="EPLB is not supported"):
        Engine(kind, eplb=True)


def replays():
    """One graph of an FP8 layer's decode step. Its tokens, its padding and EPLB's placement change between replays."""
    engine, rank, graph = Engine(FP8, eplb=True), dist.get_rank(), torch.cuda.CUDAGraph()
    (model,), held, is_padding = engine.models, Batch(8), torch.zeros(8, dtype=torch.bool, device=DEVICE)
    assert _step(engine, (8, 8)) == ["fused_mc2"]  # As in vLLM, a profiling run comes first.
    with engine.step((8, 8), is_padding), distributed.graph_capture(held.x.device) as capture:
        model.layer(held.x.clone(), held.logits)
        with torch.cuda.graph(graph, stream=capture.stream):
            out = model.layer(held.x.clone(), held.logits)
    before, results = _served(), []
    for hot in (1, 6):
        for real in ((8, 8), (5, 0), (0, 8), (8, 6)):
            batch = Batch(8, hot)
            batch.x[real[rank] :] = torch.nan
            held.x.copy_(batch.x)
            held.logits.copy_(batch.logits)
            is_padding.copy_(torch.arange(8) >= real[rank])
            with torch.inference_mode():
                graph.replay()
            results.append((batch, out.clone(), real[rank]))
        if hot == 1:
            placements = engine.rearrange()
    for batch, result, real in results:
        batch.check(model, result, slice(real))
    assert _served() == before, "a replay makes no Python call"
    _step(engine, (8, 7))  # An eager step follows the graphs.
    return placements


def one_rank_gone():
    """The layer works, and then rank 1 dies. On a GPU the step gives NaN, and the error comes before its tokens do."""
    _step(_with_a_drafter(), (8, 8))  # This compiles the kernels, for which the short timeout would not do.
    engine, batch = Engine(FP8, timeout=5), Batch(8)
    _step(engine, (8, 8))
    if dist.get_rank() == 1:
        os._exit(1)
    with pytest.raises(RankTimeout) as failure, engine.step((8, 8)):
        assert engine.models[0].layer(batch.x, batch.logits).isnan().all()
        dispatch.check_exchanges()
    return str(failure.value)
