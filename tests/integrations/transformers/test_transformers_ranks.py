"""A patched model on two CPU ranks, over loopback."""

import socket

import model_jobs
from helpers import ROOT, run_python
from tiny_models import saved, tiny

from tilestep.harness.measure.processes import Team


def test_two_ranks_give_the_logits_of_one_by_the_selected_methods_or_all_refuse():
    """One test, so that parallel workers do not each start a team and import transformers in it."""
    with Team(2, timeout=60) as team:
        # The first layer is int8, and the second is kept in bf16.
        long_prefill = [{"ALLTOALL": 1}, {"ALLTOALL": 1}]
        assert team.run(model_jobs.methods_by_phase, "2") == [(long_prefill, [{"FUSED_MC2": 4}, {"MC2": 4}])] * 2
        assert team.run(model_jobs.methods_by_phase, None) == [(long_prefill, [{"MC2": 4}, {"MC2": 4}])] * 2
        team.run(model_jobs.matches_stock_in_float)

        same = ({}, {})
        for sizes, options, message in [
            (({"num_experts": 5},) * 2, same, "has 5 experts; expected a multiple of the 2 ranks"),
            (same, ({}, {"keep_float": ["model.layers.9"]}), "keep_float has 'model.layers.9'"),
            (same, ({}, {"keep_float": [model_jobs.KEPT]}), "disagree on the weights' format"),
            (same, ({"fused_mode": 2}, {"fused_mode": 0}), "disagree on fused_mode"),
            (same, ({"max_decode_tokens": 0},) * 2, "max_decode_tokens is 0"),
            (({}, {"mlp_only_layers": [1]}), same, "disagree on model.layers.1.mlp.experts"),
        ]:
            for given in team.run(model_jobs.refusal, sizes, options):
                assert message in given


def test_the_torchrun_example_generates_on_every_rank(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    done = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"),
        *(ROOT / "examples" / "expert_parallel.py", saved(tiny("mixtral"), tmp_path)),
        *("--keep-float", "model.layers.1", "--new-tokens", 3),
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
        TILESTEP_FUSED_MC2="2",
    )
    assert done.returncode == 0, done.stderr
    assert "rank 0: " in done.stdout and "rank 1: " in done.stdout
    assert "layers.0.mlp.experts: 3 calls on FUSED_MC2" in done.stdout
    assert "layers.1.mlp.experts: 3 calls on MC2" in done.stdout
