import copy
import gc
import inspect
import json
import runpy
import sys
import weakref
from types import MethodType

import pytest
import torch
from helpers import ROOT, assert_same
from tiny_models import generated_logits, logits, prompts, relative_error, structure, tiny, transformers

from tilestep import BackendError, ExpertWeights
from tilestep.integrations.transformers import patch

# Each tiny family's conv layers and MoE layers.
LAYERS = {"qwen3_next": (1, 2), "mamba2": (2, 0), "lfm2": (1, 0), "granitemoe": (0, 2), "mixtral": (0, 2)}
LAYERS.update(gpt_oss=(0, 2), nemotron_h=(0, 2))
EXPERTS = "model.layers.0.mlp.experts"
TOKENS = prompts(7, 2, 5)


def test_an_old_transformers_is_refused_by_name(monkeypatch):
    model = tiny("mixtral")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(ValueError, match=r"needs transformers 5\.17, and 4\.57\.1 is installed"):
        patch(model)


@pytest.mark.parametrize("kind", LAYERS)
def test_logits_are_kept_over_a_padded_batch_and_cached_steps(kind):
    model = tiny(kind)
    # More steps than the conv is wide, and a prompt that is shorter than it.
    want = generated_logits(model, TOKENS, 6), generated_logits(model, prompts(1), 3), logits(model)
    handle = patch(model)
    got = generated_logits(model, TOKENS, 6), generated_logits(model, prompts(1), 3), logits(model)
    torch.testing.assert_close(got, want)
    assert handle.calls == {"conv": 10 * LAYERS[kind][0], "moe": 10 * LAYERS[kind][1]}
    assert not handle.declined and not handle.handed_back and not handle.methods


@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2", "gpt_oss", "nemotron_h"])
def test_the_kernels_serve_transformers_layouts(kernels, kind):
    model, tokens = tiny(kind).to(kernels.device), prompts(5, 2)
    want = generated_logits(model, tokens, 3)
    handle = patch(model, backend=kernels.backend)
    torch.testing.assert_close(generated_logits(model, tokens, 3), want)
    assert handle.calls["conv"] == 3 * LAYERS[kind][0]


@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2", "lfm2"])
def test_a_cache_takes_several_tokens_after_single_ones_and_outlives_the_patch(kind):
    model, tokens = tiny(kind), prompts(12, 12)

    def in_pieces(before_the_last):
        cache, pieces = transformers.DynamicCache(config=model.config), []
        names = inspect.signature(model.forward).parameters
        keyword = next(name for name in ("cache", "cache_params", "past_key_values") if name in names)
        for piece in tokens.split([5, 1, 1, 3, 1, 1], 1):
            if len(pieces) == 5:
                before_the_last()
            pieces.append(model(piece, use_cache=True, **{keyword: cache}).logits)
        return pieces

    want = in_pieces(lambda: None)
    torch.testing.assert_close(in_pieces(patch(model).undo), want)


def test_beam_search_reorders_the_state_that_we_write():
    model = tiny("qwen3_next")
    want = generated_logits(model, TOKENS, num_beams=2)
    patch(model)
    torch.testing.assert_close(generated_logits(model, TOKENS, num_beams=2), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_patched_model_can_be_cast_and_is_as_accurate_as_stock(dtype):
    model = tiny("qwen3_next", num_experts_per_tok=4)  # Every expert, so that rounding cannot change a route.
    exact, stock = logits(model), logits(copy.deepcopy(model).to(dtype))
    patch(model)
    logits(model)
    assert relative_error(logits(model.to(dtype)), exact) < 1.5 * relative_error(stock, exact)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gpt_oss", {"swiglu_alpha": 1.5}, "its activation is none of ours"),
        ("llama4_text", {}, "it does not use transformers' experts interface"),
        ("granitemoe", {"hidden_act": "relu"}, "its activation is none of ours"),
        ("mixtral", {"num_local_experts": 40, "num_experts_per_tok": 33}, "33 routes"),
        ("mamba2", {"hidden_act": "gelu"}, "its activation is gelu"),
        ("lfm2", {"conv_L_cache": 9}, "its conv is 9 wide"),
    ],
)
def test_a_layout_that_we_do_not_handle_is_declined_and_left_alone(kind, options, reason):
    model = tiny(kind, **options)
    want, before = logits(model), structure(model)
    with pytest.warns(UserWarning, match="replaced nothing"):
        handle = patch(model, "w8a8")
    assert handle.declined and all(reason in given for given in handle.declined.values())
    assert_same(logits(model), want)
    assert structure(model) == before and not handle.replaced and not any(handle.calls.values())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda experts: setattr(experts, "is_transposed", True), "do not fit our layout"),
        (lambda experts: setattr(experts, "has_something_new", True), "it sets has_something_new"),
        (lambda experts: experts.register_buffer("scale", torch.ones(1)), "it also holds scale"),
        (lambda experts: experts.to("meta"), "not plain floats in memory"),
        (lambda experts: setattr(experts, "forward", lambda *inputs: inputs[0]), "already replaced its forward"),
    ],
)
def test_one_odd_layer_is_declined_and_the_others_are_served(change, reason):
    model = tiny("qwen3_next")
    change(model.get_submodule(EXPERTS))
    handle = patch(model)
    assert list(handle.declined) == [EXPERTS] and reason in handle.declined[EXPERTS]
    assert handle.replaced == {"model.layers.0.linear_attn": "conv", "model.layers.1.mlp.experts": "moe"}


@pytest.mark.parametrize("before_silu", [True, False])
def test_a_clamped_gate_is_served_only_if_it_is_ours(before_silu):
    def gate(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        gate = self.act_fn(gate.clamp(max=self.limit)) if before_silu else self.act_fn(gate).clamp(max=self.limit)
        return gate * up.clamp(-self.limit, self.limit)

    model = tiny("qwen3_moe")
    experts = model.get_submodule(EXPERTS)
    experts.limit, experts._apply_gate = 0.25, MethodType(gate, experts)
    model.set_experts_implementation("batched_mm")
    want, handle = logits(model), patch(model)
    torch.testing.assert_close(logits(model), want)
    assert (EXPERTS in handle.replaced) == before_silu


def test_packed_sequences_are_handed_back(monkeypatch):
    model, seen = tiny("lfm2"), []

    def stock(hidden_states, weight, bias=None, activation=None, **kwargs):
        seen.append(kwargs["seq_idx"])
        return hidden_states

    monkeypatch.setattr(sys.modules[type(model).__module__], "causal_conv1d_fn", stock)
    handle, packing = patch(model), torch.zeros_like(TOKENS, dtype=torch.int32)
    logits(model, seq_idx=packing)
    assert handle.handed_back == {"a conv with seq_idx": 1} and handle.calls["conv"] == 0 and seen[0] is packing


def test_a_conv_function_with_new_parameters_is_declined(monkeypatch):
    model = tiny("qwen3_next")
    monkeypatch.setattr(sys.modules[type(model).__module__], "causal_conv1d_update", lambda x, state, lines: x)
    assert "parameters that we do not know" in patch(model).declined["model.layers.0.linear_attn"]


def test_only_that_model_is_affected_and_undo_restores_it():
    model, other = tiny("qwen3_next"), tiny("qwen3_next")
    want, before, names = logits(model), structure(model), dict(vars(sys.modules[type(model).__module__]))
    handle = patch(model)
    assert structure(model)[1] == before[1]  # No weight was copied or renamed.
    assert_same(logits(other), want)
    assert all(vars(sys.modules[type(model).__module__])[name] is value for name, value in names.items())
    with pytest.raises(ValueError, match="already patched"):
        patch(model)
    handle.undo()
    assert_same(logits(model), want)
    assert structure(model) == before and handle.calls == {"conv": 0, "moe": 0}
    again = patch(model)
    handle.undo()  # It is spent, and must not touch the second patch.
    logits(model)
    assert again.calls == {"conv": 1, "moe": 2}


def test_a_layer_under_a_device_hook_is_served_through_it():
    model, entered = tiny("qwen3_next"), []
    want = logits(model)
    for layer in map(model.get_submodule, (EXPERTS, "model.layers.0.linear_attn")):
        layer._old_forward = layer.forward  # As accelerate does for a device_map.
        layer.forward = lambda *inputs, on=layer, **options: entered.append(on) or on._old_forward(*inputs, **options)
    handle = patch(model)
    torch.testing.assert_close(logits(model), want)
    handle.undo()
    assert_same(logits(model), want)
    assert handle.calls == {"conv": 1, "moe": 2} and len(entered) == 4


@pytest.mark.parametrize("assign", [False, True])
def test_weights_loaded_after_patching_are_used(assign):
    model, other = tiny("qwen3_next"), tiny("qwen3_next", initializer_range=0.05)
    patch(model)
    logits(model)
    model.load_state_dict(other.state_dict(), assign=assign)
    torch.testing.assert_close(logits(model), logits(other))


@pytest.mark.parametrize("kind", ["lfm2", "mixtral"])
def test_gradients_are_refused_rather_than_wrong(kind):
    model = tiny(kind)
    handle = patch(model)
    with pytest.raises(RuntimeError, match="inference only"):
        model(TOKENS).logits.sum().backward()
    handle.undo()
    model(TOKENS).logits.sum().backward()


def test_a_compiled_layer_runs_our_operators_and_compiles_once():
    model, graphs = tiny("lfm2"), []
    mixer, x = model.model.layers[0].conv, torch.randn(2, 5, 32)
    with torch.no_grad():
        want = mixer(x)
        patch(model)
        compiled = torch.compile(lambda x: mixer(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        torch.testing.assert_close([compiled(x), compiled(x)], [want, want])
    assert len(graphs) == 1 and "tilestep.causal_conv1d_fn" in graphs[0].code


@pytest.mark.parametrize("kind", ["qwen3_next", "granitemoe"])
def test_quantising_frees_the_float_experts_and_stays_close(kind):
    model = tiny(kind, num_experts_per_tok=4)
    want = logits(model)
    floats = [weakref.ref(tensor) for name, tensor in model.named_parameters() if ".experts." in name]
    handle = patch(model, "w8a8")
    assert len(floats) == 4 and not any(tensor() is not None for tensor in floats)
    # Four roundings to 1 part in 127 a layer.
    assert 0 < relative_error(logits(model), want) < 0.02 and handle.calls["moe"] == 2
    assert relative_error(logits(model.half()), want) < 0.02


def test_a_quantised_model_refuses_undo():
    model = tiny("qwen3_next")
    handle = patch(model, "w8a8")
    want = logits(model)
    with pytest.raises(RuntimeError, match="cannot be undone"):
        handle.undo()
    assert_same(logits(model), want)
    assert handle.calls == {"conv": 2, "moe": 4}


def test_keep_float_names_a_layer_and_not_those_that_start_like_it():
    model = tiny("qwen3_moe", num_hidden_layers=11)
    patch(model, "w8a8", keep_float=["model.layers.1", EXPERTS])
    assert [index for index, layer in enumerate(model.model.layers) if list(layer.mlp.experts.parameters())] == [0, 1]


def test_old_tensors_are_freed_without_the_garbage_collector():
    model = tiny("qwen3_next")
    patch(model, "w8a8")
    logits(model)
    experts = model.get_submodule(EXPERTS)
    before, mixer = weakref.ref(experts.w13), weakref.ref(model.model.layers[0].linear_attn)
    gc.disable()
    try:
        model.to("meta")
        assert before() is None
        after = weakref.ref(experts.w13)
        del model, experts
        assert after() is None and mixer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "int3"}, ValueError, "quantize is 'int3'"),
        ({"quantize": "int4", "group_size": 48}, ValueError, "group_size is 48"),
        ({"keep_float": ["model.layers.7"]}, ValueError, "keep_float has 'model.layers.7'.*such as"),
        ({"keep_float": "model.layers.0"}, TypeError, "list of module names"),
        ({"keep_float": [0]}, TypeError, "must hold module names"),
        ({"group": "world"}, TypeError, "group must be a process group"),
        ({"backend": "fast"}, ValueError, "backend is 'fast'"),
        ({"model": "gpt2"}, TypeError, "model must be a torch.nn.Module"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(options, error, message):
    model = tiny("qwen3_next")
    before = structure(model)
    with pytest.raises(error, match=message):
        patch(**{"model": model, "quantize": "w8a8", **options})
    assert structure(model) == before


def test_a_back_end_that_cannot_run_is_refused_before_the_weights_are_freed(monkeypatch):
    model = tiny("qwen3_next")
    before = structure(model)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BackendError):
        patch(model, "w8a8", backend="triton")
    assert structure(model) == before


def test_running_out_of_memory_on_the_last_layer_changes_nothing(monkeypatch):
    model, quantize = tiny("qwen3_next"), ExpertWeights._converted
    before, last = structure(model), model.model.layers[1].mlp.experts.gate_up_proj

    def until_full(weights, format):
        if weights.w13 is last:
            raise torch.OutOfMemoryError
        return quantize(weights, format)

    monkeypatch.setattr(ExpertWeights, "_converted", until_full)
    with pytest.raises(torch.OutOfMemoryError):
        patch(model, "w8a8")
    assert structure(model) == before


def test_the_timing_example_reports_every_model(tmp_path, monkeypatch, capsys):
    options = "--tiny --device cpu --rounds 1 --prompts 2 --prompt-tokens 5 --new-tokens 3 --json"
    monkeypatch.setattr(sys, "argv", ["time_transformers.py", *options.split(), str(tmp_path / "times.json")])
    runpy.run_path(str(ROOT / "examples" / "time_transformers.py"), run_name="__main__")
    report = json.loads((tmp_path / "times.json").read_text())
    assert [len(row["samples"]["per_token_ms"]) for row in report["results"]] == [2] * 4
    assert report["calls"]["tilestep w8a8"] == {"conv": 18, "moe": 24} and "first token" in capsys.readouterr().out
