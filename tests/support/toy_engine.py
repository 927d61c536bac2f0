"""A toy engine: one hybrid decoder layer in PyTorch, and the adapter that serves it through `integrations.common`."""

from types import SimpleNamespace

import torch
from torch.nn.functional import normalize, rms_norm, silu, softplus

from tilestep import ExpertWeights, GatedDeltaWeights, Projection, Router
from tilestep.formats import FORMATS
from tilestep.integrations.common.decoder import Decoder, DecoderSpec, Sublayer
from tilestep.integrations.common.experts import Experts
from tilestep.integrations.common.layers import BlockLayer, DecoderLayer, ExpertsLayer, MixerLayer
from tilestep.integrations.common.mixer import Mixer, Step

HIDDEN, HEADS, DIM, WIDTH, EXPERTS, INNER, TOP_K, LINES = 32, 2, 16, 4, 4, 16, 2, 3
VALUES = HEADS * DIM


def random(*shape):
    return torch.randn(shape) * shape[-1] ** -0.5


class Norm:
    eps, sums_ranks = 1e-6, False

    def __init__(self):
        self.weight = 1 + random(HIDDEN)

    def __call__(self, x, residual):
        total = x if residual is None else x + residual
        return rms_norm(total, (HIDDEN,), self.weight, self.eps), total


class Linear:
    obstacle = None

    def __init__(self, in_features, out_features):
        self.in_features, self.out_features, self.weight = in_features, out_features, random(out_features, in_features)

    def projection(self):
        return Projection(self.weight)

    def __call__(self, x):
        return x @ self.weight.T


class Layer:
    """A step gives `lengths[i]` tokens to the request in cache line `lines[i]`. The caches start as zeros."""

    def __init__(self):
        self.norms = Norm(), Norm()
        self.qkvz, self.ba, self.out = Linear(HIDDEN, 4 * VALUES), Linear(HIDDEN, 2 * HEADS), Linear(VALUES, HIDDEN)
        self.conv, self.A_log, self.dt_bias = random(3 * VALUES, WIDTH), random(HEADS), random(HEADS)
        self.head_norm, self.gate = 1 + random(DIM), random(EXPERTS, HIDDEN)
        self.w13, self.w2 = random(EXPERTS, 2 * INNER, HIDDEN), random(EXPERTS, HIDDEN, INNER)
        self.conv_states, self.states = torch.zeros(LINES, 3 * VALUES, WIDTH - 1), torch.zeros(LINES, HEADS, DIM, DIM)

    def forward(self, hidden, residual, step):
        x, residual = self.norms[0](hidden, residual)
        x, residual = self.norms[1](self.out(self.mix(step, self.qkvz(x), self.ba(x))), residual)
        return self.moe(x), residual

    def mix(self, step, qkvz, ba):
        lines = torch.tensor(step.lines).repeat_interleave(torch.tensor(step.lengths))
        return torch.stack([self.mix_token(*token) for token in zip(lines, qkvz, ba, strict=True)])

    def mix_token(self, line, qkvz, ba):
        window = torch.cat([self.conv_states[line], qkvz[:-VALUES, None]], 1)
        self.conv_states[line] = window[:, 1:]
        (q, k, v), (b, a) = silu((window * self.conv).sum(1)).view(3, HEADS, DIM), ba.view(2, HEADS)
        q, k = normalize(q) * DIM**-0.5, normalize(k)
        state = self.states[line] * (-self.A_log.exp() * softplus(a + self.dt_bias)).exp()[:, None, None]
        state += (b.sigmoid()[:, None] * (v - (state @ k[..., None])[..., 0]))[..., None] * k[:, None]
        self.states[line] = state
        return rms_norm((state @ q[..., None])[..., 0], (DIM,), self.head_norm, 1e-6).flatten() * silu(qkvz[-VALUES:])

    def moe(self, x):
        scores, ids = (x @ self.gate.T).topk(TOP_K)
        gate, up = torch.einsum("th,tkih->tki", x, self.w13[ids]).chunk(2, -1)
        return torch.einsum("tk,tki,tkhi->th", scores.softmax(-1), silu(gate) * up, self.w2[ids])


def serve(layer, policy, tally):
    """The adapter. It returns our forward for `layer`, or raises Unsupported."""
    heads = {"num_k_heads": HEADS, "num_v_heads": HEADS, "head_k_dim": DIM, "head_v_dim": DIM}
    delta = GatedDeltaWeights(layer.conv, layer.A_log, layer.dt_bias, layer.head_norm, **heads)
    pools = {"conv_states": layer.conv_states, "states": layer.states}
    mixer = Mixer(MixerLayer(heads=delta._heads, conv_width=WIDTH), policy)
    mixer.bind(delta, **pools, dtype=torch.float32, drafts=0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_experts": EXPERTS, "num_local_experts": EXPERTS}
    experts = Experts(
        ExpertsLayer(format=FORMATS["float"], dtype=torch.float32, top_k=TOP_K, max_tokens=4, **sizes), policy
    )
    policy.require(BlockLayer())

    def mix(layer, step, qkvz, ba):
        batch = {"state_indices": torch.tensor(step.lines, dtype=torch.int32)}
        ours = Step(update=batch)
        if max(step.lengths) > 1:
            starts = torch.tensor([0, *step.lengths]).cumsum(0, dtype=torch.int32)
            ours = Step(prefill={**batch, "query_start_loc": starts, "has_initial_state": starts[1:] > 0})
        out = tally.attempt("gdn", lambda: mixer.run(ours, qkvz=qkvz, ba=ba, out=torch.empty(len(ba), VALUES), **pools))
        return layer.mix(step, qkvz, ba) if out is None else out

    def moe(layer, step, x):
        weights = {"router": Router(layer.gate, TOP_K), "weights": ExpertWeights(layer.w13, layer.w2)}
        out = tally.attempt("moe_block", lambda: experts.run_block(x, **weights))
        return layer.moe(x) if out is None else out

    spec = DecoderSpec(
        gemma_norm=False,
        mixer=lambda layer: Sublayer(layer.norms[0], mix, inputs=[layer.qkvz, layer.ba], output=layer.out),
        mlp=lambda layer: Sublayer(layer.norms[1], moe),
    )
    decoder = Decoder(layer, spec, DecoderLayer(has_experts=True), policy, tally)
    decoder.confirm()
    return lambda hidden, residual, step: decoder.run(layer, hidden, residual, step)


def step_of(lines, lengths):
    return SimpleNamespace(lines=lines, lengths=lengths)
