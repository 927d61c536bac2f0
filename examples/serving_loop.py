"""A small continuous-batching engine for Qwen3.5 and Qwen3-Next, built on tilestep's public operators.

    pip install ".[models]"
    python examples/serving_loop.py

Three requests share two places. Each step packs the new tokens of the running requests into one batch, whether they
are a prompt or one decoded token. When a request ends, the next one takes over its state line and its KV blocks, with
no clearing. A step that has no prompt also verifies two drafts for each request, and commits those that were right.
transformers supplies a tiny random model's weights, and then checks every step's logits.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.models.qwen3_next.modeling_qwen3_next import apply_rotary_pos_emb

import tilestep

PLACES, BLOCK_SIZE, BLOCKS_EACH, DRAFTS = 2, 16, 8, 2


@dataclass
class Request:
    tokens: list[int]  # The prompt, and then what was generated.
    wanted: int
    place: int = -1  # Its line in each state pool, and its row of the block table.
    computed: int = 0
    drafts: list[int] = field(default_factory=list)  # Guesses at the tokens that follow.
    logits: list[Tensor] = field(default_factory=list)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.computed :] + self.drafts

    def accept(self, logits: Tensor) -> int:
        """Take the best token after the last one, and after each draft up to a wrong one. Return their number."""
        picks, count = logits.argmax(1).tolist(), 1
        while count < len(picks) and picks[count - 1] == self.drafts[count - 1]:
            count += 1
        self.tokens += picks[:count]
        self.logits += logits[:count]
        self.computed = len(self.tokens) - 1
        return count


class Batch(NamedTuple):
    """Request i has the packed tokens from `starts[i]` up to `starts[i + 1]`."""

    starts: Tensor
    places: Tensor
    resumes: Tensor
    positions: Tensor
    slots: Tensor  # Where each token's key and value go.
    block_table: Tensor
    draft_lines: Tensor | None  # In a step with drafts, a state line for each token of each request.


class DeltaLayer:
    def __init__(self, module: Any) -> None:
        heads = {name: getattr(module, name) for name in ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim")}
        taps, norm = module.conv1d.weight[:, 0], module.norm
        # Qwen3-Next has two input projections, whose rows go by key head. Qwen3.5 has four, in plain order.
        interleaved = hasattr(module, "in_proj_qkvz")
        groups = (["qkvz"], ["ba"]) if interleaved else (["qkv", "z"], ["b", "a"])
        self.inputs = [torch.cat([getattr(module, f"in_proj_{name}").weight for name in names]) for names in groups]
        self.out_proj = module.out_proj
        self.weights = tilestep.GatedDeltaWeights(
            taps, module.A_log, module.dt_bias, norm.weight, **heads, eps=norm.variance_epsilon, interleaved=interleaved
        )
        channels, width = taps.shape
        state = (module.num_v_heads, module.head_v_dim, module.head_k_dim)
        # Each draft needs one more column of its request's conv line, and a line for its own state.
        lines, columns = PLACES * (1 + DRAFTS), width - 1 + DRAFTS
        self.pools = taps.new_empty(lines, columns, channels).mT, taps.new_empty(lines, *state, dtype=torch.float32)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        layer = (*(F.linear(x, weight) for weight in self.inputs), self.weights, *self.pools)
        if batch.draft_lines is not None:  # After a commit, a request goes on as if it had accepted one token.
            packed = {"query_start_loc": batch.starts, "max_query_len": 1 + DRAFTS}
            ones = torch.ones_like(batch.places)
            y = tilestep.gated_delta_update(*layer, batch.draft_lines, num_accepted_tokens=ones, **packed)
        elif len(x) == len(batch.places):  # Each request has one token, which takes one launch.
            y = tilestep.gated_delta_update(*layer, batch.places, has_initial_state=batch.resumes)
        else:
            y = tilestep.gated_delta_fn(*layer, batch.starts, batch.places, batch.resumes)
        return self.out_proj(y)

    def commit(self, batch: Batch, accepted: Tensor) -> None:
        """Leave each request's own line as it was after its accepted tokens, so that any kind of step can follow."""
        tilestep.gated_delta_commit(self.weights, *self.pools, batch.draft_lines, accepted)


class AttentionLayer:
    """tilestep gives the slots of the paged cache. A real engine has an attention kernel in place of the loop."""

    def __init__(self, module: Any, rotary: Any) -> None:
        self.module, self.rotary = module, rotary
        heads = module.config.num_key_value_heads
        self.cache = module.k_proj.weight.new_empty(PLACES * BLOCKS_EACH, BLOCK_SIZE, 2, heads, module.head_dim)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        module, size = self.module, self.module.head_dim
        q, gate = module.q_proj(x).unflatten(1, (-1, 2 * size)).chunk(2, 2)
        k, v = (project(x).unflatten(1, (-1, size)) for project in (module.k_proj, module.v_proj))
        cos, sin = self.rotary(x, batch.positions[None])
        q, k = apply_rotary_pos_emb(module.q_norm(q), module.k_norm(k), cos[0], sin[0])
        self.cache.flatten(0, 1)[batch.slots] = torch.stack([k, v], 1)
        results = []
        for place, (start, end) in zip(batch.places, pairwise(batch.starts.tolist()), strict=True):
            positions = batch.positions[start:end]
            context = self.cache[batch.block_table[place]].flatten(0, 1)[: positions[-1] + 1]
            keys, values = context.permute(1, 2, 0, 3)
            causal = torch.arange(len(context), device=x.device) <= positions[:, None]
            y = F.scaled_dot_product_attention(q[start:end].transpose(0, 1), keys, values, causal, enable_gqa=True)
            results.append(y.transpose(0, 1))
        return module.o_proj((torch.cat(results) * gate.sigmoid()).flatten(1))


class MoeLayer:
    def __init__(self, block: Any) -> None:
        mlp = block.shared_expert
        gate_and_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        renormalize = getattr(block.gate, "norm_topk_prob", True)
        self.router = tilestep.Router(block.gate.weight, block.gate.top_k, renormalize=renormalize)
        self.experts = tilestep.ExpertWeights(block.experts.gate_up_proj, block.experts.down_proj)
        self.shared = tilestep.ExpertWeights(gate_and_up[None], mlp.down_proj.weight[None])
        self.shared_gate = block.shared_expert_gate.weight

    def __call__(self, x: Tensor) -> Tensor:
        return tilestep.moe_block(x, self.router, self.experts, shared=self.shared, shared_gate=self.shared_gate)


class Engine:
    def __init__(self, model: Any, drafter: Callable[[list[int]], list[int]]) -> None:
        self.model, self.drafter, body = model, drafter, model.model
        self.mixers = [
            DeltaLayer(layer.linear_attn)
            if hasattr(layer, "linear_attn")
            else AttentionLayer(layer.self_attn, body.rotary_emb)
            for layer in body.layers
        ]
        self.blocks = [MoeLayer(layer.mlp) for layer in body.layers]
        self.block_table = self._ints(torch.randperm(PLACES * BLOCKS_EACH).tolist()).view(PLACES, BLOCKS_EACH)

    def _ints(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)

    def _batch(self, running: list[Request]) -> Batch:
        spans = [range(request.computed, len(request.tokens) + len(request.drafts)) for request in running]
        starts, places = (
            self._ints([0, *accumulate(map(len, spans))]),
            self._ints([request.place for request in running]),
        )
        positions = self._ints([position for span in spans for position in span])
        slots = tilestep.compute_slot_mapping(self.block_table, BLOCK_SIZE, starts, positions, idx_mapping=places)
        lines = places[:, None] + self._ints([PLACES * token for token in range(1 + DRAFTS)])
        draft_lines = lines if any(request.drafts for request in running) else None
        return Batch(starts, places, positions[starts[:-1]] > 0, positions, slots, self.block_table, draft_lines)

    def step(self, running: list[Request]) -> None:
        """Run what each request has not computed yet. It gets one more token, and one for each draft that was right."""
        body, batch = self.model.model, self._batch(running)
        x = body.embed_tokens(self._ints([token for request in running for token in request.new_tokens]))
        for layer, mixer, block in zip(body.layers, self.mixers, self.blocks, strict=True):
            x = x + mixer(layer.input_layernorm(x), batch)
            x = x + block(layer.post_attention_layernorm(x))
        accepted = [
            request.accept(self.model.lm_head(body.norm(x[end - 1 - len(request.drafts) : end])))
            for request, end in zip(running, batch.starts[1:].tolist(), strict=True)
        ]
        if batch.draft_lines is not None:  # Attention needs nothing: later tokens overwrite a rejected draft's slot.
            print("  accepted:", *accepted)
            for mixer in self.mixers:
                if isinstance(mixer, DeltaLayer):
                    mixer.commit(batch, self._ints(accepted))

    def serve(self, requests: list[Request]) -> None:
        waiting, free = list(requests), list(range(PLACES))
        running: list[Request] = []
        while waiting or running:
            while waiting and free:
                running.append(waiting.pop(0))
                running[-1].place = free.pop()
            has_prompt = not all(request.computed for request in running)
            for request in running:
                room = 0 if has_prompt else request.wanted - len(request.logits) - 1
                request.drafts = self.drafter(request.tokens)[:room] if room else []
            print("step:", ", ".join(f"{len(each.new_tokens)} in place {each.place}" for each in running))
            self.step(running)
            free += [request.place for request in running if len(request.logits) == request.wanted]
            running = [request for request in running if len(request.logits) < request.wanted]


def tiny_model(family: type) -> Any:
    config = family(
        vocab_size=256, hidden_size=64, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2, head_dim=32,
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32, linear_value_head_dim=32,
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32,
        initializer_range=0.1,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # A fresh layer forgets at once, which would hide a wrong state.
            parameter.uniform_(-5, -2)
    return model


def guess(reference: Any, tokens: list[int]) -> list[int]:
    """A random model has no drafter worth the name. So this asks the model itself, and spoils every third position."""
    drafts: list[int] = []
    for position in range(len(tokens), len(tokens) + DRAFTS):
        best = int(reference(torch.tensor([tokens + drafts])).logits[0, -1].argmax())
        drafts.append(best ^ (position % 3 == 0))
    return drafts


def main() -> None:
    for name, family in (("Qwen3.5", transformers.Qwen3_5MoeTextConfig), ("Qwen3-Next", transformers.Qwen3NextConfig)):
        torch.manual_seed(0)
        reference, sizes = tiny_model(family), ((70, 4), (5, 9), (20, 9))
        requests = [Request(torch.randint(256, (length,)).tolist(), wanted) for length, wanted in sizes]
        model = deepcopy(reference).to("cuda" if torch.cuda.is_available() else "cpu")
        Engine(model, partial(guess, reference)).serve(requests)
        for request in requests:
            want = reference(torch.tensor([request.tokens[:-1]])).logits[0, -request.wanted :]
            torch.testing.assert_close(torch.stack(request.logits).cpu(), want, rtol=0, atol=1e-3)
        print(f"{name}: the logits of all {len(requests)} requests match transformers")


if __name__ == "__main__":
    main()
