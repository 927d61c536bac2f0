"""What the plugin does around a worker's loading: the summary, the counts, and weights in a kernel's layout."""

import logging
import tempfile
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import pytest
import torch
from adapters.moe_layers import BACKEND, build, score
from adapters.switching import take_out
from vllm.config import LoadConfig, WeightTransferConfig
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.model_executor.model_loader import LoadFormats, get_model_loader_cls
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader
from vllm.v1.worker.gpu_worker import Worker

from tilestep.integrations.common import counts_socket
from tilestep.integrations.vllm import counts, obstacles, plugin, reasons

SAVING = {"save_sharded_state": "a folder", "save_tensorized_model": "a config"}


@pytest.fixture
def load(start, engine, monkeypatch, caplog):
    """Starts a worker whose model is what `make` builds. Returns the level and the lines of the summary."""
    monkeypatch.setattr(counts_socket, "_publishing", set())
    stock_calls = []
    for name in ("load_model", "reload_weights", *SAVING):

        def record(self, *arguments, name=name, **keywords):
            stock_calls.append(name)
            if name == "load_model":
                self.layers = self.make()

        record.__name__, record.__wrapped__ = name, getattr(Worker, name)
        monkeypatch.setattr(Worker, name, record)

    def load(parts, make):
        start(parts, backend=BACKEND)
        plugin.start_worker()
        load.worker = object.__new__(Worker)
        runner = SimpleNamespace(get_model=torch.nn.Module, get_draft_model=lambda: None)
        vars(load.worker).update(vllm_config=engine, rank=0, device=None, make=make, model_runner=runner)
        load.worker.load_model()
        summary = [record for record in caplog.records if " serves" in record.getMessage().partition("\n")[0]][-1]
        return summary.levelno, summary.getMessage().splitlines()

    load.stock_calls = stock_calls
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tempfile, "tempdir", folder):
        yield load
    take_out()  # Before the worker's own methods are put back.


def stock_layer(engine):
    with mock.patch.object(obstacles, "for_experts", lambda *_: "--moe-backend is cpu"):
        return build(engine, "bf16")


def conv_layer(engine):
    layer = object.__new__(ShortConv)
    torch.nn.Module.__init__(layer)
    layer.conv = torch.nn.Identity()
    engine.compilation_config.static_forward_context["conv"] = layer


def test_the_summary_gives_each_parts_share_and_the_reasons_for_the_rest(load, engine):
    level, lines = load("all", lambda: [build(engine, "int8"), stock_layer(engine), conv_layer(engine)])
    assert lines[0].endswith(" serves:") and lines[1:] == [
        "  conv: 1 of 1 layers",
        "  slots: 1 of 1 layers",
        "  moe: 1 of 2 layers, 0 of 1 whole blocks",
        "    1 layers left to vLLM: --moe-backend is cpu",
        "    1 whole blocks left to vLLM: the model computes the router's logits itself",
        "  gdn: no layer of this model needs it",
        "  layer: no layer of this model needs it",
        *(f"  {part}: no layer of this model needs it" for part in ("draft", "quant", "router", "rope", "attention")),
        "  head: 0 of 1 heads",
        f"    1 heads left to vLLM: {reasons.OTHER_RUNNER}",
        "  step: 0 of 1 model runners",
        f"    1 model runners left to vLLM: {reasons.OTHER_RUNNER}",
    ]
    assert level == logging.WARNING, "no block is served"


def test_a_model_that_is_served_whole_gets_no_warning(load, engine):
    assert load("all", lambda: conv_layer(engine))[0] == logging.INFO


@pytest.mark.parametrize("parts", ["all", "moe", "slots,gdn"])
def test_serving_nothing_is_a_warning(load, parts):
    level, lines = load(parts, list)
    assert level == logging.WARNING and lines[0].endswith("serves nothing:")


def test_a_named_part_that_serves_nothing_is_a_warning_although_another_serves(load, engine):
    level, lines = load("conv,gdn", lambda: conv_layer(engine))
    assert level == logging.WARNING and lines[1:] == ["  conv: 1 of 1 layers", "  gdn: no layer of this model needs it"]


def test_a_part_that_is_off_is_in_the_summary(load, engine, monkeypatch):
    monkeypatch.delattr("vllm.model_executor.models.deepseek_v2.DeepseekV2MLP")
    level, lines = load("all", lambda: conv_layer(engine))
    assert level == logging.WARNING and lines[3].startswith("  moe: off, since ") and "DeepseekV2MLP" in lines[3]


def test_a_second_model_in_the_process_gets_a_summary_of_its_own(load, engine):
    load("moe", lambda: [build(engine, "int8"), build(engine, "int8")])
    assert load("moe", lambda: build(engine, "int8"))[1][1].startswith("  moe: 1 of 1 layers")


def test_a_loaded_worker_publishes_its_counts(load, engine):
    load("moe", lambda: build(engine, "int8"))
    (worker,) = counts_socket.read_published()
    assert worker["counts"] == counts() and worker["counts"]["moe_layers"]["served"] == 1


@pytest.mark.parametrize("kind", ["bf16", "fp8 by block", "compressed int4"])
@pytest.mark.parametrize("format", [*get_args(LoadFormats), "a plugin's own"])
def test_experts_are_served_only_from_loaders_that_read_a_checkpoint(start, engine, monkeypatch, format, kind):
    monkeypatch.setattr(
        "vllm.model_executor.layers.quantization.online.requantization.is_requantization_source", lambda: True
    )
    start("moe", backend=BACKEND or "triton")
    engine.load_config = LoadConfig(load_format=format)
    build(engine, kind)
    loader = format in get_args(LoadFormats) and get_model_loader_cls(engine.load_config)
    reads_a_checkpoint = loader in (DefaultModelLoader, DummyModelLoader, RunaiModelStreamerLoader)
    assert score("moe_layers") == ((1, 0) if reads_a_checkpoint else (0, 1))


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("speculative_config", SimpleNamespace(draft_load_config=LoadConfig(load_format="tensorizer")), "tensorizer"),
        ("weight_transfer_config", WeightTransferConfig(backend="modelexpress"), "updated by modelexpress"),
        ("model_share_config", object(), "shared with other engines"),
    ],
)
def test_other_ways_in_and_out_keep_vllms_experts(start, engine, field, value, reason):
    start("moe", backend=BACKEND)
    setattr(engine, field, value)
    build(engine, "bf16")
    assert [reason in given for given in counts()["moe_layers"]["reasons"]] == [True]


@pytest.mark.parametrize("served", [True, False])
def test_a_worker_neither_takes_nor_saves_our_experts_in_a_kernels_layout(load, engine, served):
    load("moe", lambda: build(engine, "bf16") if served else stock_layer(engine))
    calls = [lambda: load.worker.reload_weights([], is_checkpoint_format=False)]
    calls += [lambda name=name, where=where: getattr(load.worker, name)(where) for name, where in SAVING.items()]
    for call in calls:
        if served:
            with pytest.raises(ValueError, match="without the moe part"):
                call()
        else:
            call()
    load.worker.reload_weights([])
    assert load.stock_calls == ["load_model", *["reload_weights", *SAVING] * (not served), "reload_weights"]
