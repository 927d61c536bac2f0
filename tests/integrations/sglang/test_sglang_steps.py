"""The steps that only a GPU's graphs and drafts bring, with SGLang's own metadata, against transformers' layer."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang_models import checkpoint
from sglang_runner import batch_of, layers_of, load, reasons, running, served
from tiny_models import relative_error

from tilestep.integrations.common.patches import find
from tilestep.integrations.sglang import symbols

pytestmark = pytest.mark.forked

MODE = symbols.MODE.get()
BREAKABLE = "sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.breakable_cuda_graph"
LIMIT = 0.005
DRAFTS = {
    "speculative_algorithm": "NEXTN", "speculative_num_steps": 2, "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 3, "attention_backend": "triton",
}  # fmt: skip


class Bench:
    """The first delta-rule layer of a loaded model. Request r has line r + 10, and its text is `texts[r]`."""

    def __init__(self, folder, model="qwen3.5", **flags):
        torch.set_grad_enabled(False)
        reference = checkpoint(folder / "model", model).get_decoder().layers[0].linear_attn
        self.runner = load(folder / "model", folder, "gdn", **flags)
        self.layer, self.backend = layers_of(self.runner)[0].linear_attn, self.runner.attn_backend.linear_attn_backend
        self.texts = torch.randn(4, 80, 512, generator=torch.Generator().manual_seed(0)).half()
        self.wanted = reference(self.texts.float())
        self.lines = self.runner.req_to_token_pool.req_index_to_mamba_index_mapping
        self.lines[1:4] = torch.arange(11, 14)

    def prepare(self, spans, **fields):
        """Give SGLang a prefill of each request's tokens from `start` to `end`."""
        prefixes, lengths = [start for start, _ in spans.values()], [end - start for start, end in spans.values()]
        batch = batch_of(
            MODE.EXTEND, list(spans), sum(lengths), extend_seq_lens=torch.tensor(lengths), extend_seq_lens_cpu=lengths,
            extend_prefix_lens=torch.tensor(prefixes), extend_start_loc=torch.tensor([0, *lengths[:-1]]).cumsum(0),
            **fields,
        )  # fmt: skip
        self.backend.init_forward_metadata(batch)
        return batch

    def rows(self, spans, of=None):
        return torch.cat(
            [(self.texts if of is None else of)[request, start:end] for request, (start, end) in spans.items()]
        )

    def run(self, batch, x):
        with running(self.runner):
            return self.layer(x, batch)

    def prefill(self, spans, **fields):
        self.check(self.run(self.prepare(spans, **fields), self.rows(spans)), spans)

    def check(self, got, spans):
        assert max(map(relative_error, got, self.rows(spans, self.wanted))) < LIMIT

    @contextmanager
    def changing_only(self, *lines):
        cache = self.backend.state_layer_cache(0)
        before = cache.conv[0].clone(), cache.temporal.clone()
        yield
        for old, new in zip(before, (cache.conv[0], cache.temporal), strict=True):
            assert (old != new).flatten(1).any(1).nonzero().flatten().tolist() == list(lines)


def with_padding(x, rows):
    return torch.cat((x, torch.full((rows - len(x), x.shape[1]), torch.nan).to(x)))


def test_a_decode_graphs_padding_touches_no_state_and_no_other_row(tmp_path):
    bench = Bench(tmp_path)
    bench.prefill({1: (0, 5), 2: (0, 9), 3: (0, 2)})
    bench.backend.init_cuda_graph_state(4, 4)
    batch, spans = batch_of(MODE.DECODE, [2, 1, 3, 3], 4), {2: (9, 10), 1: (5, 6)}  # The last two rows are stale.
    batch.num_padding = 2
    bench.backend.init_forward_metadata_out_graph(batch)
    with bench.changing_only(11, 12):
        got = bench.run(batch, with_padding(bench.rows(spans), 4))
    bench.check(got[:2], spans)
    assert not got[2:].any()


def test_a_prefill_graph_is_cut_at_the_layer_and_each_replay_finds_its_own_step(tmp_path):
    bench, replays = Bench(tmp_path, "qwen3-next"), []
    recorder = SimpleNamespace(
        end_current_segment=lambda: None, begin_next_segment=lambda: None, retain_for_replay=lambda value: value,
        register_eager_call=replays.append,
    )  # fmt: skip
    with find(f"{BREAKABLE}:use_breakable_capture_recorder")(recorder), bench.changing_only():
        bench.run(bench.prepare({1: (0, 16)}), bench.texts[0, :16])
    (replay,) = replays
    *projected, out = replay.args
    for spans in ({2: (0, 7), 3: (0, 4)}, {3: (4, 13)}):
        bench.prepare(spans)
        x = bench.rows(spans)
        for held, new in zip(projected, bench.layer._forward_input_proj(with_padding(x, 16)), strict=True):
            held.copy_(new)
        with running(bench.runner), bench.changing_only(*(10 + request for request in spans)):
            replay()
        bench.check(bench.layer.out_proj(out)[0][: len(x)], spans)
        assert not out[len(x) :].any()


@pytest.mark.parametrize(("tracked", "offset"), [(70, 64), (65, 64), (-2 - 67, 67)], ids=["end", "forced", "exact"])
def test_a_checkpoint_lies_where_the_scheduler_believes(tmp_path, tracked, offset):
    bench = Bench(tmp_path)
    tracking = {
        "mamba_track_mask": [False, True],
        "mamba_track_seqlens": [66, tracked],
        "mamba_track_indices": [21, 20],
    }
    with bench.changing_only(11, 12, 20):
        bench.prefill({2: (0, 66), 1: (0, 70)}, **{name: torch.tensor(values) for name, values in tracking.items()})
    bench.lines[1] = 20
    bench.prefill({1: (offset, 80)})


def test_a_verify_step_is_sglangs_and_goes_on_from_our_prefill(tmp_path):
    bench = Bench(tmp_path, **DRAFTS)
    bench.prefill({1: (0, 5), 2: (0, 9)})
    drafts, spans = SimpleNamespace(draft_token_num=3), {1: (5, 8), 2: (9, 12)}
    batch = batch_of(MODE.TARGET_VERIFY, [1, 2], 6, spec_info=drafts)
    bench.backend.init_forward_metadata(batch)
    bench.check(bench.run(batch, bench.rows(spans)), spans)
    assert sum(reasons("gdn_speculative").values()) == 1
    with mock.patch.object(torch.Tensor, "is_cuda", True):  # The function asks, but its kernel is Triton's.
        bench.runner.attn_backend.update_mamba_state_after_mtp_verify(torch.tensor([1, 0]), None, None, None)
    bench.prefill({1: (7, 20), 2: (10, 14)})  # Two tokens of one request were kept, and one of the other.


def test_a_prefill_that_sglang_captures_whole_is_left_to_it(tmp_path):
    bench, spans = Bench(tmp_path), {1: (0, 5), 2: (0, 9)}
    before, batch = served("gdn_prefill"), bench.prepare(spans, positions=torch.arange(14))
    bench.backend.init_prefill_graph_metadata(batch)
    bench.check(bench.run(batch, bench.rows(spans)), spans)
    assert served("gdn_prefill") == before and sum(reasons("gdn_prefill").values()) == 1


def test_a_layer_whose_input_a_drafter_wants_keeps_sglangs_forward(tmp_path):
    torch.set_grad_enabled(False)
    checkpoint(tmp_path / "model")
    runner = load(tmp_path / "model", tmp_path, "layer")
    layer, batch, x = layers_of(runner)[0], batch_of(MODE.DECODE, [0], 1), torch.randn(1, 512).half()
    runner.attn_backend.linear_attn_backend.init_forward_metadata(batch)
    step = partial(layer, positions=torch.zeros(1), hidden_states=x, forward_batch=batch)
    before, seen = served("norm_linear"), find("sglang.srt.layers.aux_hidden_states:AuxHiddenStateList")()
    batch.residual_stream = symbols.STREAM.get()()
    with running(runner):
        step(captured_last_layer_outputs=seen)
    assert served("norm_linear") == before and torch.equal(seen[0], x)
