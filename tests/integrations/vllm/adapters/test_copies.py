"""4-bit linear layers, loaded through vLLM's own loaders, and our copies of them."""

from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from adapters.moe_layers import ON_CPU, quant_config, score
from adapters.published import CHECKPOINTS
from vllm.config import CacheConfig
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.platforms import PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype

from tilestep.integrations.common.policy import MAX_COPIED_TOKENS
from tilestep.integrations.common.sites import Site
from tilestep.integrations.vllm import counts, plugin, symbols
from tilestep.integrations.vllm.copies import Copy, copy_of, least_cache_bytes
from tilestep.integrations.vllm.counting import tally
from tilestep.integrations.vllm.layer.hooks import copy_4_bit_weights
from tilestep.integrations.vllm.layer.modules import VllmLinear
from tilestep.integrations.vllm.linears import kernel_of, release
from tilestep.integrations.vllm.settings import Settings

BACKEND, INPUTS, OUTPUTS = "torch" if ON_CPU else "triton", 256, 128
KINDS = ["compressed int4", "compressed int4 with zeros", "gptq", "gptq by row", "awq", "nvfp4", "compressed nvfp4"]


@pytest.fixture(autouse=True)
def started(start, engine, monkeypatch):
    """A CPU has no NVFP4 kernel, so it is offered Marlin's, which these tests never call there."""
    monkeypatch.setitem(kernels._POSSIBLE_NVFP4_KERNELS, PlatformEnum.CPU, [kernels.MarlinNvFp4LinearKernel])
    if ON_CPU:
        monkeypatch.setattr(kernels.MarlinNvFp4LinearKernel, "is_supported", lambda *_: (True, None))
    start("layer")


def build(kind, row_parallel=False, **options):
    """A gate and up projection, or a down projection. On a CPU, its kernel only spoils the tensors that it lays out."""
    config = deepcopy(CHECKPOINTS[kind][1])
    for group in config.get("config_groups", {}).values():
        group["targets"] = ["Linear"]
    options = {"bias": False, "quant_config": quant_config(kind, config), "prefix": "mlp.proj", **options}
    with (
        set_default_torch_dtype(torch.bfloat16),
        mock.patch("vllm.model_executor.layers.quantization.auto_gptq.verify_marlin_supported"),
    ):
        if row_parallel:
            linear = RowParallelLinear(INPUTS, OUTPUTS, **options)
        else:
            linear = MergedColumnParallelLinear(INPUTS, [OUTPUTS] * 2, **options)
    if ON_CPU:
        kernel_of(linear).process_weights_after_loading = spoil
    return linear


def spoil(linear):
    for parameter in linear.parameters():
        parameter.data.flatten().view(torch.uint8).fill_(0x11)


def load(linear, kind, seed=0):
    """Return the weight that the checkpoint stands for. Both halves have one peak, and so share NVFP4's scale."""
    halves = torch.randn(2, OUTPUTS, INPUTS, generator=torch.Generator().manual_seed(seed), device="cpu") / 16
    halves[:, 0, 0] = 0.5
    shards, meant = [()] if isinstance(linear, RowParallelLinear) else [(0,), (1,)], []
    for half, shard in zip(halves, shards, strict=False):
        with torch.device("cpu"):
            tensors, weight = CHECKPOINTS[kind][0](half)
        for name, tensor in tensors.items():
            getattr(linear, name).weight_loader(getattr(linear, name), tensor, *shard)
        meant.append(weight.float())
    linear.quant_method.process_weights_after_loading(linear)
    return torch.cat(meant).to(torch.get_default_device())


def site_of(linear, backend=BACKEND):
    site = Site(None, [VllmLinear(linear)], lambda tokens: True, tally, backend=backend)
    copy_4_bit_weights(site, Settings(("layer",), backend))
    return site


def assert_projects(site, weight, tokens=3):
    x = torch.randn(tokens, INPUTS, dtype=torch.bfloat16)
    torch.testing.assert_close(site(x)[0][0].float(), x.float() @ weight.t(), atol=0.03, rtol=0.02)


@pytest.mark.parametrize("row_parallel", [False, True], ids=["merged", "row"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_copy_holds_the_checkpoints_weight(kind, row_parallel):
    site = site_of(linear := build(kind, row_parallel))
    weight = load(linear, kind)
    site.confirm()
    # The writers round their products to bf16.
    torch.testing.assert_close(copy_of(linear).projection().dequantize(), weight, atol=0, rtol=2**-8)
    assert_projects(site, weight)
    assert score("layer_projections") == score("norm_linear") == (1, 0)
    assert not [name for name in linear.state_dict() if "tilestep" in name]


@pytest.mark.parametrize("kind", KINDS)
def test_a_reload_fills_the_same_memory(kind):
    """vLLM loads into fresh tensors of the checkpoint's shapes, and then lays those out."""
    site = site_of(linear := build(kind))
    load(linear, kind)
    addresses = [part.data_ptr() for part in copy_of(linear).projection()._parts]
    vars(linear)["_parameters"] = build(kind)._parameters
    weight = load(linear, kind, seed=1)
    assert [part.data_ptr() for part in copy_of(linear).projection()._parts] == addresses
    assert_projects(site, weight)


def test_a_larger_step_takes_vllms_kernel():
    site = site_of(linear := build("gptq"))
    weight = load(linear, "gptq")
    theirs = mock.Mock(side_effect=lambda layer, x, bias: x @ weight.t().to(x.dtype))
    with mock.patch.object(kernel_of(linear), "apply_weights", theirs) if ON_CPU else mock.MagicMock():
        for tokens in (MAX_COPIED_TOKENS, MAX_COPIED_TOKENS + 1):
            assert_projects(site, weight, tokens)
    assert score("norm_linear") == (1, 0) and theirs.call_count == ON_CPU


def test_a_fused_nvfp4_layer_takes_the_global_scale_that_vllm_does():
    """Otherwise a prompt and a decode step would see different weights."""
    site_of(linear := build("nvfp4"))
    linear.weight.data.fill_(0x22)
    linear.weight_scale.data.copy_(torch.ones(linear.weight_scale.shape))
    linear.weight_scale_2.data.copy_(torch.tensor([0.25, 0.5]))
    linear.quant_method.process_weights_after_loading(linear)
    assert (copy_of(linear).projection().dequantize() == 0.5).all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda engine: setattr(engine.load_config, "load_format", "sharded_state"), "--load-format is sharded_state"),
        (lambda engine: setattr(engine.offload_config.uva, "cpu_offload_gb", 4), "weights are offloaded"),
        (lambda engine: setattr(engine, "model_config", SimpleNamespace(enable_sleep_mode=True)), "sleep mode"),
        (lambda engine: setattr(engine, "weight_transfer_config", SimpleNamespace(backend="connex")), "connex"),
    ],
)
def test_there_is_no_copy_where_it_could_go_stale_or_is_not_wanted(engine, change, reason):
    linear = build("gptq")
    change(engine)
    assert not site_of(linear).is_served and copy_of(linear) is None
    assert [reason in why for why in counts()["layer_projections"]["reasons"]] == [True]


def test_there_is_no_copy_unasked_nor_of_a_layer_with_a_bias():
    plain, biased = build("gptq"), build("gptq", bias=True)
    assert not site_of(plain, backend=None).is_served and not site_of(biased).is_served
    assert copy_of(plain) is copy_of(biased) is None
    with pytest.raises(ValueError, match="its own layout"):  # A graph that was compiled earlier may still ask.
        VllmLinear(plain).projection()
    unasked, with_bias = counts()["layer_projections"]["reasons"]
    assert "TILESTEP_VLLM_BACKEND=" in unasked and "its own layout" in with_bias


def test_a_scale_that_our_kernels_cannot_take_leaves_the_layer_to_vllm_and_fails_a_reload():
    def load_huge_scales(linear):
        linear.scales.data.fill_(2.0**30)
        linear.quant_method.process_weights_after_loading(linear)

    site = site_of(linear := build("gptq"))
    load_huge_scales(linear)
    site.confirm()
    assert score("layer_projections") == (0, 1)
    site_of(linear := build("gptq"))
    load(linear, "gptq")
    vars(linear)["_parameters"] = build("gptq")._parameters
    with pytest.raises(ValueError, match="has a scale of"):
        load_huge_scales(linear)


def test_a_reload_in_a_kernels_layout_is_refused_until_the_copy_is_released():
    worker = symbols.WORKER.get()
    site_of(linear := build("gptq"))
    plugin.start_worker()
    runner = mock.MagicMock()
    with pytest.raises(ValueError, match="copies of the 4-bit linear layers"):
        worker.reload_weights(runner, is_checkpoint_format=False)
    release(linear)
    worker.reload_weights(runner, is_checkpoint_format=False)
    assert runner.model_runner.reload_weights.call_count == 1
    assert type(linear.quant_method) is symbols.GPTQ_LINEAR.get() and copy_of(linear) is None


@pytest.mark.parametrize(("requests", "tokens", "gb"), [(1024, 8192, 51.5), (8, 262144, 18.7)])
@pytest.mark.parametrize("name", ["head_size", "head_dim"])
def test_the_least_cache_of_the_27b_has_a_block_for_each_request_or_holds_the_longest(requests, tokens, gb, name):
    """A block is 16 pages of 3.1 MB. A token's keys and values take 64 KiB, and a request's states 151 MB."""
    delta = SimpleNamespace(get_state_shape=lambda: [(48, 128, 128)], get_state_dtype=lambda: [torch.float32])
    attention = SimpleNamespace(num_kv_heads=4, **{name: 256})
    engine = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context=dict(enumerate([delta] * 48 + [attention] * 16))),
        model_config=SimpleNamespace(dtype=torch.bfloat16, max_model_len=tokens),
        scheduler_config=SimpleNamespace(max_num_seqs=requests),
    )
    assert gb < least_cache_bytes(engine) / 1e9 < 1.2 * gb


@pytest.mark.parametrize(
    ("cache", "needed_gb", "reason"),
    [
        ({}, 15, None),
        ({"gpu_memory_utilization": 0.9}, 15, None),
        ({"kv_cache_memory_bytes": 20 * 10**9}, 70, None),
        ({}, 70, "lower those"),
        ({"gpu_memory_utilization": 0.2}, 0, "would take over 33%"),
    ],
)
def test_on_a_card_a_copy_is_made_only_if_it_has_room_and_the_counts_say_why_not(engine, cache, needed_gb, reason):
    """The card has 85 GB, of which the weights take 18. vLLM's default flags must work too."""
    site, require_room = site_of(linear := build("gptq")), Copy._require_room
    engine.cache_config = CacheConfig(**cache)
    on_card = SimpleNamespace(device=torch.device("cuda", 0), nbytes=10**8)
    with (
        mock.patch.object(
            Copy, "_require_room", lambda copy, _: require_room(copy, SimpleNamespace(qweight=on_card, scales=on_card))
        ),
        mock.patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=85 * 10**9)),
        mock.patch("torch.cuda.memory_allocated", lambda _: 18 * 10**9),
        mock.patch("tilestep.integrations.vllm.copies.least_cache_bytes", lambda _: needed_gb * 10**9),
    ):
        load(linear, "gptq")
    site.confirm()
    assert site.is_served == (reason is None)
    assert [reason in why for why in counts()["layer_projections"]["reasons"]] == [True] * bool(reason)
