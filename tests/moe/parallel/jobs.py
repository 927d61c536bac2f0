"""What each rank runs. The experts are the ladder's: expert e returns (e + 1) v."""

import datetime
import gc
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, captured, cloned, no_sync
from ladder import Ladder

from tilestep import CommMethod, ExpertParallelMoE, RankTimeout, dispatch_gmm_combine_decode, fused_moe
from tilestep._comm.ranks import Ranks
from tilestep.harness.cases import Random
from tilestep.harness.families.moe.cases import MoeCase, require_close_tokens
from tilestep.harness.families.moe.parallel import PARALLEL, ParallelCase, share_of
from tilestep.moe.parallel import operator
from tilestep.moe.parallel.windows import Windows

ALLGATHER, MC2, FUSED, ALLTOALL = CommMethod


def build(where, **options):
    ladder = Ladder(where)
    share = share_of(ladder.weights, dist.get_rank(), dist.get_world_size())
    options = {"num_experts": 4, "top_k": 1, "max_decode_tokens": 8, "backend": where.backend, "timeout": 30, **options}
    return ladder, ExpertParallelMoE(share, **options)


def verify(where, case, method):
    return case.verify(where.device, where.backend, method=method)


def shared_expert_once(where, method):
    ladder, layer = build(where, method=method, shared=Ladder(where).one)
    ladder.check(layer(**ladder.batch([[0]], [[2.5]]))[0], [3.5])


def follows_the_map(where, method):
    ladder, layer = build(where, method=method)
    log2phy = where.ints([0, 1, 2, 3, 1])
    for physical, multiples in (([0, 1, 2, 3, 1], [1, 2, 0]), ([3, 2, 1, 0, 2], [4, 3, 0])):
        log2phy.copy_(where.ints(physical))
        ladder.check(layer(**ladder.batch([[0], [4], [-1]]), log2phy=log2phy)[0], multiples)


def keeps_a_nan(where, method, format):
    """Rank 0 has a NaN in token 0, in a weight of token 1 and in token 2, which is padding."""
    case = ParallelCase("", MoeCase("", 4, 64, 32, 2, 2, format=format), [])
    whole, _, layer = case.build(where.device, where.backend, method=method)
    batch = {**whole.batch(Random(where.device, dist.get_rank())), "active_mask": where.flags([1, 1, 0, 1])}
    want, _ = layer(**batch)
    if dist.get_rank() == 0:
        batch["x"][0, 7] = batch["topk_weights"][1, 1] = batch["x"][2] = want[:2] = torch.nan
    assert_same(layer(**batch)[0], want)


def many_rows_on_one_expert(where, method):
    ladder, layer = build(where, method=method, max_decode_tokens=200)
    out, counts = layer(**ladder.batch([[0]] * 200))
    ladder.check(out, [1] * 200)
    return counts[0].item()


def selected(where, mode):
    """The methods of an int8 and a bf16 layer that alternate, at a decode and at a prefill size."""
    steps = [[2, 8], [19, 0]]
    cases = [replace(case, steps=steps) for case in (PARALLEL[0], PARALLEL[-1])] * 2
    with mock.patch.dict(os.environ, {} if mode is None else {"VLLM_ASCEND_ENABLE_FUSED_MC2": mode}):
        return [case.verify(where.device, where.backend) for case in cases]


def windows_are_shared(where):
    first, second, other = (build(where, method=FUSED, max_decode_tokens=size)[1] for size in (8, 8, 4))
    return first._windows is second._windows and first._windows is not other._windows


def in_rounds(where):
    case = replace(PARALLEL[0], steps=[[5, 1]], capacity=2)
    return case.verify(where.device, where.backend, fused_mode=1)


def on_different_hosts(where):
    with mock.patch.object(Ranks.of(None), "on_one_host", False):
        ladder, layer = build(where, fused_mode=2)
        ladder.check(layer(**ladder.batch([[3]]))[0], [4])
        with pytest.raises(ValueError, match="different hosts"):
            build(where, method=FUSED)
        with pytest.warns(UserWarning, match="runs on MC2"):
            ladder.check(_operator(where, ladder, [[3]])[0], [4])
    return layer.last_choice


def one_rank_late(where, method):
    ladder, layer = build(where, method=method)
    time.sleep(5 if dist.get_rank() == 1 and method is FUSED else 0.5 * dist.get_rank())
    ladder.check(layer(**ladder.batch([[3], [0]]))[0], [4, 1])


def mismatched(where, option, values):
    with pytest.raises((TypeError, ValueError)) as refused:
        build(where, **{option: values[dist.get_rank() % 2]})
    return str(refused.value)


def too_many_tokens(where, method):
    ladder, layer = build(where, method=method)
    with pytest.raises(ValueError, match="9 tokens exceed max_decode_tokens = 8"):
        layer(**ladder.batch([[0]] * 9))
    ladder.check(layer(**ladder.batch([[0]]))[0], [1])


def disagreeing(where, what):
    """On a group of its own, since its windows are of no use afterwards."""
    group, rank = dist.new_group(), dist.get_rank()
    ladder, layer = build(where, method=FUSED, group=group)
    batch = ladder.batch([[0], [3]])
    if what == "dtype":
        batch["x"] = batch["x"].to([torch.float16, torch.bfloat16][rank])
    with pytest.raises(ValueError, match=f"^rank {1 - rank} called with another dtype of x, or another max_"):
        assert layer(**batch, max_rank_tokens=2 + rank * (what == "rows"))[0].isnan().all()
        layer.check()


def idle_in_another_dtype(where, method):
    ladder, layer = build(where, method=method)
    batch = ladder.batch([[3]])
    odd = {name: value[:0] for name, value in batch.items()} if dist.get_rank() else dict(batch)
    odd["x"] = odd["x"].to([torch.bfloat16, torch.float16][dist.get_rank()])
    with pytest.raises(ValueError, match=r"x's dtype.*rank 0 has torch.bfloat16, and rank 1 has torch.float16"):
        layer(**odd)
    ladder.check(layer(**batch)[0], [4])


def disagreeing_with_a_size(where, method, dtypes, sizes):
    """Rank 1 is idle. The call is refused before anything is sent, so the group can go on."""
    (ladder, layer), rank = build(where, method=method), dist.get_rank()
    batch = ladder.batch([[3]])
    odd = {name: value[: 1 - rank] for name, value in batch.items()}
    with pytest.raises(ValueError, match="ranks disagree on") as refused:
        layer(**odd | {"x": odd["x"].to(dtypes[rank])}, max_rank_tokens=sizes[rank])
    ladder.check(layer(**batch, max_rank_tokens=1)[0], [4])
    return str(refused.value)


def disagreeing_with_no_sync(where, method):
    """As under NCCL, where the hosts do not meet."""
    group, rank = dist.new_group(), dist.get_rank()
    with mock.patch.object(dist, "get_backend_config", return_value="cpu:nccl"):
        ladder, layer = build(where, method=method, group=group)
    batch = ladder.batch([[3], [0]])
    ladder.check(layer(**batch, max_rank_tokens=3)[0], [4, 1])
    assert (
        layer(**batch | {"x": batch["x"].to([torch.bfloat16, torch.float16][rank])}, max_rank_tokens=3)[0].isnan().all()
    )
    for later in (layer.check, lambda: layer(**batch)):
        with pytest.raises(ValueError, match=f"^rank {1 - rank} called with another dtype of x"):
            later()


def from_two_threads(where):
    """Rank 1 holds back until rank 0 has one thread inside a call, and has had another refused."""
    (ladder, first), (_, second) = (build(where, method=FUSED) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        if dist.get_rank():
            dist.barrier()
        running = pool.submit(first, **ladder.batch([[3]]))
        if not dist.get_rank():
            while not first._windows._in_use.locked():
                time.sleep(0.01)
            with pytest.raises(RuntimeError, match="another thread is in a fused call"):
                second(**ladder.batch([[0]]))
            dist.barrier()
        ladder.check(running.result()[0], [4])
    ladder.check(second(**ladder.batch([[0]]))[0], [1])


def on_two_streams(where):
    (ladder, first), (_, second) = (build(where, method=FUSED) for _ in range(2))
    turns = [
        (first, torch.cuda.Stream(), ladder.batch([[3]] * 8)),
        (second, torch.cuda.Stream(), ladder.batch([[0]] * 8)),
    ]
    torch.cuda.synchronize()
    outs = []
    for layer, stream, batch in turns * 100:
        with torch.cuda.stream(stream):
            outs.append(layer(**batch)[0])
    torch.cuda.synchronize()
    ladder.check(torch.cat(outs), ([4] * 8 + [1] * 8) * 100)


def operator_with_floats(where):
    case, rank = MoeCase("", 3, 64, 32, 4, 2, format="float"), dist.get_rank()
    given = case.arguments(where.device, where.backend)
    share = share_of(given["weights"], rank, 2)
    for form in (lambda bank: bank, list):
        banks = form(share.w13.mT), None, form(share.w2.mT), None
        out, _ = dispatch_gmm_combine_decode(
            given["x"], given["topk_ids"], *banks, given["topk_weights"], group_ep="", backend=where.backend
        )
        case.compare(given, out, case.expected(given))


def operator_disagreeing(where):
    group, ladder = dist.new_group(), Ladder(where)
    with pytest.raises(ValueError, match="disagree on top_k: rank 0 has 1, and rank 1 has 2"):
        _operator(where, ladder, [[3, 0][: 1 + dist.get_rank()]], group_ep=group)
    ladder.check(_operator(where, ladder, [[3]], group_ep=group)[0], [4])


def operator_tables(where):
    """How many more address tables are kept while listed weights live, and once they are freed."""
    gc.collect()
    kept, before = [], len(operator._tables)

    def listed(bank):
        kept.append([expert.clone() for expert in bank])
        return kept[-1]

    _operator(where, Ladder(where), [[3]], listed)
    during = len(operator._tables) - before
    kept.clear()
    gc.collect()
    return during, len(operator._tables) - before


def slow_rank_is_spared(where):
    """Rank 1 stalls between its handshakes. Rank 0 times out, and goes on to another layer as a graph would."""
    group = dist.new_group()
    ladder, layer = build(where, method=FUSED, group=group)
    layer(**ladder.batch([[0]]))
    other = ExpertParallelMoE(
        share_of(ladder.weights, 1, 2), num_experts=4, top_k=1, max_decode_tokens=8, group=group, method=FUSED,
        backend=where.backend,
    )  # fmt: skip
    if dist.get_rank() == 0:
        layer._timeout = 3.0
        with mock.patch.object(Windows, "check"):
            assert all(each(**ladder.batch([[0]]))[0].isnan().all() for each in (layer, other))
        dist.barrier()
        return
    from tilestep._runtime import triton_compat  # It needs Triton.

    interpret, kernels = triton_compat.interpret, []

    def stalling(kernel, *arguments):
        kernels.append(kernel.fn.__name__)
        if kernels[-1] == "ep_handshake" and kernels.count("ep_handshake") == 2:
            dist.barrier()
        interpret(kernel, *arguments)

    with mock.patch.object(triton_compat, "interpret", stalling):
        ladder.check(layer(**ladder.batch([[0]]))[0], [1])


def on_a_device_group(where):
    """As under NCCL, where the host needs a channel of its own. The ranks have made different numbers of groups."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=17))
    dist.new_group([0])
    with mock.patch.object(dist, "get_backend", return_value="nccl"):
        ladder, layer = build(where, group=group)
    ladder.check(layer(**ladder.batch([[3]] * (1 + dist.get_rank())))[0], [4] * (1 + dist.get_rank()))
    return Ranks.of(group)._side.options._timeout.seconds


def without_room_for_windows(where):
    group, ladder = dist.new_group(), Ladder(where)
    with mock.patch("os.posix_fallocate", side_effect=OSError("full")) as reserve, pytest.warns(match="runs on MC2"):
        for _ in range(3):
            ladder.check(_operator(where, ladder, [[3]], group_ep=group)[0], [4])
    return reserve.call_count


def one_rank_gone(where, method):
    """The first call shows that the layer works; before the second, rank 1 dies."""
    ladder, layer = build(where, method=method, timeout=30)
    ladder.check(layer(**ladder.batch([[0]]))[0], [1])
    layer._timeout = 1.0
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    if where.device.type == "cuda":
        assert layer(**ladder.batch([[0]]))[0].isnan().all()
    with pytest.raises(RuntimeError) as failure:
        layer(**ladder.batch([[0]]))
    if method is FUSED:
        with pytest.raises(RankTimeout):
            layer.check()
    return str(failure.value)


def _operator(where, ladder, ids, form=lambda bank: bank, **options):
    share, batch = share_of(ladder.weights, dist.get_rank(), dist.get_world_size()), ladder.batch(ids)
    return dispatch_gmm_combine_decode(
        x=batch["x"],
        expert_ids=batch["topk_ids"],
        gmm1_permuted_weight=form(share.w13.mT),
        gmm1_permuted_weight_scale=form(share.w13_scale),
        gmm2_weight=form(share.w2.mT.contiguous()),
        gmm2_weight_scale=form(share.w2_scale),
        expert_scales=batch["topk_weights"],
        ep_rank_size=dist.get_world_size(),
        ep_rank_id=dist.get_rank(),
        moe_expert_num=4,
        backend=where.backend,
        **options,
    )


def operator_forms(where):
    ladder, size = Ladder(where), dist.get_world_size()
    with pytest.warns(match="runs on MC2") if where.backend == "ascend" else warnings.catch_warnings():
        if where.backend != "ascend":
            warnings.filterwarnings("error", "dispatch_gmm_combine_decode")
        for form in (lambda bank: bank, lambda bank: [bank], list):
            out, counts = _operator(
                where, ladder, [[3], [0], [1]], form, x_active_mask=where.flags([True, True, False])
            )
            ladder.check(out, [4, 1, 0])
        if where.backend == "torch":
            tokens = 300 if dist.get_rank() == 0 else 1  # Two rounds.
            ladder.check(_operator(where, ladder, [[2]] * tokens, global_bs=300 * size)[0], [3] * tokens)
    for name, value in (
        ("expert_smooth_scales", ladder.token),
        ("shared_expert_num", 2),
        ("global_bs", 1),
        ("quant_mode", 1),
    ):
        with pytest.raises(ValueError, match=name):
            _operator(where, ladder, [[0], [0]], **{name: value})
    return counts.tolist()


def replays(where, method, count, format="int8"):
    """Graphs of two sizes on one window, alternated, with new routes each time and the payloads poisoned between.

    int8 has the bits of one rank. FP8's may depend on the tiles, so it is held to an eager call and the oracle.
    """
    whole, arguments, layer = wide_case(format).build(where.device, where.backend, method=method, timeout=60)
    random, log2phy = Random(where.device, dist.get_rank()), torch.arange(whole.experts, device=where.device)
    graphs = []
    for rows in (1, 8):
        sized = replace(whole, tokens=max(rows - dist.get_rank(), 0))
        batch = sized.batch(random)

        def call(batch=batch, rows=rows):
            return layer(**batch, log2phy=log2phy, max_rank_tokens=rows)[0]

        graphs.append((sized, batch, call, *captured(call)))
        with no_sync():
            call()
    wrong, samples = torch.zeros((), dtype=torch.int64, device=where.device), []
    for turn in range(count):
        sized, batch, call, graph, out = graphs[turn % 2]
        for name, value in sized.batch(random).items():
            batch[name].copy_(value)
        log2phy.copy_(log2phy.roll(1))
        if method is FUSED:
            _poison(layer._windows, dist.get_rank(), (1, 8)[turn % 2])
        graph.replay()
        whole_call = {**batch, "weights": arguments["weights"], "expert_map": log2phy}
        wrong += (out != (fused_moe(**whole_call) if format == "int8" else call())).sum()
        if turn >= count - 4:
            samples.append((out.clone(), cloned(whole_call)))
    assert_same(wrong.cpu(), torch.tensor(0))
    layer.check()
    for out, whole_call in samples:
        require_close_tokens(out, whole.expected(whole_call)[0], format)


def wide_case(format):
    """Wide enough for FP8 blocks of 128 x 128. Both of its steps are sized for 8 rows, as the larger graph is."""
    return ParallelCase("", MoeCase("", 0, 256, 128, 4, 3, format=format), [[3, 1, 8, 2], [8, 0, 0, 5]], capacity=8)


def _poison(windows, rank, rows):
    """Only what is ours to write between calls: our results, and our rows in every window."""
    windows.own["results"].fill_(0xFF)
    ours, hidden = slice(rank * rows, (rank + 1) * rows), windows.shape.hidden
    for peer in windows.peers:
        peer["tokens"].view(torch.uint8).view(-1, hidden)[ours] = 77
        peer["scales"].view(-1, windows.shape.format.groups(hidden))[ours] = torch.nan
